"""Rebuilds a lost or damaged ledger from the job folders. Nothing here runs while the ledger is sound."""

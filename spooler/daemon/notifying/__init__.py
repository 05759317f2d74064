"""Has the notifications that the ledger lists carried out, each by a process of its job's owner."""

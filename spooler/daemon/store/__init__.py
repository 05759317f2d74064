"""All durable state: the ledger, the files beside it, attempt records and status.json."""

"""Terms, metrics and the ledger. Imports nothing but torch."""

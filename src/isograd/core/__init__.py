"""Define what a loss sees and returns, and the ledger that divides it. This package imports nothing but torch."""

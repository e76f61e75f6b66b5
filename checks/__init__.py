"""Checks that are run by hand: `zoo` on every model family, and `gpu` on a real GPU."""

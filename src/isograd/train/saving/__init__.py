"""This package writes what a run saves while it trains and when it ends: checkpoints and exported models."""

"""What a run writes while it trains and when it ends: checkpoints, the best model and the results."""

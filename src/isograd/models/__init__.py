"""Running a stock transformers model on packed examples, with a check at load that this is exact."""

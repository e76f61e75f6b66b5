"""The model, the layout of a batch, and the training step."""

"""Computing the logits of the next token for every running request."""

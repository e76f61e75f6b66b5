"""Turn recognised records into the token ids that the model will see at inference."""

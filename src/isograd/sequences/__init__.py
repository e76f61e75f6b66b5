"""Examples as token sequences, and how they are packed into micro-batches. It imports no transformers."""

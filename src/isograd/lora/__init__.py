"""Choose the targets of a LoRA adapter, and add, save, load and merge it. Start at `adapter.py`."""

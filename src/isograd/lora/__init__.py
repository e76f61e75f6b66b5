"""LoRA adapters: which weights they target, and how they are added, saved and merged."""

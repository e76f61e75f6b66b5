"""Writing a whole model as a folder that transformers and vLLM can load."""

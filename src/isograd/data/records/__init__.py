"""Recognising the format of a record and checking it, without a tokenizer."""

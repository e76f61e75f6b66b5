"""Recognise the format of a record and check the record, without a tokenizer."""

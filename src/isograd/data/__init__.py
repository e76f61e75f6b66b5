"""Turn data into tokenised examples: `read` yields records, `records` checks them, and `tokenize` encodes them."""

"""The key-value cache, which shares prefixes between requests and outlives a call."""

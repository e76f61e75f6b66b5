"""Keep the KV cache, which shares prefixes between requests and lasts from one call to the next."""

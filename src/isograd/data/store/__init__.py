"""Keep a data set on disk in chunks: its records as they were read, what checking them found, and their tokens."""

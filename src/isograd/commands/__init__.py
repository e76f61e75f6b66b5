"""Implement the commands that train nothing: `inspect`, `eval`, `export` and `chat`."""

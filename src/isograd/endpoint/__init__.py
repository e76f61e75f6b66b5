"""This package turns chats into model calls that keep their exact token ids, and serves such chats over HTTP."""

"""This package declares each option once, and derives flags, YAML keys and help from that. It imports no torch."""

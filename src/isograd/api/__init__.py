"""This package offers the commands as Python calls."""

"""This package declares the options of each command, as pydantic models."""

"""The options of each command, as pydantic models."""

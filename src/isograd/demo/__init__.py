"""This package runs `isograd demo`, and holds its two tasks."""

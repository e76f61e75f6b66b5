"""This package holds everything that touches the model. One thread calls it, one job at a time."""

"""This package runs training jobs. Start with run.py, which sets one up, and loop.py, which takes its steps."""

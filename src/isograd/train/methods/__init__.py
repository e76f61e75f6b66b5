"""This package holds one short module for each training method, and the parts that they share. Start with base.py."""

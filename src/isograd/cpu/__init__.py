"""Make training on a CPU faster and leaner, through private parts of torch and glibc. `switch.py` turns it off."""

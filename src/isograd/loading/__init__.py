"""Loading a model from a folder, from the Hub, from an earlier run, or from the caller's own object."""

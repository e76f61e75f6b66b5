"""One short loop for each method, and the plumbing that they share."""

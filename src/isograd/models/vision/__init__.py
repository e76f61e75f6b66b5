"""Give a model sight: run its tower on each image, and check at load that packed images give its own outputs."""

"""Read raw records from files, folders, Hub data sets and Python objects."""

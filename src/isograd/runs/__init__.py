"""The files of a run folder: writing them, reading them back, and migrating old formats. It imports no torch."""

"""This package shows a run to the user, through a progress bar, warnings, logs and trackers."""

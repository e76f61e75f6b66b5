"""This package shows a run to the user, through a progress bar, warnings, a picture of its curves and trackers."""

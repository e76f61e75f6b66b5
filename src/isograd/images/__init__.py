"""Read images, place them in messages, and turn them into tokens and pixels. `models/vision/features.py` runs the tower."""

"""Read images, place them in messages, and turn them into tokens and pixels. `models/vision/` runs the tower."""

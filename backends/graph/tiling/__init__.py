"""Running a model on overlapping tiles of an image that is too large for the device."""

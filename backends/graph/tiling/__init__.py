"""Running a model on overlapping tiles of an image that is larger than its plan."""

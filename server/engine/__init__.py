"""Worker processes, and what it takes to get a model and its requests into them."""

"""Running batches: the dispatcher, and the worker processes that it drives."""

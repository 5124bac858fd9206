"""The builder process, its jobs, and the cache of what they produce."""

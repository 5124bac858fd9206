"""Which versions are loaded, and everything that keeps them loaded and timed."""

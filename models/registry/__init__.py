"""Model names and their immutable versions, and the stores that keep them."""

"""Which versions and variants exist, which of them are loaded, and which one a request gets."""

"""Models as other tools keep them, turned into uploads."""

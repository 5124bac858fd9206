"""Models that Duolane can build by itself."""

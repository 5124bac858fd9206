"""The load generator behind `duolane bench` and `duolane simulate`."""

"""What `duolane inspect` finds out about a model: its plan, its speed, and where it goes wrong."""

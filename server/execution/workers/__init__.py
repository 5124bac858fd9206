"""The worker processes: both ends of their connection, and which of them there are."""

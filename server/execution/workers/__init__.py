"""The worker processes, and both ends of their connection to the server."""

"""The server: protocols, scheduling and the processes that run models."""

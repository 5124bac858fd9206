"""A request's way from any protocol to a model, and back. Start at door.py."""

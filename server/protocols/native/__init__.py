"""Duolane's own protocol: /models/{name}/predict, and its WebSocket stream."""

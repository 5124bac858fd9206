"""Sockets: HTTP/1.1, HTTP/2, WebSocket and TLS, with the limits on a client's time and memory."""

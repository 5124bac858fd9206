"""The wire protocols. Each decodes a request, calls the service and encodes the answer."""

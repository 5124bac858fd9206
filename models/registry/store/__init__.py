"""Durable storage of named blobs."""

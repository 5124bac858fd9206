"""Slow work on untrusted models, done in a builder process."""

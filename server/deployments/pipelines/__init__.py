"""Pipelines as they are served: their steps, and the versions that those stand for."""

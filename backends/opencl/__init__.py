"""Duolane's own compiler and runtime for OpenCL devices."""

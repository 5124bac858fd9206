"""Lowers an optimised graph to OpenCL kernels and a plan. Needs no driver."""

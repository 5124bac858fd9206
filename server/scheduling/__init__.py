"""Decides where and when requests run. Pure logic: no clock, threads or tensors."""

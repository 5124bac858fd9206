"""Rewrites a graph for one sequence into one for any number of them, packed without padding."""

"""The servable for a pipeline: its admission, the run of its steps, and what passes between."""

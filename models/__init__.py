"""What a model is, how it is stored, and how its inputs and outputs are interpreted."""

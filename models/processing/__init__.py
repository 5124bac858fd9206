"""Between what people send and tensors, and back."""

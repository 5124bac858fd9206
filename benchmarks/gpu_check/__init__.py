"""`make gpu-check`: proves both lanes on a GPU, or without one rehearses that on the CPU."""

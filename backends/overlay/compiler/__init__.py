"""A quantized graph in, an instruction stream and packed weights out. Needs no driver."""

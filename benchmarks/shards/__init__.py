"""One model over two devices of a core each, against one such device, and a projection."""

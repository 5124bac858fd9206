"""Arguments in, calls out. One file per command."""

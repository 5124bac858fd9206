"""One fixed INT8 engine that runs any compiled CNN, for devices that cannot compile: FPGAs."""

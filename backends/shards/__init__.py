"""One model over several devices. Each rank runs a plan for its part, and MPI adds their sums."""

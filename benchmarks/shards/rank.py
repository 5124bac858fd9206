"""A rank of benchmarks.shards: prints the microseconds of an all-reduce of so many floats."""

import json
import os
import sys
from time import perf_counter

import numpy as np
from mpi4py import MPI

if __name__ == "__main__":
    world, medians_us = MPI.COMM_WORLD, []
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[world.rank % len(cores)]])
    for floats in map(int, sys.argv[1:]):
        values, times_s = np.empty(floats, np.float32), []
        for _ in range(100):
            values[:] = 1
            world.Barrier()
            started_s = perf_counter()
            world.Allreduce(MPI.IN_PLACE, values)
            times_s.append(perf_counter() - started_s)
        assert (values == world.size).all()
        medians_us.append(1e6 * float(np.median(times_s)))
    if not world.rank:
        print(json.dumps(medians_us))

"""Weak scaling of examples/tracer_mpi.py: mpiexec -n 16 python -m benchmarks.programs.scaling

Every rank has one thread and a block of one size. The first 1, 2, 4, ... ranks run in turn while the rest sleep.
Efficiency is one rank's time over theirs. "Alone" is the efficiency of the same ranks when each solves its block
as a problem of its own: what the machine's shared caches, memory and clocks allow, with no messages.
"""

import argparse
import ctypes
import json
import os
import platform
import sys
import time
from pathlib import Path

os.environ["NUMBA_NUM_THREADS"] = "1"

import numpy as np
from mpi4py import MPI
from tracer_mpi import DistributedModel

from benchmarks.programs import PISTON
from ka import ad

WORLD = MPI.COMM_WORLD
TARGET = 0.8
WORK = "cost", "gradient"


def meet():
    """A barrier that leaves the cores to those that are still working."""
    request = WORLD.Ibarrier()
    while not request.Test():
        time.sleep(0.002)


def flush_subnormals():
    """For this thread, which runs all of a rank's kernels."""
    if (platform.machine(), platform.libc_ver()[0]) != ("x86_64", "glibc"):
        sys.exit("--flush-subnormals needs x86-64 and glibc. Leave it out.")
    libm, environment = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    libm.fegetenv(environment)
    environment[7] |= 0x8040  # MXCSR's flush-to-zero and denormals-are-zero
    libm.fesetenv(environment)


def timed(work, comm, repeats):
    """The best of the slowest rank's times, and the result."""
    times = []
    for _ in range(repeats):
        comm.Barrier()
        start = time.perf_counter()
        result = work()
        times.append(comm.allreduce(time.perf_counter() - start, MPI.MAX))
    return min(times), result


def measure(block, steps, together, timing, repeats):
    """Seconds for the cost and for its gradient, on a grid that has one `block` for each rank of `together`."""
    rows, columns = MPI.Compute_dims(together.size, 2)
    shape = block[0], block[1] * rows, block[2] * columns
    model = DistributedModel("cpu", PISTON, shape, steps, snapshots=steps, comm=together)
    forward, cost = timed(lambda: float(model.cost(1.0, 1.0)), timing, repeats)
    reverse, (value, by_amplitude) = timed(lambda: ad.value_and_grad(model.cost, (0, 1))(1.0, 1.0), timing, repeats)
    # The model is nearly linear in the amplitude, so the cost is nearly quadratic.
    if not (np.isclose(float(value), cost, 1e-12, 0) and np.isclose(by_amplitude[0], 2 * cost, 0.05)):
        sys.exit(f"On {together.size} ranks the cost is {cost} and {value}, and its gradient {by_amplitude}.")
    return np.array([forward, reverse]), model.block.parts


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.programs.scaling", description=__doc__)
    parser.add_argument("--block", type=int, nargs=3, default=[16, 256, 256], metavar=("NZ", "NY", "NX"))
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="a tiny block, to check the results")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results there")
    parser.add_argument("--flush-subnormals", action="store_true", help="so that all blocks are equal work")
    args = parser.parse_args()
    if args.flush_subnormals:
        flush_subnormals()
    block, repeats = ((3, 32, 32), 1) if args.tiny else (args.block, 5)
    measure((3, 32, 32), 3, WORLD, WORLD, 1)  # compiles
    rows = []
    if WORLD.rank == 0:
        print(f"A block of {tuple(block)} a rank, {args.steps} steps. The target efficiency is {TARGET}.")
        print(f"{'ranks':>6}{'blocks':>12}" + "".join(f"{w + ' s':>12}{'efficiency':>12}{'alone':>8}" for w in WORK))
    for count in sorted({WORLD.size, *(2**n for n in range(WORLD.size.bit_length()))}):
        comm = WORLD.Split(0 if WORLD.rank < count else MPI.UNDEFINED)
        if comm != MPI.COMM_NULL:
            seconds, parts = measure(block, args.steps, comm, comm, repeats)
            alone = measure(block, args.steps, MPI.COMM_SELF, comm, repeats)[0] if count > 1 else seconds
            one = np.array(rows[0]["seconds"]) if rows else seconds
            columns = {"seconds": seconds, "efficiency": one / seconds, "alone": one / alone}
            rows.append({"ranks": count, "parts": parts, **{name: list(pair) for name, pair in columns.items()}})
            if WORLD.rank == 0:
                figures = "".join(f"{s:12.3f}{e:12.2f}{a:8.2f}" for s, e, a in zip(*columns.values()))
                print(f"{count:6}{parts!s:>12}{figures}", flush=True)
        meet()
    if WORLD.rank == 0 and args.json:
        args.json.write_text(json.dumps({"block": block, "steps": args.steps, "work": WORK, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()

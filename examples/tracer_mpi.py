"""The model of tracer.py on many MPI ranks, with the same kernels: mpiexec -n 4 python examples/tracer_mpi.py

Each rank holds whole columns of a block of the grid, with a halo of three cells. It updates the block's interior
while the halos travel, and its borders after.
"""

import argparse
import sys

from tracer import Flow, Grid, Model, Relaxation, compare, release, set_flow, step

import ka
from ka import ad


class HaloGrid(Grid):
    def neighbour(self, cell, axis, by):
        """Nothing wraps here: the halos hold the cells from the far side."""
        return tuple(n + by if a == axis else n for a, n in enumerate(cell))


class DistributedModel(Model):
    def __init__(self, backend, piston, shape=(8, 64, 64), steps=10, snapshots=None, comm=None):
        self.steps, self.snapshots, self.grid = steps, snapshots, HaloGrid.of(shape)
        self.block = ka.mpi.Decomposition(
            shape, halo=(0, 3, 3), periodic=(False, True, True), parts=(1, None, None), backend=backend, comm=comm
        )
        flow = Flow(self.block.zeros(), self.block.zeros())
        set_flow(flow, self.grid, ndrange=self.block.ndrange)
        self.block.exchange(flow)
        self.fixed = flow, Relaxation(piston), self.grid, self.grid.time_step

    def run(self, amplitude, kappa, c):
        def advance(fields, n):
            c, after = fields
            with self.block.start_exchange(c):
                step(after, c, kappa, *self.fixed, ndrange=self.block.interior)
            for border in self.block.borders:
                step(after, c, kappa, *self.fixed, ndrange=border)
            fields.reverse()

        release(c, amplitude, self.grid, ndrange=self.block.ndrange)
        return ad.checkpointed(advance, [c, self.block.zeros()], self.steps, self.snapshots)[0]

    def field(self):
        return self.block.zeros()

    def measure(self, c):
        return self.block.all_reduce(super().measure(self.block.owned(c)))

    def whole(self, field):
        return self.block.gather(field).numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cpu", help="cpu, cuda or opencl; each rank takes its own GPU")
    parser.add_argument("--piston", type=float, nargs="+", default=[0.0, 0.1], help="speeds of the surface relaxation")
    args = parser.parse_args()
    for piston in args.piston:
        model = DistributedModel(args.backend, piston)
        block = model.block
        _, agree, table = compare(model)
        if block.rank == 0:
            print(f"piston {piston:g} on {block.backend.name}, in {block.parts} blocks\n{table}", flush=True)
        if not agree:
            sys.exit("The three derivatives disagree.")


if __name__ == "__main__":
    main()

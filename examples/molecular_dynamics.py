"""Melt a crystal of Lennard-Jones atoms, with a cell list, and forces that the kernel derives from the potential.

The box is periodic, and the units are the potential's own. Velocity Verlet conserves the total energy, which checks
that the forces are the potential's gradient.
"""

import argparse
import sys
from typing import NamedTuple

import numpy as np

import ka
from ka import ad
from ka import array as xp

CUTOFF, DT, DENSITY = 2.5, 0.004, 0.8
CAPACITY = 96  # atoms in a cell; more would be a KernelIndexError


def potential(r):
    """Of two atoms that are the vector `r` apart. A smooth switch takes it to zero at the cutoff."""
    square = r @ r
    return 4 * (square**-6 - square**-3) * (1 - (square / CUTOFF**2) ** 4) ** 2


class Cells(NamedTuple):
    """Cubes that are at least a cutoff wide, and the atoms in each."""

    side: float  # of the box
    counts: ka.Array
    members: ka.Array

    def of(self, x):
        return np.floor(x / self.side * len(self.counts)).astype(int) % len(self.counts)

    def near(self, x):
        """The atoms in the 27 cells around a point."""
        home = self.of(x)
        for n in range(27):
            i, j, k = (home + (n // 9 - 1, n // 3 % 3 - 1, n % 3 - 1)) % len(self.counts)
            for slot in range(self.counts[i, j, k]):
                yield self.members[i, j, k, slot]


@ka.kernel
def kick_and_drift(x, v, force, cells):
    atom = ka.global_id()
    v[atom] += DT / 2 * force[atom]
    x[atom] += DT * v[atom]
    i, j, k = cells.of(x[atom])
    cells.members[i, j, k, ka.atomic_add(cells.counts, (i, j, k), 1)] = atom


@ka.kernel
def interact_and_kick(force, energy, v, x, cells):
    atom, total, share = ka.global_id(), np.zeros(3), 0.0
    for other in cells.near(x[atom]):
        r = x[atom] - x[other]
        r -= cells.side * np.rint(r / cells.side)
        if other != atom and r @ r < CUTOFF**2:
            value, slope = ad.value_and_grad(potential)(r)
            share += value / 2
            total -= slope
    force[atom] = total
    v[atom] += DT / 2 * total
    energy[atom] = share, v[atom] @ v[atom] / 2


class Fluid:
    """It starts as a face-centred cubic crystal that is `width` unit cells wide."""

    def __init__(self, backend, width, temperature):
        basis = np.array([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]]) / 2
        spacing = (4 / DENSITY) ** (1 / 3)
        x = spacing * (np.indices((width,) * 3).reshape(3, -1).T[:, None] + basis + 0.25).reshape(-1, 3)
        v = np.sqrt(temperature) * np.random.default_rng(0).standard_normal(x.shape)
        self.x, self.v = backend.asarray(x), backend.asarray(v - v.mean(0))
        self.force, self.energy = backend.zeros(x.shape), backend.zeros((len(x), 2))  # the crystal's forces balance
        shape = (int(width * spacing / CUTOFF),) * 3
        self.cells = Cells(width * spacing, backend.zeros(shape, np.int32), backend.zeros((*shape, CAPACITY), np.int32))

    @ka.jit
    def step(self):
        """Gives the potential and the kinetic energy of an atom."""
        self.cells.counts[...] = 0
        kick_and_drift(self.x, self.v, self.force, self.cells, ndrange=len(self.x))
        interact_and_kick(self.force, self.energy, self.v, self.x, self.cells, ndrange=len(self.x))
        return xp.mean(self.energy, axis=0)


def draw(x, side, energies, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4), layout="constrained")
    atoms, history = figure.subplots(1, 2)
    slab = x[x[:, 2] % side < 2] % side
    atoms.scatter(
        *slab[:, :2].T, c=slab[:, 2], s=12000 / side**2, cmap="Blues", vmin=-1, edgecolors="k", linewidths=0.4
    )
    atoms.set(aspect="equal", xlim=(0, side), ylim=(0, side), title="A slab of the fluid at the end")
    time = DT * np.arange(1, len(energies) + 1)
    history.plot(time, np.column_stack([energies, energies.sum(1)]), label=["potential", "kinetic", "total"])
    history.set(xlabel="time", title="Energy of an atom")
    history.legend(loc="center right")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cpu", help="cpu, cuda or opencl")
    parser.add_argument("--width", type=int, default=8, help="of the crystal, in unit cells of four atoms")
    parser.add_argument("--temperature", type=float, default=3.0, help="at the start")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--picture", default="molecular_dynamics.png", help="where to save the plot")
    args = parser.parse_args()
    if args.width < 5 or args.steps < 1 or not 0 <= args.temperature <= 20:
        parser.error("three cells of the list need a width of 5. Give a temperature from 0 to 20, and at least a step.")
    try:
        backend = ka.backend(args.backend)
    except ka.BackendError as problem:
        sys.exit(str(problem))
    fluid = Fluid(backend, args.width, args.temperature)
    energies = np.array([fluid.step().numpy() for _ in range(args.steps)])
    total, potential_range = np.ptp(energies.sum(1)), np.ptp(energies[:, 0])
    print(f"On {backend.name} the potential energy moves by {potential_range:.1e}, and the total by {total:.1e}")
    draw(fluid.x.numpy(), fluid.cells.side, energies, args.picture)
    print(f"Saved {args.picture}")


if __name__ == "__main__":
    main()

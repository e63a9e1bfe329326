"""Recover the heat flux through the sea surface from the temperatures that it leaves behind.

A patch of cold wind cools a stratified ocean, and the cold water sinks in a turning plume. The model is a
nonhydrostatic Boussinesq ocean in the manner of Oceananigans: finite volumes on a staggered grid, periodic sideways and
closed above and below, with three Runge-Kutta stages a step and a pressure solve in each. Arrays are (z, y, x), and
units are SI.

A run with the true flux makes the observations. L-BFGS then starts from no flux at all, and each of its steps takes one
gradient through the whole run, which `ad.checkpointed` keeps in little memory and `ka.jit` compiles.
"""

import argparse
import sys
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from tqdm import tqdm

import ka
from ka import ad
from ka import array as xp

AXES = Z, Y, X = 0, 1, 2
EXTENT = 64.0, 128.0, 128.0  # m
DIFFUSIVITY = 0.02  # m²/s, of heat and momentum, for the eddies that the grid cannot hold
BUOYANCY = 9.81 * 2e-4  # m/s² for each kelvin
CORIOLIS = 1e-4  # 1/s
HEAT_CAPACITY = 4.1e6  # J/(m³ K)
STRATIFICATION = 0.001  # K/m
RUNGE_KUTTA = (8 / 15, 0.0), (5 / 12, -17 / 60), (3 / 4, -5 / 12)  # weights of this stage's tendency, and of the last's


class Grid:
    def __init__(self, backend, shape):
        self.backend, self.shape = backend, shape
        self.spacing = tuple(length / n for length, n in zip(EXTENT, shape))

    def centres(self):
        """The z, y and x of the cells, shaped to broadcast. The origin is in the middle of the surface."""
        z, y, x = np.ix_(*((np.arange(n) + 0.5) * d for n, d in zip(self.shape, self.spacing)))
        return z - EXTENT[Z], y - EXTENT[Y] / 2, x - EXTENT[X] / 2


def shifted(cell, axis, by):
    return tuple(n + by if a == axis else n for a, n in enumerate(cell))


# Boundary conditions. Each fills one cell of the halo, from the cell inside it.


class NoFlux:
    """Insulating for heat, and slippery for momentum."""

    def fill(self, field, halo, inside):
        field[halo] = field[inside]


@dataclass
class OutwardFlux:
    """Sets the slope across the boundary so that diffusion carries this flux out."""

    flux: ka.Array  # (y, x)

    def fill(self, field, halo, inside):
        field[halo] = field[inside] - self.flux[halo[Y], halo[X]] * field.grid.spacing[Z] / DIFFUSIVITY


class Impenetrable:
    """For a field on the cells' lower faces, where the wall is the face of the upper cell."""

    def fill(self, field, halo, inside):
        field[max(halo[Z], inside[Z]), halo[Y], halo[X]] = 0.0


# Fields. Kernels index them from -1, as there is one cell of halo on every side.


class Field:
    """Values at the centres of the cells."""

    face = None  # the axis along which the values are on each cell's lower face instead

    def __init__(self, grid, bottom=None, top=None):
        self.grid, self.bottom, self.top = grid, bottom or NoFlux(), top or NoFlux()
        self.data = grid.backend.zeros([n + 2 for n in grid.shape])

    @property
    def interior(self):
        return self.data[1:-1, 1:-1, 1:-1]

    def __getitem__(self, cell):
        return self.data[cell[Z] + 1, cell[Y] + 1, cell[X] + 1]

    def __setitem__(self, cell, value):
        self.data[cell[Z] + 1, cell[Y] + 1, cell[X] + 1] = value

    def mean(self, cell, axis):
        """Half a cell back along the axis."""
        return (self[cell] + self[shifted(cell, axis, -1)]) / 2

    def slope(self, cell, axis):
        """Half a cell back along the axis."""
        return (self[cell] - self[shifted(cell, axis, -1)]) / self.grid.spacing[axis]

    @ka.kernel
    def fill_bottom_and_top(self):
        j, i = ka.global_id()
        levels = self.grid.shape[Z]
        self.bottom.fill(self, (-1, j, i), (0, j, i))
        self.top.fill(self, (levels, j, i), (levels - 1, j, i))

    def fill_halos(self):
        self.fill_bottom_and_top(ndrange=self.grid.shape[1:])
        data = self.data
        data[:, 0], data[:, -1] = data[:, -2], data[:, 1]
        data[:, :, 0], data[:, :, -1] = data[:, :, -2], data[:, :, 1]


class ZFaceField(Field):
    face = Z


class YFaceField(Field):
    face = Y


class XFaceField(Field):
    face = X


# The pressure. A solver returns the field whose Laplacian is its argument.


class FourierSolver:
    """Waves along x and y, times cosines along z, are the eigenvectors of the Laplacian on this grid."""

    def __init__(self, grid):
        nz, ny, nx = grid.shape
        angles = np.ix_(np.arange(nz) / (2 * nz), np.arange(ny) / ny, np.arange(nx // 2 + 1) / nx)
        eigenvalues = -sum((2 * np.sin(np.pi * angle) / d) ** 2 for angle, d in zip(angles, grid.spacing))
        eigenvalues[0, 0, 0] = np.inf  # the mean pressure is free
        self.grid, self.inverse = grid, grid.backend.asarray(1 / eigenvalues, copy=True)

    def __call__(self, source):
        spectrum = xp.fft.rfft2(xp.fft.dct(source, axis=Z))
        return xp.fft.idct(xp.fft.irfft2(spectrum * self.inverse, s=self.grid.shape[1:]), axis=Z)


class ConjugateGradientSolver:
    """Slower, but it needs only the operator, and so would serve a stretched grid or a sea floor too."""

    def __init__(self, grid):
        self.grid = grid

    def minus_laplacian(self, values):
        field, result = Field(self.grid), xp.empty_like(values)
        field.interior[...] = values
        field.fill_halos()
        compute_laplacian(result, field, ndrange=self.grid.shape)
        return -result

    def __call__(self, source):
        values = ad.linear_solve(self.minus_laplacian, xp.mean(source) - source, symmetric=True, tolerance=1e-12)
        return values - xp.mean(values)


SOLVERS = {"fft": FourierSolver, "cg": ConjugateGradientSolver}


@ka.kernel
def compute_laplacian(out, field):
    cell = ka.global_id()
    out[cell] = sum((field.slope(shifted(cell, a, 1), a) - field.slope(cell, a)) / field.grid.spacing[a] for a in AXES)


@ka.kernel
def compute_divergence(out, velocity):
    cell = ka.global_id()
    out[cell] = sum(velocity[axis].slope(shifted(cell, axis, 1), axis) for axis in AXES)


@ka.kernel
def subtract_gradient(velocity, pressure):
    cell = ka.global_id()
    for axis in AXES:
        velocity[axis][cell] -= pressure.slope(cell, axis)


@ka.kernel
def advance(field, tendency, last_tendency, weight, last_weight):
    cell = ka.global_id()
    field[cell] += weight * tendency[cell] + last_weight * last_tendency[cell]


class Ocean:
    """At rest and evenly stratified, until the surface loses `heat_flux`, in W/m²."""

    def __init__(self, grid, solver, heat_flux):
        self.grid, self.solver = grid, solver
        self.velocity = ZFaceField(grid, Impenetrable(), Impenetrable()), YFaceField(grid), XFaceField(grid)
        self.temperature = Field(grid, top=OutwardFlux(heat_flux / HEAT_CAPACITY))  # an anomaly, in K
        self.temperature.interior[...] = STRATIFICATION * grid.centres()[Z]
        self.temperature.fill_halos()

    def flux(self, field, cell, axis):
        """By advection and diffusion, half a cell back along the axis."""
        carrier = self.velocity[axis]
        speed = carrier[cell] if field.face is None else carrier.mean(cell, field.face)
        return speed * field.mean(cell, axis) - DIFFUSIVITY * field.slope(cell, axis)

    def force(self, field, cell):
        _, v, u = self.velocity
        if field.face == Z:
            return BUOYANCY * self.temperature.mean(cell, Z)
        if field.face == Y:
            return -CORIOLIS * (u.mean(cell, Y) + u.mean(shifted(cell, X, 1), Y)) / 2
        if field.face == X:
            return CORIOLIS * (v.mean(cell, X) + v.mean(shifted(cell, Y, 1), X)) / 2
        return 0.0

    @ka.kernel
    def compute_tendency(self, out, field):
        cell = ka.global_id()
        outflow = sum(
            (self.flux(field, shifted(cell, axis, 1), axis) - self.flux(field, cell, axis)) / self.grid.spacing[axis]
            for axis in AXES
        )
        out[cell] = self.force(field, cell) - outflow

    def divergence(self):
        out = self.grid.backend.empty(self.grid.shape)
        compute_divergence(out, self.velocity, ndrange=self.grid.shape)
        return out

    def project(self):
        """Take the divergence out of the velocity, as the pressure does."""
        pressure = Field(self.grid)
        pressure.interior[...] = self.solver(self.divergence())
        pressure.fill_halos()
        subtract_gradient(self.velocity, pressure, ndrange=self.grid.shape)
        for component in self.velocity:
            component.fill_halos()

    def step(self, dt):
        fields, shape, last_tendencies = (*self.velocity, self.temperature), self.grid.shape, None
        for weight, last_weight in RUNGE_KUTTA:
            tendencies = [self.grid.backend.empty(shape) for _ in fields]
            for field, tendency in zip(fields, tendencies):
                self.compute_tendency(tendency, field, ndrange=shape)
            for field, tendency, last in zip(fields, tendencies, last_tendencies or tendencies):
                advance(field, tendency, last, weight * dt, last_weight * dt, ndrange=shape)
                field.fill_halos()
            self.project()
            last_tendencies = tendencies


def true_heat_flux(grid):
    """A patch of strong cooling, beside a band of weak sunshine."""
    _, (y,), (x,) = grid.centres()
    band = x - 35 - 8 * np.sin(2 * np.pi * y / EXTENT[Y])
    return 800 * np.exp(-((x + 15) ** 2 + y**2) / 22**2) - 200 * np.exp(-(band**2) / 10**2)


class Experiment:
    def __init__(self, backend, shape, steps, solver="fft"):
        self.grid, self.steps = Grid(backend, shape), steps
        self.solver, self.dt = SOLVERS[solver](self.grid), min(10 * min(self.grid.spacing), 60.0)
        self.truth = self.run(backend.asarray(true_heat_flux(self.grid)))
        self.observed = self.truth.temperature.interior

    def run(self, heat_flux):
        ocean = Ocean(self.grid, self.solver, heat_flux)
        return ad.checkpointed(lambda ocean, _: ocean.step(self.dt), ocean, self.steps)

    def misfit(self, heat_flux):
        """The error in each cell's heat, as the flux that would explain it, in (W/m²)²."""
        error = self.run(heat_flux).temperature.interior - self.observed
        return xp.sum(error**2) * (HEAT_CAPACITY * self.grid.spacing[Z] / (self.steps * self.dt)) ** 2

    def invert(self, iterations):
        differentiated, shape = ka.jit(ad.value_and_grad(self.misfit)), self.grid.shape[1:]

        def misfit_and_gradient(heat_flux):
            misfit, gradient = differentiated(self.grid.backend.asarray(heat_flux.reshape(shape)))
            return float(misfit), gradient.numpy().ravel()

        with tqdm(total=iterations, desc="L-BFGS", unit="iteration") as bar:

            def report(intermediate_result):
                bar.set_postfix(misfit=f"{intermediate_result.fun:.2e}", refresh=False)
                bar.update()

            start, options = np.zeros(shape).ravel(), {"maxiter": iterations}
            found = minimize(misfit_and_gradient, start, jac=True, method="L-BFGS-B", callback=report, options=options)
            bar.total = bar.n
        return found.x.reshape(shape)


def draw(experiment, recovered, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 7), layout="constrained")
    (left, right), (section, errors) = figure.subplots(2, 2)
    z, y, x = (each.ravel() for each in experiment.grid.centres())
    truth, middle = true_heat_flux(experiment.grid), len(y) // 2
    for axes, title, flux, limit in (
        (left, "True heat loss", truth, truth.max()),
        (right, "Recovered heat loss", recovered, truth.max()),
        (errors, "Recovered minus true", recovered - truth, np.abs(recovered - truth).max()),
    ):
        figure.colorbar(axes.pcolormesh(x, y, flux, cmap="RdBu", vmin=-limit, vmax=limit), label="W/m²")
        axes.set(title=title, xlabel="x (m)", ylabel="y (m)")
    w, _, u = (component.interior.numpy()[:, middle] for component in experiment.truth.velocity)
    figure.colorbar(section.contourf(x, z, experiment.observed.numpy()[:, middle], 24, cmap="inferno"), label="K")
    section.quiver(x, z, u, w, color="white")
    minutes = experiment.steps * experiment.dt / 60
    section.set(title=f"Temperature and flow after {minutes:.0f} minutes", xlabel="x (m)", ylabel="z (m)")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cpu", help="cpu, cuda or opencl")
    parser.add_argument("--solver", default="fft", choices=SOLVERS, help="for the pressure")
    parser.add_argument("--levels", type=int, default=16, help="cells in z")
    parser.add_argument("--width", type=int, default=32, help="cells in x and in y")
    parser.add_argument("--steps", type=int, default=30, help="before the observation")
    parser.add_argument("--iterations", type=int, default=40, help="of L-BFGS, at most")
    parser.add_argument("--picture", default="convection.png", help="where to save the plot")
    args = parser.parse_args()
    if min(args.levels - 1, args.width - 1, args.steps, args.iterations) < 1:
        parser.error("there must be at least two cells each way, and one step and iteration.")
    try:
        backend = ka.backend(args.backend)
    except ka.BackendError as problem:
        sys.exit(str(problem))
    experiment = Experiment(backend, (args.levels, args.width, args.width), args.steps, args.solver)
    truth, recovered = true_heat_flux(experiment.grid), experiment.invert(args.iterations)
    before, after = np.abs(truth).max(), np.abs(recovered - truth).max()
    print(f"Largest error in W/m² on {backend.name}: {before:.1e} at the start, {after:.1e} in the result")
    draw(experiment, recovered, args.picture)
    print(f"Saved {args.picture}")


if __name__ == "__main__":
    main()

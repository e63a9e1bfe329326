"""Recover the vertical profile of diffusivity from later observations of a tracer, with SciPy's L-BFGS.

The model is that of tracer.py, but its diffusivity varies with depth. A run with the true profile makes the
observations. Each step of the optimiser takes one gradient of the misfit, whatever the number of levels, and
`ka.jit` compiles that whole gradient.
"""

import argparse
import math
import sys

import numpy as np
from scipy.optimize import minimize
from tqdm import tqdm
from tracer import Flow, Grid, Relaxation, X, Y, outflow, set_flow, upward_flux

import ka
from ka import ad

KAPPA_RANGE = 0.02, 2.0
OBSERVATIONS = 3
NO_FLUX = Relaxation(0.0)


@ka.kernel
def release_layers(c, grid):
    """A patch with gradients at every depth: where there is none, the diffusivity leaves no trace."""
    z, y, x = grid.centre(*ka.global_id())
    c[ka.global_id()] = math.exp(-(x**2 + y**2) / 2) * (1 + math.cos(3 * math.pi * z + 2 * x))


@ka.kernel
def step(after, c, kappa, flow, grid, dt):
    """`kappa[k]` is on the lower face of level k."""
    cell = k, j, i = ka.global_id()
    advection = outflow(c, flow.u, grid, cell, X) / grid.dx + outflow(c, flow.v, grid, cell, Y) / grid.dy
    above = upward_flux(c, kappa[k + 1], NO_FLUX, grid, k + 1, j, i)
    below = upward_flux(c, kappa[k], NO_FLUX, grid, k, j, i)
    after[cell] = c[cell] - dt * (advection + (above - below) / grid.dz)


def true_profile(z):
    """A mixed layer above a quiet interior, and some mixing near the bottom."""
    return 0.1 + 0.45 * (1 + np.tanh((z - 0.2) / 0.08)) + 0.3 * np.exp(-(((z + 0.5) / 0.15) ** 2))


class Experiment:
    def __init__(self, backend, levels, width, steps):
        self.backend, self.grid, self.steps = backend, Grid.of((levels, width, width)), steps
        self.faces = -0.5 + self.grid.dz * np.arange(1, levels)  # those between levels
        self.dt = min(0.4 * self.grid.dz**2 / KAPPA_RANGE[1], 0.02 * self.grid.dx)
        self.flow = Flow(backend.zeros(self.grid.shape), backend.zeros(self.grid.shape))
        set_flow(self.flow, self.grid, ndrange=self.grid.shape)
        self.observed = list(self.observe(backend.asarray(true_profile(self.faces))))

    def observe(self, profile):
        """The tracer at each time of observation."""
        kappa = self.backend.zeros(len(profile) + 2)
        kappa[1:-1] = profile
        c, after = self.backend.zeros(self.grid.shape), self.backend.zeros(self.grid.shape)
        release_layers(c, self.grid, ndrange=self.grid.shape)
        for _ in range(OBSERVATIONS):
            for _ in range(self.steps):
                step(after, c, kappa, self.flow, self.grid, self.dt, ndrange=self.grid.shape)
                c, after = after, c
            yield c.copy()

    def misfit(self, log_profile):
        """The unknowns are logarithms, which keeps the diffusivity positive and the problem well scaled."""
        pairs = zip(self.observe(ka.array.exp(log_profile)), self.observed)
        return sum(ka.array.sum((c - observed) ** 2) for c, observed in pairs)

    def invert(self, start, iterations):
        differentiated = ka.jit(ad.value_and_grad(self.misfit))

        def misfit_and_gradient(log_profile):
            misfit, gradient = differentiated(self.backend.asarray(log_profile))
            return float(misfit), gradient.numpy()

        with tqdm(total=iterations, desc="L-BFGS", unit="iteration") as bar:

            def advance(intermediate_result):
                bar.set_postfix(misfit=f"{intermediate_result.fun:.2e}", refresh=False)
                bar.update()

            found = minimize(
                misfit_and_gradient,
                np.log(start),
                jac=True,
                method="L-BFGS-B",
                bounds=[np.log(KAPPA_RANGE)] * len(start),  # so that the time step stays stable
                callback=advance,
                options={"maxiter": iterations, "ftol": 1e-14, "gtol": 1e-8},
            )
            bar.total = bar.n
        return np.exp(found.x)


def draw(faces, start, result, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5, 5), layout="constrained")
    axes, z = figure.subplots(), np.linspace(-0.5, 0.5, 200)
    axes.plot(true_profile(z), z, "k", label="truth")
    axes.plot(start, faces, "--", color="grey", label="start")
    axes.plot(result, faces, "o", color="tab:red", label="result")
    axes.set(xlabel="diffusivity", ylabel="z", xlim=0, title="Diffusivity from tracer observations")
    axes.legend()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cpu", help="cpu, cuda or opencl")
    parser.add_argument("--levels", type=int, default=16, help="cells in z")
    parser.add_argument("--width", type=int, default=32, help="cells in x and in y")
    parser.add_argument("--steps", type=int, default=10, help="between observations")
    parser.add_argument("--iterations", type=int, default=60, help="of L-BFGS, at most")
    parser.add_argument("--picture", default="diffusivity.png", help="where to save the plot")
    args = parser.parse_args()
    if min(args.levels - 1, args.width, args.steps, args.iterations) < 1:
        parser.error("there must be at least two levels, and one of everything else.")
    try:
        backend = ka.backend(args.backend)
    except ka.BackendError as problem:
        sys.exit(str(problem))
    experiment = Experiment(backend, args.levels, args.width, args.steps)
    truth, start = true_profile(experiment.faces), np.full(args.levels - 1, 0.4)
    result = experiment.invert(start, args.iterations)
    before, after = (np.abs(profile / truth - 1).max() for profile in (start, result))
    print(f"Largest relative error on {backend.name}: {before:.1e} at the start, {after:.1e} in the result")
    draw(experiment.faces, start, result, args.picture)
    print(f"Saved {args.picture}")


if __name__ == "__main__":
    main()

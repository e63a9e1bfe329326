"""Throw an elastic ring so that it bounces and ends on a target, by differentiating the whole simulation.

The ring is a cloud of material points, which carry their deformation and exchange momentum through a grid (MLS-MPM).
The stress is the gradient of an energy, which the kernel takes itself. Lengths are in cells of the grid.
"""

import argparse
import sys
from itertools import product

import numpy as np
from scipy.optimize import minimize

import ka
from ka import ad
from ka import array as xp

NODES = 64, 40
DT, GRAVITY, FLOOR = 0.1, -0.02, 3
MU, LAMBDA = 4.0, 4.0
PARTICLE = np.dtype([("x", "f8", 2), ("v", "f8", 2), ("C", "f8", (2, 2)), ("F", "f8", (2, 2))])


def energy(F):
    """Of a fixed corotated solid. The singular values start equal, so an SVD's derivative would not exist."""
    R, _ = ka.polar(F)
    return MU * np.sum((F - R) ** 2) + LAMBDA / 2 * (np.linalg.det(F) - 1) ** 2


def stencil(x):
    """Each node near a point, with its weight and its offset. The grid wraps round."""
    base = np.floor(x - 0.5)
    f = x - base
    w = 0.5 * (1.5 - f) ** 2, 0.75 - (f - 1) ** 2, 0.5 * (f - 0.5) ** 2
    for i, j in product(range(3), repeat=2):
        yield ((int(base[0]) + i) % NODES[0], (int(base[1]) + j) % NODES[1]), w[i][0] * w[j][1], (i, j) - f


@ka.kernel
def to_grid(momentum, mass, particles):
    p = particles[ka.global_id()]
    affine = p["C"] - 4 * DT * ad.grad(energy)(p["F"]) @ p["F"].T
    for node, weight, offset in stencil(p["x"]):
        momentum[node] += weight * (p["v"] + affine @ offset)
        mass[node] += weight


@ka.kernel
def on_grid(velocity, momentum, mass):
    node = ka.global_id()
    v = momentum[node] / max(mass[node], 1e-12) + (0, DT * GRAVITY)
    if node[1] <= FLOOR:
        v[1] = max(v[1], 0)
    velocity[node] = v


@ka.kernel
def to_particles(particles, velocity):
    p = particles[ka.global_id()]
    v, C = np.zeros(2), np.zeros((2, 2))
    for node, weight, offset in stencil(p["x"]):
        v += weight * velocity[node]
        C += 4 * weight * np.outer(velocity[node], offset)
    p["v"], p["C"] = v, C
    p["x"] += DT * v
    p["F"] += DT * C @ p["F"]


def step(particles, _):
    backend = particles.backend
    momentum, mass, velocity = backend.zeros((*NODES, 2)), backend.zeros(NODES), backend.empty((*NODES, 2))
    to_grid(momentum, mass, particles, ndrange=len(particles))
    on_grid(velocity, momentum, mass, ndrange=NODES)
    to_particles(particles, velocity, ndrange=len(particles))


def ring(radius):
    """At rest, a little above the floor, with four particles a cell."""
    points = np.mgrid[-radius : radius + 0.1 : 0.5, -radius : radius + 0.1 : 0.5].reshape(2, -1).T
    points = points[abs(np.linalg.norm(points, axis=1) - 0.7 * radius) <= 0.3 * radius]
    particles = np.zeros(len(points), PARTICLE)
    particles["x"], particles["F"] = points + np.array([2 * radius, FLOOR + 1.5 * radius]), np.eye(2)
    return particles


def thrown(velocity, resting):
    particles = resting.copy()
    particles["v"][...] = velocity
    return particles


def miss(velocity, resting, target, steps):
    """The squared distance from the centre of mass to the target, after that many steps."""
    particles = ad.checkpointed(step, thrown(velocity, resting), steps)
    return xp.sum((xp.mean(particles["x"], axis=0) - target) ** 2)


def aim(guess, resting, target, steps):
    backend, differentiated = resting.backend, ka.jit(ad.value_and_grad(miss))

    def miss_and_gradient(velocity):
        value, gradient = differentiated(backend.asarray(velocity), resting, backend.asarray(target), steps)
        return float(value), gradient.numpy()

    bounds = [(-1.5, 1.5)] * 2  # so that the time step stays stable
    options = {"maxiter": 30, "ftol": 1e-9}
    return minimize(miss_and_gradient, guess, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x


def flight(velocity, resting, steps):
    """The particles' positions at each step."""
    particles, frames = thrown(resting.backend.asarray(velocity), resting), []
    for n in range(steps + 1):
        frames.append(particles["x"].numpy().copy())
        step(particles, n)
    return np.array(frames)


def draw(first, best, target, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.axhspan(0, FLOOR, color="0.85")
    axes.plot(*first.mean(1).T, "--", color="grey", label="first guess")
    axes.plot(*best.mean(1).T, color="tab:blue", label="optimised")
    for n, frame in enumerate(np.linspace(0, len(best) - 1, 5).astype(int)):
        axes.scatter(*best[frame].T, s=5, color="tab:blue", alpha=(n + 1) / 5, linewidths=0)
    axes.plot(*target, "x", color="tab:red", markersize=12, markeredgewidth=3, label="target")
    axes.set(aspect="equal", xlim=(0, NODES[0]), ylim=(0, 30), title="An elastic ring, thrown at a target")
    axes.legend(loc="upper left")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cpu", help="cpu, cuda or opencl")
    parser.add_argument("--radius", type=float, default=4.0, help="of the ring, in cells")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--target", type=float, nargs=2, default=(52.0, 14.0), metavar=("X", "Y"))
    parser.add_argument("--picture", default="elastic_body.png", help="where to save the plot")
    args = parser.parse_args()
    if not (1 <= args.radius <= 10 and args.steps >= 1):
        parser.error("the radius must be from 1 to 10, and there must be a step.")
    try:
        backend = ka.backend(args.backend)
    except ka.BackendError as problem:
        sys.exit(str(problem))
    resting, target, guess = backend.asarray(ring(args.radius)), np.array(args.target), np.array([0.5, -0.6])
    velocity = aim(guess, resting, target, args.steps)
    first, best = (flight(v, resting, args.steps) for v in (guess, velocity))
    before, after = (np.linalg.norm(frames[-1].mean(0) - target) for frames in (first, best))
    print(f"Distance from the target on {backend.name}: {before:.1e} at first, {after:.1e} when thrown at {velocity}")
    draw(first, best, target, args.picture)
    print(f"Saved {args.picture}")


if __name__ == "__main__":
    main()

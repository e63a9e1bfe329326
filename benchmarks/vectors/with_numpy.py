"""The step on whole arrays in float64, and its derivative along a direction by differences."""

from itertools import product

import numpy as np

from benchmarks.vectors import DT, GRAVITY, LAMBDA, MARGIN, MU


def step(state, width):
    x, v, C, F = state
    F = (np.eye(3) + DT * C) @ F
    U, _, Vh = np.linalg.svd(F)
    J = np.linalg.det(F)[:, None, None]
    affine = C - 4 * DT * (2 * MU * (F - U @ Vh) @ F.mT + LAMBDA * J * (J - 1) * np.eye(3))
    side, base = width + 2 * MARGIN, np.floor(x - 0.5).astype(int)
    stencil = []
    for shift in product(range(3), repeat=3):
        offset = base + shift - x
        weight = np.prod(np.where(np.equal(shift, 1), 0.75 - offset**2, 0.5 * (1.5 - abs(offset)) ** 2), axis=1)
        stencil.append((np.ravel_multi_index((base + shift).T, (side,) * 3), weight, offset))
    grid = np.zeros((4, side**3))
    for node, weight, offset in stencil:
        shares = *(v + np.einsum("pab,pb->pa", affine, offset)).T, 1
        grid += [np.bincount(node, weight * share, side**3) for share in shares]
    velocity = (grid[:3] / np.where(grid[3] > 0, grid[3], 1)).T + (0, 0, DT * GRAVITY)
    v = sum(weight[:, None] * velocity[node] for node, weight, _ in stencil)
    C = sum(4 * (weight[:, None] * velocity[node])[:, :, None] * offset[:, None] for node, weight, offset in stencil)
    return x + DT * v, v, C, F


def errors(state, weights, width, after, gradient):
    """The worst relative errors of a step's result, and of the gradient of its weighted sum."""
    rng, h = np.random.default_rng(1), 1e-6
    direction = [rng.standard_normal(array.shape) for array in state]
    ahead, behind = (step([a + sign * h * d for a, d in zip(state, direction)], width) for sign in (1, -1))
    value = max(abs(got - (a + b) / 2).max() / abs(a).max() for got, a, b in zip(after, ahead, behind))
    slope = sum(np.vdot(w, a - b) for w, a, b in zip(weights, ahead, behind)) / (2 * h)
    size = np.sqrt(sum(np.sum(np.square(g, dtype=float)) for g in gradient))  # what a random direction gives
    return float(value), float(abs(sum(map(np.vdot, direction, gradient)) - slope) / size)

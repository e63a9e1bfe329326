"""The step as NumPy code for one particle."""

from itertools import product

import numpy as np

import ka
from benchmarks.vectors import DT, GRAVITY, LAMBDA, MARGIN, MU
from ka import ad


def stencil(x):
    """Each node near a particle, with its weight and its offset."""
    base = (x - 0.5).astype(np.int32)
    f = x - base.astype(x.dtype)
    w = 0.5 * (1.5 - f) ** 2, 0.75 - (f - 1) ** 2, 0.5 * (f - 0.5) ** 2
    for i, j, k in product(range(3), repeat=3):
        yield (base[0] + i, base[1] + j, base[2] + k), w[i][0] * w[j][1] * w[k][2], np.array((i, j, k), x.dtype) - f


@ka.kernel
def to_grid(grid, new_F, x, v, C, F):
    p, one = ka.global_id(), np.eye(3, dtype=F.dtype)
    new_F[p] = G = (one + DT * C[p]) @ F[p]
    R, J = ka.polar(G)[0], np.linalg.det(G)
    affine, velocity = C[p] - 4 * DT * (2 * MU * (G - R) @ G.T + LAMBDA * J * (J - 1) * one), v[p].copy()
    for node, weight, offset in stencil(x[p]):
        grid[node][:3] += weight * (velocity + affine @ offset)
        grid[node][3] += weight


@ka.kernel
def on_grid(velocity, grid):
    node = ka.global_id()
    mass = grid[node][3]
    velocity[node] = grid[node][:3] / (mass if mass > 0 else 1) + np.array((0, 0, DT * GRAVITY), grid.dtype)


@ka.kernel
def to_particles(new_x, new_v, new_C, x, velocity):
    p, v, C = ka.global_id(), np.zeros(3, x.dtype), np.zeros((3, 3), x.dtype)
    for node, weight, offset in stencil(x[p]):
        share = weight * velocity[node]
        v += share
        C += np.outer(share, offset)
    new_x[p], new_v[p], new_C[p] = x[p] + DT * v, v, 4 * C


class Model:
    version = f"ka {ka.__version__}"

    def __init__(self, state, weights, width, gpu):
        self.backend, self.nodes = ka.backend("cuda" if gpu else "cpu"), (width + 2 * MARGIN,) * 3
        self.state, self.weights = ([self.backend.asarray(a, copy=True) for a in own] for own in (state, weights))
        self.wait = self.backend.synchronize

    def _advance(self, x, v, C, F):
        new = [self.backend.empty(a.shape, a.dtype) for a in (x, v, C, F)]
        grid, velocity = self.backend.zeros((*self.nodes, 4), x.dtype), self.backend.empty((*self.nodes, 3), x.dtype)
        to_grid(grid, new[3], x, v, C, F, ndrange=len(x))
        on_grid(velocity, grid, ndrange=self.nodes)
        to_particles(*new[:3], x, velocity, ndrange=len(x))
        return new

    def step(self):
        return self._advance(*self.state)

    def gradient(self):
        return ad.vjp(self._advance, *self.state)[1](self.weights)

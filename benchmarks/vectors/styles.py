"""Kernels in NumPy's style against the same ones in scalars."""

from __future__ import annotations

from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np

import ka

SAMPLES = 40
AXES = (0, 1, 2)


@ka.kernel
def drift(out: Any, x: Any, v: Any, dt: float) -> None:
    i = ka.global_id()
    out[i] = x[i] + dt * v[i]


@ka.kernel
def drift_in_scalars(out: Any, x: Any, v: Any, dt: float) -> None:
    i = ka.global_id()
    for a in AXES:
        out[i, a] = x[i, a] + dt * v[i, a]


@ka.kernel
def gravity(out: Any, x: Any) -> None:
    i, total = ka.global_id(), np.zeros(3, x.dtype)
    for j in range(len(x)):
        r = x[j] - x[i]
        square = r @ r + 0.1
        total += r / (square * np.sqrt(square))
    out[i] = total


@ka.kernel
def gravity_in_scalars(out: Any, x: Any) -> None:
    i = ka.global_id()
    a = b = c = np.float32(0)
    for j in range(len(x)):
        p, q, r = x[j, 0] - x[i, 0], x[j, 1] - x[i, 1], x[j, 2] - x[i, 2]
        square = p * p + q * q + r * r + 0.1
        cube = square * np.sqrt(square)
        a, b, c = a + p / cube, b + q / cube, c + r / cube
    out[i, 0], out[i, 1], out[i, 2] = a, b, c


@ka.kernel
def power(out: Any, A: Any, count: int) -> None:
    i, F = ka.global_id(), np.eye(3, dtype=A.dtype)
    for _ in range(count):
        F = A[i] @ F
    out[i] = F


@ka.kernel
def power_in_scalars(out: Any, A: Any, count: int) -> None:
    i, F = ka.global_id(), [[np.float32(a == b) for b in AXES] for a in AXES]
    for _ in range(count):
        F = [[A[i, a, 0] * F[0][b] + A[i, a, 1] * F[1][b] + A[i, a, 2] * F[2][b] for b in AXES] for a in AXES]
    for a in AXES:
        for b in AXES:
            out[i, a, b] = F[a][b]


@ka.kernel
def gather(out: Any, x: Any, grid: Any) -> None:
    """The affine velocity field of a material point."""
    p, C = ka.global_id(), np.zeros((3, 3), x.dtype)
    base = (x[p] - 0.5).astype(np.int32)
    f = x[p] - base.astype(x.dtype)
    w = np.stack([0.5 * (1.5 - f) ** 2, 0.75 - (f - 1) ** 2, 0.5 * (f - 0.5) ** 2])
    for i in range(3):
        for j in range(3):
            for k in range(3):
                velocity = grid[base[0] + i, base[1] + j, base[2] + k]
                C += w[i, 0] * w[j, 1] * w[k, 2] * np.outer(velocity, np.array([i, j, k], x.dtype) - f)
    out[p] = C


@ka.kernel
def gather_in_scalars(out: Any, x: Any, grid: Any) -> None:
    p, C = ka.global_id(), [[np.float32(0) for _ in AXES] for _ in AXES]
    base = [np.int32(x[p, a] - 0.5) for a in AXES]
    f = [x[p, a] - np.float32(base[a]) for a in AXES]
    w = [(0.5 * (1.5 - s) ** 2, 0.75 - (s - 1) ** 2, 0.5 * (s - 0.5) ** 2) for s in f]
    for i in AXES:
        for j in AXES:
            for k in AXES:
                weight, offset = w[0][i] * w[1][j] * w[2][k], (i - f[0], j - f[1], k - f[2])
                for a in AXES:
                    velocity = grid[base[0] + i, base[1] + j, base[2] + k, a]
                    for b in AXES:
                        C[a][b] += weight * (velocity * offset[b])
    for a in AXES:
        for b in AXES:
            out[p, a, b] = C[a][b]


def compare(
    backend: ka.Backend, kernels: tuple[ka.Kernel, ka.Kernel], shape: tuple[int, ...], *inputs: Any
) -> tuple[str, float, float]:
    """The best time of each, which are taken in turns. The debug backend has NumPy run the first and last items."""
    given, outputs = ka.adapt(backend, inputs), [backend.zeros(shape, np.float32) for _ in kernels]
    best = [np.inf, np.inf]
    for _ in range(SAMPLES):
        for n, (kernel, out) in enumerate(zip(kernels, outputs)):
            began = perf_counter()
            kernel(out, *given, ndrange=shape[0])
            backend.synchronize()
            best[n] = min(best[n], perf_counter() - began)
    found, in_scalars = (out.numpy() for out in outputs)
    np.testing.assert_allclose(found, in_scalars, atol=1e-4 * abs(found).max())
    expected, ends = np.zeros(shape, np.float32), range(0, shape[0], shape[0] - 1)
    kernels[0](expected, *inputs, ndrange=ends, backend="debug")
    np.testing.assert_allclose(found[ends], expected[ends], atol=1e-4 * abs(found).max())
    return kernels[0].__name__, best[0], best[1]


def times(name: str) -> Iterator[tuple[str, float, float]]:
    backend, rng = ka.backend(name), np.random.default_rng(0)
    items, bodies = (50_000, 1024) if backend.device.is_host else (4_000_000, 8192)
    x, A, grid = (rng.random(shape, np.float32) for shape in ((items, 3), (items, 3, 3), (32, 32, 32, 3)))
    yield compare(backend, (drift, drift_in_scalars), x.shape, x, x[::-1].copy(), 0.1)
    yield compare(backend, (gravity, gravity_in_scalars), (bodies, 3), x[:bodies])
    yield compare(backend, (power, power_in_scalars), A.shape, A, 8)
    yield compare(backend, (gather, gather_in_scalars), A.shape, 2 + 26 * x, grid)

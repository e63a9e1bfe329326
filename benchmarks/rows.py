"""Short rows and records on one core, beside Numba: `NUMBA_NUM_THREADS=1 python -m benchmarks.rows`."""

from __future__ import annotations

import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numba
import numpy as np

import ka

ITEMS = 4096  # which stay in the cache, so that instructions decide the time
DT = np.float32(0.25)


def drift(i: int, x: Any, v: Any) -> None:
    for k in range(3):
        x[i, k] += DT * v[i, k]


def length(i: int, x: Any, out: Any) -> None:
    out[i] = np.sqrt(x[i, 0] * x[i, 0] + x[i, 1] * x[i, 1] + x[i, 2] * x[i, 2])


def fall(i: int, p: Any, gravity: Any) -> None:
    for k in range(3):
        p[i]["v"][k] += p[i]["m"] * gravity[k]
        p[i]["x"][k] += DT * p[i]["v"][k]


def cases() -> Iterator[tuple[str, Callable[..., None], Any, Any]]:
    rows = np.random.default_rng(0).random((ITEMS, 3), np.float32)
    yield "x[i] += dt * v[i], float32", drift, rows, rows
    yield "the same, float64", drift, rows.astype(float), rows.astype(float)
    yield "the length of each row", length, rows, np.zeros(ITEMS, np.float32)
    fields: list[Any] = [("x", "f4", 3), ("v", "f4", 3), ("m", "f4")]
    yield "records of 7 floats", fall, np.ones(ITEMS, fields), rows[0]
    yield "the same and a byte, packed", fall, np.ones(ITEMS, [*fields, ("kind", "u1")]), rows[0]


def launchers(body: Callable[..., None]) -> list[Callable[..., None]]:
    inlined = numba.njit(body, inline="always")

    @numba.njit
    def loop(a: Any, b: Any) -> None:
        for i in range(len(a)):
            inlined(i, a, b)

    return [ka.kernel(lambda a, b: body(ka.global_id(), a, b)).bind("cpu", ndrange=ITEMS), loop]


def main() -> None:
    print("| µs | ka | Numba |\n| --- | --- | --- |")
    for name, body, *given in cases():
        times, results = [], []
        for launch in launchers(body):
            arrays = [array.copy() for array in given]
            launch(*arrays)
            results.append([array[field].copy() for array in arrays for field in array.dtype.names or [...]])
            times.append(min(timeit.repeat(partial(launch, *arrays), number=50, repeat=21)) / 50)
        for found, expected in zip(*results):
            np.testing.assert_allclose(found, expected, rtol=1e-6)
        print(f"| {name} | {1e6 * times[0]:.1f} | {1e6 * times[1]:.1f} |")


if __name__ == "__main__":
    main()

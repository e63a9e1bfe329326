"""Times scatters and gradients in and out of deterministic mode. Usage: python benchmarks/deterministic.py [backend]"""

import sys
import time
from functools import partial

import numpy as np

import ka
from ka import ad


@ka.kernel
def scatter(y, keys, values):
    i = ka.global_id()
    y[keys[i]] += values[i]


@ka.kernel
def affine(y, x, weights, biases):
    i, j = ka.global_id()
    y[i, j] = np.tanh(x[i, j] * weights[j] + biases[j])


@ka.kernel
def decay(y, x, parameters):
    i = ka.global_id()
    y[i] = parameters[0] * np.exp(-parameters[1] * x[i]) + parameters[2]


def milliseconds(backend, work):
    """The best of ten."""
    times = []
    for _ in range(10):
        began = time.perf_counter()
        work()
        backend.synchronize()
        times.append(time.perf_counter() - began)
    return 1e3 * min(times)


def main(backend):
    rng, n = np.random.default_rng(0), 1 << (24 if backend.device.is_gpu else 21)
    values, cases = backend.asarray(rng.random(n, np.float32)), {}

    def shadowed(*shape):
        return ad.Duplicated(backend.ones(shape, np.float32), backend.ones(shape, np.float32))

    for cells in (256, 1 << 20):
        arrays = backend.zeros(cells, np.float32), backend.asarray(rng.integers(0, cells, n, np.int32)), values
        cases[f"scatter to {cells} cells"] = partial(scatter, *arrays, ndrange=n)
    shape = n // 1024, 1024
    arrays = shadowed(*shape), shadowed(*shape), shadowed(1024), shadowed(1024)
    cases["gradient of a layer"] = partial(ad.reverse, affine, *arrays, ndrange=shape)
    cases["gradient of three parameters"] = partial(ad.reverse, decay, shadowed(n), values, shadowed(3), ndrange=n)
    for name, work in cases.items():
        usual = milliseconds(backend, work)
        with ka.deterministic():
            ordered = milliseconds(backend, work)
        print(f"{name:30} {usual:8.2f} ms {ordered:8.2f} ms {ordered / usual:5.1f}x")


if __name__ == "__main__":
    main(ka.backend(sys.argv[1] if sys.argv[1:] else "cpu"))

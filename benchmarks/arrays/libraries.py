"""Times large products and transforms beside NumPy and SciPy or CuPy, and their jitted gradients beside JAX's."""

from __future__ import annotations

import argparse
import os
import re
import sys
import time
from importlib import import_module

import numpy as np

import ka
from benchmarks.arrays.__main__ import best_time, once
from ka import ad
from ka import array as xp

TARGETS = 1.1, 1.2  # the most that a value and a gradient may take, over the peer's
REST_SECONDS = 0.15  # for one library's threads to stop spinning before another is timed
ROWS = {  # the operation, its type, its number of operands, and their shape on a CPU and on a GPU
    "matmul float32": (lambda fft, a, b: a @ b, "f4", 2, (1024, 1024), (4096, 4096)),
    "matmul float64": (lambda fft, a, b: a @ b, "f8", 2, (1024, 1024), (4096, 4096)),
    "matmul of stacks": (lambda fft, a, b: a @ b, "f4", 2, (128, 128, 128), (4096, 128, 128)),
    "matrix times vector": (lambda fft, a: a @ a[0], "f4", 1, (3000, 3000), (16384, 16384)),
    "fft of rows": (lambda fft, a: fft.fft(a), "c16", 1, (1000, 1000), (8192, 4096)),
    "rfftn": (lambda fft, a: fft.rfftn(a), "f8", 1, (128, 128, 128), (384, 384, 384)),
    "irfft": (lambda fft, a: fft.irfft(a), "c8", 1, (2048, 1025), (16384, 2049)),
    "dct of columns": (lambda fft, a: fft.dct(a, axis=0, norm="ortho"), "f8", 1, (1024, 1024), (4096, 4096)),
}


class JaxTransforms:
    def __getattr__(self, name):
        return getattr(import_module("jax.scipy.fft" if name == "dct" else "jax.numpy.fft"), name)


def compare(ours, theirs, waits, seconds):
    """Both times, and whether the results agree."""
    results, times = [], []
    for call, wait in zip((ours, theirs), waits):
        time.sleep(REST_SECONDS)
        for _ in range(3):  # a jitted function is compiled by then
            result, first = once(call, wait)
        part = (result[0] if isinstance(result, tuple) else result).reshape(-1)[:10_000]
        results.append(np.asarray(part.get() if hasattr(part, "get") else part))
        times.append(best_time(call, wait, first, seconds))
    return *times, np.abs(results[0] - results[1]).max() <= 1e-4 * np.abs(results[1]).max()


def measure(operation, given, backend, peer, transforms, jax, seconds):
    """For the value, and for the gradient of its squared size."""

    def loss(fft):
        return lambda *arrays: ((result := operation(fft, *arrays)) * result.conj()).real.sum()

    own, positions = [backend.asarray(each, copy=True) for each in given], tuple(range(len(given)))
    theirs, waits = list(map(peer.asarray, given)), (backend.synchronize, backend.synchronize)
    yield compare(lambda: operation(xp.fft, *own), lambda: operation(transforms, *theirs), waits, seconds)
    theirs = list(map(jax.numpy.asarray, given))
    gradient, other = ka.jit(ad.grad(loss(xp.fft), positions)), jax.jit(jax.grad(loss(JaxTransforms()), positions))
    yield compare(lambda: gradient(*own), lambda: jax.block_until_ready(other(*theirs)), waits, seconds)


def main(argv=None):
    parser = argparse.ArgumentParser("python -m benchmarks.arrays.libraries", description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="on CUDA beside CuPy, whose stream is ka's too")
    parser.add_argument("--only", default="", metavar="PATTERN", help="the rows whose names match this")
    parser.add_argument("--seconds", type=float, default=0.03, help="spent on each timing, at least three runs")
    options = parser.parse_args(argv)
    os.environ.update(JAX_PLATFORMS="cuda" if options.gpu else "cpu", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    os.environ.update(JAX_ENABLE_X64="1", JAX_DEFAULT_MATMUL_PRECISION="highest")
    names = ("cupy", "cupyx.scipy.fft") if options.gpu else ("numpy", "scipy.fft")
    backend, libraries = ka.backend("cuda" if options.gpu else "cpu"), [*map(import_module, (*names, "jax"))]
    print(f"{'':22}{'ka ms':>10}{'peer':>10}{'ratio':>7}{'gradient':>10}{'JAX':>10}{'ratio':>7}")
    rng, is_right = np.random.default_rng(0), True
    for name, (operation, dtype, count, *shapes) in ROWS.items():
        if re.search(options.only, name):
            given = [(rng.random(shapes[options.gpu], "f4") - 0.5).astype(dtype) for _ in range(count)]
            with import_module("scipy.fft").set_workers(backend.limits.compute_units):
                found = list(measure(operation, given, backend, *libraries, options.seconds))
            line = "".join(f"{1e3 * ours:10.3f}{1e3 * theirs:10.3f}{ours / theirs:7.2f}" for ours, theirs, _ in found)
            is_missed = any(ours > most * theirs for (ours, theirs, _), most in zip(found, TARGETS))
            is_right &= (agrees := all(row[2] for row in found))
            print(f"{name:22}{line}{'  missed' * is_missed}{'  WRONG' * (not agrees)}", flush=True)
    return not is_right


if __name__ == "__main__":
    sys.exit(main())

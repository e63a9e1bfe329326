"""One row in a process of its own, with an empty cache."""

import os
import tempfile

import numpy as np

from benchmarks.turns import serve


def prepare(backend, name, *arguments):
    from benchmarks.gradients import cases, further, published

    make = getattr(published, name, None) or getattr(further, name)
    return cases.Comparison(backend, make(backend, np.random.default_rng(0), *arguments))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["KA_CACHE_DIR"]:
        serve(prepare)

"""One row in a process of its own."""

import numpy as np

from benchmarks.turns import serve


def prepare(backend, name, *arguments):
    if name == "overheads":
        from benchmarks.jit.overheads import Overheads

        return Overheads(backend, *arguments)
    from benchmarks.jit import cases, convection, ocean, programs

    make = getattr({"ocean": ocean, "convection": convection}.get(name, programs), name)
    return cases.Comparison(backend, make(backend, np.random.default_rng(0), *arguments))


if __name__ == "__main__":
    serve(prepare)

"""One row in a process of its own: worker NAME BACKEND ARGUMENTS. It compiles, says so, and waits for its turn."""

import json
import sys

import numpy as np

import ka


def prepare(name, backend, arguments):
    if name == "overheads":
        from benchmarks.jit.overheads import Overheads

        return Overheads(backend, *arguments)
    from benchmarks.jit import cases, ocean, programs

    make = getattr(ocean if name == "ocean" else programs, name)
    return cases.Comparison(backend, make(backend, np.random.default_rng(0), *arguments))


def main(name, backend, arguments):
    row = prepare(name, ka.backend(backend), json.loads(arguments))
    print("ready", flush=True)
    sys.stdin.readline()
    print(json.dumps(row.measure()))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""One library's step in a process of its own, whose cache is empty: worker PEER WIDTH DEVICE."""

import importlib
import json
import sys
from time import perf_counter

from benchmarks.vectors import block, with_numpy

CHECKED_WIDTH = 8  # NumPy would take minutes over the timed size on a GPU
SAMPLES, ENOUGH_SECONDS = 20, 1.5


def seconds(model, run):
    began = perf_counter()
    run()
    model.wait()
    return perf_counter() - began


def best(model, run):
    times = []
    while len(times) < SAMPLES and (len(times) < 3 or sum(times) < ENOUGH_SECONDS):
        times.append(seconds(model, run))
    return min(times)


def main(peer, width, device):
    began = perf_counter()  # with the imports, as the libraries leave different shares of them to the first launch
    make, gpu = importlib.import_module(f"benchmarks.vectors.with_{peer}").Model, device == "gpu"
    small = make(*block(CHECKED_WIDTH), CHECKED_WIDTH, gpu)
    seconds(small, lambda: (small.step(), small.gradient()))
    compiling = perf_counter() - began
    model = make(*block(int(width)), int(width), gpu)
    found = {"compile": compiling, "step": best(model, model.step), "gradient": best(model, model.gradient)}
    checked, own = (small, CHECKED_WIDTH) if gpu else (model, int(width))
    results = ([a.numpy().copy() for a in run()] for run in (checked.step, checked.gradient))
    print(json.dumps(found | {"errors": with_numpy.errors(*block(own), own, *results), "version": model.version}))


if __name__ == "__main__":
    main(*sys.argv[1:])

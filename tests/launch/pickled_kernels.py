"""What the files in `pickles` refer to by name. `python -m pickled_kernels`, run here with ka at a6096ea, made them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

import ka

FOLDER = Path(__file__).with_name("pickles")
# A notebook's cell, as `linecache` holds it. That version sent no source along, so loading needs the cell too.
CELL = 0, None, ["import ka\n", "add = ka.kernel(lambda y: ka.atomic_add(y, ka.global_id(), step))\n"], "<cell>"


class Line(NamedTuple):
    slope: float
    points: np.ndarray


@ka.kernel
def double(y):
    y[ka.global_id()] *= 2


@ka.kernel
def shift(y, line, by):
    i = ka.global_id()
    y[i] = line.slope * line.points[i] + by


def triple(y):
    y[ka.global_id()] *= 3


def write():
    import linecache
    import pickle

    import cloudpickle

    cpu, line, step = ka.backend("cpu"), Line(2.0, np.ones(3)), 5.0
    by_name = {
        "backend": cpu,
        "array": cpu.asarray(np.arange(6, dtype=np.int16).reshape(2, 3))[:, ::-1],
        "offset": ka.offset(np.arange(3.0), -1),
        "static": ka.Static((1, "a")),
        "kernel": double,
        "unnamed": ka.kernel(triple, fastmath=True),
        "bound": double.bind(backend="cpu", ndrange=range(1, 3), workgroup=2),
        "specialised": shift.specialize(np.zeros(3), line, ka.Static(7), ndrange=3),
    }
    for protocol in (2, 5):
        (FOLDER / f"protocol{protocol}.pickle").write_bytes(pickle.dumps(by_name, protocol))
    linecache.cache["<cell>"], names = CELL, {"__name__": "__main__", "step": step}
    exec(compile("".join(CELL[2]), "<cell>", "exec"), names)
    (FOLDER / "lambda.pickle").write_bytes(cloudpickle.dumps(names["add"]))


if __name__ == "__main__":
    import pickled_kernels

    pickled_kernels.write()

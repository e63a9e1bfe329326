"""The plain function is the reference: a jitted one must leave and return the same."""

import itertools

import numpy as np

import ka
from ka import trees


@ka.kernel
def axpy(y, x, a):
    i = ka.global_id()
    y[i] += a * x[i]


@ka.kernel
def gather(y, x, index):
    i = ka.global_id()
    y[i] = x[index[i]]


def ramp(start=0.0, backend="cpu"):
    return ka.backend(backend).asarray(start + np.arange(8.0), copy=True)


def counted(function):
    """The jitted function, and what tells how often its Python has run. ka.jit cannot see into the counter."""
    counter, reads = itertools.count(), itertools.count()

    def counting(*args, **kwargs):
        next(counter)
        return function(*args, **kwargs)

    return ka.jit(counting), lambda: next(counter) - next(reads)


def described(tree):
    return [
        (path, type(leaf), np.array(leaf).tolist() if hasattr(leaf, "shape") else None if callable(leaf) else leaf)
        for path, leaf in trees.named_leaves("", tree)
    ]


def check_like_plain(function, make, runs=2, calls=5):
    """`make()` gives the arguments, which all the calls share."""
    (jitted, count), given, expected = counted(function), make(), make()
    for _ in range(calls):
        assert described((jitted(*given), given)) == described((function(*expected), expected))
    assert count() == runs


class Model:
    def __init__(self, backend="cpu"):
        self.u, self.new = ramp(1.0, backend), ramp(2.0, backend)
        self.time, self.steps = 0.0, 0

    def step(self, dt):
        axpy(self.new, self.u, dt * (1 + self.time), ndrange=self.u.shape)
        self.u, self.new = self.new, self.u
        self.time += dt
        self.steps += 1

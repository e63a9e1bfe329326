"""One workload's value and gradient, timed in both libraries. JAX is both the peer and the reference.

A gradient's time covers the value too, and a kernel's also covers clearing and seeding the shadows. Compile time is
the gradient's first call less a warm one. The error is the largest, over all results, of max|ka - JAX| / max|JAX|.
"""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import ka
from benchmarks.jit.cases import TOLERANCE, WARMING_CALLS, best_seconds
from ka import ad

CLOCK = getattr(time, os.environ.get("BENCHMARK_CLOCK", "perf_counter"))


class Case(NamedTuple):
    """Four calls on data that is already on the device. The gradients return (outputs, gradients)."""

    value: Callable
    gradient: Callable
    peer_value: Callable
    peer_gradient: Callable
    dtype: np.dtype


def to_ka(backend, arrays):
    return [backend.asarray(array, copy=True) for array in arrays]


def to_jax(dtype, *groups):
    jax.config.update("jax_enable_x64", dtype == np.float64)
    return jax.block_until_ready([[jax.numpy.asarray(array) for array in group] for group in groups])


def kernel_case(
    backend, kernel, peer, *, outputs, inputs, constants=(), scratch=(), scalars=(), accumulates=False, **launch
):
    """Pair `kernel(*outputs, *inputs, *constants, *scratch, *scalars)` with `peer(*inputs, *constants, *scalars)`.

    `outputs` and `scratch` are shapes. Only `inputs` are differentiated, with random seeds on the outputs.
    """
    dtype, rng = inputs[0].dtype, np.random.default_rng(1)
    host_seeds = [rng.random(shape, dtype) for shape in outputs]
    xs, seeds = to_ka(backend, inputs), to_ka(backend, host_seeds)
    ys = [backend.zeros(shape, dtype) for shape in outputs]
    rest = to_ka(backend, constants) + [backend.zeros(shape, dtype) for shape in scratch] + list(scalars)
    dxs, dys = [ad.make_zero(x) for x in xs], [ad.make_zero(y) for y in ys]
    annotated = [ad.Duplicated(*pair) for pair in zip(ys + xs, dys + dxs)]

    def clear_outputs():
        for y in ys if accumulates else ():
            y.fill(0)

    def value():
        clear_outputs()
        kernel(*ys, *xs, *rest, **launch)
        return ys

    def gradient():
        clear_outputs()
        for dx in dxs:
            dx.fill(0)
        for dy, seed in zip(dys, seeds):
            dy[...] = seed
        ad.reverse(kernel, *annotated, *rest, **launch)
        return ys, dxs

    @jax.jit
    def pull(inputs, constants, seeds):
        values, pullback = jax.vjp(lambda *a: jax.tree.leaves(peer(*a, *constants, *scalars)), *inputs)
        return values, pullback(seeds)

    jxs, jrest, jseeds = to_jax(dtype, inputs, constants, host_seeds)
    primal = jax.jit(lambda *arrays: peer(*arrays, *scalars))
    return Case(ka.jit(value), ka.jit(gradient), lambda: primal(*jxs, *jrest), lambda: pull(jxs, jrest, jseeds), dtype)


def program_case(backend, program, peer, *, inputs, constants=()):
    """Pair two scalar functions of `(*inputs, *constants)`, each under its library's `value_and_grad`."""
    dtype, argnums = inputs[0].dtype, tuple(range(len(inputs)))
    args, (jargs,) = to_ka(backend, [*inputs, *constants]), to_jax(dtype, [*inputs, *constants])
    value, gradient = ka.jit(program), ka.jit(ad.value_and_grad(program, argnums=argnums))
    jvalue, jgradient = jax.jit(peer), jax.jit(jax.value_and_grad(peer, argnums=argnums))
    return Case(lambda: value(*args), lambda: gradient(*args), lambda: jvalue(*jargs), lambda: jgradient(*jargs), dtype)


class Comparison:
    """Compiles everything at once, so that `measure` has only warm calls to make."""

    def __init__(self, backend, case):
        self.backend, self.case, self.first_calls = backend, case, {}
        ad.grad(lambda x: ka.array.cos(x).sum())(backend.ones(1 << 22))  # loads the compilers, and starts the threads
        for name in ("value", "gradient", "peer_value", "peer_gradient"):
            began = CLOCK()
            self.call(name)
            self.first_calls[name] = CLOCK() - began
            for _ in range(0 if name.startswith("peer") else WARMING_CALLS - 1):
                self.call(name)
        self.error = self._error()

    def call(self, name):
        result = getattr(self.case, name)()
        if name.startswith("peer"):
            return jax.block_until_ready(result)
        self.backend.synchronize()
        return result

    def _error(self):
        errors = []
        for name in ("value", "gradient"):
            ours, theirs = (map(np.array, jax.tree.leaves(self.call(each))) for each in (name, f"peer_{name}"))
            errors += [np.abs(a - b).max() / np.abs(b).max() for a, b in zip(ours, theirs, strict=True)]
        return float(np.max(errors))

    def measure(self):
        found = {name: best_seconds(lambda name=name: self.call(name), CLOCK) for name in self.first_calls}
        for peer in ("", "peer_"):
            found[f"{peer}compile"] = self.first_calls[f"{peer}gradient"] - found[f"{peer}gradient"]
        with ka.profile() as profile:
            self.call("gradient")
        is_right = self.error < TOLERANCE[self.case.dtype.name]
        return found | {"profile": str(profile), "error": self.error, "is_right": is_right}

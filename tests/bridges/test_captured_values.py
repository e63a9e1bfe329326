"""A backward pass that runs the function again must find what it captures as it was."""

import functools
import os
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import ka
from ka import ad
from ka import array as xp

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other tests need the GPU too
jax = pytest.importorskip("jax")
jnp = jax.numpy

CHANGED = r"(?s)has changed since the forward pass.*test_captured_values\.py"


@pytest.fixture(params=dict.fromkeys(["cpu", jax.default_backend()]))
def x(request):
    with jax.enable_x64(True), jax.default_device(jax.devices(request.param)[0]):
        yield jnp.array([0.0, 0.0, 0.0])  # where every function below has the value 0, whatever it captures


@ka.kernel
def scale(y, x, w):
    i = ka.global_id()
    y[i] = x[i] * w[i]


def by_kernel(x, w):
    y = xp.empty_like(x)
    scale(y, x, w, ndrange=3, backend=x.backend)
    return y


def as_constant(x, state):
    number = state.number
    return xp.map(lambda v: v * number, x)


def through_a_list(x, state):
    w = x.backend.asarray([state.number] * 3)
    w[0] = 2.0
    return x * w + x[1] * 0


USES = {
    "number": lambda x, state: x * state.number,
    "constant": as_constant,
    "filled": lambda x, state: x * xp.full_like(x, state.number),
    "numpy": lambda x, state: x * state.numpy,
    "numpy in a kernel": lambda x, state: by_kernel(x, state.numpy),
    "ka.Array": lambda x, state: by_kernel(x, state.array),
    "branch": lambda x, state: x + x if state.number == 2 else x * x,
    "inner gradient": lambda x, state: ad.grad(lambda v: xp.sum(v * v * state.number) / 2)(x),
    "list": through_a_list,
}


@pytest.mark.parametrize("use", USES)
def test_a_changed_value_is_refused(x, use):
    state = SimpleNamespace(number=2.0, numpy=np.full(3, 2.0), array=ka.get_backend(x).full(3, 2.0))
    state.lock, state.owner = threading.Lock(), state
    operation = ka.jax.function(USES[use], lambda x, state: x, copy=use != "ka.Array")
    _, pullback = jax.vjp(lambda x: operation(x, state), x)
    assert pullback(x + 1)[0].tolist() == [2, 2, 2]
    state.number = state.numpy[2] = state.array[2] = 2 + 1e-15
    with pytest.raises(Exception, match=CHANGED):
        pullback(x + 1)
    assert jax.grad(lambda x: operation(x, state).sum())(x)[2] == (0 if use == "branch" else 2 + 1e-15)


def test_under_jit_vmap_and_a_second_derivative(x):
    w = np.full(3, 2.0)
    operation = ka.jax.function(lambda x: x * x * w, x)
    for f in jax.jit(operation), lambda x: jax.vmap(operation)(x[None])[0], jax.grad(lambda x: operation(x).sum()):
        y, pullback = jax.vjp(f, x + 1)
        jax.block_until_ready((y, pullback))
        np.testing.assert_array_equal(pullback(x + 1)[0], 2 * w)
        w += 1
        with pytest.raises(Exception, match=CHANGED):
            jax.block_until_ready(pullback(x + 1))


def test_scratch_counters_caches_and_atomics_are_no_change(x):
    backend = ka.get_backend(x)
    scratch, host, calls = backend.empty(3), np.empty(3), backend.zeros(())

    @functools.cache
    def table():
        return backend.ones(3) * 2

    @ka.kernel
    def total(y, x):
        ka.atomic_add(y, 0, x[ka.global_id() % 3] / 100_000)

    def f(x):
        calls[...] += 1
        host[:] = 1
        scale(scratch, x, table(), ndrange=3)
        y = backend.zeros(1)
        total(y, scratch * host, ndrange=300_000)
        return y * ad.stop_gradient(y)

    operation = ka.jax.function(f, (1,))
    gradient = jax.grad(lambda x: (operation(x + 1) + operation(x + 2))[0])(x)
    np.testing.assert_allclose(gradient, np.full(3, 2 * 6 + 2 * 12), rtol=1e-9)


def test_a_captured_array_that_the_function_also_writes(x):
    w = ka.get_backend(x).full(3, 2.0)

    def f(x):
        w[0] = 1
        return x * w

    _, pullback = jax.vjp(ka.jax.function(f, x), x + 1)
    assert pullback(x + 1)[0].tolist() == [1, 2, 2]
    w[1] = 3
    with pytest.raises(Exception, match=CHANGED):
        pullback(x + 1)

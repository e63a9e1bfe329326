import os
import subprocess
import sys
from dataclasses import make_dataclass
from functools import partial
from types import SimpleNamespace

import bridge_models as models
import numpy as np
import pytest

import ka

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other tests need the GPU too
jax = pytest.importorskip("jax")
jnp = jax.numpy


def like_first(x, *args, **kwargs):
    return x


def close(got, want, tolerance=1e-12):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        np.testing.assert_allclose(a, b, tolerance, tolerance, strict=True)


@pytest.fixture(params=dict.fromkeys(["cpu", jax.default_backend()]))
def random(request):
    rng = np.random.default_rng(0)
    with jax.enable_x64(True), jax.default_device(jax.devices(request.param)[0]):
        yield lambda *shape, dtype=float: jnp.asarray(0.5 * rng.random(shape), dtype)


@pytest.mark.parametrize(("name", "order"), [("bent", 2), ("stepped", 1)])
def test_check_grads_under_jit(name, order, random):
    from jax.test_util import check_grads

    operation = ka.jax.function(getattr(models, name), jax.ShapeDtypeStruct((2, 3), np.float64))
    inputs = random(2, 3), random(2, 3), random()
    close(operation(*inputs), getattr(models, f"{name}_in")(jnp, *inputs))
    check_grads(jax.jit(operation), inputs, order, modes=["rev"])


def test_transformations_compose(random):
    x, w, batch = random(2, 3), random(2, 3), random(2, 4, 3)

    def scanned(f, x, a):
        return jax.lax.scan(jax.checkpoint(lambda x, _: (f(x, w, a), None)), x, length=2)[0].sum()

    for transform in (
        lambda f: jax.grad(lambda a: f(x, w, a).sum())(2.0),
        lambda f: jax.vmap(f, (1, None, None))(batch, w, 2.0),
        lambda f: jax.jit(jax.vmap(jax.grad(lambda x: f(x, w, 2.0).sum()), 1))(batch),
        lambda f: jax.grad(lambda w: jax.vmap(f, (1, None, None))(batch, w, 2.0).sum())(w),
        lambda f: jax.jit(jax.grad(partial(scanned, f), (0, 1)))(x, 2.0),
        lambda f: jax.jacrev(f)(x, np.asarray(w), 2.0),
    ):
        close(transform(ka.jax.function(models.bent, like_first)), transform(partial(models.bent_in, jnp)))


def test_nested_and_plain_arguments_and_results(random):
    x, w, counts = random(2, 3), random(2, 3), jnp.arange(6).reshape(2, 3)
    before = np.array(x)
    operation = ka.jax.function(models.nested, {"x": x, "more": ((3, 2), (), counts)})

    def results(f):
        def loss(x, w):
            out = f({"x": x, "rest": [w, counts]}, 2, scale=0.7)
            return (out["more"][0] ** 2).sum() + out["more"][1], out

        return jax.grad(loss, (0, 1), has_aux=True)(x, w)

    close(results(operation), results(partial(models.nested_in, jnp)))
    close(np.asarray(x), before)


def test_float32_complex_and_empty_arrays(random):
    def f(x, z, empty):
        return x * x, z * z * x, empty + 1

    inputs = random(3, dtype=np.float32), random(3, dtype=np.complex64) * (1 + 2j), random(0, 2)
    (got, pull), (want, pull_wanted) = (jax.vjp(g, *inputs) for g in (ka.jax.function(f, inputs), f))
    close((got, pull(inputs)), (want, pull_wanted(inputs)), 1e-6)


def test_the_function_runs_on_the_arrays_own_device_and_memory(random):
    x, seen = random(3), []

    def f(x):
        seen.extend([x.backend.name, x._address])
        return x

    close(ka.jax.function(f, x, copy=False)(x), x)
    assert seen == ["cpu" if x.device.platform == "cpu" else "cuda", x.unsafe_buffer_pointer()]


@pytest.mark.parametrize(
    ("f", "out_shapes", "message"),
    [
        (ka.array.exp, (4,), r"shape \(3,\) where out_shapes has float64 of shape \(4,\)"),
        (ka.array.exp, np.zeros(3, np.float32), "returned float64.*has float32"),
        (ka.array.exp, [(3,), (3,)], "but out_shapes is"),
        (ka.array.exp, 3, "ShapeDtypeStruct"),
        (models.squared_in_place, (3,), "writes x, which is read-only"),
    ],
)
def test_mistakes_are_named(f, out_shapes, message, random):
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(ka.jax.function(f, out_shapes, copy=False)(random(3)))


def test_dtypes_that_cannot_cross():
    with pytest.raises(ka.LaunchError, match="float8"):
        ka.jax.function(ka.array.exp, like_first)(jnp.ones(3, jnp.float8_e5m2))
    with jax.enable_x64(False), pytest.raises(ka.LaunchError, match="jax_enable_x64"):
        ka.jax.function(ka.array.exp, np.ones(3))(jnp.ones(3))


def test_a_plain_launch_reads_jax_arrays_in_place_and_never_writes_them(random):
    x, w = random(2, 3), random(2, 3)
    backend = ka.get_backend(x)
    assert backend.asarray(x)._address == x.unsafe_buffer_pointer()
    y = backend.empty((2, 3))
    models.bend(y, x, w, 2.0, ndrange=(2, 3))
    close(y.numpy(), np.asarray(models.bent_in(jnp, x, w, 2.0)))
    with pytest.raises(ka.LaunchError, match="read-only"):
        models.square(x, ndrange=(2, 3))
    with pytest.raises(ka.LaunchError, match=r"ka\.jax\.function"):
        jax.jit(lambda x: models.bend(y, x, w, 2.0, ndrange=(2, 3)))(x)


def test_plain_arguments_are_told_apart_and_must_hold_no_arrays(random):
    x = random(3)
    operation = ka.jax.function(lambda x, a: 1 / (x * a), x)
    for a in 0.0, -0.0, 2, 2.5:
        close(operation(x, a), 1 / (x * a))
    with pytest.raises(ka.LaunchError, match="Holder holds JAX arrays"):
        operation(x, make_dataclass("Holder", ["a"])(x))


def test_a_call_outside_jit_reads_python_objects_before_it_returns(random):
    x, clock, got = random(300_000), SimpleNamespace(), []  # JAX runs a small call at once anyway
    operation = ka.jax.function(lambda x, clock: x * clock.now, like_first)
    for clock.now in 1.0, 2.0, 3.0:
        got += [operation(x, clock), jax.vjp(lambda x: operation(x, clock), x)[1](x)[0]]
    close(got, [now * x for now in (1, 1, 2, 2, 3, 3)])


def test_a_bare_shape_may_hold_numpy_integers(random):
    x = random(2, 3)
    close(ka.jax.function(ka.array.exp, tuple(np.array([2, 3])))(x), jnp.exp(x))


SHARDED = """
import jax, numpy as np, ka
from jax.sharding import Mesh, PartitionSpec as P

jax.config.update("jax_num_cpu_devices", 2)
mesh = Mesh(np.array(jax.devices("cpu")), ("rows",))

def derivatives(f):
    cost = lambda x, a: jax.shard_map(f, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"))(x, a).sum()
    return jax.jit(lambda *args: (*jax.grad(cost, (0, 1))(*args), jax.grad(jax.grad(cost, 1), 1)(*args)))

f = lambda x, a: a * a * x * x
for got, want in zip(*[derivatives(g)(np.arange(8.0), 2.0) for g in (ka.jax.function(f, lambda x, a: x), f)]):
    np.testing.assert_allclose(got, want)
"""


def test_shard_map_sums_the_gradient_of_a_shared_argument():
    """In a process of its own, as the number of devices is fixed when JAX starts."""
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", SHARDED], env=env, check=True, timeout=300)


def test_forward_mode_in_any_nesting(random):
    x, w, batch = random(2, 3), random(2, 3), random(4, 2, 3)
    for transform in (
        lambda f: jax.jvp(f, (x, w, 2.0), (w, x, 1.0)),
        lambda f: jax.jit(jax.jacfwd(f))(x, w, 2.0),
        lambda f: jax.linearize(lambda x: f(x, w, 2.0), x)[1](w),
        lambda f: jax.jit(jax.vmap(jax.hessian(lambda x: f(x, w, 2.0).sum())))(batch),
        lambda f: jax.grad(lambda x: jax.jvp(lambda x: f(x, w, 2.0), (x,), (x,))[1].sum())(x),
        lambda f: jax.linear_transpose(jax.vjp(lambda x: f(x, w, 2.0), x)[1], x)((w,)),
    ):
        close(transform(ka.jax.function(models.bent, like_first)), transform(partial(models.bent_in, jnp)))
    with pytest.raises(TypeError, match="jax.vjp"):
        jax.linear_transpose(ka.jax.function(ka.array.exp, x), x)(x)


def test_a_batched_function_is_called_once(random):
    shapes, x, w = [], random(3, 4, 2), random(3)

    def f(x, w):
        shapes.append((x.shape, w.shape))
        return x * x * w

    def twice(f):
        return jax.vmap(jax.vmap(f, (1, None)), (1, None))

    operation = ka.jax.function(f, like_first, batched=True)
    close(twice(operation)(x, w), x.transpose(1, 2, 0) ** 2 * w)
    assert shapes == [((4, 2, 3), (4, 2, 3))]
    for transform in (
        lambda f: twice(jax.grad(lambda x, w: f(x, w).sum(), (0, 1)))(x, w),
        lambda f: jax.jit(jax.grad(lambda w: twice(f)(x, w).sum()))(w),
        lambda f: jax.vmap(jax.hessian(lambda x: f(x, w).sum()), 1)(x[..., 0]),
    ):
        shapes.clear()
        close(transform(operation), transform(lambda x, w: x * x * w))
        assert all(shape[0] == 4 for shape, _ in shapes)


def test_a_jitted_function_neither_waits_nor_reads_on_the_host(random, monkeypatch):
    state, x, reads = SimpleNamespace(factor=2.0), random(2, 3), []
    operation = ka.jax.function(ka.jit(lambda x, w: models.bent(x, w, state.factor)), like_first)
    both = [
        jax.jit(jax.value_and_grad(lambda x, f=f: (f(x, x) ** 2).sum()))
        for f in (operation, partial(models.bent_in, jnp, a=2.0))
    ]
    for _ in range(3):
        close(both[0](x), both[1](x))
    with monkeypatch.context() as patch:
        patch.setattr(ka.ad.tracing.variants, "peek", reads.append)
        patch.setattr(ka.ad.tracing.variants.StatelessFunction, "run", lambda *_: reads.append("general path"))
        if x.device.platform != "cpu":
            patch.setattr(ka.Backend, "synchronize", reads.append)
        close(both[0](x + 1), both[1](x + 1))
    assert not reads

    def pullback():
        return jax.block_until_ready(jax.vjp(lambda x: operation(x, x), x))[1]

    earlier, state.factor = pullback(), 3.0
    for _ in range(3):
        close(pullback()(x), jax.vjp(lambda x: models.bent_in(jnp, x, x, 3.0), x)[1](x))
    with pytest.raises(Exception, match="has changed since the forward pass"):
        jax.block_until_ready(earlier(x))


def test_bfloat16_crosses_both_ways(random):
    x = random(5).astype(jnp.bfloat16)
    gradient = jax.grad(lambda x: ka.jax.function(lambda x: x * x, like_first)(x).sum())(x)
    assert gradient.dtype == jnp.bfloat16 and gradient.tolist() == (2 * x).tolist()

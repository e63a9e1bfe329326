"""Derivatives through arrays of records, against formulas."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ka
from ka import ad
from ka import array as xp
from ka.testing import check_gradients

FIELDS = [("kind", "i1"), ("x", "f8", 2), ("m", "f4"), ("v", "f8")]
LAYOUTS = pytest.mark.parametrize("align", [True, False], ids=["aligned", "packed"])
N = 5


def bodies(align):
    p, random = np.zeros(N, np.dtype(FIELDS, align=align)), np.random.default_rng(0)
    p["kind"], p["x"], p["m"], p["v"] = np.arange(N) % 2 + 1, random.random((N, 2)), np.arange(N) + 1, 0.5
    return p


@ka.kernel
def kick(p):
    one = p[ka.global_id()]
    one["v"] = one["v"] * one["x"][1] + one["kind"] * p[0]["m"]


def gradient_of_sum(p, steps):
    """Of the sum of `v` after that many kicks."""
    wanted, x, powers = np.zeros_like(p), p["x"][:, 1], np.arange(steps)[:, None]
    push = p["kind"] * p["m"][0]
    wanted["v"] = x**steps
    wanted["x"][:, 1] = steps * p["v"] * x ** (steps - 1) + push * (powers * x ** (powers - 1.0)).sum(0)
    wanted["m"][0] = (p["kind"] * x**powers).sum()
    return wanted


def assert_close(found, wanted):
    found = np.asarray(found)
    assert found.dtype == wanted.dtype
    for name in wanted.dtype.names:
        assert_allclose(found[name], wanted[name], rtol=1e-6, err_msg=name)


@LAYOUTS
def test_one_launch(quick_backend, align):
    for put in (np.copy, lambda p: quick_backend.asarray(p, copy=True)):
        p, wanted = put(bodies(align)), gradient_of_sum(bodies(align), 1)
        shadow = ad.make_zero(p)
        shadow["v"] = 1
        shadow["kind"] = wanted["kind"] = 7
        ad.reverse(kick, ad.Duplicated(p, shadow), ndrange=N, backend=quick_backend)
        assert_close(shadow, wanted)
        ad.remake_zero(shadow)["m"] = 1
        ad.forward(kick, ad.Duplicated(p, shadow), ndrange=N, backend=quick_backend)
        assert_array_equal(np.asarray(shadow["v"]), bodies(align)["kind"])


def test_packed_records_as_a_gpu_takes_them(gathering_interpreter):
    test_one_launch(gathering_interpreter, False)


def test_a_recarray_under_jit():
    @ka.jit
    def grow(p):
        p.v += p.m

    p = bodies(True).view(np.recarray)
    for _ in range(4):
        grow(p)
    assert_array_equal(p.v, 0.5 + 4 * p.m)


@LAYOUTS
def test_programs(quick_backend, align):
    def step(p, n):
        kick(p, ndrange=N)

    def plain(p):
        for n in range(3):
            step(p, n)
        return xp.sum(p.copy()["v"])

    def checkpointed(p):
        return xp.sum(ad.checkpointed(step, p, 3, snapshots=2)["v"])

    p = bodies(align)
    wanted, jitted = gradient_of_sum(p, 3), ka.jit(plain)
    with quick_backend:
        for gradient in (ad.grad(plain), ad.grad(checkpointed), ad.grad(jitted), ka.jit(ad.grad(plain))):
            for _ in range(3):
                assert_close(gradient(quick_backend.asarray(p)), wanted)
        assert_close(ad.grad(plain)(p), wanted)
        direction = ad.make_zero(p)
        direction["x"] = 1
        assert_allclose(float(ad.jvp(plain, (p,), (direction,))[1]), wanted["x"].sum())


@LAYOUTS
def test_jit_and_graphs_replay(quick_backend, align):
    @ka.jit
    def twice(p):
        kick(p, ndrange=N, backend=quick_backend)
        p["x"][:, 0] += p["v"]
        return p[::-1].copy()

    def by_numpy(p):
        p["v"] = p["v"] * p["x"][:, 1] + p["kind"] * p["m"][0]

    expected, staged, held = bodies(align), bodies(align), quick_backend.asarray(bodies(align))
    for _ in range(4):
        by_numpy(expected)
        expected["x"][:, 0] += expected["v"]
        for p in (staged, held):
            assert_close(twice(p), expected[::-1])
    with quick_backend.capture() as graph:
        kick(held, ndrange=N)
    for _ in range(2):
        graph.launch()
        by_numpy(expected)
    assert_close(held, expected)


@LAYOUTS
def test_warm_derivatives_and_check_gradients(align):
    check_gradients(kick, bodies(align), ndrange=N, backend="cpu")
    wanted = gradient_of_sum(bodies(align), 1)
    for _ in range(60):
        p = bodies(align).view(wanted.dtype)
        shadow = np.zeros_like(p)
        shadow["v"] = 1
        ad.reverse(kick, ad.Duplicated(p, shadow), ndrange=N, backend="cpu")
        assert_close(shadow, wanted)


def energy(F):
    return np.sum(F * F) / 2 + np.trace(F) ** 2


@ka.kernel
def stress(p, dt):
    one = p[ka.global_id()]
    F = (np.eye(3) + dt * one["C"]) @ one["F"]
    one["F"] = F
    one["P"] = ad.grad(energy)(F)
    one["x"] += dt * one["v"]


def test_a_gradient_inside_a_kernel_on_records(quick_backend):
    dtype = np.dtype([("x", "f4", 3), ("v", "f4", 3), *[(name, "f4", (3, 3)) for name in "CFP"]])
    p = np.random.default_rng(0).random(40 * 33, np.float32).view(dtype)
    wanted = p.copy()
    wanted["F"] = (np.eye(3) + 0.5 * p["C"]) @ p["F"]
    wanted["P"] = wanted["F"] + 2 * np.einsum("nii", wanted["F"])[:, None, None] * np.eye(3)
    wanted["x"] += 0.5 * p["v"]
    stress(p, 0.5, ndrange=len(p), backend=quick_backend)
    assert_close(p, wanted)


def test_stop_gradient_of_a_record():
    @ka.kernel
    def square(p):
        one = p[ka.global_id()]
        one.v *= ka.stop_gradient(one).v

    p, shadow = bodies(True), np.ones_like(bodies(True))
    ad.forward(square, ad.Duplicated(p, shadow), ndrange=N, backend="cpu")
    assert_array_equal(shadow["v"], bodies(True)["v"])


def test_second_derivatives_of_a_checkpointed_loop_are_right_or_refused():
    def loss(p):
        return xp.sum(ad.checkpointed(lambda p, n: kick(p, ndrange=N), p, 3, snapshots=2)["v"])

    p = bodies(True).astype(np.dtype([*FIELDS[:2], ("m", "f8"), FIELDS[3]], align=True))
    direction = ad.make_zero(p)
    direction["v"] = 1
    with ka.backend("cpu"):
        assert_allclose(ad.hvp(loss, (p,), (direction,))[0]["x"][:, 1], 3 * p["x"][:, 1] ** 2)
        with pytest.raises(ka.DifferentiationError, match="one type of float"):
            ad.hvp(loss, (bodies(False),), (bodies(False),))


def test_a_shadow_must_have_the_dtype():
    with pytest.raises(ka.DifferentiationError, match="has the dtype"):
        ad.reverse(kick, ad.Duplicated(bodies(True), bodies(False)), ndrange=N, backend="cpu")

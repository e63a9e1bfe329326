"""Under `ka.jit`, the adjoint of a matrix product is two more products."""

import numpy as np
import pytest

import ka
from ka import ad
from ka import array as xp
from ka.array import products

CPU = ka.backend("cpu")


def third_call(f, backend, *values):
    jitted = ka.jit(ad.grad(f, tuple(range(len(values)))))
    arrays = [backend.asarray(value, copy=True) for value in values]
    for _ in range(3):
        gradients = jitted(*arrays)
    return [each.numpy() for each in gradients], jitted.inspect(*arrays)


def random(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape) for shape in shapes]


def test_a_loop_that_overwrites_a_factor_transposes_its_weight_once(ka_backend):
    def cost(start, w):
        h = start.copy()
        for _ in range(3):
            h[...] = h @ w
        return xp.sum(h)

    h, w = random((9, 33), (33, 33))
    (dh, dw), listing = third_call(cost, ka_backend, h, w)
    ones, powers = np.ones_like(h), [np.linalg.matrix_power(w, n) for n in range(4)]
    np.testing.assert_allclose(dh, ones @ powers[3].T, rtol=1e-9)
    np.testing.assert_allclose(dw, sum((h @ powers[n]).T @ ones @ powers[2 - n].T for n in range(3)), rtol=1e-9)
    if ka_backend.name != "debug":
        assert listing.count("_multiply_matrices") == 8  # the last value is not needed
        assert len([line for line in listing.splitlines() if "elementwise(" in line and "input1" in line]) == 1


def test_a_weight_that_changes_is_transposed_again():
    def cost(x, w):
        w = ad.stop_gradient(w)
        first = xp.sum(x @ w.T)
        w[0] += 1
        return first + xp.sum(x @ w.T)

    x, w = random((2, 8), (8, 8))
    (dx, _), _ = third_call(cost, CPU, x, w)
    np.testing.assert_allclose(dx, np.broadcast_to(2 * w.sum(0) + 1, x.shape))


@pytest.mark.parametrize("shapes", [((2, 3, 4), (2, 4, 5)), ((3, 4), (2, 4, 5)), ((2, 300, 4), (4, 5))])
def test_stacks_broadcasts_and_long_sums(shapes):
    a, b = random(*shapes)
    (da, db), _ = third_call(lambda a, b: xp.sum((a @ b) ** 2) / 2, CPU, a, b)
    for found, right in ((da, a @ b @ b.swapaxes(-1, -2)), (db, a.swapaxes(-1, -2) @ (a @ b))):
        np.testing.assert_allclose(found, right if right.ndim == found.ndim else right.sum(0), rtol=1e-10)


def test_an_infinite_factor_with_no_adjoint_gives_no_nan():
    a, b = random((3, 4), (4, 5))
    a[0, 0] = b[0, 0] = np.inf
    (da, db), _ = third_call(lambda a, b: xp.sum((a @ b)[1:, 1:]), CPU, a, b)
    np.testing.assert_allclose(da, np.outer([0, 1, 1], b[:, 1:].sum(1)))
    np.testing.assert_allclose(db, np.outer(a[1:].sum(0), [0, 1, 1, 1, 1]))


def test_second_derivatives():
    def slope(a, b):
        return xp.sum(ad.grad(lambda a: xp.sum((a @ b) ** 2) / 2)(a))

    a, b = random((3, 4), (4, 5))
    (da, db), _ = third_call(slope, CPU, a, b)
    ones = np.ones_like(a)
    np.testing.assert_allclose(da, ones @ b @ b.T)
    np.testing.assert_allclose(db, a.T @ ones @ b + ones.T @ a @ b)


def test_the_kernel_for_an_idle_gpu(ka_backend, monkeypatch):
    if ka_backend.device.is_host:
        pytest.skip("a host has a kernel of its own")
    monkeypatch.setattr(ka_backend.device, "is_gpu", True)
    a, b = random((2, 5, 37), (2, 37, 33))
    x, y = ka_backend.asarray(a, copy=True), ka_backend.asarray(b, copy=True)
    np.testing.assert_allclose(products.multiply(x, y, is_guarded=True).numpy(), a @ b)
    da, db = ad.grad(lambda x, y: xp.sum(x @ y), (0, 1))(x, y)
    np.testing.assert_allclose(da.numpy(), np.ones((2, 5, 33)) @ b.swapaxes(1, 2))
    np.testing.assert_allclose(db.numpy(), a.swapaxes(1, 2) @ np.ones((2, 5, 33)))


@pytest.mark.parametrize("size", [3, 9])
def test_matrices_times_vectors(size):
    w, h = random((size, size + 1), size + 1)
    (dw, dh), listing = third_call(lambda w, h: xp.sum(((w @ h) @ w) * h), CPU, w, h)
    np.testing.assert_allclose(dw, 2 * np.outer(w @ h, h))
    np.testing.assert_allclose(dh, 2 * w.T @ w @ h)
    assert "clear" not in listing  # as a shadow must be for atomic adds


def test_the_shares_of_a_weight_do_not_pile_up():
    def cost(h, w):
        for _ in range(12):
            h = h @ w
        return xp.sum(h)

    _, listing = third_call(cost, CPU, *random((9, 33), (33, 33)))
    assert max(line.count("temporary") for line in listing.splitlines()) <= 4


def test_an_infinite_factor_beside_a_zero_seed_adds_nothing(ka_backend):
    x, w = random((128, 128), (128, 128))
    x[5, 7], seed = np.inf, np.ones((128, 128))
    seed[5] = 0
    mask = ka_backend.asarray(seed > 0)
    with np.errstate(invalid="ignore"):
        (dx, dw), _ = third_call(lambda x, w: xp.sum(xp.where(mask, x @ w, 0.0)) + xp.sum(w), ka_backend, x, w)
    x[5] = 0
    np.testing.assert_allclose(dx, seed @ w.T, atol=1e-11)
    np.testing.assert_allclose(dw, x.T @ seed + 1, atol=1e-11)


def test_a_gpu_joins_a_small_launch_whose_loop_is_in_a_branch(gathering_interpreter):
    @ka.kernel
    def mend(y, rows):
        i = ka.global_id()
        if y[i] < 0:
            y[i] = 0
            for k in range(rows.shape[1]):
                y[i] += rows[i, k]

    def f(x, rows):
        y = x - 1
        mend(y, rows, ndrange=len(y))
        return 2 * y

    x, rows = random(20, (20, 30))
    jitted, arrays = ka.jit(f), [gathering_interpreter.asarray(each) for each in (x, rows)]
    for _ in range(3):
        np.testing.assert_allclose(jitted(*arrays).numpy(), 2 * np.where(x < 1, rows.sum(1), x - 1))
    assert "elementwise+mend" in jitted.inspect(*arrays)


def test_a_first_share_is_written_straight_into_the_gradient():
    a, b = random((100, 100), (100, 100))
    (da, db), listing = third_call(lambda a, b: xp.sum((a @ b) ** 2) / 2, CPU, a, b)
    np.testing.assert_allclose([da, db], [a @ b @ b.T, a.T @ a @ b], atol=1e-9)
    assert "_add" not in listing and "copy" not in listing

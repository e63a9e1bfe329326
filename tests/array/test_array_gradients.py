import numpy as np
import pytest
from array_cases import IS_LONG, is_thorough

import ka
from ka import ad
from ka import array as xp
from ka.ad.modes import Recording

CPU = ka.backend("cpu")
WEIGHTS = np.random.default_rng(0).random((3, 20))


def changed_in_place(x):
    y = x * 1.0
    y *= y[0]
    y[y > 0.5] = 0.25
    y[[0, 0, 2], [1, 1, 3]] = x[1, :3]
    return xp.flip(y, out=y)


FUNCTIONS = {
    "broadcast": lambda x: xp.sin(x * x[0]) / (1 + x[:, :1]) + x[1, 2],
    "max": lambda x: xp.max(x * x, axis=0),
    "std": lambda x: xp.std(x, axis=0),
    "sort": lambda x: xp.sort(x) ** 2,
    "mask": lambda x: xp.sum(x[x > 0.5] ** 2),
    "in place": changed_in_place,
    "matmul": lambda x: (x @ x.T) @ x,
    "mapreduce": lambda x: xp.mapreduce(np.exp, lambda a, b: a + b + a * b / 99, x, init=x[0, 0]),
}
if IS_LONG:
    FUNCTIONS |= {
        "prod": lambda x: xp.prod(x + 0.5, axis=1, keepdims=True),
        "cumulative_prod": lambda x: xp.cumulative_prod(x + 0.5, axis=1),
        "mean": lambda x: xp.mean(x.T[::-1] ** 3),
        "join": lambda x: xp.roll(xp.concat([x[:1] ** 2, xp.diff(x, axis=0)]), 3),
        "take": lambda x: xp.take(x, [2, 2, 0], axis=0) ** 2,
        "where": lambda x: xp.where(x > 0.5, x, xp.clip(x * x, 0.01, 0.2)),
        "complex": lambda x: xp.imag(xp.exp(x * 1j)) + xp.abs(x + 1j),
        "linspace": lambda x: xp.linspace(x[0, 0], x[0, 1], 20) ** 2,
        "by key": lambda x: xp.sort(x, key=np.cos) ** 2,
        "vecdot": lambda x: xp.vecdot(x, x[0])[:, None],
    }


# On enough elements for several passes, chunks and teams.
LONG_FUNCTIONS = {
    "cumulative_sum": lambda x: xp.cumulative_sum(x - 0.5) ** 2 / len(x),
    "prod": lambda x: xp.prod(1 + (x - 0.5) / 50),
}
if IS_LONG:
    LONG_FUNCTIONS |= {
        "cumulative_prod": lambda x: xp.cumulative_prod(1 + (x - 0.5) / 50),
        "reduce": lambda x: xp.reduce(lambda a, b: a + b + a * b, (x - 0.5) / 50),
        "columns": lambda x: xp.cumulative_sum(x.reshape(-1, 40), axis=0).var(0),
    }


@pytest.mark.parametrize("name", FUNCTIONS)
def test_both_modes_and_second_order_against_differences(name, ka_backend):
    check_derivatives(lambda x: xp.sum(FUNCTIONS[name](x) * WEIGHTS), (3, 20), ka_backend)


@pytest.mark.parametrize("name", LONG_FUNCTIONS)
def test_long_axes_against_differences(name, ka_backend):
    check_derivatives(lambda x: xp.sum(LONG_FUNCTIONS[name](x)), 40040, ka_backend)


def check_derivatives(cost, shape, backend):
    if not is_thorough(backend):
        pytest.skip("KA_ARRAY_ROUNDS=2 runs this on OpenCL")
    rng, step, put = np.random.default_rng(1), 1e-6, backend.asarray
    a, v = rng.random(shape), rng.standard_normal(shape)
    slope = (cost(put(a + step * v)).item() - cost(put(a - step * v)).item()) / (2 * step)
    gradient = ad.grad(cost)
    assert (gradient(put(a)).numpy() * v).sum() == pytest.approx(slope, rel=1e-5)
    assert float(ad.jvp(cost, (put(a),), (put(v),))[1]) == pytest.approx(slope, rel=1e-5)
    curvature = (gradient(put(a + step * v)).numpy() - gradient(put(a - step * v)).numpy()) / (2 * step)
    (product,) = ad.hvp(cost, (put(a),), (put(v),))
    np.testing.assert_allclose(product.numpy(), curvature, atol=1e-6 * max(abs(curvature).max(), 1))


def test_a_row_added_to_a_matrix_then_summed(ka_backend):
    matrix, row = ka_backend.ones((300, 70), np.float32), ka_backend.ones(70, np.float32)
    found = ad.grad(lambda m, r, scale: xp.sum(m + r) * scale, (0, 1, 2))(matrix, row, 0.5)
    assert (found[0].numpy() == 0.5).all() and (found[1].numpy() == 150).all() and found[2] == 2 * 300 * 70


def test_sums_broadcasts_and_extremes_need_no_tape(ka_backend, monkeypatch):
    if not is_thorough(ka_backend):
        pytest.skip("KA_ARRAY_ROUNDS=2 runs this on OpenCL")
    slots, forward = [], Recording.forward
    monkeypatch.setattr(Recording, "forward", lambda self: (slots.append(self.plan.passes.slots), forward(self)))
    ad.grad(lambda x: xp.max(xp.exp(x * x[0]).sum(0)) + x.mean())(ka_backend.ones((300, 70)))
    assert slots and not any(slots)


def test_products_with_zeros():
    x = CPU.asarray([[2.0, 0, 3], [0, 5, 0], [2, 3, 4]])
    found = ad.grad(lambda x: xp.prod(x, axis=1).sum())(x)
    np.testing.assert_array_equal(found.numpy(), [[0, 6, 0], [0, 0, 0], [12, 8, 6]])


def test_tied_extremes_share_the_seed_evenly():
    x = CPU.asarray([1.0, 7, 7, 0, 7, -np.inf])
    np.testing.assert_allclose(ad.grad(xp.max)(x).numpy(), np.array([0, 1, 1, 0, 1, 0]) / 3)
    value, gradient = ad.value_and_grad(xp.min)(x)
    assert float(value) == -np.inf and gradient.tolist() == [0, 0, 0, 0, 0, 1]


def test_a_differentiated_float_stays_weak():
    def cost(scale):
        y = xp.map(lambda v, s: v * s, CPU.ones(3, np.float32), scale) + scale
        assert y.dtype == np.float32
        return xp.reduce(lambda a, b: a + b, y, init=scale)

    assert ad.grad(cost)(2.0) == 7


def test_a_numpy_operand_may_change_before_the_reverse_pass():
    def cost(x):
        factor = np.full(3, 2.0)
        total = xp.sum(x * factor)
        factor[:] = 9
        return total

    assert ad.grad(cost)(CPU.ones(3)).tolist() == [2, 2, 2]
    with pytest.raises(ka.DifferentiationError):
        ad.grad(lambda x: xp.add(x, 1, out=np.empty(3)).sum())(CPU.ones(3))

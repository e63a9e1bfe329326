"""Custom rules of functions that a differentiated program calls on the host."""

import functools
import inspect
import math

import numpy as np
import pytest

import ka
from ka import ad
from ka import array as xp

pytestmark = pytest.mark.filterwarnings("error:the custom rule")


@pytest.fixture
def backend(ka_backend, monkeypatch):
    monkeypatch.setenv("KA_BACKEND", ka_backend.name)
    return ka_backend


def root(x, steps=60):
    low, high = 0.0, 10.0
    for _ in range(steps):
        middle = (low + high) / 2
        if middle * middle < x:
            low = middle
        else:
            high = middle
    return low


@ad.custom_rule(root)
def root_rule(x):
    return (0.5 / root(x),)


def roots(x):
    low, high = xp.zeros_like(x), xp.full_like(x, 10)
    for _ in range(55):
        middle = (low + high) / 2
        below = middle * middle < x
        low, high = xp.where(below, middle, low), xp.where(below, high, middle)
    return low


ad.custom_rule(roots)(lambda x: (0.5 / roots(x),))
X = np.array([1.0, 4, 9])


def test_floats_in_both_modes_and_to_any_order():
    code = root.__code__
    assert ad.value_and_grad(lambda x: x + root(x))(4.0) == pytest.approx((6, 1.25))
    assert ad.jvp(lambda x: x * root(x=x, steps=55), (4.0,), (2.0,)) == pytest.approx((8, 6))
    assert ad.hvp(lambda x: x * root(x), (4.0,), (1.0,)) == pytest.approx((0.375,))
    assert ad.grad(ad.grad(ad.grad(root)))(4.0) == pytest.approx(3 / 8 / 32)
    assert ad.grad(lambda a: ad.grad(lambda b: b * root(a))(1.0))(4.0) == pytest.approx(0.25)
    assert root.__code__ is code and root_rule(4.0) == pytest.approx((0.25,))
    assert ad.grad(lambda x: x * len(inspect.signature(root).parameters))(1.0) == 2


def test_arrays_in_both_modes_and_nested(backend):
    def cost(x):
        return xp.sum(x * roots(x))

    np.testing.assert_allclose(ad.grad(cost)(X), 1.5 * X**0.5)
    np.testing.assert_allclose(ad.jvp(roots, (X,), (X,))[1].numpy(), 0.5 * X**0.5)
    np.testing.assert_allclose(ad.hvp(cost, (X,), (X,))[0], 0.75 * X**0.5)
    np.testing.assert_allclose(ad.grad(lambda x: xp.sum(ad.grad(cost)(x)))(X), 0.75 * X**-0.5)
    np.testing.assert_allclose(ad.grad(lambda x: root(x[1]) + root(xp.sum(x[:2]) - 1))(X), [0.25, 0.5, 0])


def test_kernels_and_the_host_share_a_rule(backend):
    @ka.kernel
    def kernel(y, x):
        y[ka.global_id()] = root(x[ka.global_id()])

    def cost(x, a):
        y = xp.empty_like(x)
        kernel(y, x, ndrange=3)
        return xp.sum(y + xp.map(root, x)) * root(a)

    kernel(y := np.zeros(3), X, ndrange=3, backend=backend)
    dx, da = ad.grad(cost, (0, 1))(X, 4.0)
    np.testing.assert_allclose([*y, *dx, da], [1, 2, 3, *(2 * X**-0.5), 3])


def test_a_function_may_leave_ka_and_its_rule_may_branch(backend):
    def outside(x, scale):
        return scale * np.sinh(np.asarray(x))

    @ad.custom_rule(outside)
    def _(x, scale):
        return scale * math.cosh(x) if x < 5 else 0.0, math.sinh(x)

    dx, dscale = ad.grad(lambda x, a: xp.sum(outside(x, a)), (0, 1))(X, 2.0)
    np.testing.assert_allclose([*dx, dscale], [*(2 * np.cosh(X) * (X < 5)), np.sinh(X).sum()])


def test_one_number_from_an_array_and_structured_arguments(backend):
    def norm(x, pair, *, unit=1):
        return float(np.linalg.norm(x.numpy())) * math.prod(pair) * unit

    @ad.custom_rule(norm)
    def _(x, pair, unit=1):
        length = float(np.linalg.norm(x.numpy()))
        return x / length * math.prod(pair) * unit, (length * pair[1] * unit, None)

    dx, dpair = ad.grad(lambda x, pair: norm(x, pair, unit=2), (0, 1))(np.array([3.0, 4]), (1.0, 5.0))
    np.testing.assert_allclose([*dx, *dpair], [6, 8, 50, 0])


def test_rules_of_closures_wrappers_and_pickled_functions():
    def cost(x):
        step = 0.5

        def rounded(v):
            return step * round(v / step)

        ad.custom_rule(rounded)(lambda v: (1.0,))
        return rounded(x) ** 2

    assert ad.grad(cost)(1.4) == 3
    cached = functools.lru_cache(lambda v: math.floor(v))
    ad.custom_rule(cached)(lambda v: (7.0,))
    assert ad.grad(lambda x: 1.0 * cached(x))(1.5) == 7
    cloudpickle = pytest.importorskip("cloudpickle")
    assert ad.grad(cloudpickle.loads(cloudpickle.dumps(cached.__wrapped__)))(1.5) == 7


def test_what_a_rule_cannot_cover_is_named(backend):
    def scaled(a):
        def inner(x):
            return a * x

        ad.custom_rule(inner)(lambda x: (a,))
        return inner(a)

    with pytest.warns(UserWarning, match="custom rule <lambda> of inner does not cover"):
        assert ad.grad(scaled)(3.0) == 6

    def square(x):
        return x * x

    ad.custom_rule(square)(lambda x: 2 * x)
    with pytest.warns(UserWarning, match="of square is not used: it must return a tuple") as caught:
        assert ad.grad(square)(3.0) == 6
    assert caught[0].filename == __file__

    def in_place(x):
        x *= 2
        return x

    cases = (in_place, "in place"), (lambda x: x[:2], "element by element"), (lambda x: (x, x), "tuple")
    for function, message in cases:
        ad.custom_rule(function)(lambda x: (2.0,))
        with pytest.raises(ka.DifferentiationError, match=f"has a custom rule.*{message}"):
            ad.vjp(function, X)


def test_a_rule_on_a_kernel_warns(backend):
    @ka.kernel
    def double(x):
        x[0] *= 2

    def cost(x):
        double(x, ndrange=1)
        return x[0]

    with pytest.warns(UserWarning, match="custom rule <lambda> of double is not used"):
        ad.custom_rule(double)(lambda x: (3.0,))
    with pytest.warns(UserWarning, match="custom rule <lambda> of double is not used"):
        assert ad.grad(cost)(np.ones(1)).tolist() == [2]


def test_several_results_and_whole_jacobians_as_in_kernels():
    def normalised(v):
        return np.sqrt(v @ v), v / np.sqrt(v @ v)

    def ruled(v):
        return normalised(v)

    @ad.custom_rule(ruled)
    def _(v):  # twice the true slopes, to show that they are used
        length, unit = normalised(v)
        return (2 * unit,), (2 * (np.eye(2) - unit[:, None] * unit) / length,)

    def total(v):
        length, unit = ruled(v)
        return length + unit[0]

    v = np.array([3.0, 4.0])
    assert np.allclose(ad.grad(total)(v), 2 * np.array([0.6 + 16 / 125, 0.8 - 12 / 125]))
    assert np.isclose(float(ad.jvp(total, (v,), (np.array([0.0, 1]),))[1]), 2 * (0.8 - 12 / 125))

"""Custom rules, and the derivatives of functions that the front end composes from other ops."""

import cmath
import math

import numpy as np
import pytest

import ka
from ka import ad


def slopes(function, points, backend):
    @ka.kernel
    def apply(y, x):
        i = ka.global_id()
        y[i] = function(x[i])

    x = np.array(points, float)
    dy = np.zeros_like(x)
    ad.forward(apply, ad.Duplicated(x * 0, dy), ad.Duplicated(x, x * 0 + 1), ndrange=x.size, backend=backend)
    return dy


COMPOSED = [
    lambda x: x % 0.75 + 7 % (x + 4) + x // 0.3 + math.remainder(x, 0.9) + math.modf(x)[0] + round(x, 1),
    lambda x: math.ldexp(x, 3) + math.frexp(x)[0] + math.nextafter(x, 9) + math.degrees(x) + abs(x) ** 0.5 + x**-3,
    lambda x: np.logaddexp(x, 1.3) + np.clip(x, -1, 1) + np.sinc(x) + np.fmin(x, 0) + np.where(x > 0, x, x * x),
    lambda x: sum(abs(f(complex(x, 0.4) / (1 - 2j * x))) for f in (cmath.sqrt, cmath.log, cmath.tanh, cmath.asin)),
    lambda x: cmath.sqrt(complex(x - 1.3, 2)).real + (complex(x, 1) ** (0.5 + 1j)).imag,
]


@pytest.mark.parametrize("function", COMPOSED)
def test_composed_functions_match_finite_differences(interpreter, function):
    points, h = [1.3, -0.41, 2.17], 1e-6
    expected = [(function(x + h) - function(x - h)) / (2 * h) for x in points]
    np.testing.assert_allclose(slopes(function, points, interpreter), expected, rtol=1e-6)


def test_slopes_at_special_points_and_stop_gradient(interpreter):
    assert slopes(lambda x: x % 1.0 + math.modf(x)[0], [2.0], interpreter) == 2
    assert slopes(lambda x: x * sum(ka.stop_gradient((x, x * 1j))).imag, [3.0], interpreter) == 3


def test_a_custom_rule_is_noticed_and_may_call_its_function(interpreter):
    def softplus(x, sharpness=1):
        return math.log1p(math.exp(sharpness * x))

    assert slopes(softplus, [0.0], interpreter) == 0.5
    ad.custom_rule(softplus)(lambda x, sharpness: (3 * softplus(x), None))
    assert slopes(softplus, [0.0], interpreter) == pytest.approx(3 * math.log(2))


def test_a_bad_rule_stops_only_differentiation(interpreter):
    def product(x, y):
        return x * y

    ad.custom_rule(product)(lambda x, y: (y,))

    @ka.kernel
    def square(a):
        a[0] = product(a[0], a[0])

    a = np.array([3.0])
    square(a, ndrange=1, backend=interpreter)
    assert a[0] == 9
    with pytest.raises(ka.DifferentiationError, match="tuple of 2"):
        ad.reverse(square, ad.Duplicated(a, np.ones(1)), ndrange=1, backend=interpreter)

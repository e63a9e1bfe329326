"""check_gradients of plain functions."""

import numpy as np
import pytest

from ka import ad
from ka import array as xp
from ka.testing import check_gradients

X = np.linspace(0.5, 1.5, 3)


def test_any_structure_of_arguments_and_results(quick_backend):
    def f(p, n, a, *, power):
        p["x"] *= a
        return xp.sum(p["x"] ** power) * p["y"], {"v": xp.sin(p["x"]), "n": n}

    x = quick_backend.asarray(X, copy=True)
    check_gradients(f, {"x": x, "y": 2.0, "index": np.arange(2)}, 3, 0.5, power=2)
    assert x.tolist() == X.tolist()


def squared(slope, modes):
    f = ad.custom_vjp(lambda x: np.asarray(x) ** 2)
    if "reverse" in modes:
        f.defvjp(lambda x: (f(x), x), lambda x, cotangent: (slope * x * cotangent,))
    if "forward" in modes:
        f.defjvp(lambda args, tangents: (f(*args), (2 if "reverse" in modes else slope) * args[0] * tangents[0]))
    return f


@pytest.mark.parametrize("modes", ["forward", "reverse", "forward and reverse"])
def test_the_rules_that_a_function_has_are_checked(modes):
    check_gradients(squared(2, modes), X)
    with pytest.raises(AssertionError, match=f"(?=.*{modes} mode).*x\\[0\\]"):
        check_gradients(squared(2.001, modes), X)


def test_nothing_to_check_is_a_failure():
    with pytest.raises(AssertionError, match="no float argument"):
        check_gradients(lambda n: 2.0 * n, 3)

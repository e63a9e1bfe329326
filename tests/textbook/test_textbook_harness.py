"""`verify` notices a single wrong element among thousands."""

import numpy as np
import pytest

import ka


@ka.kernel
def spoiled_square(y, x, lost_value, lost_slope):
    i = ka.global_id()
    if i != lost_value:
        y[i] = x[i] * (ka.stop_gradient(x[i]) if i == lost_slope else x[i])


def test_one_wrong_element_is_found(verify, mode, rng):
    def check(lost_value=-1, lost_slope=-1):
        arguments = {"y": np.zeros_like(x), "x": x, "lost_value": lost_value, "lost_slope": lost_slope}
        verify(spoiled_square, lambda x, **rest: {"y": x * x}, arguments, "x", ndrange=5000)

    x = 1 + rng.random(5000, np.float32)
    check()
    with pytest.raises(AssertionError, match="the value of y"):
        check(lost_value=4999)
    if mode != "value":
        with pytest.raises(AssertionError, match="the tangent of y|the gradient of x"):
            check(lost_slope=4999)

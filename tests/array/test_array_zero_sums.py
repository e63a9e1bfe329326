"""The sign of a sum of negative zeros is NumPy's."""

import numpy as np
import pytest

import ka
from ka import array as xp

_SUMS = [
    lambda lib, x: lib.sum(x),
    lambda lib, x: lib.sum(x[0, :1]),
    lambda lib, x: lib.sum(x, axis=0),
    lambda lib, x: lib.sum(x, axis=()),
    lambda lib, x: lib.mean(x, axis=1),
    lambda lib, x: lib.vecdot(lib.ones_like(x), x),
    lambda lib, x: x @ lib.ones_like(x).T,
    lambda lib, x: lib.cumulative_sum(x[0]),
]


def signs(values):
    values = np.asarray(values)
    return np.signbit([values.real, values.imag]).tolist()


@pytest.mark.parametrize("dtype", [np.float16, np.complex64, np.float64])
def test_sums_of_negative_zeros(ka_backend, dtype):
    x = -np.zeros((2, 40), dtype)
    for total in _SUMS:
        assert signs(total(xp, ka_backend.asarray(x)).numpy()) == signs(total(np, x))


def test_sums_of_negative_zeros_in_a_kernel(ka_backend):
    def sums(y, x):
        y[0], y[1], y[2], y[3], y[4] = x.sum(), np.sum(x), sum(x), x.mean(), x @ y[5:]

    x, got, want = -np.zeros(2), np.ones(7), np.ones(7)
    sums(want, x)
    ka.kernel(sums)(got, x, ndrange=1, backend=ka_backend)
    assert signs(got) == signs(want)

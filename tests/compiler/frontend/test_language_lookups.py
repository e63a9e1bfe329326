"""np.searchsorted, np.interp and np.select, against NumPy."""

import numpy as np
import pytest
from language_harness import agree

import ka
from ka import ad

KNOTS, HEIGHTS = np.array([-1.0, 0, 0, 2, 5]), np.array([3, 1, 2, np.inf, 7], np.float32)
SHUFFLED, ORDER = np.array([2, np.nan, -1, 0, 0]), np.array([2, 3, 4, 0, 1])
for table in (KNOTS, HEIGHTS, SHUFFLED, ORDER):
    table.setflags(write=False)


def searches(x):
    return (
        np.searchsorted(KNOTS, x),
        np.searchsorted(KNOTS, x, side="right"),
        np.searchsorted(SHUFFLED, x, "right", ORDER),
        np.searchsorted((0.1, 1), x),
    )


def interpolations(x):
    return (
        np.interp(x, KNOTS, HEIGHTS),
        np.interp(x, (0, 4), (1, x), left=-7, right=x),
        np.interp(x, (1,), (2j,)),
        np.interp(x, (3.5, -1, 1), (1, 2, 4), period=4),
    )


def selections(x):
    return np.select([x < 0, x < 2], [-1.0, x * x], 5)[()], np.select([x > 1], [2])[()]


def on_arrays(x):
    v = np.array([x, 1 - x])
    return (*np.searchsorted(KNOTS, v), *np.interp(v, (0, 4), (1, 3)), *np.select([v < 0, v < 2], [x, v * v], 5))


def test_lookups_agree_with_numpy():
    x = np.float32([-np.inf, -2, -1, -0.5, 0, 0.1, 1, 2, 3.75, 5, 6, np.nan])
    agree("cpu", [searches, interpolations, selections, on_arrays], x, ulps=2)


@ka.kernel
def interpolate(out, x, points, values):
    i = ka.global_id()
    out[i] = np.interp(x[i], points, values)


def test_interp_has_slopes_at_its_knots_and_checks_its_lengths(ka_backend):
    given = np.array([-1.0, 0, 0.5, 1, 3]), np.array([0.0, 1, 3]), np.array([1.0, 3, 9])
    shadows = [np.zeros_like(each) for each in given]
    result = ad.Duplicated(np.zeros(5), np.ones(5))
    ad.reverse(interpolate, result, *map(ad.Duplicated, given, shadows), ndrange=5, backend=ka_backend)
    assert [each.tolist() for each in shadows] == [[0, 2, 2, 3, 3], [-3, -4, -3], [2.5, 1.5, 1]]
    with pytest.raises(ka.KernelAssertionError, match="length"):
        interpolate(np.zeros(5), given[0], given[1], given[0], ndrange=5, backend=ka_backend)
        ka_backend.synchronize()

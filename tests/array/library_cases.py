"""Samples and comparisons for the tests of transforms and linear algebra."""

import numpy as np
import pytest

import ka

rng = np.random.default_rng(0)


def sample(shape, is_complex=False):
    return rng.normal(size=shape) + 1j * rng.normal(size=shape) if is_complex else rng.normal(size=shape)


def close(found, expected, tolerance=1e-11):
    found = np.asarray(found.numpy() if isinstance(found, ka.Array) else found)
    assert (found.shape, found.dtype) == (np.shape(expected), np.asarray(expected).dtype)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=1))


def with_float64(backend):
    if not backend.limits.has_float64:
        pytest.skip("the references are in float64")
    return backend

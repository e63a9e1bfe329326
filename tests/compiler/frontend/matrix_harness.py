"""Runs a function of matrices in a kernel, an item for each member of a stack."""

import os

import numpy as np
import pytest
from array_harness import results_of

import ka
from ka import ad
from ka.custom_rules import origin_of

IS_FULL = bool(os.environ.get("KA_ALL_MATRICES"))  # which adds what takes longer to compile


def in_full_runs(test):
    test.__test__ = IS_FULL
    return test


def cases(usual, further):
    chosen = [*usual, *further] if IS_FULL else usual
    return pytest.mark.parametrize(("shape", "dtype"), chosen, ids=[f"{m}x{n}-{dtype}" for (m, n), dtype in chosen])


def dagger(a):
    return np.conjugate(np.swapaxes(a, -1, -2))


def normal(rng, shape, dtype):
    x = rng.standard_normal(shape)
    return (x + 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else x).astype(dtype)


def with_values(rng, shape, dtype, values, is_symmetric=False):
    """A random matrix with these singular values or eigenvalues."""
    u, v = (np.linalg.qr(normal(rng, (n, min(shape)), np.result_type(dtype, float))).Q for n in shape)
    return (u * values @ dagger(u if is_symmetric else v)).astype(dtype)


@ka.kernel
def store_results(outs, f, stack):
    i = ka.global_id()
    for out, result in zip(outs, results_of(f(stack[i]))):
        assert np.shape(result) == out.shape[1:] and np.asarray(result).dtype == out.dtype
        out[i] = result


def outputs(f, stack):
    """With the shapes and dtypes that NumPy gives."""
    if origin_of(f):  # a gradient
        return (np.zeros_like(stack),)
    example = (np.eye(*stack.shape[-2:]) + np.zeros(stack.shape[1:])).astype(stack.dtype)
    return tuple(np.zeros((len(stack), *np.shape(x)), np.asarray(x).dtype) for x in results_of(f(example)))


def each(backend, f, stack):
    outs, before = outputs(f, stack), stack.copy()
    store_results(outs, f, stack, ndrange=len(stack), backend=backend)
    np.testing.assert_array_equal(stack, before)
    return outs


def pushed(backend, f, stack, direction):
    pairs = ad.Duplicated(outputs(f, stack), outputs(f, stack))
    ad.forward(store_results, pairs, f, ad.Duplicated(stack, direction), ndrange=len(stack), backend=backend)
    return pairs.shadow


def pulled(backend, f, stack, seeds):
    pairs, found = ad.Duplicated(tuple(map(np.zeros_like, seeds)), tuple(map(np.copy, seeds))), np.zeros_like(stack)
    ad.reverse(store_results, pairs, f, ad.Duplicated(stack, found), ndrange=len(stack), backend=backend)
    return found

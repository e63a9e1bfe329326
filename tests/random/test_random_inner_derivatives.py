"""Derivatives inside random kernels against complex steps, and those kernels' own against differences of them."""

import os

import numpy as np
import pytest
from derivative_writer import INPUTS, DerivativeWriter
from random_cases import module_of

from ka import ad

COUNT, SERIES = int(os.environ.get("KA_RANDOM_KERNELS", 2)), int(os.environ.get("KA_RANDOM_SEED", 0))
BACKEND = os.environ.get("KA_BACKEND") or "debug"
ITEMS = 3


def gradients(reference, x, table, counts, weights, c):
    def total(i, point):
        f = reference.function(c * x[i, 0], table[i], int(counts[i]))
        first, second = f(reference.Pair(point[0], point[1]), point[2:])
        return first + second @ weights

    return np.array([[total(i, x[i] + 1e-30j * e).imag * 1e30 for e in np.eye(INPUTS)] for i in range(ITEMS)])


@pytest.mark.parametrize("seed", range(100_000 * SERIES, 100_000 * SERIES + COUNT))
def test_inner_derivatives(seed):
    source = DerivativeWriter(seed).module()
    print(source)
    kernel, reference = module_of(source).kernel, module_of(source.replace("REFERENCE = False", "REFERENCE = True"))
    rng = np.random.default_rng(seed)
    x, dx, seeds = rng.uniform(-1, 1, (3, ITEMS, INPUTS))
    table, dtable = rng.uniform(-1, 1, (2, ITEMS, 3))
    counts, weights, c, dc = np.array([0, 2, 5]), rng.uniform(-1, 1, 3), 0.7, 0.4
    expected = gradients(reference, x, table, counts, weights, c)

    def moved(h):
        return gradients(reference, x + h * dx, table + h * dtable, counts, weights, c + h * dc)

    slopes = (8 * (moved(1e-7) - moved(-1e-7)) - moved(2e-7) + moved(-2e-7)) / 12e-7  # some loops are chaotic
    scale = 1 + np.abs(slopes).max()
    options = {"ndrange": ITEMS, "backend": BACKEND}

    out = np.zeros_like(x)
    kernel(out, x, table.copy(), counts, weights, c, **options)
    np.testing.assert_allclose(out, expected, 1e-9, 1e-11 * scale)

    tangent = np.zeros_like(x)
    shadowed = ad.Duplicated(out, tangent), ad.Duplicated(x, dx), ad.Duplicated(table.copy(), dtable.copy())
    ad.forward(kernel, *shadowed, counts, weights, ad.Duplicated(c, dc), **options)
    np.testing.assert_allclose(tangent, slopes, 1e-5, 1e-6 * scale)

    bx, btable = np.zeros_like(x), np.zeros_like(table)
    shadowed = ad.Duplicated(out, seeds.copy()), ad.Duplicated(x, bx), ad.Duplicated(table.copy(), btable)
    bc = ad.reverse(kernel, *shadowed, counts, weights, ad.Active(c), **options)[-1]
    found = np.vdot(bx, dx) + np.vdot(btable, dtable) + bc * dc
    np.testing.assert_allclose(found, np.vdot(tangent, seeds), 1e-9, 1e-10 * scale)

"""Large kernels against their own source, run as plain Python. On complex numbers it gives derivatives too."""

import cmath
import itertools
import math
import os
import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from large_kernel_writer import INTEGERS, LargeWriter
from random_cases import kernel_of

from ka import ad

TOLERANCES = {"float32": 1e-4, "float64": 1e-11}  # relative to the largest element, or to the norm of a sum's terms
STEP = 1e-30


def for_seeds(quick):
    """Each seed is a test of its own, so that pytest-xdist shares them out."""
    first = 1_000_000 * int(os.environ.get("KA_RANDOM_SEED", 0))
    return pytest.mark.parametrize("seed", range(first, first + int(os.environ.get("KA_RANDOM_KERNELS", quick))))


class LargeCase:
    def __init__(self, seed, backend):
        rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.dtype = rng.choice(["float32", "float32", "float64"])
        self.size, self.groups = rng.choice([(32, 1), (32, 1), (32, 2), (64, 1)])
        n, m, loaded, length = (rng.choice([rng.randint(70, 200), 96, 128]) for _ in range(4))
        # A compiler knows that extents are not negative, and so writes their loops in another way.
        extents = {"x.shape[0]": length, "len(x)": length, "k.shape[0]": loaded, "k.size": loaded}
        sizes = {"n": n, "m": m, "k[0]": loaded} | extents
        writer = LargeWriter(rng, self.dtype, self.size, self.groups, sizes)
        self.source = writer.module()
        print(self.source)  # pytest shows it after a failure
        self.kernel, items = kernel_of(self.source), self.size * self.groups
        self.launch = {"ndrange": items, "workgroup": self.size, "backend": backend}
        self.y, self.tallies = np.zeros((items, writer.live), self.dtype), np.zeros((items, INTEGERS), np.int64)
        self.x, self.a = self.random(length), 0.75
        self.integers = np.int32([loaded] + [1] * (loaded - 1)), n, np.int32(m), rng.choice([24, 32, 50])

    def random(self, shape):
        return self.numbers.uniform(-1, 1, shape).astype(self.dtype)

    def in_python(self, x, a):
        """Each item is a generator that yields at barriers. Arrays hold Python's own numbers, which are faster."""
        y, tallies, (k, *scalars) = np.zeros(self.y.shape, complex), np.zeros_like(self.tallies), self.integers
        text = self.source.partition("@ka.kernel\n")[2].replace("ka.barrier()", "yield") + "    yield\n"
        code = compile(text, "<kernel>", "exec")
        functions = SimpleNamespace(ceil=math.ceil, sin=cmath.sin, cos=cmath.cos)

        def item(group, lane, tile):
            ka = SimpleNamespace(
                global_id=lambda: group * self.size + lane,
                local_id=lambda: lane,
                group_id=lambda: group,
                local_array=lambda size, dtype: tile,
                private_array=lambda size, dtype: [0.0] * size,
                unroll=iter,
            )
            names = {"ka": ka, "math": functions, "REAL": float, "SIZE": self.size, "LIVE": y.shape[1]}
            names["np"] = SimpleNamespace(int32=int)
            exec(code, names)
            return names["kernel"](y, tallies, x.astype(object), k.astype(object), a, *map(int, scalars))

        for group in range(self.groups):
            tile = [0.0] * self.size
            for _ in itertools.zip_longest(*(item(group, lane, tile) for lane in range(self.size))):
                pass
        return y, tallies

    def run(self, launch, expected, y=None, x=None, a=None):
        """`y`, `x` and `a` are annotations of those arguments."""
        self.y[...], self.tallies[...] = 0, 0
        k, *scalars = self.integers
        result = launch(y or self.y, self.tallies, x or self.x, k, a or self.a, *scalars, **self.launch)
        np.testing.assert_array_equal(self.tallies, expected[1], err_msg="integers")
        self.compare("values", self.y, expected[0].real)
        return result

    def compare(self, what, found, expected, scale=None):
        tolerance = TOLERANCES[self.dtype] * (scale or np.abs(expected).max())
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, equal_nan=False, err_msg=what)


@for_seeds(quick=3)
def test_large_values(ka_backend, seed):
    case = LargeCase(seed, ka_backend)
    case.run(case.kernel, case.in_python(case.x, case.a))


@for_seeds(quick=1)
def test_large_derivatives(ka_backend, seed):
    case = LargeCase(seed, ka_backend)
    dx, da, seeds = case.random(case.x.shape), 0.5, case.random(case.y.shape)
    expected = case.in_python(case.x + 1j * STEP * dx.astype(float), case.a + 1j * STEP * da)
    slopes = expected[0].imag / STEP

    dy = np.zeros_like(case.y)
    annotations = ad.Duplicated(case.y, dy), ad.Duplicated(case.x, dx), ad.Duplicated(case.a, da)
    case.run(partial(ad.forward, case.kernel), expected, *annotations)
    case.compare("tangents", dy, slopes)

    gradient = np.zeros_like(case.x)
    annotations = ad.Duplicated(case.y, seeds.copy()), ad.Duplicated(case.x, gradient), ad.Active(case.a)
    returned = case.run(partial(ad.reverse, case.kernel), expected, *annotations)
    found = gradient @ dx.astype(float) + returned[4] * da
    case.compare("the dot-product test", found, np.sum(slopes * seeds), scale=np.linalg.norm(slopes * seeds))

"""Random functions of small arrays against NumPy running the same body: values, and both modes by complex steps.

KA_RANDOM_KERNELS sets how many each test tries, and KA_RANDOM_SEED picks another series.
"""

import os
import runpy

import numpy as np
import pytest
from small_array_writer import Writer

import ka
from ka import ad

ITEMS = 5
STEP = 1e-30


def seeds(quick, offset=0):
    first = 1_000_000 * int(os.environ.get("KA_RANDOM_SEED", 0)) + offset
    return pytest.mark.parametrize("seed", range(first, first + int(os.environ.get("KA_RANDOM_KERNELS", quick))))


class Case:
    def __init__(self, seed, folder):
        path, self.rng = folder / "case.py", np.random.default_rng(seed)
        path.write_text(source := Writer(seed).source())
        print(source[source.index("def body") :])
        self.module = runpy.run_path(str(path))
        self.order = self.rng.choice(["C", "C", "F"])
        self.flags = self.rng.integers(0, 3, (ITEMS, 6))
        self.start = self.noise()

    def noise(self):
        shapes = (ITEMS, 3), (ITEMS, 3, 3), (ITEMS, 9, 3), (3, 3), (3, 3)
        return [self.rng.uniform(-1, 1, shape) for shape in shapes]

    def copies(self, arrays):
        return [np.array(array, order=self.order) for array in arrays]

    def by_numpy(self, arrays):
        x, m, out, shared, total = arrays = self.copies(arrays)
        for i in range(ITEMS):
            self.module["body"](x[i], m[i], out[i], shared, total, self.flags[i])
        return arrays

    def launch(self, how, backend, *arguments):
        try:
            how(self.module["kernel"], *arguments, self.flags, ndrange=ITEMS, backend=backend)
        except ka.CompileError as error:
            if ".copy()" not in error.message:
                raise
            pytest.skip("ka refuses aliasing that it cannot represent")


def require_close(found, expected):
    for got, want in zip(found, expected):
        np.testing.assert_allclose(got, want, 1e-7, 1e-9)


def check_values(case, backend):
    arrays = case.copies(case.start)
    case.launch(lambda kernel, *args, **options: kernel(*args, **options), backend, *arrays)
    require_close(arrays, case.by_numpy(case.start))


@seeds(quick=4)
def test_the_compiler_and_the_debug_backend_keep_the_meaning(seed, tmp_path, interpreter):
    case = Case(seed, tmp_path)
    check_values(case, interpreter)
    check_values(case, "debug")


@seeds(quick=1, offset=100_000)
def test_each_backend_agrees_with_numpy(seed, tmp_path, ka_backend):
    check_values(Case(seed, tmp_path), ka_backend)


@seeds(quick=1, offset=200_000)
def test_both_modes_agree_with_complex_steps(seed, tmp_path, interpreter):
    case = Case(seed, tmp_path)
    direction, weights = case.noise(), case.noise()
    moved = case.by_numpy([array + 1j * STEP * change for array, change in zip(case.start, direction)])
    expected = [array.imag / STEP for array in moved]
    tangents, gradients = case.copies(direction), case.copies(weights)
    case.launch(ad.forward, interpreter, *map(ad.Duplicated, case.copies(case.start), tangents))
    require_close(tangents, expected)
    case.launch(ad.reverse, interpreter, *map(ad.Duplicated, case.copies(case.start), gradients))
    require_close([sum(map(np.vdot, gradients, direction))], [sum(map(np.vdot, weights, expected))])

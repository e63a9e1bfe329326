"""Reverse mode against forward mode, which keeps no tape, on kernels that make it choose what to keep."""

import os

import numpy as np
import pytest
from random_cases import module_of
from tape_writer import GROUP, TapeWriter

from ka import ad

COUNT, SERIES = int(os.environ.get("KA_RANDOM_KERNELS", 1)), int(os.environ.get("KA_RANDOM_SEED", 0))
BACKEND = os.environ.get("KA_BACKEND") or "cpu"


@pytest.mark.parametrize("seed", range(100_000 * SERIES, 100_000 * SERIES + COUNT))
def test_tapes(seed):
    source = TapeWriter(seed).module()
    print(source)
    kernel, rng = module_of(source).kernel, np.random.default_rng(seed)
    items = 2 * GROUP
    shapes = (items, 4), 11, (items, 7), items
    values, directions, seeds = ([rng.uniform(-1, 1, shape) for shape in shapes] for _ in range(3))

    def run(mode, shadows, n):
        annotated = [ad.Duplicated(value.copy(), shadow.copy()) for value, shadow in zip(values, shadows)]
        counts = np.array([0, 1, n, 32, 33, 2, 64, 65]) % (n + 1)
        tape = mode(kernel, *annotated, counts, n, 3, ndrange=items, workgroup=GROUP, backend=BACKEND)
        if mode is ad.augmented_forward:
            tape.reverse()
        return annotated[0].value, [each.shadow for each in annotated]

    for n in (6,) if BACKEND == "debug" else (6, 70):
        expected, tangents = run(ad.forward, directions, n)
        found, adjoints = run(ad.reverse if seed % 2 else ad.augmented_forward, seeds, n)
        np.testing.assert_allclose(found, expected, 1e-10, 1e-12)
        forwards, backwards = sum(map(np.vdot, tangents, seeds)), sum(map(np.vdot, adjoints, directions))
        assert backwards == pytest.approx(forwards, abs=1e-10)

import numba
import numpy as np
import pytest

import ka
from ka_cpu.runtime.scheduler import scheduler


@ka.kernel
def deposit(table, line, total, keys, values):
    i = ka.global_id()
    table[keys[i]] += values[i]
    for offset in ka.unroll(range(3)):
        line[i + offset] += values[i]
    total[0] += values[i]


@pytest.mark.parametrize("cells", [7, 1 << 21])
def test_sums_do_not_depend_on_the_threads(cells):
    n, rng, most, found = 1 << 19, np.random.default_rng(0), numba.get_num_threads(), set()
    keys, values = rng.integers(0, 7, n), rng.random(n, np.float32)
    with scheduler:
        scheduler.request_threads(1.0)
    jitted = ka.jit(lambda *arrays: deposit(*arrays, ndrange=n))
    try:
        for threads in [most, 1] * 3:
            numba.set_num_threads(threads)
            sums = [np.zeros(size, np.float32) for size in (cells, n + 2, 1)]
            with ka.deterministic():
                jitted(*sums, keys, values)
            found.add(b"".join(each.tobytes() for each in sums))
    finally:
        numba.set_num_threads(most)
    assert len(found) == 1
    expected = np.bincount(keys, values, cells), np.convolve(values, [1, 1, 1]), values.sum(dtype=float)
    for each, exact in zip(sums, expected):
        np.testing.assert_allclose(each, exact, rtol=1e-4)

import itertools

import numpy as np

from ka.program.regions import contains, meets, region_of

CELLS = np.arange(5 * 6 * 4, dtype=np.int16).reshape(5, 6, 4)


def region(view):
    return region_of(view.ctypes.data - CELLS.ctypes.data, view.shape, view.strides, view.itemsize)


def test_answers_are_certain():
    rng = np.random.default_rng(0)
    parts = [np.s_[:], np.s_[1:-1], np.s_[::2], np.s_[::-1], np.s_[:1], np.s_[-1:], np.s_[1::3], np.s_[2:]]
    views = [CELLS[tuple(parts[n] for n in rng.integers(8, size=3))].transpose(rng.permutation(3)) for _ in range(120)]
    views += [CELLS.ravel()[start::step] for start in (0, 3) for step in (1, 5, 8)]
    for (a, in_a), (b, in_b) in itertools.product([(region(view), {*view.flat}) for view in views], repeat=2):
        assert meets(a, b) or not in_a & in_b
        assert not contains(a, b) or in_b <= in_a


def test_a_halo_misses_the_interior():
    interior = region(CELLS[1:-1, 1:-1, 1:-1])
    for side in (CELLS[0], CELLS[:, 0], CELLS[:, -1], CELLS[:, :, 0], CELLS[:, :, -1]):
        assert not meets(interior, region(side))
    assert contains(interior, region(CELLS[2, 1:-1, 2]))

"""It needs 7 GB of memory, so only tools/platforms.py runs it."""

import numpy as np

from ka.mpi import all_reduce


def test_more_elements_than_a_c_int_counts():
    x = np.zeros(2**31 + 5, np.int8)
    x[[0, 2**30, -1]] = 1, 2, 3
    total = all_reduce(x)
    assert total.shape == x.shape and total[[0, 2**30, -1]].tolist() == [1, 2, 3] and np.count_nonzero(total) == 3

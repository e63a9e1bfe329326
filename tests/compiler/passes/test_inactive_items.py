"""Barriers and group operations with padding, early returns and faults, on every backend."""

import inspect

import numpy as np
import pytest

import ka


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(n for n, line in enumerate(lines) if text in line)


def under_branch(a):
    if ka.local_id() < 2:  # varies
        ka.barrier()  # refused


def under_count(a):
    for _ in range(a[ka.global_id()]):  # varies
        a[0] = ka.group_sum(1)  # refused


def under_break(a):
    while True:  # varies
        ka.barrier()  # refused
        if a[ka.local_id()] > 0:
            break


def under_merged_value(a):
    count = 1 if ka.local_id() else 2
    if a[0] > 0:
        for _ in range(count):  # varies
            ka.barrier()  # refused


def before_return(a):
    if ka.local_id() == 0:  # varies
        ka.barrier()  # refused
        return
    a[ka.global_id()] = 1


def optimised_away(a):
    if ka.local_id() < 1000:  # varies
        ka.barrier()  # refused


@pytest.mark.parametrize(
    "function", [under_branch, under_count, under_break, under_merged_value, before_return, optimised_away]
)
def test_divergent_collective_is_refused(function):
    with pytest.raises(ka.CompileError, match="every item of the workgroup must reach") as caught:
        ka.kernel(function)(np.ones(4, np.int64), ndrange=4, workgroup=4, backend="cpu")
    assert caught.value.location.line == line_of(function, "# refused")
    assert f"line {line_of(function, '# varies')} " in caught.value.message


def test_tiled_matmul_in_partial_groups(ka_backend):
    def tiled(out, a, b):
        (row, col), (y, x), n = ka.global_id(), ka.local_id(), len(a)
        left, right = ka.local_array((16, 16), a.dtype), ka.local_array((16, 16), a.dtype)
        total = 0.0
        for base in range(0, n, 16):
            left[y, x] = a[row, base + x] if row < n and base + x < n else 0
            right[y, x] = b[base + y, col] if base + y < n and col < n else 0
            ka.barrier()
            for k in range(16):
                total += left[y, k] * right[k, x]
            ka.barrier()
        if ka.in_range():
            out[row, col] = total

    out, ones = np.zeros((20, 20)), np.ones((20, 20))
    options = {"ndrange": (20, 20), "workgroup": (16, 16), "backend": ka_backend}
    with pytest.raises(ka.LaunchError, match="masked"):
        ka.kernel(tiled)(out, ones, ones, **options)
    ka.kernel(masked=False)(tiled)(out, ones, ones, **options)
    np.testing.assert_array_equal(out, 20)


@ka.kernel(masked=True)
def tree_sum(sums, plus_own, x, width):
    me, own = ka.local_id(), x[ka.global_id()]
    tile = ka.local_array(ka.group_size(), x.dtype)
    tile[me] = own
    ka.barrier()
    half = width // 2
    while half > 0:
        if me < half:
            tile[me] += tile[me + half]
        ka.barrier()
        half //= 2
    plus_own[ka.global_id()] = tile[0] + own
    if me == 0:
        sums[ka.group_id()] = tile[0]


@pytest.mark.parametrize("width", [256, ka.Static(256)], ids=["run-time", "unrolled"])
def test_tree_sum(ka_backend, width):
    sums, plus_own = np.zeros(2), np.zeros(512)
    options = {"workgroup": 256, "backend": ka_backend}
    tree_sum(sums, plus_own, np.full(512, np.nan), width, ndrange=512, **options)
    tree_sum(sums, plus_own, np.ones(260), width, ndrange=260, **options)
    assert sums.tolist() == [256, 4]
    tree_sum(sums, plus_own, np.arange(1.0, 9.0), width, ndrange=8, **options)
    assert plus_own[:8].tolist() == list(range(37, 45))


def test_conditional_barriers_in_nested_loops(ka_backend):
    @ka.kernel
    def counting(out, n, first, second):
        assert n < 100
        for _ in range(n):
            for _ in range(n):
                if first:
                    ka.barrier()
                if second:
                    ka.barrier()
                out[ka.global_id()] += 1

    for first, second in [(True, True), (True, False), (False, False)]:
        out = np.zeros(6, np.int64)
        counting(out, 2, first, second, ndrange=6, workgroup=4, backend=ka_backend)
        np.testing.assert_array_equal(out, 4)


def test_returned_items_follow_and_count_as_identity(ka_backend):
    @ka.kernel
    def rounds(out, x, lives, trips):
        i = ka.global_id()
        if lives[i] < 0:
            return
        for n in range(trips[ka.group_id()]):
            if n == lives[i]:
                return
            out[i] += ka.group_sum(x[i]) + 100 * ka.group_min(x[i]) - 1000 * ka.group_max(-x[i]) + ka.group_scan(1)

    # The second group would never end if it went on without live items, and the third has no entry in `trips`.
    x, lives = np.arange(1.0, 11.0), np.array([1, 9, -1, 2, 2, 0, 1, 3, -1, -1])
    trips, out, expected = np.array([3, 2**62]), np.zeros(10), np.zeros(10)
    rounds(out, x, lives, trips, ndrange=10, workgroup=4, backend=ka_backend)
    for group in (np.arange(4), np.arange(4, 8)):
        for n in range(3):
            live = group[lives[group] > n]
            expected[live] += x[live].sum() + 1100 * x[live].min() + np.arange(1, len(live) + 1)
    np.testing.assert_array_equal(out, expected)


def test_broadcast_from_an_inactive_item_is_a_fault(ka_backend):
    @ka.kernel
    def spread(out, source):
        i = ka.global_id()
        if ka.local_id() == 1:
            return
        out[i] = ka.group_broadcast(10 * i, source)

    def launch(source):
        out = np.zeros(7, np.int64)
        spread(out, source, ndrange=7, workgroup=4, backend=ka_backend)
        return out.tolist()

    for source in (1, 3, 4, -1):
        with pytest.raises(ka.KernelIndexError, match=f"item {source}"):
            launch(source)
    assert launch(2) == [20, 0, 20, 20, 60, 0, 60]


def test_a_fault_ends_loops_with_barriers(ka_backend):
    @ka.kernel
    def search(a, order, count, counted):
        if counted:
            for n in range(count):
                ka.barrier()
                ka.atomic_add(a, order[n], 1)
        else:
            n = 0
            while order[n] != -1:
                ka.barrier()
                n += 1

    for counted in (True, False):
        with pytest.raises(ka.KernelIndexError, match="index 5 .* order"):
            search(np.zeros(1), np.zeros(5, np.int64), 2**62, counted, ndrange=4, workgroup=4, backend=ka_backend)
    a = np.zeros(1)
    search(a, np.zeros(4100, np.int64), 4100, True, ndrange=1, workgroup=2, backend=ka_backend)
    assert a[0] == 4100

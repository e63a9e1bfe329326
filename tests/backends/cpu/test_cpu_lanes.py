"""Kernels whose lanes differ, at each vector width, against NumPy or plain Python."""

import ctypes
import math
import mmap

import numpy as np
import pytest
from cpu_support import LEVELS, backend_for

import ka


@pytest.fixture(params=LEVELS, ids=lambda level: level or "host")
def cpu(request):
    return backend_for(request.param)


def fenced(values):
    """A copy of an array that ends where an unreadable page begins."""
    memory = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    array = np.frombuffer(memory, values.dtype, len(values), mmap.PAGESIZE - values.nbytes)
    array[:] = values
    end = ctypes.c_void_p(array.ctypes.data + array.nbytes)
    assert ctypes.CDLL(None).mprotect(end, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return array


@ka.kernel
def guarded(out, small, x, where, far):
    i = ka.global_id()
    if i < len(x):
        out[i] = x[i] + x[len(x) - 1 - i] + small[i]
        small[i] += 1
        if where[i] < len(x):
            out[i] += x[where[i]]
            ka.atomic_add(small, where[i], 0)
    if i < 0:
        out[0] = x[far]


def test_idle_lanes_touch_no_memory(cpu):
    for n in (1, 13, 70):
        x, small, out = fenced(np.arange(n) + 0.5), fenced(np.arange(n, dtype=np.int8)), fenced(np.zeros(n))
        where = fenced(np.where(np.arange(n) % 2, 1 << 40, 0))
        guarded(out, small, x, where, 1 << 40, ndrange=100, backend=cpu)
        np.testing.assert_array_equal(out, n + np.arange(n) + np.where(np.arange(n) % 2, 0, 0.5))
        np.testing.assert_array_equal(small, np.arange(n) + 1)


@ka.kernel
def collatz(steps, peak, start):
    i = ka.global_id()
    n, count = start[i], 0
    seen = ka.private_array(100, np.int32)
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        seen[n % 100] += 1
        count += 1
        if count == 60:
            break
    steps[i] = count
    for k in range(i % 100):
        peak[i] = max(peak[i], seen[k] * k)


def test_divergent_loops_and_private_arrays(cpu):
    start = np.arange(1, 150, dtype=np.int32)
    steps, peak = np.zeros((2, len(start)), np.int64)
    collatz(steps, peak, start, ndrange=len(start), backend=cpu)
    for i, n in enumerate(start.tolist()):
        path = []
        while n != 1 and len(path) < 60:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            path.append(n % 100)
        assert (steps[i], peak[i]) == (len(path), max([path.count(k) * k for k in range(i % 100)], default=0))


@ka.kernel
def neighbours(out, x, z):
    j, i = ka.global_id()
    n = x.shape[1]
    out[j, (i + 2) % n] = math.sqrt(x[j, (i - 1) % n]) + x[j, min(i + 1, n - 1)] / 2 + z[j, i].imag / 4


@pytest.mark.parametrize("shape", [(3, 131), (50, 3), (7, 1)])
def test_wrapped_clamped_and_strided_indices(cpu, shape):
    rng = np.random.default_rng(0)
    x, z, out = rng.random(shape), rng.random(shape) * 1j, np.zeros(shape)
    neighbours(out, x, z, ndrange=shape, backend=cpu)
    want = np.sqrt(np.roll(x, 1, 1)) + np.append(x[:, 1:], x[:, -1:], 1) / 2 + z.imag / 4
    np.testing.assert_allclose(out, np.roll(want, 2, 1), rtol=1e-14)


@ka.kernel(masked=True)
def collectives(out, x):
    at, me = ka.global_id(), ka.local_linear_id()
    size = ka.group_size(0) * ka.group_size(1) * ka.group_size(2)
    tile = ka.local_array(size, x.dtype)
    mine = x[at]
    for _ in range(x.ndim + x.shape[0] // 100):
        tile[me] = mine
        ka.barrier()
        mine += tile[size - 1 - me]
        ka.barrier()
    out[at] = mine + ka.group_scan(x[at]) - ka.group_max(x[at]) * ka.group_broadcast(x[at], 0)


@pytest.mark.parametrize("workgroup", [(5, 5, 5), (1, 16, 1), (1, 1, 1), (1, 2, 50), (2, 3, 2)])
def test_barriers_and_group_ops_in_any_workgroup(cpu, workgroup):
    x = np.random.default_rng(0).integers(1, 99, (6, 17, 57), np.int32)
    out = np.zeros_like(x)
    collectives(out, x, ndrange=x.shape, workgroup=workgroup, backend=cpu)
    padded = np.pad(x, [(0, -n % w) for n, w in zip(x.shape, workgroup)])
    want = np.zeros_like(padded)
    for group in np.ndindex(*[n // w for n, w in zip(padded.shape, workgroup)]):
        part = tuple(slice(g * w, g * w + w) for g, w in zip(group, workgroup))
        mine = own = padded[part].ravel()
        for _ in range(3):
            mine = (mine + mine[::-1]) * (own > 0)
        want[part] = (mine + own.cumsum() - own.max() * own[0]).reshape(workgroup)
    np.testing.assert_array_equal(out, want[:6, :17, :57])


@ka.kernel
def stride_walk(out, x, start, step):
    i = ka.global_id()
    if i % 3 != 2:
        out[i] = math.sqrt(x[start + i * step]) + math.sqrt(x[i])


@pytest.mark.parametrize(
    "start, step, item, index", [(0, 2, 51, 102), (10, -1, 12, -2), (-1, 1, 0, -1), (0, 2**61, 1, 2**61)]
)
def test_the_lowest_active_failing_item_is_reported(cpu, start, step, item, index):
    with pytest.raises(ka.KernelIndexError, match=rf"index {index} is out of bounds .* work-item {item} of"):
        stride_walk(np.zeros(100), np.ones(100), start, step, ndrange=100, backend=cpu)
    out = np.zeros(100)
    stride_walk(out, np.ones(100), 2, 2, ndrange=48, backend=cpu)
    assert out.sum() == 64


@ka.kernel
def colliding(sums, highest, slots, counter, total, keys, x):
    i = ka.global_id()
    ka.atomic_add(sums, keys[i], x[i])
    ka.atomic_max(highest, keys[i], x[i])
    if x[i] > 0:
        slots[ka.atomic_add(counter, 0, 1)] = i
        ka.atomic_add(total, 0, math.sqrt(x[i]) / 2)


def test_lanes_that_update_one_element(cpu):
    rng = np.random.default_rng(0)
    keys, x = rng.integers(0, 3, 203), rng.normal(size=203)
    sums, highest, total = np.zeros(3), np.full(3, -np.inf), np.zeros(1)
    slots, counter = np.zeros(203, int), np.zeros(1, int)
    colliding(sums, highest, slots, counter, total, keys, x, ndrange=203, backend=cpu)
    np.testing.assert_allclose(sums, np.bincount(keys, x))
    np.testing.assert_allclose(total, np.sqrt(x[x > 0]).sum() / 2)
    assert highest.tolist() == [x[keys == key].max() for key in range(3)]
    assert sorted(slots[: counter[0]]) == np.flatnonzero(x > 0).tolist()


@ka.kernel
def spread(out, x):
    i = ka.global_id()
    for shift in (0, 1, 3, 12):
        ka.atomic_add(out, i + shift, x[i])
    if x[i] > 4:
        ka.atomic_add(out, i + 2, 100)
        ka.atomic_add(out, i + 5, 1000)


@pytest.mark.parametrize("n", [1, 3, 64, 77])
def test_adds_to_neighbours_are_combined(cpu, n):
    x, out = np.random.default_rng(0).integers(0, 9, n).astype(np.float32), fenced(np.zeros(n + 12, np.float32))
    spread(out, x, ndrange=n, backend=cpu)
    want = np.zeros(n + 12)
    for shift, values in [(0, x), (1, x), (3, x), (12, x), (2, 100 * (x > 4)), (5, 1000 * (x > 4))]:
        want[shift : shift + n] += values
    np.testing.assert_array_equal(out, want)


@ka.kernel
def deposit(grid, x):
    i = ka.global_id()
    if x[i] > 1:
        cell = int(x[i])
        for shift in (0, 1, 2):
            ka.atomic_add(grid, cell + shift, math.sqrt(x[i]) / (1 + shift))


def test_scattered_adds_to_neighbours_overlap_between_lanes(cpu):
    x, grid, want = np.random.default_rng(0).uniform(0, 6, 203), fenced(np.zeros(8)), np.zeros(8)
    deposit(grid, x, ndrange=len(x), backend=cpu)
    for shift in range(3):
        np.add.at(want, x[x > 1].astype(int) + shift, np.sqrt(x[x > 1]) / (1 + shift))
    np.testing.assert_allclose(grid, want)


@ka.kernel
def roomy(out):
    own = ka.private_array(30_000, np.float64, fill=1)
    shared = ka.local_array(400_000, np.float64, fill=2)
    i = ka.global_id()
    own[i] = i
    ka.barrier()
    out[i] = own[i] + own[29_999 - i] + shared[399_999 - i]


def test_large_private_and_local_arrays(cpu):
    out = np.zeros(64)
    roomy(out, ndrange=64, workgroup=32, backend=cpu)
    np.testing.assert_array_equal(out, np.arange(64) + 3)


@ka.kernel
def tiled_product(out, a, b):
    (row, column), (y, x) = ka.global_id(), ka.local_id()
    left, right = ka.local_array((16, 16), a.dtype), ka.local_array((16, 16), a.dtype)
    total = 0.0
    for base in range(0, a.shape[1], 16):
        left[y, x], right[y, x] = a[row, base + x], b[base + y, column]
        ka.barrier()
        for k in range(16):
            total += left[y, k] * right[k, x]
        ka.barrier()
    out[row, column] = total


def test_a_tile_is_read_anew_after_each_barrier(cpu):
    a, b = np.random.default_rng(0).integers(0, 9, (2, 48, 48)).astype(np.float32)
    out = np.zeros_like(a)
    tiled_product(out, a, b, ndrange=a.shape, workgroup=(16, 16), backend=cpu)
    np.testing.assert_array_equal(out, a @ b)

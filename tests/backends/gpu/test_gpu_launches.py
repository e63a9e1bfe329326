"""VariantChooser that take the GPU backends' rarer paths."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ka


@ka.kernel
def shifted(out, x, shift):
    i = ka.global_id()
    out[i] = x[i + shift] + i


def test_interleaved_items_stop_at_the_end_of_the_range(gpu):
    x = np.arange(3000)
    for n in (1, 63, 64, 65, 255, 257, 1023, 1025, 2999):
        out = np.full(3000, -1)
        shifted(out, x, 1, ndrange=n, backend=gpu)
        np.testing.assert_array_equal(out, np.where(x < n, 2 * x + 1, -1))


def test_the_general_variant_takes_over_without_a_new_compile(gpu):
    x, out = gpu.asarray(np.arange(8)), gpu.zeros(8, np.int64)
    shifted(out, x, 0, ndrange=8)
    compiles = ka.stats().compiles
    with pytest.raises(ka.KernelIndexError, match="index 8 "):
        shifted(out, x, 1, ndrange=8)
        gpu.synchronize()
    with pytest.raises(ka.KernelIndexError, match=f"index {1 << 32} "):
        shifted(out, x, 1 << 32, ndrange=1)
        gpu.synchronize()
    shifted(out, x, 1, ndrange=7)
    assert out.numpy()[:7].tolist() == [2 * i + 1 for i in range(7)]
    assert ka.stats().compiles == compiles


def test_a_hot_kernel_still_notices_new_extents_and_faults(gpu):
    x, out = gpu.asarray(np.arange(40)), gpu.zeros(40, np.int64)
    for n in [*[8] * 3000, *range(1, 40)] * 2:
        shifted(out, x, 1, ndrange=n)
    assert out.numpy().tolist() == [*range(1, 79, 2), 0]
    for _ in range(2):
        with pytest.raises(ka.KernelIndexError):
            shifted(out, x, 1, ndrange=40)
            gpu.synchronize()


def test_atomics_on_one_cell_are_gathered(gpu):
    @ka.kernel
    def statistics(total, counts, least, x, index):
        j, i = ka.global_id()
        value = x[j, index[i]]
        ka.atomic_add(total, 0, value)
        ka.atomic_min(least, len(least) - 1, value)
        if value > 90:
            ka.atomic_add(counts, 0, 1)
        if value > 1000:
            ka.atomic_add(counts, 1 << 40, 1)

    x = np.random.default_rng(0).integers(-50, 100, (9001, 301)).astype(np.float64)
    total, counts, least, index = np.ones(1), np.zeros(1, np.int32), np.zeros(2), np.arange(301)[::-1].copy()
    statistics(total, counts, least, x, index, ndrange=x.shape, backend=gpu)
    assert (total[0], counts[0], least.tolist()) == (1 + x.sum(), (x > 90).sum(), [0, x.min()])
    index[7] = 301
    with pytest.raises(ka.KernelIndexError):
        statistics(total, counts, least, x, index, ndrange=x.shape, backend=gpu)


def test_colliding_adds_count_every_share(gpu):
    @ka.kernel
    def spread(columns, rows, x):
        j, i = ka.global_id()
        ka.atomic_add(rows, j, x[j, i])
        for k in range(len(columns)):
            if k != i:
                ka.atomic_add(columns, k, x[j, i] * k)

    for shape in ((5, 200), (50, 3)):
        x = np.random.default_rng(0).integers(0, 9, shape).astype(np.float32)
        columns, rows = np.zeros(40, np.float32), np.zeros(len(x))
        spread(columns, rows, x, ndrange=shape, backend=gpu)
        np.testing.assert_array_equal(rows, x.sum(1))
        np.testing.assert_array_equal(columns, [k * (x.sum() - x[:, k : k + 1].sum()) for k in range(40)])


@pytest.mark.parametrize(("count", "dtype"), [(2, np.float32), (3, np.int64), (7, np.float64), (19, np.int32)])
def test_colliding_adds_made_together_reach_their_own_cells(gpu, count, dtype):
    @ka.kernel
    def moments(table, line, x):
        j, i = ka.global_id()
        for k in range(j % 3, len(line) - 1):  # rows that share a warp are at different cells
            for n in ka.unroll(range(count)):
                ka.atomic_add(table, (k, n), x[j, i] * (n + 1) + k)
            ka.atomic_add(line, k, x[j, i])
            ka.atomic_add(line, k + 1, 2 * x[j, i])

    for shape in ((5, 200), (50, 3)):
        x = np.random.default_rng(0).integers(0, 9, shape).astype(dtype)
        table, line = np.zeros((20, count), dtype), np.zeros(21, dtype)
        moments(table, line, x, ndrange=shape, backend=gpu)
        parts = [x[np.arange(len(x)) % 3 <= k] for k in range(20)]
        want = [[part.sum() * (n + 1) + k * part.size for n in range(count)] for k, part in enumerate(parts)]
        np.testing.assert_array_equal(table, want)
        np.testing.assert_array_equal(line, np.convolve([part.sum() for part in parts], [1, 2]))


def test_an_item_that_faults_with_a_lock_does_not_hang_the_rest(gpu):
    @ka.kernel
    def locked(lock, out, index):
        done = False
        while not done:
            if ka.atomic_cas(lock, 0, 0, 1) == 0:
                out[index[ka.global_id()]] += 1
                ka.atomic_exchange(lock, 0, 0)
                done = True

    with pytest.raises(ka.KernelIndexError):
        locked(np.zeros(1, np.int32), np.zeros(100), np.arange(200), ndrange=200, backend=gpu)


@pytest.mark.parametrize(("count", "rank"), [(30, 3), (260, 8)])
def test_argument_blocks_past_the_parameter_limits(gpu, count, rank):
    @ka.kernel
    def total(out, fields):
        at = (0,) * (rank - 1) + (ka.global_id(),)
        out[at] = sum(field[at] for field in fields)

    shape = (1,) * (rank - 1) + (4,)
    fields, out = tuple(np.full(shape, n, np.int32) for n in range(count)), np.zeros(shape, np.int32)
    total(out, fields, ndrange=4, backend=gpu)
    assert out.ravel().tolist() == [sum(range(count))] * 4


def test_more_local_memory_than_needs_no_opt_in(gpu):
    size = min(gpu.device.limits.local_bytes - 2048, 100_000) // 4

    @ka.kernel
    def reverse(out):
        tile, flags = ka.local_array(size, np.int32, fill=7), ka.local_array(3, np.int8, fill=1)
        me = ka.local_id()
        tile[size - 1 - me] = me
        ka.barrier()
        out[me] = tile[size - 64 + me] + tile[me] + flags[me % 3] + ka.group_sum(me)

    out = np.zeros(64, np.int32)
    reverse(out, ndrange=64, workgroup=64, backend=gpu)
    np.testing.assert_array_equal(out, np.arange(64)[::-1] + 8 + sum(range(64)))


def test_an_allocation_that_cannot_fit_is_refused(gpu):
    for nbytes in (1 << 70, gpu.device.limits.memory_bytes + 1):
        with pytest.raises(ka.BackendError, match=f"{nbytes} bytes"):
            gpu.device.allocate(nbytes)
    assert gpu.ones(3).numpy().tolist() == [1, 1, 1]


def test_memory_freed_with_work_in_flight_is_reused_safely(gpu):
    results = []
    for n in range(30):
        x, out = gpu.asarray(np.full(1 << 16, n)), gpu.empty(1 << 16, np.int64)
        shifted(out, x, 0, ndrange=1 << 16)
        results.append(out)
    gc.collect()
    assert [out.numpy()[-1] for out in results] == [n + (1 << 16) - 1 for n in range(30)]


def test_threads_share_a_kernel(gpu):
    def work(n):
        x, out = gpu.asarray(np.full(100, n)), gpu.zeros(100, np.int64)
        for _ in range(20):
            shifted(out, x, 0, ndrange=50 + n)
        return out.numpy().sum()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(16))) == [sum(range(n, 50 + 2 * n)) for n in range(16)]


def run_script(script, **environment):
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    done = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_a_forked_child_is_told_to_spawn(gpu):
    script = f"""
import os, sys, ka
backend = ka.backend({gpu.name!r})
array = backend.ones(4)
if os.fork() == 0:
    for use in (array.numpy, lambda: backend.zeros(4), lambda: array.fill(2)):
        try:
            use()
        except ka.BackendError as error:
            print(error)
    sys.stdout.flush()
    os._exit(0)
assert os.wait()[1] == 0 and array.numpy().sum() == 4
"""
    assert run_script(script).count("spawn") == 3


@pytest.mark.parametrize(("name", "package"), [("cuda", "cuda"), ("opencl", "pyopencl")])
def test_a_missing_package_says_what_to_install(name, package):
    script = f"""
import sys, ka
sys.modules[{package!r}] = None
try:
    ka.backend({name!r})
except ka.BackendError as error:
    print(error)
"""
    assert f"pip install 'kernel-abstractions[{name}]'" in run_script(script)


def test_a_long_table_is_read_from_constant_data(gpu):
    table = (*np.linspace(0, 1, 2000).tolist(), np.inf, -0.0)

    @ka.kernel
    def look_up(out):
        out[ka.global_id()] = table[ka.global_id()]

    out = np.zeros(len(table))
    look_up(out, ndrange=len(out), backend=gpu)
    assert out.tobytes() == np.array(table).tobytes()


def test_rows_are_read_right_whatever_their_alignment(gpu):
    @ka.kernel
    def dots(out, a, x, first, last):
        row = ka.global_id()
        total = 0.0
        for k in range(first, last):
            total = total / 2 + a[row, k] * x[k]
        out[row] = total

    rng = np.random.default_rng(0)
    out = np.zeros(8)
    for width, first, last in ((44, 0, 43), (44, 4, 44), (44, 1, 40), (43, 0, 43), (44, 4, 7), (44, 9, 0)):
        a, x = rng.integers(0, 9, (8, width)).astype(np.int32), rng.integers(0, 9, width).astype(np.float64)
        dots(out, a, x, first, last, ndrange=8, backend=gpu)
        weights = 0.5 ** np.arange(max(last - first, 0))[::-1]
        np.testing.assert_array_equal(out, (a * x)[:, first:last] @ weights)


def test_collectives_under_nested_branches_and_loops(gpu):
    @ka.kernel(masked=True)
    def nested(out, n):
        v = ka.global_id()
        for k in range(n):
            if ka.group_id() % 2 == k:
                while ka.group_max(v) > 3:
                    v //= 2
                    ka.barrier()
            elif k > 0:
                v = ka.group_scan(v)
            if v == 5:
                return
        out[ka.global_id()] = v

    for n in (0, 1, 3):
        found, expected = np.zeros((2, 29), np.int64)
        nested(found, n, ndrange=29, workgroup=8, backend=gpu)
        nested(expected, n, ndrange=29, workgroup=8, backend="debug")
        np.testing.assert_array_equal(found, expected)

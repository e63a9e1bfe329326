"""Adds that many items make to the same or to neighbouring cells: the code that a GPU gets, and its results."""

import re

import numpy as np
import pytest
from gpu_support import lowered, zeros
from numpy.lib.stride_tricks import sliding_window_view

import ka
from ka import ad
from ka.compiler.gpu.program import MANY_ITEMS, VariantChooser, with_copies


@pytest.fixture
def program(nvrtc):
    return lambda *args, **options: nvrtc.generate_for(lowered(*args, **options), nvrtc.CudaTarget())


def batches(variant):
    """The kind and length of each batch of adds that the kernel's own body makes."""
    return re.findall(r"ka_(\w+)_adds(\d+)_", variant.source.partition("__global__")[2])


def to_nodes(grid, node, mass):
    p = ka.global_id()
    for k in range(3):
        for a in range(4):
            ka.atomic_add(grid, (node[p] + k, a), mass[p] * (k + 2 * a))


def to_neighbours(out, x):
    j, i = ka.global_id()
    for shift in range(5):
        ka.atomic_add(out, (j, i + shift), x[j, i] * shift)
    ka.atomic_add(out, (j + 1, i), x[j, i])


def to_every_cell(out, x, first):
    for k in range(len(out) - first):
        ka.atomic_add(out, len(out) - 1 - k, x[ka.global_id()] * k)


def test_adds_are_batched_by_how_neighbours_addresses_move(program):
    assert batches(program(to_nodes, zeros(2), zeros(1, int), zeros()).fast)[-1] == ("scattered", "12")
    assert batches(program(to_neighbours, zeros(2), zeros(2), rank=2).fast) == [("sliding", "5")]
    assert batches(program(to_every_cell, zeros(), zeros(), 1).fast) == [("colliding", "8"), ("colliding", "1")]


def test_batched_adds_reach_their_own_cells(gpu):
    rng, dtype = np.random.default_rng(0), np.float64
    mass, node = rng.integers(0, 9, 1000).astype(dtype), np.array([*rng.integers(0, 50, 500), *np.arange(500) // 11])
    grid, want = np.zeros((52, 4), dtype), np.zeros((52, 4))
    ka.kernel(to_nodes)(grid, node, mass, ndrange=1000, backend=gpu)
    for k in range(3):
        np.add.at(want, node + k, np.outer(mass, k + 2 * np.arange(4)))
    np.testing.assert_array_equal(grid, want)

    for x in (mass.reshape(5, 200), mass.reshape(50, 20)):  # a warp lies within a row, or across two
        out = np.zeros((len(x) + 1, x.shape[1] + 4), dtype)
        ka.kernel(to_neighbours)(out, x, ndrange=x.shape, backend=gpu)
        want = sum(np.pad(x * shift, ((0, 1), (shift, 4 - shift))) for shift in range(5)) + np.pad(x, ((1, 0), (0, 4)))
        np.testing.assert_array_equal(out, want)

    out = np.zeros(23, dtype)
    ka.kernel(to_every_cell)(out, mass, 2, ndrange=1000, backend=gpu)
    np.testing.assert_array_equal(out, [0, 0, *(mass.sum() * np.arange(21))[::-1]])


def convolve(out, image, weights, gain):
    y, x = ka.global_id()
    total = 0.0
    for c in range(len(weights)):
        for j in range(3):
            for i in range(3):
                total += weights[c, j, i] * image[c, y + j, x + i]
    out[y, x] = gain * total if y % 3 else total


def test_adjacent_rows_share_their_loads(program):
    fast = program(convolve, zeros(2), zeros(3), zeros(3), 2.0, rank=2).fast
    together = fast.source.partition("__global__")[2].partition("#pragma unroll 1")[0]
    assert fast.rows == 4 and together.count("__ldg") == 9 + 6 * 3  # in place of 4 * 18


def test_rows_that_share_nothing_keep_their_threads(program):
    def total(out, x):
        j, i = ka.global_id()
        out[j, i] = x[:, j, i].sum()

    assert program(total, zeros(2), zeros(3), rank=2).fast.rows == 1


def test_a_convolutions_gradient(gpu):
    rng, rows = np.random.default_rng(0), MANY_ITEMS // 1000 + 3
    shapes = (2, rows + 3, 1002), (2, 3, 3), (rows + 1, 1000)
    image, weights, seed = (rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes)
    out, dimage, dweights = np.zeros_like(seed), np.zeros_like(image), np.zeros_like(weights)
    arrays = map(ad.Duplicated, (out, image, weights), (seed.copy(), dimage, dweights))
    ndrange = (range(1, rows + 1), range(1000))
    *_, dgain = ad.reverse(ka.kernel(convolve), *arrays, ad.Active(2.0), ndrange=ndrange, backend=gpu)

    y = np.arange(rows + 1)[:, None]
    windows, scale = sliding_window_view(image, (3, 3), (1, 2)), np.where(y % 3, 2.0, y > 0)
    total, want = np.einsum("cyxji,cji->yx", windows, weights), np.zeros(image.shape)
    for j, i in np.ndindex(3, 3):
        want[:, j : j + rows + 1, i : i + 1000] += weights[:, j, i, None, None] * (seed * scale)
    np.testing.assert_array_equal(out, total * scale)
    np.testing.assert_array_equal(dimage, want)
    np.testing.assert_array_equal(dweights, np.einsum("cyxji,yx->cji", windows, seed * scale))
    assert dgain == (total * seed * (scale == 2)).sum(dtype=np.float64)


def test_rows_taken_together_keep_their_ids_and_their_faults(gpu):
    @ka.kernel
    def label(out, table, index):
        j, i = ka.global_id()
        total = 1000 * ka.group_id(0) + ka.local_id(0)
        for k in range(len(table)):
            total += table[k, i]
        out[j, i] = total + table[0, index[j]]

    rows, table = MANY_ITEMS // 512 + 2, np.arange(1024).reshape(2, 512)
    out, index, j = np.zeros((rows, 512), int), np.arange(rows) % 7, np.arange(rows)[:, None]
    label(out, table, index, ndrange=out.shape, workgroup=(3, 32), backend=gpu)
    np.testing.assert_array_equal(out, 1000 * (j // 3) + j % 3 + table.sum(0) + j % 7)
    small = np.zeros((7, 512), int)
    label(small, table, index, ndrange=small.shape, workgroup=(3, 32), backend=gpu)
    np.testing.assert_array_equal(small, out[:7])
    index[402] = 512
    with pytest.raises(IndexError, match=r"\(402, \d+\)"):
        label(out, table, index, ndrange=out.shape, workgroup=(3, 32), backend=gpu)


def tally(counts, sums, keys, x):
    i = ka.global_id()
    row, column = keys[i, 0], keys[i, 1]
    ka.atomic_add(counts, row, 1.0)
    for shift in range(2):
        ka.atomic_add(sums, (row, column + shift), x[i] + shift)


def test_a_launch_asks_for_the_local_memory_that_small_arrays_take(program):
    def launched(rows):
        block = np.array([0, 9, 0, 1, 256, 1, 0, rows, 1, 0, rows, 5, 5, 1, 0, 9, 2, 2, 1, 0, 9, 1]).tobytes()
        variant = with_copies(fast, block)
        return variant.dynamic_local_bytes, variant.repeats

    whole = program(tally, zeros(), zeros(2), zeros(2, int), zeros())
    fast = whole.fast
    assert {word for _, words in fast.copies.arrays for word in words} <= set(whole.tested_words)
    assert "ka_update_add_local_f32" in fast.source
    assert launched(10) == (4 * (10 + 50), True) and launched(10_000) == (0, False)
    assert program(to_neighbours, zeros(2), zeros(2), rank=2).fast.copies is None


@pytest.fixture
def room(gpu, monkeypatch, tmp_path):
    if gpu.name.startswith("opencl"):  # which declares all the room, so it makes no copies of its own accord
        monkeypatch.setattr("ka_opencl.dialect.OpenCL.room_for_copies", 4096)
        monkeypatch.setenv("KA_CACHE_DIR", str(tmp_path))


def test_small_arrays_are_summed_in_each_groups_copy(gpu, room):
    rng, kernel = np.random.default_rng(0), ka.kernel(tally)
    for rows, n in ((7, 100_001), (100, 3), (20_000, 5000)):
        keys, x = rng.integers(0, [rows, 4], (n, 2)), rng.integers(0, 9, n).astype(float)
        keys[: n // 2] = keys[0]
        counts, sums, want = np.ones(rows), np.ones((rows, 6))[:, :5], np.ones((rows, 5))
        kernel(counts, sums, keys, x, ndrange=n, backend=gpu)
        for shift in range(2):
            np.add.at(want, (keys[:, 0], keys[:, 1] + shift), x + shift)
        np.testing.assert_array_equal(counts, 1 + np.bincount(keys[:, 0], minlength=rows))
        np.testing.assert_array_equal(sums, want)


def backwards(seeds, totals, sums):
    row, steps = ka.group_id(), range(ka.local_id(), seeds.shape[1], 32)
    for trip in range(len(steps)):
        j = ka.local_id() + 32 * (len(steps) - 1 - trip)
        seed, seeds[row, j] = seeds[row, j], 0
        ka.atomic_add(sums, j, seed)
        totals[row, j] += seed


def test_a_strided_loop_run_backwards_takes_the_fast_variant_and_loads_ahead(program):
    whole = program(backwards, zeros(2), zeros(2), zeros(), workgroup=(32,))
    for width, fits in ((4096, True), (1000, True), (999, False)):
        rows = [0, 8, max(width, 1000), max(width, 1000), 1]
        block = np.array([0, 256, 0, 1, 32, 8, *rows, *rows, 0, width, 1]).tobytes()
        assert VariantChooser(whole).is_fast(block) == fits
    before_the_first_add = whole.fast.source.partition("__global__")[2].partition("ka_update_add")[0]
    assert len(re.findall(r"const float v\d+ = \*\(a", before_the_first_add)) >= 8


def test_updates_that_load_ahead_see_their_own_cells(gpu):
    seeds = np.random.default_rng(0).integers(1, 9, (3, 1000)).astype(np.float32)
    given, totals, sums = seeds.copy(), np.ones_like(seeds), np.zeros(1000, np.float32)
    ka.kernel(backwards)(given, totals, sums, ndrange=96, workgroup=32, backend=gpu)
    assert not given.any() and (totals == seeds + 1).all() and (sums == seeds.sum(0)).all()


def extremes(lows, highs, keys, x):
    i = ka.global_id()
    ka.atomic_max(highs, keys[i], x[i])
    ka.atomic_min(lows, keys[i], x[i])


@pytest.mark.parametrize("dtype", [np.int32, np.float64])
def test_extremes_are_taken_in_each_groups_copy(gpu, program, dtype, room):
    arrays = zeros(1, dtype), zeros(1, dtype), zeros(1, int), zeros(1, dtype)
    assert "_max_local_" in program(extremes, *arrays).fast.source
    rng = np.random.default_rng(0)
    keys, x = rng.integers(0, 9, 100_001), rng.integers(-1000, 0, 100_001).astype(dtype) * 1000
    x[keys == 3] //= 2
    lows, highs = np.full((2, 10), -600_000, dtype)
    ka.kernel(extremes)(lows, highs, keys, x, ndrange=len(x), backend=gpu)
    assert highs.tolist() == [x[keys == key].max(initial=-600_000) for key in range(10)]
    assert lows.tolist() == [x[keys == key].min(initial=-600_000) for key in range(10)]


def by_column(sums, peaks, x):
    j, i = ka.global_id()
    if j % 3:
        ka.atomic_add(sums, i + 1, x[j, i])
    ka.atomic_max(peaks, (ka.local_id(0), i), x[j, i])


def test_a_thread_sums_its_rows_of_a_column(gpu, program):
    fast = program(by_column, zeros(), zeros(2), zeros(2), rank=2).fast
    assert fast.repeats and "ka_update" not in fast.source.partition("__global__")[2].partition("done:")[0]
    for rows, columns in ((5, 3), (40_001, 70)):
        x = np.random.default_rng(0).integers(-99, 99, (rows, columns)).astype(np.float32)
        sums, peaks = np.ones(columns + 1, np.float32), np.zeros((4, columns), np.float32)
        ka.kernel(by_column)(sums, peaks, x, ndrange=x.shape, workgroup=(4, 32), backend=gpu)
        np.testing.assert_array_equal(sums, [1, *(1 + x[np.arange(rows) % 3 > 0].sum(0))])
        np.testing.assert_array_equal(peaks, [x[j::4].max(0, initial=0) for j in range(4)])
    with pytest.raises(IndexError, match="sums"):
        ka.kernel(by_column)(sums[:-1], peaks, x, ndrange=x.shape, workgroup=(4, 32), backend=gpu)


def centred(sums, totals, x):
    row, columns = ka.group_id(), range(ka.local_id(), x.shape[1], 64)
    total = 0.0
    for j in columns:
        total += x[row, j]
    totals[row] = total = ka.group_sum(total)
    for j in columns:
        ka.atomic_add(sums, j, x[row, j] - total)


def test_groups_that_add_to_the_same_row_take_turns_on_one_copy(gpu, program):
    fast = program(centred, zeros(), zeros(), zeros(2), workgroup=(64,)).fast
    assert fast.repeats and "ka_update_add_local_f32" in fast.source
    for rows, columns in ((3, 100), (30_001, 100), (9, 20_000)) if gpu.device.is_gpu else ((3, 100),):
        x = np.random.default_rng(0).integers(-9, 9, (rows, columns)).astype(float)
        sums, totals = np.ones(columns), np.zeros(rows + 1)
        ka.kernel(centred)(sums, totals, x, ndrange=64 * rows, workgroup=64, backend=gpu)
        np.testing.assert_array_equal(totals, [*x.sum(1), 0])
        np.testing.assert_array_equal(sums, 1 + x.sum(0) - x.sum())


def test_only_long_runs_of_adds_call_their_helpers(program):
    def spread(count, branches):
        def kernel(out, x):
            for branch in ka.unroll(range(branches)):
                if x[branch] > 0:
                    for k in ka.unroll(range(count)):
                        ka.atomic_add(out, (branch, k + len(x)), x[ka.global_id()])

        return "__noinline__" in program(kernel, zeros(2), zeros()).fast.source

    assert spread(200, 1) and not spread(70, 3)

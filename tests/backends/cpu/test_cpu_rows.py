"""Short rows and records move by whole vectors, and touch nothing that is not theirs."""

import ctypes
import mmap
import re
import sys

import numpy as np
import pytest
from cpu_support import LEVELS, backend_for
from numpy.testing import assert_array_equal

import ka

BODY = np.dtype([("x", "f4", 3), ("id", "i4"), ("v", "f4", 3), ("m", "f4")])
N = 150


def drift(i, x, v):
    for k in range(3):
        x[i, k] += 2 * v[i, k]


def mixed(i, x, flat, p, m):
    x[i, 0] = x[i, 1] + flat[3 * i + 2]
    x[i, 1] = x[i, 0] * x[i, 2]
    x[i, 0] += x[i, i % 3] + np.floor(np.sin(x[i, 2]) * np.cos(x[i, 2]) / 4)  # worth vectors on any processor
    flat[3 * i], flat[3 * i + 2] = flat[3 * i + 1], flat[3 * i]
    p[i]["x"][0], p[i]["x"][2] = p[i]["v"][2], p[i]["m"]
    if i % 64 < 40:
        m[i, 0, 1], m[i, 1, 0], m[i, 1, 1] = m[i, 1, 0], m[i, 0, 1], m[i, 0, 0]


def as_kernel(body):
    return ka.kernel(lambda *args: body(ka.global_id(), *args))


def numbers(*shape, dtype="f4"):
    return np.random.default_rng(len(shape)).integers(0, 99, shape).astype(dtype)


@pytest.mark.parametrize("level", LEVELS)
def test_values_whatever_the_strides(level):
    kernel = as_kernel(mixed)
    for wider in (0, 2):
        owners = [
            numbers(N, 3 + wider),
            numbers(3 * N, dtype="f8"),
            numbers(N * (1 + wider) * 8),
            numbers(N, 2, 2 + wider),
        ]
        expected = [owner.copy() for owner in owners]

        def views(x, flat, p, m, wider=wider):
            return x[:, :3], flat, p.view(BODY)[:: 1 + wider], m[:, :, :2]

        kernel(*views(*owners), ndrange=N, backend=backend_for(level))
        for i in range(N):
            mixed(i, *views(*expected))
        for found, wanted in zip(owners, expected):
            assert_array_equal(found, wanted)


def kick(i, p):
    for k in range(3):
        p[i]["x"][k] += p[i]["m"] * p[i]["v"][k]


def _blocks(kernel, *args):
    """The stretches of its code that have no branch, and load floats."""
    source = kernel.inspect(*args, ndrange=N, backend=backend_for("wide"), stage="source")
    return re.split(r"\n\s*b\d+:", source)


def test_rows_move_by_whole_vectors():
    for blocks, store in (
        (_blocks(as_kernel(drift), numbers(N, 3), numbers(N, 3)), "store <16 x float>"),
        (_blocks(as_kernel(kick), np.zeros(N, BODY)), "llvm.masked.store.v16f32"),
    ):
        for wanted in ("load <16 x float>", store):
            found = [block for block in blocks if block.count(wanted) >= 3 and "shufflevector" in block]
            assert found and not any(re.search("gather|scatter|(load|store) float", block) for block in found)


@pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect")
def test_loads_stay_inside_the_array():
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 3 * page), np.uint8)
    for start in (0, 2 * page):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(page), 0)
    p = memory[page : 2 * page].view(BODY)
    p["m"], p["v"] = 2, 3
    as_kernel(kick)(p, ndrange=len(p), backend="cpu")
    assert (p["x"] == 6).all() and not p["id"].any()


def exchange(i, out, totals, peaks, rows, where):
    if where[i] >= 0:  # an idle lane's index is outside
        j, total = where[i], np.float32(0)
        for k in range(5):
            total += (k + 1) * rows[j, k]
            totals[j, k] += rows[j, k] + i
        out[i] = total + np.floor(np.sin(total) * np.cos(total) / 4)  # worth vectors on any processor
        for k in (0, 1, 2, 4):
            ka.atomic_max(peaks, (j, k), -rows[i % 7, k])


@pytest.mark.parametrize("level", LEVELS)
def test_rows_that_data_chooses(level):
    rows, where = numbers(7, 5), numbers(N, dtype=int) % 9
    where[where > 6] = -(10**9)
    out, totals, peaks = np.zeros(N, "f4"), np.zeros((7, 5)), np.full((7, 5), -200, "f4")
    as_kernel(exchange)(out, totals, peaks, rows, where, ndrange=N, backend=backend_for(level))
    (items,) = np.nonzero(where >= 0)
    sums, largest, total = np.zeros((7, 5)), np.full((7, 5), -200.0), rows[where[items]] @ np.arange(1, 6)
    np.add.at(sums, where[items], rows[where[items]] + items[:, None])
    np.maximum.at(largest, where[items], -rows[items % 7] - [0, 0, 0, 999, 0])
    assert_array_equal(out[items], total + np.floor(np.sin(total) * np.cos(total) / 4))
    assert_array_equal(totals, sums)
    assert_array_equal(peaks, largest)


def test_many_chosen_rows():
    @ka.kernel
    def kernel(out, rows, where):
        i = ka.global_id()
        if where[i] < 60:
            out[i] = sum([rows[where[i] + k] * rows[where[i] + k, 0] for k in ka.unroll(range(20))])

    out, rows, where = np.zeros((N, 4), "f4"), numbers(80, 4), numbers(N, dtype=int)
    kernel(out, rows, where, ndrange=N, backend=backend_for("wide"))
    sums = [(rows[j : j + 20] * rows[j : j + 20, :1]).sum(0) * (j < 60) for j in where]
    assert_array_equal(out, sums)
    assert "@columns" in kernel.inspect(out, rows, where, stage="source", ndrange=N, backend=backend_for("wide"))


def test_a_chosen_row_is_one_move_for_each_lane():
    args = np.zeros(N, "f4"), np.zeros((7, 5), "f4"), np.zeros((7, 5), "f4"), numbers(7, 5), np.zeros(N, int)
    text = as_kernel(exchange).inspect(*args, stage="source", ndrange=N, backend=backend_for("avx2"))
    assert text.count("load <4 x float>") >= 8 and "@rows.add" in text and "@rows.max" in text

"""Updates of cells that all lanes share, and rows that run together."""

import re

import numpy as np
import pytest
from cpu_support import backend_for
from numpy.lib.stride_tricks import sliding_window_view

import ka
from ka import ad

CELLS = (*range(19), 3, 30, 25)


@ka.kernel
def to_shared_cells(sums, highest, x):
    i = ka.global_id()
    for row in range(len(highest)):
        if x[i] % 5:
            for k in CELLS:
                ka.atomic_add(sums, (row, k), x[i] * (k + row))
            for k in range(3):
                ka.atomic_max(highest, (row, k), x[i] % (7 + k))


@pytest.mark.parametrize(("level", "dtype"), [("", np.float32), ("avx2", np.float64), ("sse", np.int32)])
def test_each_shared_cell_gets_its_own_lanes(level, dtype):
    x, sums, highest = np.arange(203, dtype=dtype), np.ones((2, 31), dtype), np.zeros((2, 3), dtype)
    to_shared_cells(sums, highest, x, ndrange=203, backend=backend_for(level))
    want = 1 + np.bincount(CELLS) * x[x % 5 > 0].sum() * (np.arange(31) + np.arange(2)[:, None])
    assert sums.tolist() == want.tolist() and highest.tolist() == [[6, 7, 8]] * 2


@ka.kernel
def to_rows(sums, x, rows):
    for row in range(rows):
        for k in range(8):
            ka.atomic_add(sums, (row, k), x[ka.global_id()] + k)


def test_neighbouring_shared_cells_are_updated_as_vectors():
    source = to_rows.inspect(np.zeros((2, 8)), np.zeros(9), 2, ndrange=9, stage="source", backend=backend_for("avx2"))
    assert "store <4 x double>" in source and not re.search(r"extractelement <2 x double>", source)


def test_shared_cells_of_an_array_too_large_to_copy_take_locks():
    sums, x = np.zeros((1 << 20, 8)), np.arange(40_000.0)
    to_rows(sums, x, 20, ndrange=len(x), backend="cpu")
    assert (sums[:20] == x.sum() + len(x) * np.arange(8)).all() and not sums[20:].any()


@ka.kernel
def convolve(out, image, weights):
    y, x = ka.global_id()
    total = 0.0
    for c in range(len(weights)):
        for j in range(3):
            for i in range(2):
                total += weights[c, j, i] * image[c, y + j, x + i]
    out[y, x] = total


def guarded(a, b):
    with np.errstate(invalid="ignore"):
        return np.where((a == 0) | (b == 0), 0, a * b)


@pytest.mark.parametrize("rows", [6, 203])
def test_a_convolutions_gradient_with_zeros_and_infinities(rows):
    rng = np.random.default_rng(0)
    image, weights, seed = (
        rng.integers(0, 4, shape).astype(float) for shape in ((2, rows + 2, 202), (2, 3, 2), (rows, 201))
    )
    seed[1, 5], image[0, 1:4, 5:7], weights[0, 0, 0] = np.inf, 0, 0
    image[1, 4, 100], seed[2:5, 99:101] = np.inf, 0
    out, dimage, dweights = np.zeros_like(seed), np.zeros_like(image), np.zeros_like(weights)
    arrays = list(map(ad.Duplicated, (out, image, weights), (seed.copy(), dimage, dweights)))
    ad.reverse(convolve, *arrays, ndrange=out.shape, backend="cpu")

    windows, want = sliding_window_view(image, (3, 2), (1, 2)), np.zeros_like(image)
    for j, i in np.ndindex(3, 2):
        want[:, j : j + rows, i : i + 201] += guarded(weights[:, j, i, None, None], seed)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(out, (windows * weights[:, None, None]).sum((0, 3, 4)))
    np.testing.assert_array_equal(dimage, want)
    np.testing.assert_array_equal(dweights, guarded(windows, seed[:, :, None, None]).sum((1, 2)))
    assert np.isfinite(dweights[0]).all()


def test_a_convolutions_adjoint_joins_rows_and_drops_guards():
    from ka.ad.derivatives import adjoint_ir
    from ka.compiler.autodiff.interface import Request
    from ka.compiler.passes.pipeline import lower, prepare
    from ka.launch.dispatch import resolve_call
    from ka_cpu.passes.join_rows import join_rows

    arrays = np.zeros((4, 4)), np.zeros((2, 6, 5)), np.zeros((2, 3, 2))
    overload = resolve_call(convolve, arrays, {"ndrange": (4, 4), "backend": "cpu"}).launch.overload
    request = Request(tuple((n, "same") for n in range(3)), (), (), 1, ())
    kernel = join_rows(lower(prepare(adjoint_ir(overload, request, False).backward.kernel))[0])
    (versions,) = [op for op in kernel.body.walk() if op.attr == "usually"]
    names = [op.name for op in versions.blocks[0].walk()]
    assert names.count("atomic") == 6 + 6 * 2 and "mul_zero" not in names  # four rows alone make 48 atomics


@ka.kernel
def periodic(out, u):
    j, i = ka.global_id()
    out[j, i] = u[j, (i + 1) % u.shape[1]] + 2 * u[j, (i - 5) % u.shape[1]]


def test_the_ends_of_a_periodic_row():
    for n in (1, 7, 8, 9, 40, 128, 131):
        out, u = np.zeros((3, n)), np.arange(3.0 * n).reshape(3, n)
        periodic(out, u, ndrange=out.shape, backend="cpu")
        np.testing.assert_array_equal(out, np.roll(u, -1, 1) + 2 * np.roll(u, 5, 1))


def test_a_periodic_rows_interior_ends_with_masked_plain_loads():
    from ka_cpu.llvm import nest

    def gathers(limit):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(nest, "_MAX_SPLIT_OPS", limit)
            source = periodic.inspect(*np.zeros((2, 3, 9)), ndrange=(3, 9), stage="source", backend=backend_for("avx2"))
        return source.count("call <4 x double> @llvm.masked.load"), source.count("srem i64")

    (loads, divisions), (plain_loads, plain_divisions) = gathers(nest._MAX_SPLIT_OPS), gathers(0)
    assert loads == plain_loads + 2 and divisions > plain_divisions

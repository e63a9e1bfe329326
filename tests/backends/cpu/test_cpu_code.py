"""The code that is generated: what makes it fast, and that it compiles for processors other than this one."""

import math
import platform
import re

import numpy as np
import pytest
from cpu_support import backend_for

import ka
from ka import ad
from ka.memory.backends import Backend
from ka_cpu import target
from ka_cpu.device import CpuDevice

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
GRID = np.zeros((10, 10))


def code(kernel, *args, level="avx2", stage="source", **options):
    return kernel.inspect(*args, stage=stage, backend=backend_for(level), **options)


def at(u, j, i):
    return u[j + 1, i + 1]


@ka.kernel
def stencil(out, u):
    j, i = ka.global_id()
    out[j, i] = at(u, j - 1, i) + at(u, j + 1, i) + at(u, j, i - 1) + at(u, j, i + 1) - 4 * at(u, j, i)


@pytest.mark.parametrize("level, register", [("avx2", "ymm"), ("sse", "xmm")])
def test_a_stencil_is_plain_vector_loads(level, register):
    source = code(stencil, GRID.copy(), GRID, level=level, ndrange=(8, 8))
    assert len(re.findall(r"= load <\d+ x double>", source)) >= 5
    assert not re.search(r"gather|insertelement <\d+ x double> %", source)
    assert not re.search(r"icmp \w+ <\d+ x i64>", source)  # bounds are tested on scalars
    asm = code(stencil, GRID.copy(), GRID, level=level, stage="asm", ndrange=(8, 8))
    assert re.search(rf"addpd.*%{register}", asm) and ("ymm" in asm) == (level == "avx2")


def test_a_stencils_adjoint_has_no_atomics():
    args = [ad.Duplicated(GRID.copy(), GRID.copy()) for _ in range(2)]
    source = ad.inspect(stencil, *args, mode="reverse", stage="source", ndrange=(8, 8), backend="cpu")
    assert re.search(r"fadd contract <\d+ x double>", source)
    assert not re.search("atomicrmw|cmpxchg|gather|scatter", source)


@ka.kernel
def periodic(out, u):
    i, n = ka.global_id(), len(u)
    if i < n:
        out[i] = u[(i + 1) % n] + u[(i + n - 1) % n] + u[max(i - 2, 0)] + (u[i - 1] if i != 0 else 7)


def test_the_interior_of_a_row_needs_no_masks_or_wrapping():
    source = code(periodic, np.zeros(9), np.zeros(9), ndrange=9)
    assert len(re.findall(r"= load <16 x double>", source)) >= 3 and "<16 x i" not in source


@pytest.mark.parametrize("n", [1, 2, 17, 18, 19, 35, 1000])
def test_the_interior_ends_where_it_should(n):
    u, out = np.random.default_rng(0).integers(0, 1000, n).astype(float), np.zeros(n)
    periodic(out, u, ndrange=n + 40, backend="cpu")
    want = np.roll(u, -1) + np.roll(u, 1) + u[np.maximum(np.arange(n) - 2, 0)] + np.append(7, u[:-1])
    np.testing.assert_array_equal(out, want)


@ka.kernel
def comparisons(out, n):
    i = ka.global_id()
    out[i + 50] = (i < n) + 2 * (i <= n + 3) + 4 * (n - 9 < i) + 8 * (n <= i) + 16 * (i >= 2) + 32 * (i <= 4)
    out[i + 50] += 64 * (i == 1) + 128 * min(i, n) + 7 * ((i + n) % n)


@pytest.mark.parametrize("n", [-(2**63), -20, 1, 40, 41, 47, 48, 49, 2**63 - 9])
def test_comparisons_with_ids_in_and_out_of_the_interior(n):
    out, i = np.zeros(150, np.int64), np.arange(-50, 100)
    comparisons(out, n, ndrange=range(-50, 100), backend="cpu")
    n = np.full(150, n)
    want = (i < n) + 2 * (i <= n + 3) + 4 * (n - 9 < i) + 8 * (n <= i) + 16 * (i >= 2) + 32 * (i <= 4)
    np.testing.assert_array_equal(out, want + 64 * (i == 1) + 128 * np.minimum(i, n) + 7 * ((i + n) % n))


@ka.kernel
def pull(out, x):
    i = ka.global_id()
    total = 0.0
    for j in range(len(x)):
        total += 1 / math.sqrt(abs(x[j] - x[i]) + 1)
    out[i] = total


def test_a_uniform_loop_keeps_scalar_loads_and_several_vectors_in_flight():
    source = code(pull, np.zeros(9, np.float32), np.zeros(9, np.float32), ndrange=9)
    assert "= load float" in source and "llvm.sqrt.v32f32" in source


@ka.kernel
def sparse_rows(y, starts, columns, x):
    row = ka.global_id()
    total = 0.0
    for n in range(starts[row], starts[row + 1]):
        total += x[columns[n]]
    y[row] = total


def test_a_kernel_of_gathers_alone_stays_scalar():
    indices = np.zeros(9, np.int32)
    assert " x double>" not in code(sparse_rows, np.zeros(8), indices, indices, np.zeros(8), ndrange=8)


@ka.kernel
def column_sums(out, x):
    i = ka.global_id()
    total = x[0, i]
    for k in range(1, x.shape[0]):
        total = total * 2 + x[k, i]
        out[k, i] = total
    for k in range(x.shape[0] - 2, 0, -1):
        out[k, i] += out[k + 1, i] + total


@pytest.mark.parametrize("shape", [(1, 5), (4, 37), (5, 1300)])
def test_loops_that_run_breadth_first(shape):
    x, out = np.random.default_rng(0).integers(0, 9, shape), np.zeros(shape, int)
    column_sums(out, x, ndrange=shape[1], backend="cpu")
    totals = [sum(x[n] << (k - n) for n in range(k + 1)) for k in range(shape[0])]
    for k in range(1, shape[0]):
        np.testing.assert_array_equal(out[k], sum(totals[k:]) + (shape[0] - 1 - k) * totals[-1])


@ka.kernel
def assorted(out, small, where, x):
    i = ka.global_id()
    v = x[where[i]]
    while v > 1:
        v = math.sqrt(v) - 0.5
        small[i] += 1
    ka.atomic_add(out, i + 1, v)
    ka.atomic_add(out, i, np.float16(math.exp(v)))
    if v < 0:
        x[where[i]] = ka.atomic_add(where, 0, 1)


def test_avx512_code_compiles_on_any_x86(monkeypatch):
    monkeypatch.setattr(target, "requested_level", lambda: "avx512")
    args = np.zeros(9, np.float32), np.zeros(9, np.int8), np.zeros(9, np.int32), np.zeros(9, np.float32)
    options = {"stage": "asm", "backend": Backend("cpu", CpuDevice())}
    assert re.search(r"vmovdqu8.*\{%k", assorted.inspect(*args, ndrange=8, **options))
    assert re.search(r"vaddpd.*%zmm", stencil.inspect(GRID.copy(), GRID, ndrange=(8, 8), **options))


def test_the_instruction_set_is_part_of_the_cache_key_and_a_bad_one_is_refused(monkeypatch):
    assert len({backend_for(level).device.cache_key() for level in ("", "sse", "sse2")}) == 3
    monkeypatch.setenv("KA_CPU_FEATURES", "avx3")
    with pytest.raises(ka.BackendError, match="sse2, sse, avx2, avx512"):
        CpuDevice()


@ka.kernel
def grid_stride_sums(totals, x):
    total = 0
    for i in range(ka.global_id(), len(x), ka.global_size()):
        total += x[i]
    total = ka.group_sum(total)
    if ka.local_id() == 0:
        totals[ka.group_id()] = total


@pytest.mark.parametrize("n", [0, 30, 100, 1234])
def test_a_grid_stride_loop_with_ragged_counts_and_a_partial_group(n):
    x, totals = np.random.default_rng(0).integers(0, 99, n), np.zeros(3, int)
    grid_stride_sums(totals, x, ndrange=100, workgroup=40, backend="cpu")
    np.testing.assert_array_equal(totals, np.bincount(np.arange(n) % 100 // 40, x, 3))


def test_a_bad_index_in_a_loop_that_runs_breadth_first():
    with pytest.raises(ka.KernelIndexError, match=r"index \(3, 0\) is out of bounds for out"):
        column_sums(np.zeros((3, 50), int), np.zeros((4, 50), int), ndrange=50, backend="cpu")


def softplus(out, x):
    i = ka.global_id()
    out[i] = math.log(1 + math.exp(x[i] + 0.5)) + 0.25


def test_only_fastmath_reassociates_and_it_spares_the_math_functions():
    x, out, fast = np.linspace(-5, 30, 100), np.zeros(100), ka.kernel(fastmath=True)(softplus)
    assert "reassoc" not in code(ka.kernel(softplus), out, x, ndrange=100)
    assert 0 < code(fast, out, x, ndrange=100).count("reassoc") <= 9  # three adds, in each copy of the body
    fast(out, x, ndrange=100, backend="cpu")
    np.testing.assert_allclose(out, np.logaddexp(0, x + 0.5) + 0.25, rtol=1e-14)

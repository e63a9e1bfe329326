"""Loops around bodies that need many registers, whose bounds NVIDIA's assembler misreads if they are negations."""

import re

import numpy as np
import pytest
from gpu_support import lowered, zeros

import ka

SUMS = 32
N, M = 200, -32

RANGES = {
    "stepped": lambda n, m: range(0, n, 32),
    "odd step": lambda n, m: range(m, n, 48),
    "reversed": lambda n, m: range(n - 1, -1, -16),
    "reversed stepped": lambda n, m: reversed(range(0, n, 32)),
    "ceiling": lambda n, m: range(-(-n // 32)),
    "shift": lambda n, m: range(-((-n) >> 5)),
    "difference": lambda n, m: range(0 - (m - n) // 8),
    "int32": lambda n, m: range(-(-np.int32(n) // np.int32(32))),
    "absolute": lambda n, m: range(abs(m >> 3)),
    "times -1": lambda n, m: range((m >> 3) * -1),
    "complement": lambda n, m: range(~(m >> 3) + 1),
}

CONDITIONS = {
    "below a negation": lambda i, t, n, m: i < -(m >> 3) and t >= 0,
    "int32 below a negation": lambda i, t, n, m: np.int32(i) < -(np.int32(m + i) >> np.int32(3)),
    "int32 below a size": lambda i, t, n, m: np.int32(i) < abs(np.int32(t) + np.int32(m)),
    "int32 sum is not zero": lambda i, t, n, m: np.int32(i) + (np.int32(m) >> np.int32(3)) != 0,
    "float below a size": lambda i, t, n, m: t < abs(np.float32(m + i) / 8),
    "float below a negation": lambda i, t, n, m: t < -(np.float32(m + i) / 8),
    "float64 below a size": lambda i, t, n, m: np.float64(i) < abs((m + i) / 8),
    "float difference": lambda i, t, n, m: t - abs(np.float32(m + i) / 8) < 0,
}


def trip(partial, tile, x, i):
    tile[ka.local_id()] = x[ka.local_id()] + np.float32(i % 3)
    ka.barrier()
    for j in range(32):
        partial = [partial[r] + tile[j] * tile[(j + r) % 32] for r in range(SUMS)]
    ka.barrier()
    return partial


def for_loop(indices):
    def kernel(y, x, n, m):
        partial, tile = [np.float32(0)] * SUMS, ka.local_array(32, x.dtype)
        for i in indices(len(x), -len(y)):  # of known signs, so nothing clamps the count
            partial = trip(partial, tile, x, i)
        y[ka.global_id()] = sum(partial)

    return kernel, list(indices(N, M))


def while_loop(goes_on):
    def kernel(y, x, n, m):
        partial, tile = [np.float32(0)] * SUMS, ka.local_array(32, x.dtype)
        i, t = 0, np.float32(0)
        while goes_on(i, t, n, m):
            partial = trip(partial, tile, x, i)
            i, t = i + 1, t + 1
        y[ka.global_id()] = sum(partial)

    return kernel, range(next(i for i in range(N) if not goes_on(i, np.float32(i), N, M)))


LOOPS = {name: for_loop(f) for name, f in RANGES.items()} | {name: while_loop(f) for name, f in CONDITIONS.items()}


def negated_bounds(code):
    """The instructions that negate an operand of a comparison that decides a backward branch."""
    lines = [line.split() for line in re.sub(r"[,;{}]", " ", code).splitlines() if line.strip()]
    definitions = {}
    for name, *operands in lines:
        if operands and operands[0].startswith("%"):
            definitions.setdefault(operands[0], []).append((name, *operands[1:]))
    labels, pending, seen, found = set(), [], set(), []
    for first, *rest in lines:
        labels.add(first)
        if first.startswith("@") and f"{rest[-1]}:" in labels:
            pending.append(first.lstrip("@!"))
    assert pending, "it has no loop"
    while pending:
        register = pending.pop()
        for name, *operands in () if register in seen else definitions.get(register, ()):
            if re.match(r"(neg|abs)\.(s32|f32|f64)", name):
                found.append(name)
            elif re.match(r"setp|mov|\w+\.pred", name):
                pending += operands
        seen.add(register)
    return found


@pytest.mark.parametrize("name", LOOPS)
def test_a_large_loop_makes_every_trip(gpu, name):
    function, indices = LOOPS[name]
    y, x = np.zeros(32, np.float32), np.arange(N, dtype=np.float32) % 2
    ka.kernel(function)(y, x, N, M, ndrange=32, workgroup=32, backend=gpu)
    assert len(indices) > 3
    np.testing.assert_array_equal(y, sum((x[:32] + i % 3).sum() ** 2 for i in indices))


def ptx_of(nvrtc, function, variant="fast"):
    program = nvrtc.generate_for(lowered(function, zeros(), zeros(), N, M, workgroup=(32,)), nvrtc.CudaTarget())
    return nvrtc.translate(program, getattr(program, variant), nvrtc.CudaTarget(), as_ptx=True).decode()


@pytest.mark.parametrize("name", LOOPS)
def test_no_loop_ends_by_comparing_with_a_negation(nvrtc, name):
    assert not negated_bounds(ptx_of(nvrtc, LOOPS[name][0]))


@pytest.mark.parametrize("name", ["stepped", "float below a size"])
def test_a_bound_in_plain_sight_would_be_a_negation(nvrtc, monkeypatch, name):
    monkeypatch.setattr("ka.compiler.gpu.c.values.opaque_bounds", lambda *args: {})
    assert negated_bounds(ptx_of(nvrtc, LOOPS[name][0]))


def test_plain_bounds_cost_nothing(nvrtc):
    def kernel(y, x, n, m):
        z, count = x[0], 0
        for k in range(min(n, len(x)) // 2):
            z += k
        while count < m and z * z - z < 4:
            z, count = z * z - 1, count + 1
        y[ka.global_id()] = count

    assert "prmt" not in ptx_of(nvrtc, kernel)

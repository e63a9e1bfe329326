"""Every op and conversion on edge values, in vectors and on scalars, against NumPy."""

import itertools
import math

import numpy as np
import pytest
from cpu_support import run_ir

from ka.ir import F16, F32, F64, Axis, Builder, Kernel, Memory, Type, const
from ka.ir.ops import ELEMENTWISE
from ka_cpu.analysis import widths

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
FLOATS = [
    0.0,
    -0.0,
    0.5,
    -1.5,
    2.5,
    127.9,
    -129.0,
    255.5,
    65519.99,
    65520.0,
    2.0**31,
    -(2.0**31) - 1e3,
    2.0**63,
    2.0**64,
]
FLOATS += [-(2.0**63), 1 + 2.0**-11 + 2.0**-40, 1 + 2.0**-11, 2.0**-25, 2.0**-25 + 2.0**-70, 3e-6, 1e-300, 1e300]
FLOATS += [math.inf, -math.inf, math.nan]


@pytest.fixture(params=[("", True), ("sse2", True), ("", False)], ids=["host", "sse2", "scalar"])
def level(request, monkeypatch):
    level, in_vectors = request.param
    monkeypatch.setattr(widths._Cost, "prefers_one_lane", not in_vectors)
    return level


def edges(type):
    if type.is_float:
        return np.array(FLOATS).astype(type.dtype)
    if type.kind == "b":
        return np.array([False, True])
    top = 1 << (type.bits - 1)
    numbers = [0, 1, 2, 3, 7, -1, -2, -7, 13, type.bits - 1, type.bits, 100, top, top - 1, top + 1, 2**31, 2**24 + 1]
    return np.array([type.wrap(number) for number in numbers], type.dtype)


def evaluate(level, inputs, build):
    """`build(builder, *values)` gives values by name; this gives an array for each."""
    kernel = Kernel("ops", [Axis.make(0, True, None)])
    builder = Builder(kernel)
    at = [builder.id("position", 0)]

    def argument(dtype):
        kernel.arrays.append(Memory.argument("a", dtype, 1, True))
        return kernel.arrays[-1]

    results = build(builder, *[builder.load(argument(array.dtype), at) for array in inputs])
    for value in results.values():
        builder.store(argument(value.type.dtype), at, value)
    outputs = {name: np.zeros(len(inputs[0]), value.type.dtype) for name, value in results.items()}
    run_ir(kernel, [*inputs, *outputs.values()], len(inputs[0]), level)
    return outputs


@pytest.mark.parametrize("type", ["int8", "int32", "int64", "uint16", "uint32", "uint64", "float32", "float64", "bool"])
def test_binary_and_unary_ops(level, type):
    type = Type(type)
    names = [name for name, op in ELEMENTWISE.items() if type.kind in op.kinds and op.arity < 3]
    names = [name for name in names if not type.is_float or name in widths.INLINE_FLOAT_OPS - {"mul_zero"} | {"fmod"}]
    a, b = (np.array(side) for side in zip(*itertools.product(edges(type), repeat=2)))
    by_constant = list(itertools.product(["floordiv", "mod"], [7, 8, type.wrap(-3)])) if type.is_integer else []

    def build(builder, x, y):
        results = {name: builder.op(name, *(x, y)[: ELEMENTWISE[name].arity]) for name in names}
        return results | {(name, n): builder.op(name, x, const(n, type)) for name, n in by_constant}

    got = evaluate(level, [a, b], build)
    for name in names:
        want = ELEMENTWISE[name].value(*(a, b)[: ELEMENTWISE[name].arity])
        np.testing.assert_array_equal(got[name], want, err_msg=name)
    for name, n in by_constant:
        np.testing.assert_array_equal(got[name, n], ELEMENTWISE[name].value(a, type.dtype.type(n)), err_msg=name)


def test_int64_division_on_each_of_its_paths(level):
    rng = np.random.default_rng(0)
    b = np.repeat([10, 10, 2**31 - 1, 0, -10, 2**40], 128)
    spans = [(-10, 20), (0, 1000), (0, 2**31), (0, 9), (-9, 9), (-(2**62), 2**62)]
    a = np.concatenate([rng.integers(low, high, 128) for low, high in spans])
    got = evaluate(level, [a, b], lambda builder, x, y: {name: builder.op(name, x, y) for name in ("floordiv", "mod")})
    np.testing.assert_array_equal(got["floordiv"], a // b)
    np.testing.assert_array_equal(got["mod"], a % b)


def converted(array, to):
    if array.dtype.kind != "f" or not to.is_integer:
        return array.astype(to.dtype)
    limits = np.iinfo(to.dtype)
    return np.array([0 if x != x else int(min(max(x, limits.min), limits.max)) for x in array.tolist()], to.dtype)


@pytest.mark.parametrize("sources", ["float16 float32 float64", "bool int8 uint8 int32 uint32 int64 uint64"])
def test_casts(level, sources):
    small = np.arange(-32, 32) * 1.25  # whole vectors of these take the fast paths
    inputs = [np.concatenate([small.astype(name), np.resize(edges(Type(name)), 33)]) for name in sources.split()]
    got = evaluate(level, inputs, lambda b, *xs: {(n, to): b.cast(x, to) for n, x in enumerate(xs) for to in Type})
    for (n, to), result in got.items():
        np.testing.assert_array_equal(result, converted(inputs[n], to), err_msg=f"{inputs[n].dtype} to {to}")


def test_every_float16_and_the_ties_between_them(level):
    halves = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    ties = (halves.astype(np.float64) + np.roll(halves, 1)) / 2
    inputs = [halves, ties.astype(np.float32), np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)]
    targets = [F32, F16, F16, F16]
    got = evaluate(level, inputs, lambda b, *xs: {n: b.cast(x, to) for n, (x, to) in enumerate(zip(xs, targets))})
    for n, to in enumerate(targets):
        np.testing.assert_array_equal(got[n], inputs[n].astype(to.dtype))


def test_fma_rounds_once_and_zero_wins_a_chain_rule_product(level):
    x = np.full(37, 1 + 2.0**-30)
    inputs = [x, np.resize([np.inf, np.nan, 2.0], 37), np.resize([0.0, 0.0, 3.0], 37)]

    def build(b, x, y, z):
        return {"fma": b.op("fma", x, x, const(-1 - 2.0**-29, F64)), "product": b.op("mul_zero", y, z)}

    got = evaluate(level, inputs, build)
    assert (got["fma"] == 2.0**-60).all()
    np.testing.assert_array_equal(got["product"], np.resize([0, 0, 6], 37))

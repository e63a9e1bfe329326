"""Each IR op as printed C, against the IR's own table of values and against NumPy."""

import numpy as np
import pytest
from gpu_support import new_kernel, run

import ka
from ka import ir
from ka.compiler.passes.pipeline import lower
from ka.ir import folding
from ka.ir.ops import ELEMENTWISE
from ka.testing.suite.support import assert_same, edges, pairs

EXACT = """add sub mul mul_zero div floordiv mod fmod neg abs min max and or xor not shl shr popcount eq ne lt le
copysign floor ceil trunc rint sqrt""".split()
TYPES = list(ir.Type)


def table_kernel(inputs, cases):
    """Each case is (label, input positions, op, result type), and fills one row of its type's output."""
    count = len(inputs[0])
    outputs = [np.zeros((sum(case[3] is type for case in cases) + 1, count), type.dtype) for type in TYPES]
    kernel, b = new_kernel([*inputs, *outputs])
    i, rows, places = b.id("position", 0), dict.fromkeys(TYPES, 0), []
    loaded = [b.load(array, [i]) for array in kernel.arrays[: len(inputs)]]
    for _, positions, name, result in cases:
        target = len(inputs) + TYPES.index(result)
        b.store(
            kernel.arrays[target], [ir.const(rows[result]), i], b.pure(name, [loaded[n] for n in positions], result)
        )
        places.append((target, rows[result]))
        rows[result] += 1
    return kernel, [*inputs, *outputs], places


def check_table(gpu, inputs, cases):
    kernel, arrays, places = table_kernel(inputs, cases)
    found = run(gpu, kernel, arrays, inputs[0].shape)
    for (label, positions, name, result), (target, row) in zip(cases, places):
        operands = [inputs[n] for n in positions]
        constants = [[ir.const(x, ir.Type.of(operand.dtype)) for x in operand] for operand in operands]
        expected = np.array([folding.evaluate(name, args, result).value for args in zip(*constants)], result.dtype)
        assert_same(found[target][row], expected, label, operands)


def elementwise_table():
    inputs = [np.resize(side, 200) for type in TYPES for side in pairs(edges(type.dtype))]
    cases = [
        (f"{name}<{type}>", range(2 * n, 2 * n + op.arity), name, ir.BOOL if op.gives_bool else type)
        for n, type in enumerate(TYPES)
        for name, op in ELEMENTWISE.items()
        if name in EXACT and type.kind in op.kinds
    ]
    return inputs, cases


def cast_table():
    ties = [1 + 2**-11 + 2**-40, 1 + 2**-11, 65519.99, 65520, 2**-25 + 2**-70]  # of float16
    ends = [sign * 2.0**bits + step for sign in (1, -1) for bits in (7, 8, 15, 16, 31, 32, 63, 64) for step in (0, -1)]
    with np.errstate(over="ignore"):
        extra = {type: np.array(ties + ends if type.is_float else []).astype(type.dtype) for type in TYPES}
    inputs = [np.resize(np.concatenate([edges(type.dtype), extra[type]]), 64) for type in TYPES]
    cases = [(f"{a}->{b}", [n], "cast", b) for n, a in enumerate(TYPES) for b in TYPES]
    same_size = [(n, a, b) for n, a in enumerate(TYPES) for b in TYPES[1:] if a.size == b.size]
    return inputs, cases + [(f"{a} as {b}", [n], "bitcast", b) for n, a, b in same_size]


def test_exact_ops_on_every_type(gpu):
    check_table(gpu, *elementwise_table())


def test_casts_between_all_types(gpu):
    check_table(gpu, *cast_table())


def test_constants_keep_their_bits(gpu):
    expected = [edges(type.dtype) for type in TYPES]
    kernel, b = new_kernel(expected)
    for array, values in zip(kernel.arrays, expected):
        for n, value in enumerate(values):
            b.store(array, [ir.const(n)], ir.const(value, array.type))
    found = run(gpu, kernel, [np.ones_like(values) for values in expected], (1,))
    assert [array.tobytes() for array in found] == [array.tobytes() for array in expected]


def test_float32_division_and_root_round_correctly(gpu):
    a, c = np.random.default_rng(0).integers(0, 0x7F000000, (2, 20000), np.uint32).view(np.float32)
    kernel, arrays, places = table_kernel([a, c], [("", [0, 1], "div", ir.F32), ("", [0], "sqrt", ir.F32)])
    found = run(gpu, kernel, arrays, a.shape)[places[0][0]]
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(found[:2], [a / c, np.sqrt(a)])


UPDATES = {
    "add": np.add, "min": np.minimum, "max": np.maximum, "and": np.bitwise_and, "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}  # fmt: skip


def atomics_kernel(scope):
    """Items update three neighbouring cells a row, then take turns through `exchange` and `cas` in two more rows."""
    rng = np.random.default_rng(1)
    values = [rng.integers(0 if type.kind in "bu" else -9, 9, 96).astype(type.dtype) for type in TYPES]
    cells = [np.ones((len(UPDATES) + 2, 3), type.dtype) for type in TYPES]
    kernel, b = new_kernel(values + cells, workgroup=(96,))
    kernel.skips_padding = False
    i = b.id("position", 0)
    column, copies = b.op("mod", i, 3), []
    for source, target in zip(kernel.arrays, kernel.arrays[len(TYPES) :]):
        type, memory, value = source.type, target, b.load(source, [i])
        if scope is ir.Scope.LOCAL:
            memory = ir.Memory.scratch("cells", scope, type, cells[0].shape, fill=[ir.const(1, type)])
            copies.append((memory, target))
        for row, kind in enumerate(UPDATES):
            if type.kind in ELEMENTWISE[kind].kinds:
                b.atomic(kind, memory, [ir.const(row), column], value)
        swapped = b.atomic("exchange", memory, [ir.const(len(UPDATES)), column], ir.const(0, type))
        claimed = b.atomic("cas", memory, [ir.const(len(UPDATES) + 1), column], ir.const(1, type), ir.const(0, type))
        b.store(source, [i], b.cast(b.op("add", b.cast(swapped, ir.I32), b.cast(claimed, ir.I32)), type))
    b.emit("barrier")
    at = [b.op("mod", b.op("floordiv", i, 3), len(cells[0])), column]
    b.when(b.op("lt", i, cells[0].size), lambda: [b.store(to, at, b.load(local, at)) for local, to in copies])
    return kernel, values, cells


@pytest.mark.parametrize("scope", [ir.Scope.GLOBAL, ir.Scope.LOCAL])
def test_atomics_on_every_type(gpu, scope):
    kernel, values, cells = atomics_kernel(scope)
    found = run(gpu, kernel, values + cells, (96,))
    for type, given, wins, result in zip(TYPES, values, found, found[len(TYPES) :]):
        for row, (kind, update) in enumerate(UPDATES.items()):
            if type.kind in ELEMENTWISE[kind].kinds:
                expected = update.reduce(given.reshape(-1, 3), dtype=type.dtype, initial=1)
                np.testing.assert_array_equal(result[row], expected, f"{kind} on {type}")
        assert not result[-2:].any()
        assert type is ir.BOOL or wins.reshape(-1, 3).sum(0).tolist() == [2, 2, 2]


def group_kernel(workgroup, fixed):
    size = int(np.prod(workgroup))
    types = [ir.I8, ir.I64, ir.F32, ir.F64]
    values = [np.random.default_rng(2).integers(-9, 9, (2, size)).astype(type.dtype) for type in types]
    results = [np.zeros((5, 2, size), type.dtype) for type in types]
    kernel, b = new_kernel(values + results, len(workgroup), workgroup if fixed else None)
    kernel.skips_padding = False
    at = [b.linear_id("group_id"), b.linear_id("local_id")]
    for source, target in zip(kernel.arrays, kernel.arrays[len(types) :]):
        x, types_out = b.load(source, at), [source.type]
        answers = [b.emit("group_reduce", [x], types_out, attr=kind) for kind in ("add", "min", "max")]
        answers += [b.emit("group_scan", [x], types_out)]
        answers += [b.emit("group_broadcast", [x, b.op("sub", size - 1, at[1])], types_out)]
        for row, (answer,) in enumerate(answers):
            b.store(target, [ir.const(row), *at], answer)
    return kernel, values, results


@pytest.mark.parametrize(("workgroup", "fixed"), [((7,), True), ((70, 1, 2), True), ((2, 3, 3, 5), False)])
def test_group_ops_in_groups_of_any_size(gpu, workgroup, fixed):
    kernel, values, results = group_kernel(workgroup, fixed)
    found = run(gpu, kernel, values + results, (2 * workgroup[0], *workgroup[1:]), workgroup)
    for x, result in zip(values, found[len(values) :]):
        whole = [np.broadcast_to(v[:, None], x.shape) for v in (x.sum(1, x.dtype), x.min(1), x.max(1))]
        np.testing.assert_array_equal(result, [*whole, x.cumsum(1, x.dtype), x[:, ::-1]])


def test_a_spin_lock_guards_plain_accesses(gpu):
    arrays = [np.zeros(1, np.int32), np.zeros(1, np.int64)]
    kernel, b = new_kernel(arrays)
    (lock, total), at, free, held = kernel.arrays, [ir.const(0)], ir.const(0, ir.I32), ir.const(1, ir.I32)

    def critical():
        b.store(total, at, b.op("add", b.load(total, at), b.id("position", 0)))
        b.atomic("exchange", lock, at, free)

    def attempt():
        won = b.op("eq", b.atomic("cas", lock, at, free, held), free)
        b.when(won, critical)
        return [b.op("not", won)]

    b.loop([], attempt)
    assert run(gpu, kernel, arrays, (1000,))[1][0] == sum(range(1000))


@pytest.mark.parametrize("capability", [75, 90])
def test_nvrtc_takes_all_of_these(nvrtc, capability):
    kernels = [table_kernel(*cast_table())[0], atomics_kernel(ir.Scope.LOCAL)[0]]
    if capability == 75:
        kernels = [table_kernel(*elementwise_table())[0], group_kernel((3, 11), False)[0]]
    for kernel in kernels:
        compiled = nvrtc.compile_for(lower(kernel)[0], capability)
        assert compiled.fast[:4] == compiled.general[:4] == b"\x7fELF"


def test_conditions_keep_their_values_across_barriers(ka_backend):
    @ka.kernel(boundscheck=False)
    def largest_before(out, x):
        me, shared = ka.local_id(), ka.local_array(128, x.dtype)
        best = x[me]
        for distance in (1, 2, 4, 8, 16, 32, 64):
            is_upper = me & distance != 0
            ka.barrier()
            shared[me] = best
            ka.barrier()
            other = shared[(me & -distance) - 1 if is_upper else me]
            best = max(best, other) if is_upper else best
        is_first = me & 127 == 0
        ka.barrier()
        shared[me] = best
        ka.barrier()
        other = shared[me if is_first else me - 1]
        out[me] = -1 if is_first else other

    x, out = np.arange(128, dtype=np.int32), np.zeros(128, np.int32)
    largest_before(out, x, ndrange=128, workgroup=128, backend=ka_backend)
    assert out.tolist() == [-1, *np.maximum.accumulate(x)[:-1]]


def test_the_largest_group_holds_many_values_across_a_barrier(gpu):
    @ka.kernel
    def hold(out, x):
        me = ka.local_id()
        held = [x[me] + k for k in ka.unroll(range(300))]
        ka.barrier()
        x[me] = 0
        ka.barrier()
        out[me] = sum(held)

    items = 256 if gpu.device.is_gpu else gpu.limits.workgroup_items
    x, out = np.arange(items), np.zeros(items, int)
    hold(out, x.copy(), ndrange=items, workgroup=items, backend=gpu)
    assert out.tolist() == (300 * x + sum(range(300))).tolist()

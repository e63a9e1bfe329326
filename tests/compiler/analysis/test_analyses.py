import itertools
import random

import numpy as np
import pytest

from ka.compiler.analysis import intervals
from ka.compiler.analysis.affine import Affine, Form, split
from ka.compiler.analysis.uniformity import Level, Uniformity
from ka.ir import F64, I8, I64, U8, Axis, Builder, Kernel, Memory, Param, Scope, const
from ka.ir.ops import ELEMENTWISE


def builder():
    return Builder(Kernel("k", [Axis.make(0, True, 8)]))


def test_linear_forms():
    b, x, y, forms = builder(), Param(I64, "x"), Param(I64, "y"), Affine()
    product = b.op("mul", x, y)
    value = b.op("sub", b.op("shl", b.op("add", x, 3), 2), b.op("add", b.op("neg", product), b.op("mul", y, 5)))
    assert forms[value] == Form({x: 4, product: 1, y: -5}, 12)
    assert forms.distance(forms.emit(b, forms[value]), value) == 0
    assert forms.distance(b.op("sub", b.op("add", x, y), 2), b.op("add", y, x)) == -2
    assert forms.distance(x, y) is None
    assert forms[b.op("mul", b.op("mul", x, 2**32), 2**32)] == Form({}, 0)
    assert [split(v) for v in (b.op("add", x, 2), x, const(4))] == [(x, 2), (x, 0), (None, 4)]


def test_long_chains_need_no_recursion():
    b, x = builder(), Param(I64, "x")
    total = x
    for _ in range(3000):
        total = b.op("add", total, x)
    assert Affine()[total] == Form({x: 3001}, 0)


@pytest.mark.parametrize("type", [I8, U8])
def test_intervals_hold_every_result(type):
    rng, (least, greatest) = random.Random(0), intervals.LIMITS[type]
    ends = [n for n in (least, -9, -2, -1, 0, 1, 2, 3, 7, 8, 11, 100, greatest) if n >= least]
    for name, definition in ELEMENTWISE.items():
        if type.kind in definition.kinds and not definition.gives_bool:
            for _ in range(150):
                spans = [tuple(sorted(rng.choices(ends, k=2))) for _ in range(definition.arity)]
                if found := intervals.of_result(name, spans, type):
                    grid = np.meshgrid(*[np.arange(low, high + 1).astype(type.dtype) for low, high in spans])
                    with np.errstate(all="ignore"):
                        results = definition.value(*grid)
                    assert found[0] <= int(results.min()) and int(results.max()) <= found[1], (name, spans)


def test_uniformity():
    b, n = builder(), Param(I64, "n")
    table = Memory.argument("table", np.dtype("i8"), 1, True)
    own = Memory.scratch("own", Scope.PRIVATE, F64, [2])
    item, group = b.id("local_id", 0), b.id("group_id", 0)
    late = b.for_(n, [n, n, n], lambda i, p, q, r: [q, item, b.op("add", r, i)])
    expected = {
        Level.LAUNCH: [b.op("add", n, 1)],
        Level.GROUP: [b.load(table, [group]), *b.emit("group_reduce", [item], [I64], attr="max"), late[2]],
        Level.ITEM: [
            b.load(table, [item]),
            b.load(own, [const(0)]),
            *late[:2],
            *b.if_(b.op("lt", item, 2), lambda: [n], lambda: [group]),
            *b.for_(item, [n], lambda i, p: [b.op("add", p, 1)]),
            *b.loop([n], lambda p: [b.op("lt", p, item), b.op("add", p, 1)]),
        ],
    }
    levels = Uniformity(b.kernel)
    for level, values in expected.items():
        assert [levels[value] for value in values] == list(itertools.repeat(level, len(values)))

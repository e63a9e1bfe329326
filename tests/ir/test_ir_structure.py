"""The printer, the verifier, the rewriter and the pipeline."""

import re
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

from ka.errors import InternalError
from ka.ir import BOOL, F32, F64, I64, Axis, Block, Builder, Kernel, Memory, Rewriter, const, ops
from ka.ir.pipeline import Pipeline
from ka.ir.printer import show
from ka.ir.sites import check_index
from ka.ir.verifier import verify
from ka.location import Location


def summing(start=0.0, line=3, dtype="f8", workgroup=None):
    kernel = Kernel("summing", [Axis.make(0, True, workgroup)])
    (a,) = kernel.arrays = [Memory.argument("a", np.dtype(dtype), 1, True)]
    b = Builder(kernel)
    b.location = Location("user.py", line, "summing", "total += a[k]")

    def body(k, total):
        check_index(b, "a", [k], list(a.shape))
        return [b.op("add", total, b.load(a, [k]))]

    b.store(a, [b.id("position", 0)], *b.for_(a.shape[0], [const(start, a.type)], body))
    return b, a


def test_text():
    lines = [line.split("  #")[0] for line in show(summing()[0].kernel).splitlines()[2:]]
    assert lines == [
        "  global a: f64[a.shape[0]] strides (1:i64)",
        "  %6: i64 = position<0>",
        "  %7: f64 = for a.shape[0], 0.0:f64",
        "  body(%8: i64, %9: f64):",
        "    %10: bool = bounds %8, a.shape[0]",
        "    check<a> %10, %8, a.shape[0]",
        "    %11: f64 = load a[%8]",
        "    %12: f64 = add %9, %11",
        "    yield %12",
        "  store a[%6] %7",
    ]


def test_exact_text_tells_kernels_apart():
    variants = [{}, {"start": -0.0}, {"line": 4}, {"dtype": "f4"}, {"workgroup": 8}]
    texts = [show(summing(**variant)[0].kernel, exact=True) for variant in variants]
    for field, value in [("overlaps", ((0,),)), ("fastmath", True), ("skips_padding", False), ("whole_groups", True)]:
        kernel = summing()[0].kernel
        setattr(kernel, field, value)
        texts.append(show(kernel, exact=True))
    assert len(set(texts)) == len(texts)
    assert show(summing()[0].kernel, exact=True) == texts[0]


def test_rewriter_copies():
    kernel = summing()[0].kernel
    copy = verify(Rewriter(kernel).run())
    assert show(copy, exact=True) == show(kernel, exact=True)
    assert set(copy.body.walk()).isdisjoint(kernel.body.walk())


def inner_value(b):
    return next(op for op in b.kernel.body.walk() if op.name == "load").result


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda b, a: b.store(a, [const(0)], inner_value(b)), "not in scope"),
        (lambda b, a: b.store(a, [const(0)], const(1, F32)), "ill typed"),
        (lambda b, a: b.load(a, []), "ill typed"),
        (lambda b, a: b.emit("add", [const(1), const(1, F64)], [I64]), "ill typed"),
        (lambda b, a: b.emit("sqrt", [const(1)], [I64]), "ill typed"),
        (lambda b, a: b.emit("if", [const(True, BOOL)], [I64], blocks=[Block(), Block()]), "ill typed"),
        (lambda b, a: b.loop([], lambda: [const(1)]), "ill typed"),
        (lambda b, a: b.atomic("nand", a, [const(0)], const(1, F64)), "ill typed"),
        (lambda b, a: b.atomic("cas", a, [const(0)], const(1, F64)), "ill typed"),
        (lambda b, a: b.emit("load", [const(0)], [F64]), "ill typed"),
        (lambda b, a: b.emit("load_vector", [const(0)], [F64, F32], memory=a), "ill typed"),
        (lambda b, a: b.emit("versions", attr=(), blocks=[Block()]), "ill typed"),
        (lambda b, a: b.emit("group_reduce", [const(1)], [I64], attr="mul"), "attribute 'mul'"),
        (lambda b, a: b.load(Memory.argument("b", np.dtype("f8"), 0, True), []), "not an argument"),
        (lambda b, a: b.block.ops.append(b.block.ops[0]), "twice"),
    ],
)
def test_verifier_refuses(spoil, message):
    b, a = summing()
    verify(b.kernel)
    spoil(b, a)
    with pytest.raises(InternalError, match=message):
        verify(b.kernel)


def test_an_undeclared_op_cannot_be_made():
    with pytest.raises(InternalError, match="`lod` is not an op"):
        summing()[0].emit("lod")


def test_the_type_of_op_names_lists_the_declared_ops():
    assert sorted(get_args(ops.OpName)) == sorted(ops.OPS)


def test_effects():
    assert ops.EFFECTS == {"store", "atomic", "scan", "fence", "barrier", "check", "report", "print", "retire"}
    assert ops.COLLECTIVES == {
        "barrier", "group_reduce", "group_scan", "group_broadcast", "run_reduce", "run_scan", "run_previous",
    }  # fmt: skip
    markers = {"stop_gradient", "custom", "rule", "ruled", "once", "guarded"}
    assert (ops.LOOPS, ops.MARKERS) == ({"for", "loop"}, markers)
    assert ops.IDS == {"position", "local_id", "group_id", "in_range"}
    assert ops.PURE - ops.IDS - ops.MARKERS == {*ops.ELEMENTWISE, "cast", "bitcast", "select", "bounds"}


def test_the_source_lists_only_declared_names():
    """mypy checks `op.name == "load"`, but not `op.name in ("load", "store")`."""
    root = Path(__file__).parents[2]
    for path in [*root.glob("ka/**/*.py"), *root.glob("backends/**/*.py")]:
        for listed in re.findall(r"\bop\.name (?:not )?in [({]([^)}]*)", path.read_text()):
            assert set(re.findall(r'"(\w+)"', listed)) <= set(ops.OPS), path


@pytest.mark.parametrize(
    ("emit", "stage", "other"),
    [
        (lambda b, a: b.emit("retire"), "traced", "prepared"),
        (lambda b, a: b.emit("stop_gradient", [const(1, F64)], [F64]), "prepared", "lowered"),
        (lambda b, a: b.emit("items", blocks=[Block()]), "cpu", "lowered"),
        (lambda b, a: b.emit("fold", (), [F64], attr="add", memory=a), "cpu", "gpu"),
        (lambda b, a: b.emit("load_vector", [const(0)], [F64, F64], memory=a), "gpu", "cpu"),
        (lambda b, a: b.emit("position", [const(0)], [I64], attr=0), "gpu", "lowered"),
    ],
)
def test_ops_belong_to_their_stages(emit, stage, other):
    b, a = summing()
    emit(b, a)
    verify(b.kernel, stage)
    with pytest.raises(InternalError):
        verify(b.kernel, other)


def drops_an_op(kernel):
    del kernel.body.ops[0]


def copies(kernel):
    return Rewriter(kernel).run(), "more"


def test_the_pipeline_names_the_pass_that_broke_the_kernel(monkeypatch):
    monkeypatch.setenv("KA_VERIFY_IR", "0")
    passes = Pipeline(summing()[0].kernel, "prepared")
    passes.run(drops_an_op)
    with pytest.raises(InternalError, match="not in scope"):
        passes.verified()
    monkeypatch.setenv("KA_VERIFY_IR", "1")
    with pytest.raises(InternalError, match="pass drops_an_op made bad code for summing"):
        Pipeline(summing()[0].kernel, "prepared").run(drops_an_op)


@pytest.mark.parametrize(
    ("wanted", "dumps"),
    [("", False), ("1", True), ("copies", True), ("gpu,cpu", True), ("summing", True), ("gpu", False)],
)
def test_the_pipeline_dumps_what_is_asked_for(monkeypatch, capsys, wanted, dumps):
    monkeypatch.setenv("KA_DUMP_IR", wanted)
    passes = Pipeline(summing()[0].kernel, "cpu")
    kernel, more = passes.run(copies)
    assert passes.kernel is kernel and more == "more"
    assert capsys.readouterr().err == f"# cpu IR after copies\n{show(kernel)}\n" * dumps

"""Turns every check and print into a numbered record of int64 words, as `ka.abi.reports` reads them."""

from __future__ import annotations

from ka.abi.reports import MAX_PAYLOAD, LoweredSite, SiteTable
from ka.errors import CompileError
from ka.ir import I64, Block, Builder, Kernel, Type, Value


def number_sites(kernel: Kernel) -> SiteTable:
    """In place."""
    builder = Builder(kernel)
    sites: dict[LoweredSite, int] = {}
    with builder.inside(Block()) as start:
        item = [*map(builder.global_id, range(len(kernel.axes)))] if "check" in kernel.body.op_names() else []
    kernel.body.ops[:0] = start.ops
    for op in builder.edit(kernel.body):
        if op.name in ("check", "print"):
            is_check = op.name == "check"
            words = [_word(builder, value) for value in op.args[is_check:]] + item * is_check
            if len(words) > MAX_PAYLOAD:
                raise CompileError(f"this shows more than {MAX_PAYLOAD} numbers. Split it up.", op.location)
            op.args = (*op.args[:is_check], *words)
            op.attr = sites.setdefault(LoweredSite(op.attr, len(words)), len(sites))
    return SiteTable(kernel.name, len(kernel.axes), tuple(sites))


def _word(builder: Builder, value: Value) -> Value:
    if value.type.is_float:
        value = builder.bitcast(value, Type(f"uint{value.type.bits}"))
    return builder.cast(value, I64)

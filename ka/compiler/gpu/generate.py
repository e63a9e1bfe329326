"""From a lowered kernel to the source of its two variants."""

from __future__ import annotations

import math
import re

from ka.abi.block import layout
from ka.compiler.gpu.c.dialect import STORED_TYPES, Dialect, Header, Pointer
from ka.compiler.gpu.c.printer import CPrinter
from ka.compiler.gpu.passes.launch_test import LaunchTest
from ka.compiler.gpu.passes.plan import VariantPlan, make_plan
from ka.compiler.gpu.program import ArrayUse, GpuProgram, LocalCopies, Variant
from ka.ir import Const, Kernel, Memory, Param, Scope
from ka.ir.ops import COLLECTIVES


def generate(kernel: Kernel, dialect: Dialect) -> GpuProgram:
    words, written, accessed = layout(kernel), kernel.written(), set(kernel.memories(Scope.GLOBAL))
    arrays = {
        array: ArrayUse(position, words.addresses[array], array in written)
        for position, array in enumerate(kernel.arrays)
        if array in accessed
    }
    spills_block, shares_buffer = dialect.passing(words.words, len(arrays))
    test = LaunchTest(kernel)
    options = dialect.isolates_regions, dialect.room_for_copies
    plans = [make_plan(kernel, assuming, *options) for assuming in (test, None)]
    fast, general = (_variant(plan, dialect, arrays, words.words, spills_block, shares_buffer) for plan in plans)
    return GpuProgram(
        kernel.name,
        kernel.location,
        fast,
        general,
        *test.source(),
        words.words,
        kernel.workgroup,
        tuple(arrays.values()),
        sum(memory.size * memory.type.size for memory in kernel.memories(Scope.PRIVATE)),
        kernel.fastmath,
        "print" in kernel.body.op_names(),
        spills_block,
        shares_buffer,
        not COLLECTIVES.isdisjoint(kernel.body.op_names()),
    )


def readable(program: GpuProgram) -> str:
    """Both variants and the test between them, without line marks."""
    test = "".join(f"// {line}\n" for line in program.test.splitlines())
    general = "// The general variant, for every other launch.\n" + program.general.source
    text = f"// The fast variant, for launches whose argument block passes this test:\n{test}{program.fast.source}"
    return re.sub(r"(?m)^#line .*\n", "", f"{text}\n{general}")


def _variant(
    plan: VariantPlan,
    dialect: Dialect,
    arrays: dict[Memory, ArrayUse],
    words: int,
    spills_block: bool,
    shares_buffer: bool,
) -> Variant:
    kernel, printer = plan.kernel, CPrinter(plan, dialect, spills_block)
    definitions, code = printer.statements()
    pointers = [
        Pointer(
            printer.arrays.get(array, f"unused{use.word}"),
            use.word,
            "const " * (not use.written) + STORED_TYPES[array.type],
            array in plan.qualifiers.restrict,
        )
        for array, use in arrays.items()
    ]
    stem = re.sub(r"[^A-Za-z0-9]+", "_", kernel.name).rstrip("_").lstrip("0123456789_") or "kernel"
    entry = f"{stem}_{'fast' if plan.is_fast else 'general'}"
    header = Header(entry, words, pointers, printer.items, bool(kernel.workgroup), spills_block, shares_buffer)
    declarations, local_bytes, is_dynamic = printer.declarations()
    *opening, closing = (
        dialect.located(line, kernel.location) for line in (*dialect.opening(header), *declarations, *definitions, "}")
    )
    source = "\n".join([dialect.preamble, *printer.scalars.helpers.values(), *opening, *code, closing, ""])
    dynamic_bytes = local_bytes * is_dynamic
    copies = _local_copies(plan, dialect) if plan.copied else None
    grid = plan.interleaved, plan.repeats
    return Variant(source, entry, local_bytes, dynamic_bytes, *grid, printer.reports, plan.rows, copies)


def _local_copies(plan: VariantPlan, dialect: Dialect) -> LocalCopies:
    words = layout(plan.kernel).params
    arrays = tuple(
        (
            array.type.size * math.prod(n.value for n in array.shape if isinstance(n, Const)),
            tuple(words[n] for n in array.shape if isinstance(n, Param)),
        )
        for array in plan.copied
    )
    return LocalCopies(arrays, dialect.room_for_copies, plan.has_totals)

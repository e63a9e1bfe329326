"""From a lowered kernel to the source of its two variants."""

from __future__ import annotations

import re

from ka.abi.block import layout
from ka.compiler.gpu.c.dialect import STORED_TYPES, Dialect, Header, Pointer
from ka.compiler.gpu.c.printer import Printer
from ka.compiler.gpu.passes.launch_test import LaunchTest
from ka.compiler.gpu.passes.plan import Plan, make_plan
from ka.compiler.gpu.program import ArrayUse, Program, Variant
from ka.errors import LaunchError
from ka.ir import Kernel, Memory, Scope


def generate(kernel: Kernel, dialect: Dialect) -> Program:
    words, written, accessed = layout(kernel), kernel.written(), set(kernel.memories(Scope.GLOBAL))
    arrays = {
        array: ArrayUse(position, words.addresses[array], array in written)
        for position, array in enumerate(kernel.arrays)
        if array in accessed
    }
    spills_block, shares_buffer = dialect.passing(words.words, len(arrays))
    test = LaunchTest(kernel)
    plans = [make_plan(kernel, assuming, dialect.isolates_regions) for assuming in (test, None)]
    fast, general = (_variant(plan, dialect, arrays, words.words, spills_block, shares_buffer) for plan in plans)
    return Program(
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
        any(op.name == "print" for op in kernel.body.walk()),
        spills_block,
        shares_buffer,
    )


def readable(program: Program) -> str:
    """Both variants and the test between them, without line marks."""
    test = "".join(f"// {line}\n" for line in program.test.splitlines())
    general = "// The general variant, for every other launch.\n" + program.general.source
    text = f"// The fast variant, for launches whose argument block passes this test:\n{test}{program.fast.source}"
    return re.sub(r"(?m)^#line .*\n", "", f"{text}\n{general}")


def _variant(
    plan: Plan, dialect: Dialect, arrays: dict[Memory, ArrayUse], words: int, spills_block: bool, shares_buffer: bool
) -> Variant:
    kernel, printer = plan.kernel, Printer(plan, dialect, spills_block)
    definitions, code = printer.statements()
    pointers = [
        Pointer(
            printer.arrays.get(array, f"unused{use.word}"),
            use.word,
            "const " * (not use.written) + STORED_TYPES[array.type],
            array in plan.accesses.restrict,
        )
        for array, use in arrays.items()
    ]
    stem = re.sub(r"[^A-Za-z0-9]+", "_", kernel.name).rstrip("_").lstrip("0123456789_") or "kernel"
    entry = f"{stem}_{'fast' if plan.is_fast else 'general'}"
    header = Header(entry, words, pointers, printer.items, bool(kernel.workgroup), spills_block, shares_buffer)
    declarations, local_bytes, is_dynamic = _scratch_arrays(printer)
    *opening, closing = (
        dialect.located(line, kernel.location) for line in (*dialect.opening(header), *declarations, *definitions, "}")
    )
    source = "\n".join([dialect.preamble, *printer.scalars.helpers.values(), *opening, *code, closing, ""])
    dynamic_bytes = local_bytes * is_dynamic
    return Variant(source, entry, local_bytes, dynamic_bytes, plan.interleaved, plan.repeats, printer.reports)


def _scratch_arrays(printer: Printer) -> tuple[list[str], int, bool]:
    """Their declarations, the bytes of local memory, and whether the launch must ask for those."""
    dialect, kernel, lines = printer.dialect, printer.plan.kernel, []
    local = {f"shared_{type}": (type, size) for type, size in printer.scratch.items()}
    for memory, name in printer.arrays.items():
        if memory.scope is Scope.LOCAL and memory not in printer.plan.accesses.tables:
            local[name] = memory.type, memory.size
        elif memory.scope is Scope.PRIVATE:
            lines.append(f"  {STORED_TYPES[memory.type]} {name}[{max(memory.size, 1)}];")
    sizes = {name: max(-(-type.size * size // 16), 1) * 16 for name, (type, size) in local.items()}
    total, offset = sum(sizes.values()), 0
    if total > dialect.local_bytes:
        raise LaunchError(
            f"kernel {kernel.name} needs {total} bytes of local memory, with padding and room for group operations, "
            f"but {dialect.device} allows {dialect.local_bytes}. Use smaller local arrays, or pass a scratch array.",
            kernel.location,
        )
    is_dynamic = total > dialect.static_local_bytes
    for name, (type, _) in local.items():
        place = offset if is_dynamic else None
        lines.append(f"  {dialect.local_array(name, STORED_TYPES[type], sizes[name] // type.size, place)}")
        offset += sizes[name]
    return lines, total, is_dynamic

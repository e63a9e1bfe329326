"""A lowered kernel as a module of LLVM IR, with what the scheduler must know of it."""

from __future__ import annotations

from ka.abi.block import layout
from ka.ir import I32, I64, Const, Kernel, Memory, Value
from ka_cpu.analysis.widths import length_parameters
from ka_cpu.binary import ArrayArgument, AtomicArray, Ring, Traits
from ka_cpu.llvm.context import FunctionContext
from ka_cpu.llvm.nest import LoopNest
from ka_cpu.llvm.writer import POINTER, Module, Writer, constant
from ka_cpu.passes.pipeline import Vectorised, vectorise
from ka_cpu.target import CpuTarget


def generate(kernel: Kernel, target: CpuTarget) -> tuple[str, Traits]:
    bits = 8 * target.vector_bytes
    module = Module(f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}" "no-builtins"')
    first, *others = vectorise(kernel, target)
    traits = _write(module, "general" if others else "run", first, target)
    for other in others:
        words = tuple(map(layout(kernel).params.__getitem__, other.unit_strides))
        transposed = _write(module, "transposed", other, target)
        _write_choice(module, words)
        scratch_bytes = max(traits.scratch_bytes, transposed.scratch_bytes)
        traits = traits._replace(scratch_bytes=scratch_bytes, unit_words=words, transposed=transposed)
    return module.text(), traits


def _write_choice(module: Module, unit_words: tuple[int, ...]) -> None:
    w = Writer(module, [POINTER] * 4 + [I64])
    fits = w.all_of([w.compare("eq", w.word(w.parameters[0], word), 1) for word in unit_words])
    calls = [lambda name=name: [w.call(name, w.parameters, constant(0, I32))] for name in ("transposed", "general")]
    w.finish("run", w.branch(fits, calls[0], calls[1])[0])


def _write(module: Module, name: str, form: Vectorised, target: CpuTarget) -> Traits:
    context = FunctionContext(form, target, module)
    LoopNest(context, form).write(name)
    widths, uses, params = form.widths, context.uses, context.layout.params

    def argument(array: Memory) -> ArrayArgument:
        return ArrayArgument(context.layout.addresses[array], array.ndim, array.type.value, array.is_complex)

    def ring(axis: int, reach: int, period: Value) -> Ring:
        return Ring(axis, reach, period.value, 0) if isinstance(period, Const) else Ring(axis, reach, 0, params[period])

    updates = [
        AtomicArray(
            argument(array),
            context.race_flags.get(array, 0),
            uses.accumulated.get(array),
            uses.distances(array),
            widths.atomics.get(array, 0.0),
            tuple(ring(axis, distance, period) for axis, (distance, period) in reach.items() if period),
        )
        for array, reach in uses.reach.items()
    ]
    return Traits(
        rank=len(form.kernel.axes),
        sees_groups=form.sees_groups,
        runs_padding=context.runs_padding,
        lane_axis=form.axis,
        lanes=(max(widths.full, widths.masked), widths.masked),
        cycles=widths.cycles,
        is_bounded=widths.is_bounded,
        length_words=tuple(sorted(params[value] for value in length_parameters(form.kernel))),
        scratch_bytes=context.scratch_bytes,
        updates=tuple(updates),
        streamable=tuple(map(argument, context.streamed)),
    )

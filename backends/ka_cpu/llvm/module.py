"""The order of the steps from a lowered kernel to LLVM IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ka.abi.block import layout
from ka.compiler.analysis.uniformity import Level, Uniformity
from ka.ir import I32, I64, Const, Kernel, Memory, Op, Rewriter, Value
from ka.ir.ops import COLLECTIVES
from ka_cpu.analysis.lanes import Lanes
from ka_cpu.analysis.orientation import transposed
from ka_cpu.analysis.widths import choose_widths, lane_axis, length_parameters, needs_item_order
from ka_cpu.binary import ArrayArgument, AtomicArray, Ring, Traits
from ka_cpu.llvm.context import Context, group_arrays
from ka_cpu.llvm.frame import FAST
from ka_cpu.llvm.nest import Nest, Unit
from ka_cpu.llvm.writer import POINTER, Module, Writer, constant
from ka_cpu.passes.groups import split_at_collectives
from ka_cpu.passes.interchange import interchange
from ka_cpu.passes.interior import with_interior
from ka_cpu.passes.unmasked_loops import add_votes
from ka_cpu.passes.unravel import unravel
from ka_cpu.passes.vector_math import expand_math
from ka_cpu.target import CpuTarget


def generate(kernel: Kernel, target: CpuTarget) -> tuple[str, Traits]:
    if kernel.fastmath:
        kernel = _FastMarker(kernel).run()
    kernel = add_votes(expand_math(kernel, target.has_fma))
    names = {op.name for op in kernel.body.walk()}
    has_collectives = bool(names & COLLECTIVES)
    sees_groups = has_collectives or bool(names & {"local_id", "group_id"} or group_arrays(kernel))
    bits = 8 * target.vector_bytes
    module = Module(f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}" "no-builtins"')

    def write(name: str, kernel: Kernel, axis: int) -> Traits:
        return _write(module, name, kernel, target, axis, has_collectives, sees_groups)

    axis, other = (
        lane_axis(kernel, sees_groups),
        None if sees_groups or needs_item_order(kernel) else transposed(kernel),
    )
    if other and not other.unit_strides:
        traits = write("run", other.kernel, 0)
    elif other and "atomic" not in names:  # whose tiles would have to suit both forms
        words = tuple(map(layout(kernel).params.__getitem__, other.unit_strides))
        general, turned = write("general", kernel, axis), write("transposed", other.kernel, 0)
        _write_choice(module, words)
        scratch_bytes = max(general.scratch_bytes, turned.scratch_bytes)
        traits = general._replace(scratch_bytes=scratch_bytes, unit_words=words, transposed=turned)
    else:
        traits = write("run", kernel, axis)
    return module.text(), traits


def _write_choice(module: Module, unit_words: Sequence[int]) -> None:
    w = Writer(module, [POINTER] * 4 + [I64])
    fits = w.all_of([w.compare("eq", w.word(w.parameters[0], word), 1) for word in unit_words])
    calls = [lambda name=name: [w.call(name, w.parameters, constant(0, I32))] for name in ("transposed", "general")]
    w.finish("run", w.branch(fits, calls[0], calls[1])[0])


def _write(
    module: Module, name: str, kernel: Kernel, target: CpuTarget, axis: int, has_collectives: bool, sees_groups: bool
) -> Traits:
    def uniformity(kernel: Kernel) -> Callable[[Value], bool]:
        if not has_collectives:
            return Lanes(kernel, axis, sees_groups).is_uniform
        levels = Uniformity(kernel)
        return lambda value: levels[value] < Level.ITEM

    lanes, unit = Lanes(kernel, axis, sees_groups), Unit.GROUP if has_collectives else Unit.VECTOR
    if any(op.name == "for" for op in kernel.body.walk()) and not needs_item_order(kernel):
        reordered = interchange(kernel, lanes, uniformity(kernel))
        if reordered is not kernel:
            kernel, unit = reordered, unit if has_collectives else Unit.STRIP
    if unit is not Unit.VECTOR:
        kernel = split_at_collectives(kernel, uniformity(kernel))
        lanes = Lanes(kernel, axis, sees_groups)
    row = kernel.workgroup[axis] if sees_groups and kernel.workgroup else None
    general = kernel
    if unit is Unit.VECTOR and row is None:
        kernel = kernel if sees_groups else unravel(kernel, axis)
        kernel = with_interior(kernel, lanes) if kernel is general else kernel
        lanes = lanes if kernel is general else Lanes(kernel, axis, sees_groups)
    widths = choose_widths(kernel, lanes, target).fitted(row)
    if widths.masked == 1:
        kernel, lanes = general, Lanes(general, None, sees_groups)

    context = Context(kernel, target, lanes, axis, module)
    Nest(context, widths, sees_groups, unit).write(name)

    def argument(array: Memory) -> ArrayArgument:
        return ArrayArgument(context.layout.addresses[array], array.ndim, array.type.value, array.is_complex)

    def ring(axis: int, period: Value, reach: int) -> Ring:
        if isinstance(period, Const):
            return Ring(axis, reach, period.value, 0)
        return Ring(axis, reach, 0, context.layout.params[period])

    sharing = context.sharing
    updates = [
        AtomicArray(
            argument(array),
            context.race_flags.get(array, 0),
            sharing.accumulated.get(array),
            sharing.reach.get(array, {}),
            widths.atomics.get(array, 0.0),
            tuple(ring(axis, *found) for axis, found in sharing.rings.get(array, {}).items()),
        )
        for array in sharing.updated
    ]
    return Traits(
        rank=len(kernel.axes),
        sees_groups=sees_groups,
        runs_padding=context.runs_padding,
        lane_axis=axis,
        lanes=(max(widths.full, widths.masked), widths.masked),
        cycles=widths.cycles,
        is_bounded=widths.is_bounded,
        length_words=tuple(sorted(context.layout.params[value] for value in length_parameters(kernel))),
        scratch_bytes=context.scratch_bytes,
        updates=tuple(updates),
        streamable=tuple(map(argument, context.streamed)),
    )


class _FastMarker(Rewriter):
    """Marks the user's own arithmetic, since the inline math functions depend on the order of theirs."""

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name in ("add", "sub", "mul", "div") and op.result.type.is_float:
            return [self.pure(op.name, args, op.result.type, FAST)]
        return self.copy(op, args)

"""One launch, from the checks that precede it to its results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ka.errors import LaunchError
from ka.runtime import options, overlap, trees
from ka.runtime.arguments import Leaves, leaf_names
from ka.runtime.arrays import Array
from ka.runtime.backends import Backend
from ka.runtime.foreign import Irregular, as_array
from ka.runtime.interception import concrete
from ka.runtime.lanes import Lane, Step
from ka.runtime.overloads import Family, Overload, Trace
from ka.runtime.routine import check_limits
from ka.runtime.specialization import FixedTypes
from ka.runtime.tensors import mark_written
from ka.runtime.wrappers import Static


class Call(NamedTuple):
    """A launch that has passed every check. Nothing is compiled or staged yet."""

    backend: Backend
    stream: Lane
    ranges: tuple[range, ...]
    overload: Overload
    arrays: list[Array]
    scalars: list[Any]
    family: Family
    trace: Trace
    arguments: dict[str, Any]  # as the user gave them
    tensors: dict[int, Any]  # the torch tensors among the arrays, by position


def resolve(family: Family, arguments: dict[str, Any], given: dict[str, Any], fixed: FixedTypes | None) -> Call:
    ranges, workgroup = options.iteration_space(given.get("ndrange"), given.get("workgroup"))
    leaves = Leaves(arguments.items())
    if fixed:
        fixed.check(leaves)
    arrays = leaves.arrays

    def array_names() -> list[str]:
        return leaf_names(zip(arguments, leaves.specs(leaves.layouts)))[0]

    backend, stream = options.place(given.get("backend"), given.get("stream"), arrays, array_names)
    trace = family.trace(tuple(arguments), leaves, backend, ranges, workgroup)
    for position in trace.written:
        if not arrays[position]._writable or overlap.overlaps_itself(arrays[position]):
            raise _cannot_write(trace, position, array_names()[position], arrays[position])
    if trace.kernel.whole_groups:
        _check_whole_groups(trace, ranges)
    overlaps = overlap.find(arrays, trace.written)
    atomic = trace.updates[overlaps].settle(ranges, arrays, leaves.scalars)
    overload = family.overload(trace, backend, overlaps, atomic)
    return Call(backend, stream, ranges, overload, arrays, leaves.scalars, family, trace, arguments, leaves.tensors)


def _cannot_write(trace: Trace, position: int, name: str, array: Array) -> LaunchError:
    memory = trace.kernel.arrays[position]
    write = next(op for op in trace.kernel.body.walk() if op.memory is memory and op.name != "load")
    problem = "has elements that overlap each other, as after broadcasting" if array._writable else "is read-only"
    remedy = "Pass a writable copy, such as np.array(it) of a host array."
    return LaunchError(f"kernel {trace.kernel.name} writes {name}, which {problem}. {remedy}", write.location)


def _check_whole_groups(trace: Trace, ranges: Sequence[range]) -> None:
    shape, workgroup = tuple(map(len, ranges)), trace.space.workgroup
    if all(shape) and any(extent % width for extent, width in zip(shape, workgroup)):
        raise LaunchError(
            f"the range {shape} leaves a partial workgroup of {workgroup}, and kernel {trace.kernel.name} has local "
            "arrays and barriers: an inactive item would load no share of a tile. Make the range a multiple of the "
            "workgroup, or say @ka.kernel(masked=True) if padding items may do nothing, or masked=False if they "
            "run the body and the kernel guards itself."
        )


def announce_writes(call: Call) -> None:
    """Before the launch, as one that faults may have written too."""
    if call.tensors and all(call.ranges):
        mark_written(map(call.tensors.get, call.trace.written))


def make_ready(call: Call) -> None:
    """Compile or load, unless the device runs the user's own function."""
    if not hasattr(call.backend.device, "run_function"):
        call.overload.routine()
    elif call.overload.kernel.overlaps not in call.trace.listed:
        check_limits(call.overload.prepared(), call.backend.device)
    call.family.publish(call.trace, call.overload)


def run(call: Call) -> None:
    make_ready(call)
    shape = tuple(map(len, call.ranges))
    if 0 in shape:
        return
    backend = call.backend
    for array in call.arrays:
        if type(array) is Irregular or not (array._backend is backend or backend._reaches(array)):
            from ka.runtime.staging import Staged

            staged = Staged(call.arrays, backend, call.stream)
            _run_in_place(call, shape, staged.arrays)
            return staged.write_back(call.overload.written)
    _run_in_place(call, shape, call.arrays)


def _run_in_place(call: Call, shape: tuple[int, ...], arrays: Sequence[Array]) -> None:
    device = call.backend.device
    if hasattr(device, "run_function"):
        arguments = _as_python_sees_them(call.arguments, arrays)
        family = call.family
        given = family.function, arguments, call.ranges, call.trace.space.workgroup, family.options
        call.stream.submit(Step(lambda stream: device.run_function(*given), kernel=call.trace.kernel.name))
    else:
        routine = call.overload.routine()
        scalars = list(map(concrete, call.scalars))
        routine.launch(call.ranges, routine.workgroup_for(shape), arrays, scalars, call.stream)
    call.stream.settle()


def _as_python_sees_them(arguments: dict[str, Any], arrays: Sequence[Array]) -> dict[str, Any]:
    remaining = iter(arrays)

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, int) and leaf >= 1 << 63:
            return np.uint64(leaf)
        return concrete(leaf) if isinstance(leaf, Static) or as_array(leaf) is None else next(remaining)._as_numpy()

    return {name: trees.map_leaves(convert, value) for name, value in arguments.items()}

"""One launch, from the checks that precede it to its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ka.device.interception import concrete
from ka.device.queues import Queue, Step
from ka.errors import LaunchError
from ka.launch import options
from ka.launch.arguments import Leaves
from ka.launch.overloads import Dispatcher, Overload, Target, Trace
from ka.launch.routine import check_limits
from ka.launch.specialization import FixedTypes
from ka.memory import overlap
from ka.memory.arrays import Array
from ka.memory.backends import Backend
from ka.memory.interop.foreign import Irregular
from ka.memory.interop.tensors import mark_written
from ka.memory.views import is_writable, reaches


class Call(NamedTuple):
    """A launch that has passed every check. Nothing is compiled or staged yet."""

    backend: Backend
    stream: Queue
    ranges: tuple[range, ...]
    overload: Overload
    arrays: list[Array]
    scalars: list[Any]
    dispatcher: Dispatcher
    trace: Trace
    arguments: dict[str, Any]  # as the user gave them
    tensors: dict[int, Any]  # the torch tensors among the arrays, by position
    leaves: Leaves


def resolve(dispatcher: Dispatcher, arguments: dict[str, Any], given: dict[str, Any], fixed: FixedTypes | None) -> Call:
    ranges, workgroup = options.iteration_space(given.get("ndrange"), given.get("workgroup"))
    leaves = Leaves(arguments.items())
    if fixed:
        fixed.check(leaves)
    unit_steps = all(span.step == 1 for span in ranges)

    def place(arrays: Sequence[Array]) -> tuple[Target, Queue]:
        backend, stream = options.place(given.get("backend"), given.get("stream"), arrays, leaves.array_names)
        return Target(backend, len(ranges), unit_steps, workgroup), stream

    if leaves.objects:
        trace, target, stream = _trace_with_reads(dispatcher, leaves, place, "backend" in given or "stream" in given)
        if fixed:
            fixed.check(leaves)
    else:
        target, stream = place(leaves.arrays)
        trace = dispatcher.known(leaves, None, target) or dispatcher.trace(leaves, target)
    arrays, backend = leaves.arrays, target.backend
    for position in trace.written:
        if not is_writable(arrays[position]) or overlap.overlaps_itself(arrays[position]):
            raise _cannot_write(trace, position, leaves.array_names()[position], arrays[position])
    if trace.kernel.whole_groups:
        _check_whole_groups(trace, ranges)
    overlaps = overlap.find(arrays, trace.written)
    atomic = trace.updates[overlaps].settle(ranges, arrays, leaves.scalars)
    overload = dispatcher.overload(trace, backend, overlaps, atomic)
    scalars, tensors = leaves.scalars, leaves.tensors
    return Call(backend, stream, ranges, overload, arrays, scalars, dispatcher, trace, arguments, tensors, leaves)


def _trace_with_reads(
    dispatcher: Dispatcher, leaves: Leaves, place: Callable[[Sequence[Array]], tuple[Target, Queue]], is_placed: bool
) -> tuple[Trace, Target, Queue]:
    """The arrays that a kernel reads decide where it runs, and only a trace for some backend tells which they are."""
    start = leaves.mark()
    for reading in dispatcher.readings(leaves):
        with suppress(LaunchError):  # if this reading is the right one, a new trace meets the error again
            if leaves.follow(reading):
                target, stream = place(leaves.arrays)
                if trace := dispatcher.known(leaves, reading, target):
                    return trace, target, stream
        leaves.rewind(start)
    nearby = None if leaves.arrays or is_placed else leaves.nearby_array()
    guess, _ = place(leaves.arrays if nearby is None else [nearby])
    for _ in range(2):
        leaves.rewind(start)
        trace = dispatcher.trace(leaves, guess)
        target, stream = place(leaves.arrays)
        if target == guess:
            return trace, target, stream
        guess = target
    raise LaunchError("this kernel reads arrays on one backend only when it runs on another. Pass backend=...")


def _cannot_write(trace: Trace, position: int, name: str, array: Array) -> LaunchError:
    memory = trace.kernel.arrays[position]
    write = next(op for op in trace.kernel.body.walk() if op.memory is memory and op.name != "load")
    problem = "has elements that overlap each other, as after broadcasting" if is_writable(array) else "is read-only"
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
    call.dispatcher.publish(call.trace, call.overload)


def run(call: Call) -> None:
    make_ready(call)
    shape = tuple(map(len, call.ranges))
    if 0 in shape:
        return
    backend = call.backend
    for array in call.arrays:
        if type(array) is Irregular or not (array.backend is backend or reaches(backend, array)):
            from ka.memory.staging import Staged

            staged = Staged(call.arrays, backend, call.stream)
            _run_in_place(call, shape, staged.arrays)
            return staged.write_back(call.overload.written)
    _run_in_place(call, shape, call.arrays)


def _run_in_place(call: Call, shape: tuple[int, ...], arrays: Sequence[Array]) -> None:
    device = call.backend.device
    if hasattr(device, "run_function"):
        from ka.launch.interpreted import Inputs

        arguments = Inputs(call.arguments, call.leaves, call.trace.all_specs, arrays)
        dispatcher = call.dispatcher
        given = dispatcher.function, arguments, call.ranges, call.trace.space.workgroup, dispatcher.options
        call.stream.submit(Step(lambda stream: device.run_function(*given), kernel=call.trace.kernel.name))
    else:
        routine = call.overload.routine()
        scalars = list(map(concrete, call.scalars))
        routine.launch(call.ranges, routine.workgroup_for(shape), arrays, scalars, call.stream)
    call.stream.settle()

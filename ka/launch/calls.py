"""One launch, from the checks that precede it to its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from ka.device import recording
from ka.device.commands import HostCall
from ka.device.queues import Queue
from ka.errors import LaunchError
from ka.launch import options
from ka.launch.arguments import Leaves
from ka.launch.loading import check_limits
from ka.launch.overloads import Dispatcher, TracedKernel, TraceTarget
from ka.launch.record import Launch, check_use, submit
from ka.launch.specialization import FixedTypes
from ka.memory import overlap
from ka.memory.arrays import Array
from ka.memory.interop.foreign import Irregular
from ka.memory.interop.tensors import mark_written
from ka.memory.views import address_of, allocation_of, borrowed_at, is_writable, reaches

if TYPE_CHECKING:
    from ka.memory.staging import Staged


class Call(NamedTuple):
    """A call that has passed every check, with what led to its launch. Nothing is compiled or staged yet."""

    launch: Launch
    dispatcher: Dispatcher
    trace: TracedKernel
    arguments: dict[str, Any]  # as the user gave them
    leaves: Leaves


def resolve(dispatcher: Dispatcher, arguments: dict[str, Any], given: dict[str, Any], fixed: FixedTypes | None) -> Call:
    ranges, workgroup = options.iteration_space(given.get("ndrange"), given.get("workgroup"))
    leaves = Leaves(arguments.items())
    if fixed:
        fixed.check(leaves)
    unit_steps = all(ids.step == 1 for ids in ranges)

    def place(arrays: Sequence[Array]) -> tuple[TraceTarget, Queue]:
        backend, stream = options.place(given.get("backend"), given.get("stream"), arrays, leaves.array_names)
        return TraceTarget(backend, len(ranges), unit_steps, workgroup), stream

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
    return Call(Launch(overload, stream, ranges, arrays, leaves.scalars), dispatcher, trace, arguments, leaves)


def _trace_with_reads(
    dispatcher: Dispatcher,
    leaves: Leaves,
    place: Callable[[Sequence[Array]], tuple[TraceTarget, Queue]],
    is_placed: bool,
) -> tuple[TracedKernel, TraceTarget, Queue]:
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


def _cannot_write(trace: TracedKernel, position: int, name: str, array: Array) -> LaunchError:
    memory = trace.kernel.arrays[position]
    write = next(op for op in trace.kernel.body.walk() if op.memory is memory and op.name != "load")
    problem = "has elements that overlap each other, as after broadcasting" if is_writable(array) else "is read-only"
    remedy = "Pass a writable copy, such as np.array(it) of a host array."
    return LaunchError(f"kernel {trace.kernel.name} writes {name}, which {problem}. {remedy}", write.location)


def _check_whole_groups(trace: TracedKernel, ranges: Sequence[range]) -> None:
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
    if (tensors := call.leaves.tensors) and all(call.launch.ranges):
        mark_written(map(tensors.get, call.trace.written))


def _runs_python(call: Call) -> bool:
    return call.launch.backend.device.runs_python and not call.trace.takes_derivatives


def make_ready(call: Call) -> None:
    """Compile or load, unless the device runs the user's own function."""
    overload = call.launch.overload
    if not _runs_python(call):
        overload.loaded()
    elif overload.kernel.overlaps not in call.trace.listed:
        check_limits(overload.prepared(), overload.backend.device)
    call.dispatcher.publish(call.trace, overload)


def run(call: Call) -> None:
    launch = call.launch
    if not recording.is_differentiating():  # else a derivative may run in its place
        make_ready(call)
    if not all(launch.ranges):
        return
    backend = launch.backend
    if not any(
        isinstance(array, Irregular) or not (array.backend is backend or reaches(backend, array))
        for array in launch.arrays
    ):
        return _run_in_place(call, launch)
    from ka.memory.staging import Staged

    check_use(launch)
    staged = Staged(launch.arrays, backend, launch.queue)
    _run_in_place(call, launch._replace(arrays=stand_ins(staged, launch.arrays)))
    staged.write_back(launch.overload.writes)
    if recorder := recording.thread.recorder:
        copied = [launch.arrays[n] for n in launch.overload.writes if staged.arrays[n] is not launch.arrays[n]]
        recorder.copied_back(copied)


def stand_ins(staged: Staged, originals: Sequence[Array]) -> list[Array]:
    """The staged arrays, marked so that recorders know those whose results go back to another library."""
    return [
        a if a is original else borrowed_at(a.backend, allocation_of(a), address_of(a), a.shape, a.strides, a.dtype)
        for a, original in zip(staged.arrays, originals)
    ]


def _run_in_place(call: Call, launch: Launch) -> None:
    device = launch.backend.device
    if _runs_python(call) and not recording.is_differentiating():
        from ka.launch.interpreted import Inputs

        check_use(launch)
        arguments = Inputs(call.arguments, call.leaves, call.trace.all_specs, launch.arrays)
        dispatcher = call.dispatcher
        given = dispatcher.function, arguments, launch.ranges, call.trace.space.workgroup, dispatcher.options
        launch.queue.submit(HostCall(lambda stream: device.run_function(*given), kernel=call.trace.kernel.name))
    else:
        submit(launch)
    launch.queue.settle()

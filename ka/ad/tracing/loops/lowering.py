"""Turns the body of many steps into a program record, which replays with no Python between its launches."""

from __future__ import annotations

from ka.abi.contract import Allocation
from ka.ad.tracing.loops.steps import StepBody, StepOperation, WorkKind
from ka.memory import geometry
from ka.program.record import BufferView, CopyEntry, Entry, FillEntry, LaunchEntry, Parameter, ProgramBuffer, Record
from ka.program.replay import Replay

_MIN_STEPS, _MIN_LAUNCHES = 8, 256  # fewer do not repay a replay's set-up
_MIN_OPTIMISED_BYTES = 1 << 33  # steps that touch less do not repay the compiling of fused kernels


def lowered(body: StepBody) -> Replay | None:
    """None if it would not pay, or needs Python. A buffer's number is its slot, and the parameters are the values."""
    backends = {slot.backend for slot in body.slots} | {o.backend for each in body.operations for o in each.operands}
    if len(backends) != 1 or body.count < _MIN_STEPS or body.count * len(body.operations) < _MIN_LAUNCHES:
        return None
    backend = backends.pop()
    buffers = [ProgramBuffer(n, backend, Allocation(0, slot.nbytes, None)) for n, slot in enumerate(body.slots)]
    entries = [entry for operation in body.operations if (entry := _entry(body, operation, buffers))]
    if backend.device.runs_python or len(entries) < len(body.operations):
        return None
    if any(isinstance(entry, LaunchEntry) and entry.overload.backend is not backend for entry in entries):
        return None
    inputs = [buffer for buffer, slot in zip(buffers, body.slots) if not slot.is_new]
    outputs = [buffer for buffer, slot in zip(buffers, body.slots) if slot.is_new and slot.lasts]
    record = Record(backend, entries, inputs, outputs)
    if backend.device.is_host and body.count * sum(slot.nbytes for slot in body.slots) >= _MIN_OPTIMISED_BYTES:
        from ka.program.passes.pipeline import optimise

        record = optimise(record)
    return Replay(record)


def _entry(body: StepBody, operation: StepOperation, buffers: list[ProgramBuffer]) -> Entry | None:
    kind, _, operands, _, start, stop, detail = operation
    offsets, scalars = range(start, start + len(operands)), range(start + len(operands), stop)
    if not body.varying.isdisjoint(offsets):
        return None
    views = [BufferView(buffers[each.slot], body.values[n], *each[1:4]) for n, each in zip(offsets, operands)]
    if kind is WorkKind.LAUNCH:
        numbers = [body.values[n] if _is_fixed(body, n) else Parameter(n) for n in scalars]
        return LaunchEntry(detail[0], detail[1], views, numbers, detail[2])
    target = views[0]
    if kind is not WorkKind.ASSIGN or not geometry.is_c_contiguous(target.shape, target.strides, target.dtype.itemsize):
        return None
    low, high = geometry.span(0, target.shape, target.strides, target.dtype.itemsize)
    rows = [view.buffer.bytes_at(view.offset, high - low) for view in views]
    if scalars:
        is_zero = _is_fixed(body, scalars[0]) and repr(body.values[scalars[0]]) in ("0", "0.0")
        return FillEntry(rows[0]) if is_zero else None
    return CopyEntry(*rows) if views[1][2:] == target[2:] and views[1].buffer is not target.buffer else None


def _is_fixed(body: StepBody, position: int) -> bool:
    return position not in body.varying and type(body.values[position]) in (int, float)

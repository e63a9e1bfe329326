"""Running folds. A long axis is cut into chunks, whose totals are folded, scanned and carried in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ka.array import mapping
from ka.array import operands as given
from ka.array.folding import Fold, fold
from ka.array.operands import DType, Layout, kernel_of, pieces, planned
from ka.language import barrier, global_id, group_id, group_size, local_array, local_id, unroll
from ka.memory import geometry, overlap
from ka.memory.arrays import Array, blank
from ka.memory.backends import Backend
from ka.memory.geometry import Ints
from ka.memory.views import is_contiguous, is_writable, view_of

RUN = 9  # elements of a tile for each item; odd, so that items use different banks of local memory


def _scan_lanes(op: Any, to: Any, source: Any, carries: Any, target: Any, length: int) -> None:
    _scan_run(op, to, source, carries, target, length, *global_id())


def _scan_alone(op: Any, to: Any, source: Any, carries: Any, target: Any, length: int) -> None:
    """In workgroups of one, which a CPU runs without lanes: theirs would be far apart."""
    _scan_run(op, to, source, carries, target, length, *group_id())


def _scan_run(op: Any, to: Any, source: Any, carries: Any, target: Any, length: int, *ids: Any) -> None:
    outer, chunk, *inner = ids
    first = chunk * length
    value = to(source[(outer, first, *inner)])
    if carries is not None and chunk > 0:
        value = to(op(carries[(outer, chunk - 1, *inner)], value))
    target[(outer, first, *inner)] = value
    for k in range(first + 1, min(first + length, source.shape[1])):
        value = to(op(value, to(source[(outer, k, *inner)])))
        target[(outer, k, *inner)] = value


def _scan_tile(op: Any, to: Any, source: Any, carries: Any, target: Any) -> None:
    """A workgroup scans one chunk in local memory, which it fills and empties with neighbouring accesses."""
    items, me, chunk = group_size(1), local_id(1), group_id(1)
    outer, _, *inner = global_id()
    begin = chunk * items * RUN
    size = min(source.shape[1] - begin, items * RUN)
    tile = local_array(items * RUN, to, fill=None)
    totals = local_array((2, items), to, fill=None)
    for turn in unroll(range(RUN)):
        tile[turn * items + me] = to(source[(outer, begin + min(turn * items + me, size - 1), *inner)])
    barrier()
    values: Any = (tile[me * RUN],)
    if carries is not None and me == 0 and chunk > 0:
        values = (to(op(carries[(outer, chunk - 1, *inner)], values[0])),)
    for turn in unroll(range(1, RUN)):
        values = (*values, to(op(values[-1], tile[me * RUN + turn])) if me * RUN + turn < size else values[-1])
    total = values[-1]
    for level in unroll(range((items - 1).bit_length())):
        totals[level % 2, me] = total
        barrier()
        if me >= 1 << level and me * RUN < size:
            total = to(op(totals[level % 2, me - (1 << level)], total))
    totals[(items - 1).bit_length() % 2, me] = total
    barrier()
    if me * RUN < size:
        before = totals[(items - 1).bit_length() % 2, max(me - 1, 0)]
        for turn in unroll(range(RUN)):
            tile[me * RUN + turn] = to(op(before, values[turn])) if me > 0 else values[turn]
    barrier()
    for turn in unroll(range(RUN)):
        if turn * items + me < size:
            target[(outer, begin + turn * items + me, *inner)] = tile[turn * items + me]


class _ScanPlan(NamedTuple):
    launch: Callable[..., None]
    scalars: Ints
    source: Layout
    target: Layout
    chunks: Layout | None  # the source's whole chunks but the last, along a new axis 2


def _around(shape: Ints, axis: int, *layouts: Ints) -> tuple[Ints, list[Ints]] | None:
    """The shape (outer, length, inner) and its strides, without `inner` if that is one."""
    outer, before = geometry.merge_axes(shape[:axis], [each[:axis] for each in layouts])
    inner, after = geometry.merge_axes(shape[axis + 1 :], [each[axis + 1 :] for each in layouts])
    if len(outer) > 1 or len(inner) > 1:
        return None
    return (*(outer or (1,)), shape[axis], *inner), [
        (*(a or (0,)), each[axis], *b) for a, each, b in zip(before, layouts, after)
    ]


@planned
def _plan(how: Fold, backend: Backend, shape: Ints, axis: int, source: Ints, target: Ints) -> _ScanPlan | None:
    found = _around(shape, axis, source, target)
    if found is None:
        return None
    extents, (source, target) = found
    outer, length, *inner = extents
    width, units = inner[0] if inner else 1, backend.limits.compute_units
    size, is_host = outer * length * width, backend.device.is_host
    function: Any
    scalars: Ints
    if not is_host and width < 32 and length > 32:
        items = min(64 if length <= 64 * RUN else 128, backend.limits.workgroup_items)
        function, run, scalars = _scan_tile, items * RUN, ()
    else:
        function, items = _scan_alone if is_host and width < 8 else _scan_lanes, 1
        if not is_host:
            run = min(length, max(size // (1024 * units), 32))
        elif size < 1 << 15 or (outer * pieces(width, 64) >= 2 * units and not 1 < width < 8):
            run = length
        elif width == 1 and how.running.kind in "biu" and given.host_threads(backend) == 1:
            run = length  # chunks cost a pass more, and make no integer more accurate
        else:  # where items take turns in one run of memory, it must stay in the cache
            run = 4096 if width < 8 else max(pieces(length, 4 * units), 64)
        scalars = (run,)
    workgroup = None if function is _scan_lanes else (1, items, 1)[: len(extents)]
    launch = kernel_of(function, how.is_users).bind(None, workgroup, (outer, pieces(length, run) * items, *inner))
    whole = (outer, pieces(length, run) - 1, run, *inner), (source[0], source[1] * run, *source[1:])
    return _ScanPlan(launch, scalars, (extents, source), (extents, target), whole if length > run else None)


def _scan_into(how: Fold, op: Any, x: Array, axis: int, target: Array) -> None:
    plan = _plan(how, x.backend, x.shape, axis, x.strides, target.strides)
    if plan is None:
        if is_contiguous(x):
            mapping.copy(scan(how, op, x, axis), target)
        else:
            _scan_into(how, op, mapping.copy(x), axis, target)
        return
    carries = None
    if plan.chunks:
        carries = scan(how, op, fold(how, mapping.same, op, (view_of(x, 0, *plan.chunks),), 2, False), 1)
    plan.launch(
        op, how.running.type, view_of(x, 0, *plan.source), carries, view_of(target, 0, *plan.target), *plan.scalars
    )


def scan(how: Fold, op: Any, x: Array, axis: int, result: DType | None = None) -> Array:
    """The running fold of `x` along `axis`, as `result` or else as the running type."""
    target = blank(x.backend, x.shape, how.running if result is None else result)()
    if 0 not in x.shape:
        _scan_into(how, op, x, axis, target)
    return target


def scan_to(how: Fold, op: Any, x: Array, axis: int, result: DType, out: Any) -> Any:
    """`scan`, for the `out=` of a user."""
    if type(out) is Array and out.backend is x.backend and (out.shape, out.dtype) == (x.shape, result) and x.size:
        if is_writable(out) and not overlap.shares(x, out) and not overlap.overlaps_itself(out):
            _scan_into(how, op, x, axis, out)
            return out
    return given.deliver(scan(how, op, x, axis, result), out, "unsafe")


COUNTING = Fold(given.INDEX, given.INDEX, tag=np.add)

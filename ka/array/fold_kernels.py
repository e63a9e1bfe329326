"""The kernels of reductions. Each shortens axis 1 of its sources, and `folding` chains them.

A state is a tuple of numbers: the running value, and for `argmin` and `argmax` its position. No kernel needs an
identity, since each item starts from its first element.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ka.array.formulas import is_new_minimum
from ka.language import (
    barrier,
    global_id,
    global_size,
    group_id,
    group_max,
    group_min,
    group_size,
    group_sum,
    local_array,
    local_id,
    unroll,
)
from ka.language import stop_gradient as detached

LANES = 16  # items that read neighbours on a CPU: a cache line or two
BATCH = 4 * LANES
_NOWHERE = np.int32(2**31 - 1)


class Steps(NamedTuple):
    """What one pass does with states."""

    enter: Any  # (f, dtype, elements, turn) -> state
    dtype: Any  # of the running value
    extend: Any  # (op, state, state) -> state, within one item
    join: Any  # the same, between items
    finish: Any  # (op, state, extra) -> a number for each target
    merge: Any = None  # (op, state) -> the state of all the lanes of `fold_lanes`, if group operations can give it


def enter_value(f: Any, dtype: Any, elements: Any, turn: Any) -> Any:
    return (dtype(f(*elements)),)


def enter_located(f: Any, dtype: Any, elements: Any, turn: Any) -> Any:
    """An item counts its own turns in 32 bits, which take half as many SIMD registers as positions would."""
    return detached(elements[0]), np.int32(turn)


def enter_state(f: Any, dtype: Any, elements: Any, turn: Any) -> Any:
    return elements


def join_values(op: Any, a: Any, b: Any) -> Any:
    return (type(a[0])(op(a[0], b[0])),)


def extend_located(wins: Any, a: Any, b: Any) -> Any:
    """`b` comes later."""
    return b if wins(b[0], a[0]) else a


def join_located(wins: Any, a: Any, b: Any) -> Any:
    return b if wins(b[0], a[0]) | ((b[1] < a[1]) & (not wins(a[0], b[0]))) else a


def merge_sums(op: Any, state: Any) -> Any:
    return (group_sum(state[0]),)


def _of_lanes(wins: Any, value: Any) -> Any:
    return group_min(value) if wins is is_new_minimum else group_max(value)


def merge_located(wins: Any, state: Any) -> Any:
    value, place = state
    best = _of_lanes(wins, value)
    return best, group_min(np.iinfo(np.int64).max if wins(best, value) else place)


def keep_state(op: Any, state: Any, extra: Any) -> Any:
    return state


def keep_position(op: Any, state: Any, extra: Any) -> Any:
    return (state[1],)


def start_from_zero(op: Any, state: Any, extra: Any) -> Any:
    """NumPy's sums do, so none is -0.0."""
    return (state[0] + type(state[0])(0),)


def divide_by_extra(op: Any, state: Any, count: Any) -> Any:
    return (start_from_zero(op, state, None)[0] / count,)


def start_from_extra(op: Any, state: Any, init: Any) -> Any:
    return (op(type(state[0])(init[()] if np.ndim(init) else init), state[0]),)


def _state(steps: Steps, f: Any, sources: Any, index: Any, turn: Any) -> Any:
    return steps.enter(f, steps.dtype, tuple([source[index] for source in sources]), turn)


def _placed(steps: Steps, state: Any, first: Any, stride: Any) -> Any:
    return (state[0], first + np.int64(state[1]) * stride) if steps.enter is enter_located else state


def _run(steps: Steps, f: Any, op: Any, sources: Any, first: Any, count: Any, stride: Any, batch: Any = 1) -> Any:
    """Folds `batch` elements in each trip of its main loop."""
    outer, _, inner = global_id()

    def extended(state: Any, turn: Any) -> Any:
        return steps.extend(op, state, _state(steps, f, sources, (outer, first + turn * stride, inner), turn))

    state, rest = _state(steps, f, sources, (outer, first, inner), 0), 1
    if batch > 1:
        rest += (count - 1) // batch * batch
        for trip in range((count - 1) // batch):
            for k in unroll(range(batch)):
                state = extended(state, 1 + trip * batch + k)
    for turn in range(rest, count):
        state = extended(state, turn)
    return _placed(steps, state, first, stride)


def _store(steps: Steps, op: Any, extra: Any, targets: Any, index: Any, state: Any) -> None:
    for target, value in zip(targets, steps.finish(op, state, extra)):
        target[index] = target.dtype.type(value)


def fold_alone(steps: Steps, f: Any, op: Any, extra: Any, sources: Any, targets: Any, length: int) -> None:
    """Each item folds `length` neighbours, in order and in batches, as a CPU may store the state between trips."""
    first = global_id(1) * length
    state = _run(steps, f, op, sources, first, min(length, sources[0].shape[1] - first), 1, 4)
    _store(steps, op, extra, targets, global_id(), state)


def fold_lanes(steps: Steps, f: Any, op: Any, extra: Any, sources: Any, targets: Any, length: int, inner: Any) -> None:
    """For a CPU, on 2-D sources: a row is cut into vectors, and each lane folds its element of `length` of them.

    If `inner` is given, that many neighbours in a row belong to different results.
    """
    outer, chunk, size = group_id(0), group_id(1), sources[0].shape[1]
    lane, width = (local_id(2), LANES) if inner is None else (global_id(2), LANES * inner)
    first = chunk * length * width + lane
    count = min(size // width - chunk * length, length)
    state = _state(steps, f, sources, (outer, first), 0)
    for turn in range(1, count):
        state = steps.extend(op, state, _state(steps, f, sources, (outer, first + turn * width), turn))
    if chunk == global_size(1) - 1 and size % width and first + count * width < size:
        state = steps.extend(op, state, _state(steps, f, sources, (outer, first + count * width), count))
    state = _placed(steps, state, first if inner is None else first // inner, LANES)
    if steps.merge is None:
        _store(steps, op, extra, targets, global_id(), state)
    else:
        state = steps.merge(op, state)
        if lane == 0:
            _store(steps, op, extra, targets, (outer, chunk, 0), state)


def locate_lanes(steps: Steps, f: Any, wins: Any, extra: Any, sources: Any, targets: Any, length: int) -> None:
    """For a CPU, on rows of real numbers: plain comparisons find the winner's batch, and then that is searched.

    A group takes `length` neighbours. Its last batch may reach back over elements that were seen before.
    """
    outer, chunk, lane = group_id(0), group_id(1), local_id(2)
    begin = chunk * length
    size = min(sources[0].shape[1] - begin, length)

    def batch(start: Any) -> Any:
        return [detached(sources[0][outer, begin + start + k + lane]) for k in range(0, BATCH, LANES)]

    def better(a: Any, b: Any) -> Any:
        return a < b if wins is is_new_minimum else a > b

    def pick(a: Any, b: Any) -> Any:
        return a if better(a, b) else b

    def first_of(places: Any) -> Any:
        return int(group_min(min([_NOWHERE if wins(extreme, value) else np.int32(at) for value, at in places])))

    start = min(0, size - BATCH)
    best, when, done = batch(start)[0], np.int32(start), 0
    total = best  # shows a NaN, which `better` passes over
    while done < size:  # a `for` with steps this long would run breadth first, and store its state on each trip
        start, done = min(done, size - BATCH), done + BATCH
        a, b, c, d = batch(start)
        total += (a + b) + (c + d)
        value = pick(pick(a, b), pick(c, d))
        best, when = pick(value, best), np.int32(start) if better(value, best) else when
    if total != total:
        done = 0
        while done < size:
            start, done = min(done, size - BATCH), done + BATCH
            for value in batch(start):
                best, when = (value, np.int32(start)) if wins(value, best) else (best, when)
    extreme = _of_lanes(wins, best)
    start = first_of([(best, when)])
    place = begin + start + first_of([(value, k * LANES + lane) for k, value in enumerate(batch(start))])
    if lane == 0:
        _store(steps, wins, extra, targets, (outer, chunk, 0), (extreme, place))


def fold_interleaved(steps: Steps, f: Any, op: Any, extra: Any, sources: Any, targets: Any, length: int) -> None:
    """The items along axis 1 of a workgroup read neighbouring elements together. `op` must commute."""
    items, me = group_size(1), local_id(1)
    begin = group_id(1) * items * length
    left = min(sources[0].shape[1] - begin, items * length)
    state = _run(steps, f, op, sources, begin + min(me, left - 1), (left - me + items - 1) // items, items)
    _join_group(steps, op, extra, targets, state, left)


def fold_in_order(steps: Steps, f: Any, op: Any, extra: Any, sources: Any, targets: Any, length: int) -> None:
    """Each item along axis 1 of a workgroup folds `length` neighbours."""
    items, me = group_size(1), local_id(1)
    begin = group_id(1) * items * length
    left = min(sources[0].shape[1] - begin, items * length)
    state = _run(steps, f, op, sources, begin + min(me * length, left - 1), min(left - me * length, length), 1)
    _join_group(steps, op, extra, targets, state, (left + length - 1) // length)


def _join_group(steps: Steps, op: Any, extra: Any, targets: Any, state: Any, members: Any) -> None:
    """Join the states of the first `members`, in order, four at a time."""
    a, me, c = local_id()
    tiles = [local_array(group_size(), type(part), fill=None) for part in state]
    for reach in unroll((1, 4, 16, 64)):
        if reach < group_size(1):
            if me % reach == 0:
                for tile, part in zip(tiles, state):
                    tile[a, me, c] = part
            barrier()
            if me % (4 * reach) == 0:
                for step in unroll((reach, 2 * reach, 3 * reach)):
                    if step < group_size(1) and me + step < members:
                        state = steps.join(op, state, tuple([tile[a, me + step, c] for tile in tiles]))
    if me == 0:
        _store(steps, op, extra, targets, (global_id(0), group_id(1), global_id(2)), state)

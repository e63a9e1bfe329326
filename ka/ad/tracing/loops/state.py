"""Tells a step that returns the next state from one that updates its state in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any

import numpy as np

from ka import trees
from ka.ad.tracing.argument_copies import array_or_none
from ka.device import recording
from ka.device.recording import Recorder, Watchlist
from ka.errors import DifferentiationError
from ka.memory import overlap
from ka.memory.arrays import Array
from ka.memory.views import allocation_of, as_numpy
from ka.tracebacks import calling_line
from ka.tracked import Tracked

_TRIAL_STEPS = 4  # watching slows launches, so it ends after this many steps if none has returned a state


class Stepper:
    def __init__(self, step: Callable[[Any, int], object], state: Any) -> None:
        self._step, self.state = step, state
        self._returns_states = False

    def advance(self, n: int) -> None:
        state = self.state
        if n < _TRIAL_STEPS or self._returns_states:
            writes = _Writes(state)
            result = writes.during(lambda: self._step(state, n))
            if result is not None and result is not state and _is_like(result, state, set()):
                self._returns_states = True
                self.state = state if writes.found() else result
        elif (result := self._step(state, n)) is not None and result is not state and _is_like(result, state, set()):
            raise DifferentiationError(
                f"step {n} of ad.checkpointed returned a value like its state, and the first steps did not, so it may "
                "or may not be the next state. Return the next state from every step, or from none.",
                calling_line(),
            )


class _Writes(Recorder):
    """It is in no thread's stack, so that work on other arrays keeps its fast paths."""

    def __init__(self, state: Any) -> None:
        self._state, self._leaves = state, trees.leaves(state)
        self._arrays = [array for array in map(array_or_none, self._leaves) if array is not None]
        self._is_written = False
        is_seen = recording.is_compiling() or recording.deferred_on()
        exposed = [a for a in self._arrays if not is_seen and allocation_of(a).shared and a.backend.device.is_host]
        self._contents = [(values, values.tobytes()) for values in map(as_numpy, exposed)]

    def during(self, work: Callable[[], Any]) -> Any:
        watchlist = Watchlist(self)
        try:
            recording.enrol(self, recording.opened, True)
            recording.enrol(self, recording.watching, True)
            for array in self._arrays:
                watchlist.add(allocation_of(array))
            return work()
        finally:
            for among in recording.watching, recording.watching_shared, recording.opened:
                recording.enrol(self, among, False)
            watchlist.clear()

    def used_elsewhere(self, arrays: Sequence[Any], scalars: Sequence[Any], written: Sequence[Array]) -> None:
        self._is_written = self._is_written or any(overlap.shares(a, b) for a in written for b in self._arrays)

    def found(self) -> bool:
        leaves = trees.leaves(self._state)
        is_rebound = len(leaves) != len(self._leaves) or any(a is not b for a, b in zip(leaves, self._leaves))
        return self._is_written or is_rebound or any(values.tobytes() != old for values, old in self._contents)


def _is_like(new: Any, old: Any, seen: set[tuple[int, int]]) -> bool:
    if new is old or (id(new), id(old)) in seen:
        return True
    seen.add((id(new), id(old)))
    members, others = trees.members(new), trees.members(old)
    if members and others:
        mine, theirs = (dict(zip(names or range(len(values)), values)) for names, values in (members, others))
        if isinstance(new, tuple | list) and isinstance(old, tuple | list):
            mine, theirs = dict(enumerate(members[1])), dict(enumerate(others[1]))
        elif type(new) is not type(old) and not (isinstance(new, dict) and isinstance(old, dict)):
            return False
        return mine.keys() == theirs.keys() and all(_is_like(mine[key], theirs[key], seen) for key in mine)
    if members or others:
        return old is None and len(seen) > 1
    ranks = [_rank(new), _rank(old)]
    if ranks[1] is None:
        return len(seen) > 1 or type(new) is type(old)
    return ranks[0] is not None and (ranks[0] > 0 or ranks[1] == 0)


def _rank(leaf: Any) -> int | None:
    if isinstance(leaf, Tracked | Number | np.generic):
        return 0
    array = array_or_none(leaf)
    return None if array is None else array.ndim

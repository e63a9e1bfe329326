"""`ad.checkpointed`: reverse mode through a long time loop, keeping a few states and recomputing the rest."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ka.abi.contract import Allocation
from ka.ad.annotations import leaves_of
from ka.ad.tracing.entries import Reversible, run_backward
from ka.ad.tracing.reverse_tracer import ReverseTracer
from ka.ad.tracing.saving import Saver
from ka.ad.tracing.sketches import differs, sketch
from ka.ad.tracing.step_log import StepLog
from ka.ad.tracing.sweep import Sweep
from ka.ad.tracing.tracer import innermost
from ka.device import queues
from ka.device.recording import deferred_on, under
from ka.errors import DifferentiationError
from ka.memory.arrays import Array
from ka.memory.interop.foreign import as_array
from ka.memory.views import allocation_of, assign_to, is_writable
from ka.program.record import BufferView
from ka.tracebacks import calling_line

_UNBOUND = object()
_SPOT_CHECKS = 16  # steps apart, when nothing suggests that a repeat could differ
_ROUNDING, _DRIFT = 0.75, 0.5  # shares of the digits that two runs must agree in


def checkpointed(step: Callable[[Any, int], object], state: Any, steps: int, snapshots: int | None = None) -> Any:
    """Call `step(state, n)` for `n` in `range(steps)`, and return `state`.

    `step` updates the arrays of `state` in place. Under reverse mode at most `snapshots` copies of `state` are
    kept (by default about the root of twice `steps`, for two runs of each step before its recorded one).
    """
    steps = operator.index(steps)
    if steps < 0 or (snapshots is not None and operator.index(snapshots) < 1):
        raise DifferentiationError(
            f"ad.checkpointed needs steps >= 0 and snapshots >= 1, not {steps} and {snapshots}.", calling_line()
        )
    tracer = innermost()
    if isinstance(tracer, ReverseTracer) and tracer.entries is not None and steps:
        if captured := deferred_on():
            queues.refuse_in_capture(captured, "the gradient of ad.checkpointed", "Use a plain loop.")
        loop = _LoopEntry(tracer, step, state, steps, snapshots or math.isqrt(2 * steps) + 1)
        loop.forward()
        tracer.entries.append(loop)
    else:
        for n in range(steps):
            step(state, n)
    return state


def steps_to_next_snapshot(steps: int, snapshots: int) -> int:
    """Griewank's binomial rule: the fewest recomputations to reverse `steps` with `snapshots`, the current included."""
    repeats = 1
    while math.comb(snapshots + repeats, snapshots) < steps:
        repeats += 1
    before = math.comb(snapshots + repeats - 1, snapshots)
    return max(1, min(before, steps - math.comb(snapshots + repeats - 2, snapshots - 1)))


class _Snapshot:
    def __init__(self, step: int, state: list[Array]) -> None:
        self.step = step
        self.state = [array.copy() for array in state]
        self.outside: WeakKeyDictionary[Allocation, Array] = WeakKeyDictionary()


def _add_to_all(snapshots: list[_Snapshot], whole: Array) -> None:
    copy = whole.copy()
    for snapshot in snapshots:
        snapshot.outside[allocation_of(whole)] = copy


class _LoopEntry(Reversible):
    """The entry for all the steps. Its adjoint records them again, one at a time, and runs their adjoints."""

    def __init__(self, tracer: ReverseTracer, step: Callable[..., object], state: Any, steps: int, room: int) -> None:
        self.tracer = tracer
        self.step, self.state, self.steps, self.room = step, state, steps, room
        self.location = calling_line()
        self.members = leaves_of(state)
        self.arrays = [array for leaf in self.members if (array := as_array(leaf)) is not None and is_writable(array)]
        self.snapshots: list[_Snapshot] = []
        # Not a method: a cycle through the log would keep the state and a snapshot until the next collection.
        self._start_carrying = partial(_add_to_all, self.snapshots)
        self.log = StepLog(self.arrays, self._start_carrying)
        self.fingerprints = np.zeros(steps, np.int64)
        self.sketches = np.full((steps, 2, 2), np.nan)  # of the state and of the scratch, after each step
        self.inputs: WeakKeyDictionary[Allocation, Array] = WeakKeyDictionary()  # as they were, if changed since
        self.cells: list[tuple[CellType, Any]] = []
        self.checksums: dict[int, int] = {}

    @property
    def reads(self) -> Sequence[BufferView]:
        outside = [known.whole(allocation) for allocation, known in list(self.log.outside.items())]
        return [self.tracer.view(array) for array in (*self.arrays, *outside)]

    writes = reads

    def _error(self, problem: str, remedy: str) -> DifferentiationError:
        return DifferentiationError(f"ad.checkpointed cannot run its steps again: {problem}. {remedy}.", self.location)

    def _take_snapshot(self, step: int, everything: bool = False) -> _Snapshot:
        with under(self.tracer.below):
            snapshot = _Snapshot(step, self.arrays)
            for allocation, known in list(self.log.outside.items()):
                if (known.written and (everything or known.read_first)) or (everything and allocation in self.inputs):
                    snapshot.outside[allocation] = known.whole(allocation).copy()
        return snapshot

    def _restore(self, state: list[Array], outside: WeakKeyDictionary[Allocation, Array]) -> None:
        with under(self.tracer.below):
            for allocation, contents in list(outside.items()):
                assign_to(self.log.outside[allocation].whole(allocation), contents)
            for array, contents in zip(self.arrays, state):
                assign_to(array, contents)
        self.tracer.shared.renew()

    @contextmanager
    def _recording_into(self, entries: list[Reversible] | None) -> Iterator[None]:
        tracer = self.tracer
        outer, tracer.entries = tracer.entries, entries
        tracer.logs.append(self.log)
        try:
            yield
        finally:
            tracer.entries = outer
            tracer.logs.pop()

    def _run_step(self, n: int) -> None:
        self.step(self.state, n)
        fingerprint, members = self.log.fingerprint(), leaves_of(self.state)
        if len(members) != len(self.members) or not all(map(operator.is_, members, self.members)):
            raise self._error(
                f"step {n} replaced or swapped members of its state",
                "Update the arrays in place, choose between buffers by n % 2, and work out the time from n",
            )
        if self.log.learning:
            self.fingerprints[n] = fingerprint
            scratch = self.log.scratch()
            if scratch or self.log.reads_foreign or (self.steps - 1 - n) % _SPOT_CHECKS == 0:
                self.sketches[n] = sketch(self.arrays), sketch(scratch)
        elif self.fingerprints[n] != fingerprint:
            raise self._error(
                f"step {n} made other launches, or gave them other arguments, the second time",
                "Let a step depend only on its state, on n, and on values that do not change",
            )

    def _advance(self, n: int, last: int) -> None:
        """From the state before step `n` to that before step `last`, leaving snapshots for the way back."""
        with self._recording_into(None):
            while n < last:
                free = self.room - len(self.snapshots)
                stop = n + steps_to_next_snapshot(last + 1 - n, free + 1) if free else last
                for number in range(n, stop):
                    self._run_step(number)
                n = stop
                if n < last:
                    self.snapshots.append(self._take_snapshot(n))

    def forward(self) -> None:
        before = _closure(self.step)
        self.snapshots.append(self._take_snapshot(0))
        self._advance(0, self.steps - 1)
        with self._recording_into(None):
            self._run_step(self.steps - 1)
        self.log.learning = False
        # A variable that the steps leave alone may be rebound later, as in a loop over several `checkpointed`s.
        self.cells = [(cell, value) for cell, value in before if _contents(cell) is value]
        self.checksums = self.log.host_checksums()
        with under(self.tracer.below):
            for allocation, known in list(self.log.outside.items()):
                if not known.written and not allocation.shared:
                    self.tracer.saver.keep(known.whole(allocation), partial(self.inputs.__setitem__, allocation))

    def reverse(self, sweep: Sweep) -> None:
        if any(self.checksums.get(key, checksum) != checksum for key, checksum in self.log.host_checksums().items()):
            raise self._error("a NumPy array that they read has changed since", "Give the loop its own copy")
        escaped = [region for region in self.log.born if region in sweep.shadows.buffers]
        tracer = self.tracer
        outer, tracer.saver = (tracer.saver, tracer.logs), Saver(tracer.watchlist)
        tracer.logs = []

        def all_steps() -> None:
            with _rebound(self.cells):
                present = self._take_snapshot(self.steps, everything=True)
                try:
                    self._restore([], self.inputs)
                    self._reverse_steps(sweep)
                finally:
                    self._restore(present.state, present.outside)
                    tracer.saver, tracer.logs = outer

        tracer.follow(all_steps)
        if any(region not in self.log.rewritten for region in escaped):
            raise self._error(
                "a step made a differentiated array that is used after it",
                "Allocate that array before the loop, put it in the state, and update it in place",
            )

    def _reverse_steps(self, sweep: Sweep) -> None:
        for last in reversed(range(self.steps)):
            if self.snapshots[-1].step > last:
                self.snapshots.pop()
            entries = self._record_step(last)
            state, scratch = self.sketches[last].tolist()
            if not math.isnan(state[0]):
                doubtful = self.log.scratch()
                if doubtful and (differs(self.arrays, state, _ROUNDING) or differs(doubtful, scratch, _ROUNDING)):
                    self._carry_scratch(doubtful)
                    entries = self._record_step(last)
                    doubtful = []
                if not doubtful and differs(self.arrays, state, _DRIFT):
                    raise self._error(
                        f"the state after step {last} came out differently",
                        "Put every array that carries values from one step to the next in the state, and work out "
                        "random numbers from n",
                    )
            self.tracer.pause_for(partial(run_backward, entries, sweep))

    def _record_step(self, n: int) -> list[Reversible]:
        start = self.snapshots[-1]
        self._restore(start.state, start.outside)
        self._advance(start.step, n)
        entries: list[Reversible] = []
        with self._recording_into(entries):
            self._run_step(n)
        self.tracer.saver.forget()
        return entries

    def _carry_scratch(self, scratch: list[Array]) -> None:
        """Steps write these before they read them, but not in full, so snapshots must hold them after all."""
        del self.snapshots[1:]
        with under(self.tracer.below):
            for whole in scratch:
                self.log.outside[allocation_of(whole)].read_first = True
                self._start_carrying(whole)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNBOUND


def _bind(cells: list[tuple[CellType, Any]]) -> None:
    for cell, value in cells:
        if value is _UNBOUND:
            del cell.cell_contents
        else:
            cell.cell_contents = value


def _closure(function: Any) -> list[tuple[CellType, Any]]:
    """The variables that it closes over, and those of the functions among them."""
    found: dict[int, tuple[CellType, Any]] = {}
    pending = [function]
    while pending:
        inner = pending.pop()
        if isinstance(inner, FunctionType | MethodType):
            cells = {id(cell): (cell, _contents(cell)) for cell in inner.__closure__ or () if id(cell) not in found}
            found |= cells
            pending += [value for _, value in cells.values()]
    return list(found.values())


@contextmanager
def _rebound(cells: list[tuple[CellType, Any]]) -> Iterator[None]:
    present = [(cell, _contents(cell)) for cell, _ in cells]
    _bind(cells)
    try:
        yield
    finally:
        _bind(present)

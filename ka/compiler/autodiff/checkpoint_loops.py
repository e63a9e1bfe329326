"""Reverses a loop without taping each trip, by running stretches of it again.

Note: checkpoints in a kernel. A loop's *state* is the carried values that its adjoint needs, and those that they
follow from. The trips are cut into *segments*. For each segment, last first, the reverse pass runs forwards from the
state at its start, keeping each trip's state in private memory, and then takes the trips backwards.

The segments' starts come from the tape, or else from a *ladder* in private memory. Write a segment's number in base
2**bits: its start is kept on the rung of its lowest digit that is not zero, at that digit. On passing back over a
segment whose number ends in zeros, the rungs below are filled again from the start before it on its rung. So each rung
costs one more run of the loop, and `bits` is the largest for which the rungs fit in `LADDER` places. Every index
follows from trip numbers alone, which keeps it uniform.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ka.compiler.autodiff.flow import Carried, carried
from ka.compiler.autodiff.loops import Counters
from ka.compiler.autodiff.replay import Replayer
from ka.compiler.autodiff.restoring import Rerun
from ka.compiler.autodiff.tape_layout import SEGMENT, SegmentStart, TapePlace
from ka.ir import I64, U64, Builder, Memory, Op, Scope, Value, const

LADDER = 64
_MAX_BITS = 6
_SCALE = 10  # bits of a reciprocal that divides numbers under 64 exactly

Values: TypeAlias = Sequence[Value]
Trip: TypeAlias = Callable[[Value, Mapping[Carried, Value], Values], list[Value]]  # number, state, adjoints


class CheckpointPlan(NamedTuple):
    state: tuple[Carried, ...]
    rerun: Rerun  # what gives the next state
    segment: int  # trips
    is_whole: bool  # one segment holds the loop
    is_taped: bool  # the starts of segments are on the tape

    @property
    def states(self) -> int:
        """How many it keeps in private memory."""
        return self.segment * (self.segment > 1) + LADDER * (not self.is_whole and not self.is_taped)


class _States:
    """Room in private memory for some states, with one array for each type."""

    def __init__(self, builder: Builder, like: Values, count: int) -> None:
        self._builder = builder
        widths = Counter(value.type for value in like)
        arrays = {
            type: Memory.scratch("a loop's checkpoints", Scope.PRIVATE, type, (count, width), location=builder.location)
            for type, width in widths.items()
        }
        self._columns = []
        for value in like:
            widths[value.type] -= 1
            self._columns.append((arrays[value.type], const(widths[value.type])))

    def put(self, place: Value, state: Values) -> None:
        for (array, column), value in zip(self._columns, state):
            self._builder.store(array, [place, column], value)

    def get(self, place: Value) -> list[Value]:
        return [self._builder.load(array, [place, column]) for array, column in self._columns]


class CheckpointedLoop:
    def __init__(self, writer: Replayer, loop: Op, plan: CheckpointPlan, stepping: Counters) -> None:
        self._writer, self._loop, self._plan, self._stepping = writer, loop, plan, stepping
        self._initial = writer.all_new(value.initial for value in plan.state)
        self._place = writer.place

    def backwards(self, count: Value, adjoints: Values, trip: Trip) -> Values:
        """As a `for` that carries `adjoints`, over the trips from last to first."""
        w, plan = self._writer, self._plan
        if plan.is_whole:
            return self._segment(const(0), count, self._initial, adjoints, trip)
        last = w.op("floordiv", w.op("sub", w.op("max", count, 0), 1), plan.segment)
        start_of = self._taped_start if plan.is_taped else self._ladder(last)

        def segment(done: Value, *adjoints: Value) -> Values:
            number = w.op("sub", last, done)
            first, state = w.op("mul", number, plan.segment), start_of(number)
            if plan.segment == 1:
                return trip(first, dict(zip(plan.state, state)), adjoints)
            return self._segment(first, w.op("min", w.op("sub", count, first), plan.segment), state, adjoints, trip)

        return w.for_(w.op("add", last, 1), adjoints, segment)

    def _advance(self, number: Value, state: Values) -> list[Value]:
        """The state after the trip of this number."""
        w, loop = self._writer, self._loop
        w.renamed.update({value.param: const(0, value.param.type) for value in carried(loop)})  # no state needs these
        w.renamed.update(zip([value.param for value in self._plan.state], state))
        w.enter_trip(loop, number, self._stepping)
        with w.rerunning(self._plan.rerun):
            w.inline(loop.blocks[0])
        return w.all_new(value.next for value in self._plan.state)

    def _segment(self, first: Value, trips: Value, start: Values, adjoints: Values, trip: Trip) -> Values:
        w = self._writer
        states, last = _States(w, start, self._plan.segment), w.op("sub", w.op("max", trips, 0), 1)

        def forwards(done: Value, *state: Value) -> Values:
            after = self._advance(w.op("add", first, done), state)
            states.put(w.op("add", done, 1), after)
            return after

        def backwards(done: Value, *adjoints: Value) -> Values:
            place = w.op("sub", last, done)
            return trip(w.op("add", first, place), dict(zip(self._plan.state, states.get(place))), adjoints)

        states.put(const(0), start)
        w.for_(last, start, forwards)
        return w.for_(trips, adjoints, backwards)

    def _taped_start(self, number: Value) -> Values:
        assert self._plan.segment == SEGMENT
        w, body = self._writer, self._loop.blocks[0]
        w.place = TapePlace(self._place.record, (*self._place.trips, number))
        return [w.from_tape(SegmentStart(value.param), value.param.type, body) for value in self._plan.state]

    def _ladder(self, last: Value) -> Callable[[Value], Values]:
        """What gives the start of each segment, if it is asked for those from `last` down to 0 in turn."""
        w, length = self._writer, self._plan.segment
        states = _States(w, self._initial, LADDER)
        bits: Value = const(1)
        reciprocal: Value = const(1 << _SCALE)
        for more in range(2, _MAX_BITS + 1):
            fits = w.op("lt", last, 1 << more * ((LADDER - 1) // ((1 << more) - 1)))
            bits = w.select(fits, const(more), bits)
            reciprocal = w.select(fits, const(-(-(1 << _SCALE) // more)), reciprocal)
        digits = w.op("sub", w.op("shl", 1, bits), 1)

        def rung(number: Value) -> Value:
            """Of a number that is not zero."""
            below = w.op("and", w.op("not", number), w.op("sub", number, 1))
            zeros = w.cast(w.op("popcount", w.cast(below, U64)), I64)
            return w.op("shr", w.op("mul", zeros, reciprocal), _SCALE)

        def place(number: Value) -> Value:
            own = rung(w.op("max", number, 1))
            digit = w.op("and", w.op("shr", number, w.op("mul", own, bits)), digits)
            return w.op("add", w.op("mul", own, digits), digit)

        def start_of(number: Value) -> Values:
            after = w.op("add", number, 1)
            before = w.op("sub", after, w.op("shl", 1, w.op("mul", rung(after), bits)))
            known = w.select(w.op("eq", number, last), const(0), before)

            def climb(done: Value, *state: Value) -> Values:
                segment = w.op("add", known, done)
                first = w.op("mul", segment, length)
                state = w.for_(const(length), state, lambda n, *now: self._advance(w.op("add", first, n), now))
                states.put(place(w.op("add", segment, 1)), state)
                return state

            return w.for_(w.op("sub", number, known), states.get(place(known)), climb)

        states.put(const(0), self._initial)
        return start_of

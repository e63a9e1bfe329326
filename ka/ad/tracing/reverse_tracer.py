"""Reverse mode over a program: each launch that touches differentiated data is recorded, then undone, last first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ka.ad.modes import Recording
from ka.ad.tracing.activity import outline_on
from ka.ad.tracing.entries import AxisSum, Lift, MatrixProduct, Move, Reversible, TapedLaunch
from ka.ad.tracing.floats import Float
from ka.ad.tracing.regions import ActiveRegion
from ka.ad.tracing.saving import Saver
from ka.ad.tracing.tracer import Differentiated, Tracer, thread
from ka.device.recording import is_compiling, under
from ka.errors import Error
from ka.launch.record import Launch, submit
from ka.memory.arrays import Array, HostArray
from ka.memory.overlap import overlaps_itself
from ka.memory.views import allocation_of
from ka.program.record import Buffers, BufferView

if TYPE_CHECKING:
    from ka.ad.tracing.loops.recorder import StepRecorder


class ReverseTracer(Tracer):
    def __init__(self) -> None:
        super().__init__()
        self.entries: list[Reversible] | None = []  # None while `ad.checkpointed` runs steps that it will tape later
        self.constants = Buffers()  # those without a derivative; the others are regions
        self.saver = Saver(self.watchlist)

    def needs(self, array: Array) -> bool:
        return self.saver.needs(array)

    def view(self, array: Array) -> BufferView:
        region = self.regions.find(array)
        return region.view(array) if region else self.constants.view(array)

    def before_access(self, read: Sequence[Array], written: Sequence[Array]) -> None:
        Tracer.before_access(self, read, written)
        for array in written:
            self.saver.before_write(array)

    def before_exposure(self, array: Array) -> None:
        self.saver.save_allocation(allocation_of(array))

    def between_steps(self) -> None:
        if self.entries is None:  # taped steps are best optimised together with their adjoints
            super().between_steps()

    def differentiate(self, launch: Launch, part: Differentiated) -> None:
        overload, queue, ranges, arrays, scalars, workgroup = launch
        if self.entries is None:
            submit(launch)
            return
        if overload.routine:
            from ka.ad.tracing.routines import record_routine

            self.entries.append(record_routine(self, launch, part))
            return
        if part.prepared is None or (part.prepared[0].shares and not part.prepared[0].suits_scalars(launch)):
            views = [(region or self.constants).view(array) for region, array in zip(part.regions, arrays)]
            part.prepared = *part.activity.reverse_plan(launch, part.may_overlap), views
            if part.key and not (part.born or part.is_shared):
                self.regions.remember(part.key, part, arrays)
        plan, outlines, views = part.prepared
        recording = Recording(launch, plan)
        outcome = self.outcomes.expect(queue, overload)
        entry = TapedLaunch(overload, ranges, views, scalars, workgroup, recording, part.floats, part.born, outcome)
        try:
            recording.forward()
        except Error as fault:
            outcome.fault, outcome.is_certain = fault, True
            raise
        finally:
            self.entries.append(entry)
        kept = recording.arrays
        for n, outline in enumerate(outlines):
            if outline is None:
                self.saver.keep(arrays[n], partial(kept.__setitem__, n))
            elif self.below is None:
                kept[n] = outline
            else:  # a recorder would take shared memory for an input, by the addresses that the outline spans
                kept[n] = outline_on(outline.backend.empty(2, complex), outline)

    def sum(self, source: Array, axes: Sequence[int], divisor: Any, work: Callable[[], Array]) -> Array:
        if not self._takes_whole([source]):
            return work()
        total = self._run_whole([source], work)
        self._append(AxisSum(self.view(total), self.view(source), axes, divisor))
        return total

    def product(self, a: Array, b: Array, work: Callable[[], Array]) -> Array:
        if not self._takes_whole([a, b]):
            return work()
        product = self._run_whole([a, b], work)
        entry = MatrixProduct(self.view(product), [self.view(x) if self.follows(x) else None for x in (a, b)], {})
        for n, other in enumerate((b, a)):
            if entry.factors[n]:
                entry.others[n] = other
                with under(self.below):
                    self.saver.keep(other, partial(entry.others.__setitem__, n))
        self._append(entry)
        return product

    def _takes_whole(self, operands: Sequence[Array]) -> bool:
        """Whether an array operation gets one entry, whose adjoint is array operations that `ka.jit` can fuse."""
        followed = list(filter(self.follows, operands))
        return (
            bool(followed)
            and self.entries is not None
            and not (self.logs or thread.provenance)
            and is_compiling()
            and all(x.size and x.dtype == operands[0].dtype and x.dtype.char in "fd" for x in operands)
            and not any(allocation_of(x).shared or overlaps_itself(x) for x in followed)
        )

    def _run_whole(self, operands: Sequence[Array], work: Callable[[], Array]) -> Array:
        self.uses += 1
        with under(self.below):
            self.before_access(operands, [])
            result = work()
        self.regions.add(result)
        return result

    def _append(self, entry: Reversible) -> None:
        assert self.entries is not None
        self.entries.append(entry)

    def derive(self, value: Any, slopes: Sequence[tuple[Float, Any]]) -> Float:
        return Float(self, value, slopes)

    def after_move(self, target: Array, source: Array, region: ActiveRegion) -> None:
        moved = self.regions.add(target)
        if self.entries is not None:
            self.entries.append(Move(moved.view(target), region.view(source)))

    def lift(self, array: Array, region: ActiveRegion, values: HostArray) -> Sequence[Float]:
        floats = [Float(self, value, ()) for value in values.ravel().tolist()]
        if floats:
            self.note_lift(array, floats)
        return floats

    def note_lift(self, array: Array, floats: Sequence[Float]) -> None:
        if self.entries is not None:
            self.entries.append(Lift(self.view(array), floats))
        elif loop := self.loop:
            loop.lifted(array, floats)

    @property
    def loop(self) -> StepRecorder | None:
        """That of the checkpointed loop whose steps it leaves untaped."""
        return next((log for log in self.logs if log.tracer is self), None)

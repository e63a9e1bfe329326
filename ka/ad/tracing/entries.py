"""The entries that reverse mode records. Each can run its own adjoint."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ka.ad.modes import Recording
from ka.ad.tracing.faults import Outcome
from ka.ad.tracing.floats import Float
from ka.ad.tracing.regions import ActiveRegion
from ka.ad.tracing.sweep import Sweep, add_into
from ka.ad.tracing.tracer import move
from ka.memory import geometry
from ka.memory.arrays import Array
from ka.memory.views import view_of
from ka.program.record import BufferView, CopyEntry, Entry, LaunchEntry


class Reversible(Entry, ABC):
    @abstractmethod
    def reverse(self, sweep: Sweep) -> None:
        """Pass the adjoints of what it wrote back to what it read."""


def run_backward(entries: list[Reversible], sweep: Sweep) -> None:
    """Empties `entries`, so that each tape is freed as soon as it has been used."""
    while entries:
        entries.pop().reverse(sweep)


@dataclass(eq=False)
class TapedLaunch(LaunchEntry, Reversible):
    recording: Recording  # holds the tape, and the contents that the reverse pass reads
    floats: Sequence[Float]  # the differentiated scalars
    born: Sequence[ActiveRegion]  # had no derivative before, so their adjoints end here
    outcome: Outcome

    def reverse(self, sweep: Sweep) -> None:
        if self.outcome.fault:
            written = [n for n, _ in self.recording.plan.request.shadowed if n in self.overload.writes]
            seeds = [sweep.shadows.view(self.views[n]) for n in written]
            self.outcome.undo(seeds, lambda: sweep.undo(self.recording, self.views, self.floats))
        else:
            sweep.undo(self.recording, self.views, self.floats)
        for region in self.born:
            sweep.shadows.buffers.pop(region, None)


class Move(CopyEntry, Reversible):
    """A copy to another device."""

    def reverse(self, sweep: Sweep) -> None:
        add_into(sweep.shadows.view(self.source), move(sweep.shadows.view(self.target), self.source.buffer.backend))


@dataclass(eq=False)
class AxisSum(Reversible):
    """A sum or mean along some axes. Its adjoint is a broadcast, which the reverse of its kernels would hide."""

    target: BufferView
    source: BufferView
    axes: Sequence[int]
    divisor: Any

    @property
    def reads(self) -> Sequence[BufferView]:
        return [self.source]

    @property
    def writes(self) -> Sequence[BufferView]:
        return [self.target]

    def reverse(self, sweep: Sweep) -> None:
        adjoint, shape = sweep.shadows.view(self.target), self.source.shape
        if self.divisor is not None:
            adjoint = adjoint / adjoint.dtype.type(self.divisor)
        adjoint = adjoint.reshape([1 if axis in self.axes else extent for axis, extent in enumerate(shape)])
        strides = geometry.broadcast_strides(adjoint.shape, adjoint.strides, shape)
        sweep.add_share(self.source, view_of(adjoint, 0, shape, strides))
        sweep.shadows.buffers.pop(self.target.buffer, None)


@dataclass(eq=False)
class MatrixProduct(Reversible):
    """Its adjoint is two more products. The reverse of its kernel would make an atomic add of every term."""

    target: BufferView
    factors: Sequence[BufferView | None]  # None if it has no derivative
    others: dict[int, Array]  # for each factor that has, the other's contents

    @property
    def reads(self) -> Sequence[BufferView]:
        return [view for view in self.factors if view]

    @property
    def writes(self) -> Sequence[BufferView]:
        return [self.target]

    def reverse(self, sweep: Sweep) -> None:
        from ka.array.products import share_of_factor

        adjoint, shares = sweep.shadows.view(self.target), []
        for n, view in enumerate(self.factors):
            if view:
                other = self.others[n].transpose(0, 2, 1)
                shares.append((view, share_of_factor(other, adjoint) if n else share_of_factor(adjoint, other)))
        for view, share in shares:
            sweep.add_share(view, share)
        sweep.shadows.buffers.pop(self.target.buffer, None)


@dataclass(eq=False)
class Lift(Reversible):
    """The host has read the elements of `source`, in C order, as these floats."""

    source: BufferView
    floats: Sequence[Float]

    @property
    def reads(self) -> Sequence[BufferView]:
        return [self.source]

    def reverse(self, sweep: Sweep) -> None:
        sweep.propagate(self.floats[-1].serial)
        shadow = sweep.shadows.view(self.source)
        adjoints = shadow.backend.empty(shadow.size, shadow.dtype)
        for n, number in enumerate(self.floats):
            adjoints[n] = sweep.adjoint(number)
        add_into(shadow, adjoints.reshape(shadow.shape))

"""Reverse mode over a program: each launch that touches differentiated data is recorded, then undone, last first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ka.ad.modes import Recording, make_request
from ka.ad.running import Job, array_work, run
from ka.ad.stages import Stage
from ka.ad.tracing.floats import Float
from ka.ad.tracing.regions import Region
from ka.ad.tracing.saving import Saver
from ka.ad.tracing.sweep import Sweep, add_into
from ka.ad.tracing.tracer import Differentiated, Tracer, move
from ka.device.queues import Queue
from ka.errors import Error
from ka.memory.arrays import Array, HostArray
from ka.memory.backends import Backend
from ka.memory.views import address_of, allocation_of, current_queue, view_of

if TYPE_CHECKING:
    from ka.ad.tracing.step_log import StepLog

Node: TypeAlias = Callable[[Sweep], None]


class ReverseTracer(Tracer):
    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Node] | None = []  # None while `ad.checkpointed` runs steps that it will record later
        self.saver = Saver(self.watchlist)
        self.logs: list[StepLog] = []
        self._nowhere: dict[Backend, Array] = {}

    def needs(self, array: Array) -> bool:
        return self.saver.needs(array)

    def before_launch(self, stage: Stage, job: Job, part: Differentiated) -> None:
        for log in self.logs:
            log.launched(stage, job)
            log.drew_on([*part.regions.values(), *part.floats.values()])
        with array_work(job):
            super().before_launch(stage, job, part)

    def before_access(self, read: Sequence[Array], written: Sequence[Array]) -> None:
        super().before_access(read, written)
        for log in self.logs:
            log.accessed(read, written)
        for array in written:
            self.saver.before_write(array)

    def before_exposure(self, array: Array) -> None:
        for log in self.logs:
            log.accessed([array], [])
        self.saver.save_allocation(allocation_of(array))

    def _outline(self, array: Array) -> Array:
        """The layout of an array that is never accessed again, so that its memory can go."""
        if array.backend not in self._nowhere:
            self._nowhere[array.backend] = array.backend.empty(2, np.complex128)
        return view_of(self._nowhere[array.backend], 0, array.shape, array.strides, array.dtype)

    def _note(self, written: Sequence[Region], born: Sequence[Region]) -> None:
        for log in self.logs:
            log.differentiated(written, born)

    def differentiate(self, stage: Stage, job: Job, part: Differentiated) -> None:
        self._note([part.regions[n] for n in stage.interface.written if n in part.regions], part.born)
        if self.nodes is None:
            run(stage, job)
            return
        request = make_request(stage, job, {n: [job.arrays[n]] for n in part.regions}, part.floats, (), 1)
        recording = Recording(stage, job, request)
        outlines = [self._outline(array) for array in job.arrays]
        places = {n: (region, outlines[n], address_of(job.arrays[n])) for n, region in part.regions.items()}
        floats, born, backend = list(part.floats.values()), part.born, job.backend
        outcome = self.outcomes.expect(job.stream, stage.root.kernel.name)

        def undo(sweep: Sweep) -> Queue:
            recording.move_to_current_stream()
            sweep.undo(recording, places, floats)
            return current_queue(backend)

        def backward(sweep: Sweep) -> None:
            if outcome.fault:
                seeds = [sweep.shadows.view(*places[n]) for n in stage.interface.written if n in places]
                outcome.undo(seeds, partial(undo, sweep))
            else:
                undo(sweep)
            for region in born:
                sweep.shadows.buffers.pop(region, None)

        try:
            recording.forward()
        except Error as fault:
            outcome.fault, outcome.is_certain = fault, True
            raise
        finally:
            self.nodes.append(backward)
        needed = recording.needed
        with array_work(job):
            for n, array in enumerate(job.arrays):
                if n in needed:
                    self.saver.keep(array, partial(recording.arrays.__setitem__, n))
                else:
                    recording.arrays[n] = outlines[n]

    def derive(self, value: Any, slopes: Sequence[tuple[Float, Any]]) -> Float:
        return Float(self, value, slopes)

    def after_move(self, target: Array, source: Array, region: Region) -> None:
        moved = self.regions.add(target)
        self._note([moved], [moved])
        there, here = (
            (moved, self._outline(target), address_of(target)),
            (region, self._outline(source), address_of(source)),
        )
        if self.nodes is not None:
            self.nodes.append(
                lambda sweep: add_into(sweep.shadows.view(*here), move(sweep.shadows.view(*there), region.backend))
            )

    def lift(self, array: Array, region: Region, values: HostArray) -> Sequence[Float]:
        floats = [Float(self, value, ()) for value in values.ravel().tolist()]

        def backward(sweep: Sweep) -> None:
            sweep.propagate(floats[-1].serial)
            shadow = sweep.shadows.of(region, array)
            adjoints = array.backend.empty(array.size, shadow.dtype)
            for n, number in enumerate(floats):
                adjoints[n] = sweep.adjoint(number)
            add_into(shadow, adjoints.reshape(array.shape))

        if self.nodes is not None and floats:
            self.nodes.append(backward)
        return floats


def run_backward(nodes: list[Node], sweep: Sweep) -> None:
    """Empties `nodes`, so that each tape is freed as soon as it has been used."""
    while nodes:
        nodes.pop()(sweep)

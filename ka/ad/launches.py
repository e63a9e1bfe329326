"""Differentiating one launch: `forward`, `augmented_forward` with its tape, and `reverse`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

from ka.ad.arguments import Annotated
from ka.ad.modes import Recording, Shadows, make_request, run_tangent, written_extras
from ka.ad.running import Job, array_work, stand_ins, thread
from ka.ad.stages import Stage, stage_of
from ka.compiler.autodiff.interface import Extra
from ka.device.queues import refuse_in_capture
from ka.errors import Error, LaunchError
from ka.launch.calls import announce_writes
from ka.launch.dispatch import Kernel
from ka.memory.interop.tensors import mark_written
from ka.memory.staging import Staged
from ka.memory.views import peek
from ka.tracebacks import for_user

_P = ParamSpec("_P")
_T = TypeVar("_T")


def blaming_the_caller(function: Callable[_P, _T]) -> Callable[_P, _T]:
    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return function(*args, **kwargs)
        except Error as error:
            raise for_user(error) from error.__cause__

    return wrapper


class _StagedShadows:
    """The shadows as they are now, on the launch's backend."""

    def __init__(self, annotated: Annotated) -> None:
        owners = [(n, direction) for n in annotated.shadows for direction in range(annotated.width)]
        self._index = {owner: index for index, owner in enumerate(owners)}
        self._tensors = annotated.shadow_tensors
        call = annotated.call
        originals = [annotated.shadows[n][direction] for n, direction in owners]
        self._staged = Staged(originals, call.backend, call.stream)
        staged = stand_ins(self._staged, originals)
        self.arrays: Shadows = {n: staged[self._index[n, 0] :][: annotated.width] for n in annotated.shadows}

    def announce_writes(self, written: Iterable[Extra]) -> None:
        mark_written(self._tensors.get((extra.number, extra.direction)) for extra in written)

    def write_back(self, written: Iterable[Extra]) -> None:
        self._staged.write_back([self._index[extra.number, extra.direction] for extra in written])


class _Launch:
    """An annotated launch, staged and ready for either mode."""

    def __init__(self, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any], mode: str) -> None:
        self.annotated = annotated = Annotated(kernel, args, kwargs, mode)
        call = annotated.call
        self.stage = stage_of(call.overload, call.backend.device)
        self.staged = Staged(call.arrays, call.backend, call.stream)
        self.shadows = _StagedShadows(annotated)
        self.job = Job(call.backend, call.stream, call.ranges, stand_ins(self.staged, call.arrays), call.scalars)
        read = set(self.stage.interface.read)
        read.update(*[members for members in call.overload.kernel.overlaps if read.intersection(members)])
        write_only = sorted(set(call.overload.written) - read - annotated.shadows.keys() - annotated.constant)
        self.request = make_request(
            self.stage,
            self.job,
            self.shadows.arrays,
            annotated.tangents,
            write_only,
            annotated.width,
            accumulates=mode != "forward",
            in_program=False,
        )

    def shadows_to_write(self, stages: Sequence[Stage]) -> list[Extra]:
        written = [extra for stage in stages for extra in written_extras(stage, "shadow")]
        written += [extra._replace(kind="shadow") for stage in stages for extra in written_extras(stage, "sums")]
        own = [extra for extra in written if extra.number in self.annotated.shadows]
        for extra in own:
            stored = extra.number in self.stage.interface.written
            self.annotated.check_writable(extra.number, extra.direction, may_fold=not stored)
        return own

    def finish(self) -> None:
        self.job.settle()
        self.staged.write_back(self.stage.interface.written)


def _refuse_captured_scalars(annotated: Annotated) -> None:
    if annotated.tangents:
        remedy = "Pass the number in an array, with ad.Duplicated, and read its shadow after graph.launch()."
        refuse_in_capture(annotated.call.backend, "an Active gradient, which is returned to the host,", remedy)


class Tape:
    """What the reverse pass of one launch needs, with one part for each workgroup."""

    groups: tuple[int, ...]
    """The number of workgroups on each axis."""
    nbytes: int
    """The memory that the tape holds: taped values, and copies of arguments that may be overwritten."""

    def __init__(self, launch: _Launch, overwritten: bool, fuse: bool = False) -> None:
        self._annotated = launch.annotated
        self._recording = recording = Recording(launch.stage, launch.job, launch.request, fuse)
        self._written = launch.shadows_to_write(recording.plan.backward)
        announce_writes(launch.annotated.call)
        recording.forward()
        launch.job.settle()
        kept = recording.needed if overwritten and all(launch.job.shape) else []
        for n in kept:
            if recording.arrays[n] is launch.annotated.call.arrays[n]:  # a stand-in is a copy already
                with array_work(launch.job):
                    recording.arrays[n] = recording.arrays[n].copy()
        self.groups = launch.job._replace(workgroup=recording.workgroup).groups
        self.nbytes = sum(array.nbytes for array in (*recording.tables.values(), *(recording.arrays[n] for n in kept)))

    @blaming_the_caller
    def reverse(self) -> tuple[Any, ...]:
        """Run the reverse pass on the shadows as they are now, and return one entry an argument.

        An entry is the gradient of an `Active`, the gradients of a `Duplicated` structure's floats, or None.
        """
        _refuse_captured_scalars(self._annotated)
        return self._reverse(_StagedShadows(self._annotated))

    def _reverse(self, shadows: _StagedShadows) -> tuple[Any, ...]:
        recording = self._recording
        totals = recording.new_totals() if recording.request.scalars else None
        shadows.announce_writes(self._written)
        recording.backward(shadows.arrays, totals)
        recording.job.settle()
        shadows.write_back(self._written)
        if totals is None:
            return self._annotated.gradients(())
        with array_work(recording.job):
            if thread.tracer:
                from ka.ad.tracing.tracer import numbers
            shares = numbers(totals) if thread.tracer else peek(totals)
        return self._annotated.gradients(shares.sum(axis=0).tolist())

    def __repr__(self) -> str:
        return f"<tape of {self.nbytes} bytes for {self.groups} workgroups>"


@blaming_the_caller
def forward(kernel: Kernel, /, *args: Any, **kwargs: Any) -> None:
    """Run the kernel, and update the tangents of what it writes."""
    launch = _Launch(kernel, args, kwargs, "forward")
    written = launch.shadows_to_write([launch.stage.tangent(launch.request)])
    tangents = [tangent for row in launch.annotated.tangents.values() for tangent in row]
    announce_writes(launch.annotated.call)
    launch.shadows.announce_writes(written)
    run_tangent(launch.stage, launch.job, launch.request, launch.shadows.arrays, tangents)
    launch.finish()
    launch.shadows.write_back(written)


@blaming_the_caller
def augmented_forward(kernel: Kernel, /, *args: Any, overwritten: bool = True, **kwargs: Any) -> Tape:
    """Run the kernel and return its tape. `overwritten=False` promises that the arguments will not be changed."""
    launch = _Launch(kernel, args, kwargs, "augmented_forward")
    tape = Tape(launch, overwritten)
    launch.finish()
    return tape


@blaming_the_caller
def reverse(kernel: Kernel, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Both passes. The arguments end as after a plain launch, and the result is that of `Tape.reverse`."""
    kwargs.pop("overwritten", None)  # nothing can come between the passes
    launch = _Launch(kernel, args, kwargs, "reverse")
    _refuse_captured_scalars(launch.annotated)
    gradients = Tape(launch, overwritten=False, fuse=True)._reverse(launch.shadows)
    launch.finish()
    return gradients


def inspect(kernel: Kernel, /, *args: Any, mode: str = "reverse", stage: str = "ir", **kwargs: Any) -> str:
    """Show a derivative, without running it.

    `mode` is "forward", "augmented_forward" or "reverse". `stage` is "ir", "source" or "asm", as for
    `kernel.inspect`, or "tape" for what reverse mode keeps and the lines that it keeps it for.
    """
    return inspect_in_mode(kernel, args, kwargs, mode, stage)


@blaming_the_caller
def inspect_in_mode(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any], mode: str, stage: str) -> str:
    from ka.ad.inspection import MODES, STAGES, describe

    for option, value, allowed in (("mode", mode, MODES), ("stage", stage, STAGES)):
        if value not in allowed:
            raise LaunchError(f"{option} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")
    launch = _Launch(kernel, args, kwargs, mode)
    return describe(launch.stage, launch.request, mode, stage)

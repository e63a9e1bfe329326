"""Differentiating one launch: `forward`, `augmented_forward` with its tape, and `reverse`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Any, ParamSpec, TypeVar

from ka.ad.arguments import Annotated
from ka.ad.derivatives import DerivedOverload, tangent
from ka.ad.modes import Recording, ReversePlan, Shadows, make_request, run_tangent, written_extras
from ka.ad.results import read_totals, refuse_captured_scalars, run_backward
from ka.compiler.autodiff.interface import Extra
from ka.errors import Error, LaunchError
from ka.launch.calls import announce_writes, stand_ins
from ka.launch.dispatch import Kernel, sites_of
from ka.launch.native import sites
from ka.launch.native.sites import CallSite
from ka.memory.interop.tensors import mark_written
from ka.memory.staging import Staged
from ka.tracebacks import for_user

_P = ParamSpec("_P")
_T = TypeVar("_T")


def raising_for_user(function: Callable[_P, _T]) -> Callable[_P, _T]:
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
        self._staged = Staged(originals, call.launch.backend, call.launch.queue)
        staged = stand_ins(self._staged, originals)
        self.arrays: Shadows = {n: staged[self._index[n, 0] :][: annotated.width] for n in annotated.shadows}

    def announce_writes(self, written: Iterable[Extra]) -> None:
        mark_written(self._tensors.get((extra.number, extra.direction)) for extra in written)

    def write_back(self, written: Iterable[Extra]) -> None:
        self._staged.write_back([self._index[extra.number, extra.direction] for extra in written])


class _Prepared:
    """An annotated launch, staged and ready for either mode."""

    def __init__(self, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any], mode: str) -> None:
        self.annotated = annotated = Annotated(kernel, args, kwargs, mode)
        self._given = kernel, args, kwargs, mode
        call = annotated.call
        self.overload = call.launch.overload
        self.staged = Staged(call.launch.arrays, call.launch.backend, call.launch.queue)
        self.shadows = _StagedShadows(annotated)
        self.launch = call.launch._replace(arrays=stand_ins(self.staged, call.launch.arrays))
        read = set(self.overload.reads)
        read.update(*[members for members in call.launch.overload.kernel.overlaps if read.intersection(members)])
        write_only = sorted(set(call.launch.overload.writes) - read - annotated.shadows.keys() - annotated.constant)
        self.request = make_request(
            self.launch,
            self.shadows.arrays,
            annotated.tangents,
            write_only,
            annotated.width,
            accumulates=mode != "forward",
            in_program=False,
        )

    def shadows_to_write(self, derivatives: Sequence[DerivedOverload]) -> list[Extra]:
        written = [extra for each in derivatives for extra in written_extras(each, "shadow")]
        written += [extra._replace(kind="shadow") for each in derivatives for extra in written_extras(each, "sums")]
        own = [extra for extra in written if extra.number in self.annotated.shadows]
        for extra in own:
            stored = extra.number in self.overload.writes
            self.annotated.check_writable(extra.number, extra.direction, may_fold=not stored)
        return own

    def finish(self) -> None:
        self.launch.queue.settle()
        self.staged.write_back(self.overload.writes)

    def consider(self, site: CallSite, began: float, written: Sequence[Extra]) -> None:
        """Plan for calls like this one, if they are frequent."""

        def plan() -> Any:
            from ka.ad.plans import AnnotatedPlanner

            return AnnotatedPlanner(self.annotated, self.request, written, *self._given).plan()

        if sites.is_due(site, began) and not self.launch.backend.device.runs_python:
            sites.add_plans(site, plan)


def _site(kernel: Kernel, mode: str) -> CallSite:
    known = sites_of(kernel) if isinstance(kernel, Kernel) else {}  # anything else is about to be refused
    return known.get(mode) or known.setdefault(mode, CallSite())


class Tape:
    """What the reverse pass of one launch needs, with one part for each workgroup. `ad.augmented_forward` makes it."""

    groups: tuple[int, ...]
    """The number of workgroups on each axis."""
    nbytes: int
    """The memory that the tape holds: taped values, and copies of arguments that may be overwritten."""

    def __init__(self, prepared: _Prepared, overwritten: bool, fuse: bool = False) -> None:
        self._annotated = prepared.annotated
        plan = ReversePlan(prepared.launch, prepared.request, fuse)
        self._recording = recording = Recording(prepared.launch, plan)
        self._written = prepared.shadows_to_write(plan.passes.backward)
        announce_writes(prepared.annotated.call)
        recording.forward()
        prepared.launch.queue.settle()
        kept = plan.needed if overwritten and all(prepared.launch.shape) else []
        for n in kept:
            if recording.arrays[n] is prepared.annotated.call.launch.arrays[n]:  # a stand-in is a copy already
                with prepared.launch.queue.current():
                    recording.arrays[n] = recording.arrays[n].copy()
        self.groups = prepared.launch._replace(workgroup=plan.workgroup).groups
        self.nbytes = sum(array.nbytes for array in (*recording.tables.values(), *(recording.arrays[n] for n in kept)))

    @raising_for_user
    def reverse(self) -> tuple[Any, ...]:
        """Run the reverse pass on the shadows as they are now, and return one entry an argument.

        An entry is the gradient of an `Active`, the gradients of a `Duplicated` structure's floats, or None.
        """
        refuse_captured_scalars(self._recording.launch, self._recording.plan.request)
        return self._reverse(_StagedShadows(self._annotated))

    def _reverse(self, shadows: _StagedShadows) -> tuple[Any, ...]:
        shadows.announce_writes(self._written)
        totals = run_backward(self._recording, shadows.arrays)
        shadows.write_back(self._written)
        return self._annotated.gradients.of(read_totals(self._recording, totals))

    def __repr__(self) -> str:
        return f"<tape of {self.nbytes} bytes for {self.groups} workgroups>"


@raising_for_user
def forward(kernel: Kernel, /, *args: Any, **kwargs: Any) -> None:
    """Run a kernel in forward mode, which also updates the tangents of what it writes.

    Args:
        kernel: the kernel to differentiate.
        *args: its arguments. Those with derivatives are wrapped in `Duplicated`, `BatchDuplicated` or, in reverse mode,
            `Active`.
        **kwargs: launch options, such as `ndrange`, and arguments by name.
    """
    site = _site(kernel, "forward")
    if site(*args, **kwargs) is not NotImplemented:
        return
    began, prepared = perf_counter(), _Prepared(kernel, args, kwargs, "forward")
    written = prepared.shadows_to_write([tangent(prepared.overload, prepared.request)])
    tangents = [number for row in prepared.annotated.tangents.values() for number in row]
    announce_writes(prepared.annotated.call)
    prepared.shadows.announce_writes(written)
    run_tangent(prepared.launch, prepared.request, prepared.shadows.arrays, tangents)
    prepared.finish()
    prepared.shadows.write_back(written)
    prepared.consider(site, began, written)


@raising_for_user
def augmented_forward(kernel: Kernel, /, *args: Any, overwritten: bool = True, **kwargs: Any) -> Tape:
    """Run a kernel and return its `Tape`, whose `reverse()` runs the reverse pass later.

    Args:
        kernel: the kernel to differentiate.
        *args: its arguments. Those with derivatives are wrapped in `Duplicated`, `BatchDuplicated` or, in reverse mode,
            `Active`.
        overwritten: False promises that the arguments will not change before the reverse pass, which saves copying
            them.
        **kwargs: launch options, such as `ndrange`, and arguments by name.
    """
    prepared = _Prepared(kernel, args, kwargs, "augmented_forward")
    tape = Tape(prepared, overwritten)
    prepared.finish()
    return tape


@raising_for_user
def reverse(kernel: Kernel, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Run a kernel and then its reverse pass. The arguments end as they do after a plain launch.

    Seed the shadows of the outputs first. The gradients of arrays are added to their shadows.

    Args:
        kernel: the kernel to differentiate.
        *args: its arguments. Those with derivatives are wrapped in `Duplicated`, `BatchDuplicated` or, in reverse mode,
            `Active`.
        **kwargs: launch options, such as `ndrange`, and arguments by name.

    Returns:
        One entry for each argument: the gradient of an `Active`, those of a `Duplicated` structure's floats, or None.
    """
    kwargs.pop("overwritten", None)  # nothing can come between the passes
    site = _site(kernel, "reverse")
    gradients: tuple[Any, ...] = site(*args, **kwargs)
    if gradients is not NotImplemented:
        return gradients
    began, prepared = perf_counter(), _Prepared(kernel, args, kwargs, "reverse")
    refuse_captured_scalars(prepared.launch, prepared.request)
    tape = Tape(prepared, overwritten=False, fuse=True)
    gradients = tape._reverse(prepared.shadows)
    prepared.finish()
    prepared.consider(site, began, tape._written)
    return gradients


def inspect(kernel: Kernel, /, *args: Any, mode: str = "reverse", stage: str = "ir", **kwargs: Any) -> str:
    """The code of a derivative as text, without running it.

    Args:
        kernel: the kernel to differentiate.
        *args: its arguments. Those with derivatives are wrapped in `Duplicated`, `BatchDuplicated` or, in reverse mode,
            `Active`.
        mode: "forward", "augmented_forward" or "reverse".
        stage: "ir", "source" or "asm", as for `Kernel.inspect`, or "tape" for what reverse mode keeps and for which
            lines.
        **kwargs: launch options, such as `ndrange`, and arguments by name.
    """
    return inspect_in_mode(kernel, args, kwargs, mode, stage)


@raising_for_user
def inspect_in_mode(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any], mode: str, stage: str) -> str:
    from ka.ad.inspection import MODES, STAGES, describe

    for option, value, allowed in (("mode", mode, MODES), ("stage", stage, STAGES)):
        if value not in allowed:
            raise LaunchError(f"{option} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")
    prepared = _Prepared(kernel, args, kwargs, mode)
    return describe(prepared.launch, prepared.request, mode, stage)

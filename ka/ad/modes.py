"""Forward and reverse mode for one launch, on flat arrays. Single launches and whole programs both build on these."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias, cast
from weakref import WeakKeyDictionary

import numpy as np

from ka.abi.contract import Allocation
from ka.ad import tape_storage
from ka.ad.derivatives import DerivedOverload, adjoint, shards, share_counter, tangent
from ka.ad.scratch import zeros
from ka.ad.shares import sum_dtype
from ka.ad.wide_shadows import SparseShadow, WideShadows, layout_of, real_type
from ka.compiler.autodiff.interface import LOCKS, Extra, Request, ShadowLayout
from ka.device.queues import Queue, refuse_in_capture
from ka.device.recording import is_compiling, is_differentiating, on_host, refuse_in_jit
from ka.errors import DifferentiationError
from ka.launch.record import Launch, submit
from ka.memory import overlap
from ka.memory.arrays import Array
from ka.memory.staging import mirror
from ka.memory.views import allocation_of, is_contiguous

Shadows: TypeAlias = Mapping[int, Sequence[Array]]  # by position, one a direction
Postpone: TypeAlias = Callable[[int, Hashable, Callable[[], WideShadows]], WideShadows]  # position, layouts, maker
_MAX_RECORDINGS = 6
# A jitted function's arrays have fixed shapes, so it passes on a token in place of a tape that the data sizes.
_tapes: WeakKeyDictionary[Allocation, dict[Extra, Array]] = WeakKeyDictionary()


def make_request(
    launch: Launch,
    shadows: Shadows,
    scalars: Iterable[int],
    write_only: Iterable[int],
    width: int,
    accumulates: bool = True,
    in_program: bool = True,
) -> Request:
    """`shadows` need only have the layouts of the real ones. Reverse mode `accumulates` into those of inputs too.

    A launch `in_program` gets its shadows from a `Sweep`.
    """
    shadowed = tuple((n, _layout(launch.arrays[n], shadows[n])) for n in sorted(shadows))
    if not accumulates:
        return Request(shadowed, tuple(scalars), tuple(write_only), width, ())
    # Listing an array twice says that it overlaps itself, so that no index is taken to own a cell.
    folded = tuple((n, n) for n, _ in shadowed if any(map(overlap.overlaps_itself, shadows[n])))
    overlaps = overlap.find(launch.arrays, {*launch.overload.writes, *shadows}) + folded
    widening = share_counter(launch.overload, overlaps).widening(launch, shadows, overlaps, width, in_program)
    return Request(shadowed, tuple(scalars), tuple(write_only), width, overlaps, widening)


def _layout(array: Array, shadows: Sequence[Array]) -> ShadowLayout:
    if is_contiguous(array) and all(is_contiguous(shadow) for shadow in shadows):
        return "same"  # also the strides of a snapshot, should one replace the array
    return "unit" if all(shadow.strides[-1] == shadow.itemsize for shadow in shadows) else "strided"


def _with_extras(derived: DerivedOverload, launch: Launch, shadows: Shadows, given: Mapping[Extra, Array]) -> Launch:
    """`launch` with the arrays that a derivative adds. Those that are not given are scratch, and start as zeros."""
    _, queue, ranges, arrays, scalars, workgroup = launch
    extended, missing = list(arrays), []
    for extra in derived.extras:
        if extra in given:
            extended.append(given[extra])
        elif extra.kind == "shadow" and extra.number in shadows:
            extended.append(shadows[extra.number][extra.direction])
        else:
            missing.append(extra)
    if missing:
        return _with_extras(derived, launch, shadows, {**given, **_scratch(launch, missing)})
    return Launch(derived, queue, ranges, extended, scalars, workgroup)


def _scratch(launch: Launch, extras: Sequence[Extra]) -> dict[Extra, Array]:
    made: dict[Extra, Array] = {}
    for direction in {extra.direction for extra in extras if extra.kind == "shadow"}:
        alike = [extra for extra in extras if extra.kind == "shadow" and extra.direction == direction]
        made.update(zip(alike, mirror([launch.arrays[extra.number] for extra in alike], launch.backend, launch.queue)))
    for extra in extras:
        if extra.kind == "locks":
            made[extra] = zeros(launch.queue, (LOCKS,), np.int32)
        elif extra.kind != "shadow":
            assert extra.kind == "claims"
            claimed = launch.arrays[extra.number]
            words = np.complex128 if claimed.dtype.kind == "c" else np.int64  # one for each part
            made[extra] = zeros(launch.queue, claimed.shape, words)
    return made


def written_extras(derived: DerivedOverload, kind: str) -> list[Extra]:
    return [extra for extra in derived.written_extras if extra.kind == kind]


def run_tangent(launch: Launch, request: Request, shadows: Shadows, tangents: Sequence[Any]) -> None:
    """`tangents` holds `width` numbers for each of `request.scalars`."""
    derived = tangent(launch.overload, request)
    submit(_with_extras(derived, launch, shadows, {})._replace(scalars=[*launch.scalars, *tangents]))


def new_totals(queue: Queue, scalars: int, width: int) -> Array:
    """Zeros to which reverse passes add the gradients of scalars. Sum them over the first axis."""
    device = queue.owner.device
    dtype = sum_dtype(device.limits)
    rows = shards(device) * (1 if dtype == "float64" else 2)  # the second half holds residues
    return zeros(queue, (rows, scalars, width), dtype)


class ReversePlan:
    """What is decided about a launch's two passes. It serves every launch with the same range and layouts."""

    def __init__(self, launch: Launch, request: Request, fuse: bool = False) -> None:
        """With `fuse`, the reverse pass must follow at once, and only once."""
        self.request = request
        self.passes = passes = adjoint(launch.overload, request, fuse)
        self._counter = share_counter(launch.overload, request.overlaps)
        self.shares = self._counter.shares(launch)
        # The tape is indexed by group and item, so both passes need one workgroup.
        halves = [*passes.backward, passes.forward] if passes.slots and passes.forward else passes.backward
        shape = launch.shape
        self.workgroup = launch.workgroup or min((h.loaded().workgroup_for(shape) for h in halves), key=math.prod)
        if passes.slots and not launch.workgroup and launch.overload.root.kernel.workgroup is None:
            self.workgroup = tape_storage.trimmed(self.workgroup, shape)
        # The arrays that the reverse pass reads again.
        self.needed = sorted({n for derived in passes.backward for n in derived.reads if n < len(launch.arrays)})
        self.loops = {slot.loop for slot in passes.slots.values() if slot.loop is not None}
        self.levels = [extra for extra in passes.backward[0].extras if extra.kind == "level"]
        # Most reverse passes are one launch that takes nothing more than the given shadows at these positions.
        extras, shadowed = passes.backward[0].extras, dict(request.shadowed)
        is_plain = len(passes.backward) == request.width == 1 and not (passes.waits or request.widening.types)
        is_plain = is_plain and all(extra.kind == "shadow" and extra.number in shadowed for extra in extras)
        self.only_shadows = [extra.number for extra in extras] if is_plain else None

    def suits_scalars(self, launch: Launch) -> bool:
        """Integers may decide how many shares a cell gets, and so the request."""
        return not self.shares or self._counter.shares(launch) == self.shares


class Recording:
    """One launch in reverse mode: `forward` once, then `backward` any number of times."""

    __slots__ = ("arrays", "launch", "plan", "tables", "token")

    def __init__(self, launch: Launch, plan: ReversePlan) -> None:
        overload, queue, ranges, arrays, scalars, workgroup = launch
        self.plan = plan
        self.arrays = list(arrays)  # to change a needed one before `backward`, put a copy here
        self.tables: dict[Extra, Array] = {}
        self.token: Array | None = None  # see `_tapes`
        workgroup = plan.workgroup if plan.passes.slots else workgroup
        self.launch = Launch(overload, queue, ranges, self.arrays, scalars, workgroup)

    def move_to_current_queue(self) -> Queue:
        """A program's launches may have had several queues, whose order its backward pass does not know."""
        current = self.launch.queue.owner.current
        if current is not self.launch.queue:
            current.after(self.launch.queue)
            self.launch = self.launch._replace(queue=current)
        return current

    def forward(self) -> None:
        plan, launch, taping = self.plan, self.launch, self.plan.passes.forward
        if taping is None or not all(launch.ranges):
            return
        if not plan.passes.records:
            submit(launch)
        elif plan.loops and is_compiling():
            self._record_at_each_call()
        elif plan.loops:
            self._record_dynamic(cast("DerivedOverload", taping), plan.loops)
        else:
            self.tables = tape_storage.allocate_slots(launch, plan.passes.slots, {})
            submit(_with_extras(cast("DerivedOverload", taping), launch, {}, self.tables))
        if plan.levels:
            with launch.queue.current():
                self.tables.update({extra: launch.arrays[extra.number].copy() for extra in plan.levels})

    def _record_at_each_call(self) -> None:
        plan, launch = self.plan, self.launch
        if is_differentiating():
            refuse_in_jit(f"the second derivative of kernel {launch.overload.name}, whose tape depends on the data")
        bare = launch._replace(arrays=(), scalars=())
        self.token = on_host(partial(_record_tape, plan, bare), list(launch.arrays), list(launch.scalars))
        self.tables = {Extra("slot", n): self.token for n in plan.passes.slots}
        self.tables |= {Extra("stride", loop): self.token for loop in plan.loops}

    def _record_dynamic(self, taping: DerivedOverload, loops: Collection[int]) -> None:
        """Run with no room to count each item's records, undo that, and run again with just enough.

        Atomics can make the counts differ from run to run, so every run is checked.
        """
        launch = self.launch
        refuse_in_capture(
            launch.backend,
            f"the tape of kernel {taping.name}, whose size depends on the data in a loop,",
            "Give the loop a trip count that the launch's arguments decide, or differentiate outside the capture.",
        )
        launch.queue.synchronize()  # what is collected below must come from these runs alone
        with launch.queue.current():
            before = {n: launch.arrays[n].copy() for n in launch.overload.writes}
        room = {loop: np.zeros((math.prod(launch.groups), math.prod(launch.workgroup)), np.int64) for loop in loops}
        for attempt in range(_MAX_RECORDINGS):
            places = {loop: tape_storage.place_records(needs) for loop, needs in room.items()}
            self.tables = {}  # frees the last attempt's
            self.tables = tape_storage.allocate_slots(
                launch, self.plan.passes.slots, {n: p[3] for n, p in places.items()}
            )
            guides = {}
            with launch.queue.current():
                for loop, (base, limit, stride, _) in places.items():
                    self.tables[Extra("stride", loop)] = launch.backend.asarray(stride)
                    guides[Extra("base", loop)] = launch.backend.asarray(base)
                    guides[Extra("limit", loop)] = launch.backend.asarray(limit)
                    guides[Extra("end", loop)] = launch.backend.empty(base.shape, np.int64)
                    guides[Extra("end", loop)][...] = guides[Extra("base", loop)]  # padding items write nothing
            submit(_with_extras(taping, launch, {}, self.tables | guides))
            reports = launch.queue.collect()
            if reports and reports.fault:
                reports.deliver()
            needs = {n: (guides[Extra("end", n)].numpy() - p[0]) // p[2][:, None] for n, p in places.items()}
            if all((needs[loop] <= room[loop]).all() for loop in loops):
                if reports:
                    reports.deliver()
                return
            with launch.queue.current():
                for n, contents in before.items():
                    launch.arrays[n][...] = contents
            for loop in loops:
                # Work that moves between items may land on any of them next time.
                most = np.maximum(room[loop], needs[loop])
                room[loop] = most if attempt < 2 else np.full_like(most, most.max() << (attempt - 2))
        raise DifferentiationError(
            "the trip counts of this loop kept growing from run to run, so no tape could be sized for it. "
            "Make them independent of the order of atomics.",
            next(slot.location for slot in self.plan.passes.slots.values() if slot.loop is not None),
        )

    def backward_on(self, shadows: Sequence[Array]) -> None:
        """`backward`, for a plan that takes `only_shadows`."""
        _, queue, ranges, arrays, scalars, workgroup = self.launch
        submit(Launch(self.plan.passes.backward[0], queue, ranges, [*arrays, *shadows], scalars, workgroup))

    def backward(self, shadows: Shadows, totals: Array | None, postpone: Postpone | None = None) -> None:
        """`postpone` takes over the wide shadows of arrays that were only read, to add them back when it must."""
        launch = self.launch
        if not all(launch.ranges):
            return
        if self.plan.passes.waits:
            launch.queue.check_faults()
        tables = dict(self.tables)
        if totals is not None:
            tables[Extra("gradients")] = totals
            if totals.dtype.char == "f":
                tables[Extra("gradients", 1)] = totals[len(totals) // 2 :]
        finishes = self._widen(shadows, tables, postpone) if self.plan.request.widening.types else []
        last = self.plan.passes.backward[-1]
        for derived in self.plan.passes.backward:
            for level in written_extras(derived, "level") if self.plan.levels else ():
                with launch.queue.current():
                    tables[level] = tables[level].copy()
            extended = _with_extras(derived, launch, shadows, tables)
            if derived is not last:
                tables.update(zip(derived.extras, extended.arrays[len(launch.arrays) :]))
            if self.token is None:
                submit(extended)
            else:
                bare = extended._replace(arrays=(), scalars=())
                on_host(partial(_launch_on_tape, bare), self.token, list(extended.arrays), list(extended.scalars))
        for finish in finishes:
            with launch.queue.current():
                finish()

    def _widen(
        self, shadows: Shadows, tables: dict[Extra, Array], postpone: Postpone | None
    ) -> list[Callable[[], None]]:
        """Put wide shadows in `tables`. Returns what rounds them into the given ones."""
        launch, (widened, compensated, _) = self.launch, self.plan.request.widening
        types = dict(widened)
        finishes: list[Callable[[], None]] = []
        kinds: dict[tuple[Any, ...], dict[Extra, Array]] = {}
        for extra in {extra: None for derived in self.plan.passes.backward for extra in derived.extras}:
            if extra.kind == "shadow" and (n := extra.number) in types:
                like = shadows[n][extra.direction] if n in shadows else launch.arrays[n]
                if n not in shadows or n in compensated or real_type(like) != types[n]:
                    kind = extra.direction, n in shadows, real_type(like), types[n], n in compensated
                    kinds.setdefault(kind, {})[extra] = like
            elif extra.kind == "keys":
                sparse = SparseShadow(
                    launch.queue, shadows[extra.number][extra.direction], self.plan.shares[extra.number].in_all
                )
                tables[extra], tables[extra._replace(kind="sums")] = sparse.keys, sparse.sums
                finishes.append(sparse.add_back)
        for (_, is_given, _, dtype, has_residue), found in kinds.items():
            for extras in _overlapping(found):
                members = [found[extra] for extra in extras]
                make = partial(WideShadows, launch.queue, members, dtype, has_residue)
                if not is_given:
                    wide = make()
                elif any(extra.number in launch.overload.writes for extra in extras):
                    wide = make()
                    with launch.queue.current():
                        wide.copy_in()
                    finishes.append(wide.copy_back)
                elif postpone:
                    wide = postpone(extras[0].number, tuple(map(layout_of, members)), make)
                else:
                    wide = make()
                    finishes.append(wide.add_back)
                for extra, parts in zip(extras, wide.parts):
                    tables.update(zip((extra, extra._replace(kind="residue")), parts))
        return finishes


def _on_current_queue(bare: Launch, arrays: Sequence[Array], scalars: Sequence[Any]) -> Launch:
    return bare._replace(queue=bare.queue.owner.current, arrays=arrays, scalars=scalars)


def _record_tape(plan: ReversePlan, bare: Launch, arrays: Sequence[Array], scalars: Sequence[Any]) -> Array:
    recording = Recording(_on_current_queue(bare, arrays, scalars), plan)
    recording._record_dynamic(cast("DerivedOverload", plan.passes.forward), plan.loops)
    token = bare.backend.empty(1, np.uint8)
    _tapes[allocation_of(token)] = recording.tables
    return token


def _launch_on_tape(bare: Launch, token: Array, arrays: list[Array], scalars: Sequence[Any]) -> None:
    tape, extras = _tapes[allocation_of(token)], cast("DerivedOverload", bare.overload).extras
    own = len(arrays) - len(extras)
    given = [*arrays[:own], *[tape.get(extra, array) for extra, array in zip(extras, arrays[own:])]]
    submit(launch := _on_current_queue(bare, given, scalars))
    launch.queue.settle()


def _overlapping(arrays: Mapping[Extra, Array]) -> list[list[Extra]]:
    extras = list(arrays)
    sets = overlap.find(list(arrays.values()), range(len(extras)))
    alone = sorted(set(range(len(extras))).difference(*sets))
    return [[extras[n] for n in members] for members in (*sets, *[(n,) for n in alone])]

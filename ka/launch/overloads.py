"""All that has been traced and compiled of one kernel function. Its bound and specialised forms share it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ka import cache, collector, stopwatch
from ka.launch.arguments import Leaves
from ka.launch.loading import LoadedKernel, check_workgroup, compile_kernel
from ka.launch.parameters import Parameters
from ka.launch.updates import Updates
from ka.locks import Lock
from ka.memory.backends import Backend
from ka.memory.overlap import Overlaps
from ka.reads import Read, Reading
from ka.signature import Options, Space, Spec

if TYPE_CHECKING:
    from ka import ir
    from ka.launch.routines import Routine

_T = TypeVar("_T")

_MAX_SIGNATURES = 1024
_MAX_READINGS = 64  # for one set of argument types
_MANY_VALUES = 32  # of one pinned number
_MAX_RETIRED = 16  # a global that changes at every step must not hold on to all the code it ever had


class Signature(NamedTuple):
    """A key of `kernel.overloads`."""

    backend: str
    arguments: tuple[Spec, ...]
    space: Space
    overlaps: Overlaps
    pinned: tuple[tuple[str, int], ...] = ()  # the extents and integers that small arrays need, by name


class TraceTarget(NamedTuple):
    """What a trace depends on, beside the arguments."""

    backend: Backend
    rank: int
    unit_steps: bool
    workgroup: tuple[int, ...] | None


class Overload:
    """One kernel's IR for one backend, and what has been made of it: a user's kernel, or one derived from it."""

    function: Callable[..., Any] | None = None  # that it was traced from
    routine: Routine | None = None  # if a library does the work. See Note [A routine is a launch]
    is_derivative = False
    is_ordered = False  # deterministic mode leaves it as it is

    def __init__(
        self,
        backend: Backend,
        digest: str,
        make_kernel: Callable[[], ir.Kernel],
        writes: tuple[int, ...],
        root: Overload | None = None,
    ) -> None:
        """The digest names the code in the disk cache, so that a warm start need not call `make_kernel`."""
        self.backend = backend
        self.digest = digest
        self.writes = writes  # positions in `kernel.arrays`
        self.derived: dict[Hashable, Any] = {}
        self._root = root
        self._lock: Lock = root._lock if root else Lock()
        self._make_kernel = make_kernel
        self._loaded: LoadedKernel | None = None

    @property
    def root(self) -> Overload:
        """The user's kernel that this comes from."""
        return self._root or self

    @property
    def name(self) -> str:
        return self.root.kernel.name

    @property
    def kernel(self) -> ir.Kernel:
        return self.remembered("kernel", self._make_kernel)

    @cached_property
    def prints(self) -> bool:
        return "print" in self.kernel.body.op_names()

    @cached_property
    def reads(self) -> tuple[int, ...]:
        """The positions of the arrays whose contents it uses."""
        ops = list(self.kernel.body.walk())
        used = {arg for op in ops for arg in (*op.args, *(value for block in op.blocks for value in block.yields))}
        read = {op.memory for op in ops if op.name == "load" or (op.memory and used & {*op.results})}
        return tuple(n for n, array in enumerate(self.kernel.arrays) if array in read)

    def remembered(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """What `make` gave the first time."""
        found: _T | None = self.derived.get(key)
        if found is None:
            with self._lock:
                found = self.derived[key] if key in self.derived else self.derived.setdefault(key, make())
        return found

    def prepared(self) -> ir.Kernel:
        from ka.compiler.passes.pipeline import prepare

        return self.remembered("prepared", lambda: prepare(self.kernel))

    def loaded(self) -> LoadedKernel:
        """Its code, which is compiled or loaded once."""
        if self._loaded is None:
            with self._lock:
                if self._loaded is None:
                    device = self.backend.device
                    compiled = cache.fetch(self.digest, device, lambda: compile_kernel(self.prepared(), device))
                    self._loaded = LoadedKernel(compiled, device)
        return self._loaded

    def __repr__(self) -> str:
        return f"<overload of {self.name} on {self.backend.name}>"


class TracedKernel:
    """The front end's result for some types, layouts and space. It stands while its guards hold."""

    def __init__(self, dispatcher: Dispatcher, leaves: Leaves, space: Space) -> None:
        self.specs = dict(leaves.named_specs())  # of the parameters
        self.space = space
        with collector.paused():
            from ka.compiler.frontend import trace

            self.kernel, self.guards = trace(dispatcher.function, self.specs, space, dispatcher.options, leaves)
            self.takes_derivatives = "enter" in self.kernel.body.op_names()  # so Python alone cannot run it
            self.kernel = _with_derivatives(self.kernel)
        self.pins = list(self.guards.pins.values())
        self.pinned = tuple([(pin.name, pin.value.value) for pin in self.pins])
        self.all_specs = leaves.named_specs()  # with those of the reads
        self.written = self.kernel.written_positions()
        self.updates = Updates(self.kernel)
        self.overloads: dict[tuple[Overlaps, frozenset[ir.Memory]], Overload] = {}
        self.listed: set[Overlaps] = set()  # those that are in `Dispatcher.overloads`

    def serves(self, leaves: Leaves) -> bool:
        """For arguments of its types."""
        return (
            not self.pins or all(pin.holds(leaves.arrays, leaves.scalars) for pin in self.pins)
        ) and self.guards.hold()


def _with_derivatives(kernel: ir.Kernel) -> ir.Kernel:
    from ka.ir.rules import rules_in

    if not any("enter" in body.op_names() for body in (kernel.body, *[rule.body for rule in rules_in(kernel.body)])):
        return kernel
    from ka.compiler.autodiff.inner import expand_derivatives

    return expand_derivatives(kernel)


class Dispatcher:
    def __init__(self, function: FunctionType, options: Options) -> None:
        self.function = function
        self.options = options
        self.overloads: dict[Signature, Overload] = {}
        self._traces: dict[Hashable, dict[tuple[Any, ...], TracedKernel]] = {}  # by layouts, then pins
        self._pinned_values: dict[str, set[int]] = {}
        self._readings: dict[Hashable, dict[tuple[Read, ...], Reading]] = {}
        self._parameters = Parameters(function)
        self._by_digest: dict[tuple[Backend, str], Overload] = {}
        self._lock = Lock()

    @property
    def parameters(self) -> Parameters:
        """A reloader may give the function new code."""
        if self._parameters.function is not self.function or self._parameters.code is not self.function.__code__:
            self._parameters = Parameters(self.function)
        return self._parameters

    def redefine(self, function: FunctionType, options: Options) -> None:
        with self._lock:
            self.function, self.options = function, options
            self._traces, self._readings = {}, {}
            self.overloads.clear()

    def readings(self, leaves: Leaves) -> list[Reading]:
        """What traces have read from arguments of these types, the latest first."""
        return list(self._readings.get(tuple(leaves.types), {}).values())[::-1]

    def known(self, leaves: Leaves, reading: Reading | None, target: TraceTarget) -> TracedKernel | None:
        """A trace that serves, once `leaves` has followed `reading`."""
        by_layout = self._traces.get((target, reading, *leaves.types), {})
        if (found := by_layout.get(tuple(leaves.layouts))) and found.serves(leaves):
            return found
        for known, found in list(by_layout.items()):
            if _suits(known, leaves) and found.serves(leaves):
                return found
        return None

    def trace(self, leaves: Leaves, target: TraceTarget) -> TracedKernel:
        """A new trace, which adds its reads to `leaves`."""
        with self._lock:
            if found := self.known(leaves, None, target):  # by another thread
                return found
            backend, rank, unit_steps, workgroup = target
            device, types = backend.device, tuple(leaves.types)
            check_workgroup(workgroup or (), device)
            sizes = workgroup or device.default_workgroup(rank)
            space = Space(rank, unit_steps, sizes, workgroup is not None, device.limits.has_float64)
            stopwatch.start()
            found = TracedKernel(self, leaves, space)
            stopwatch.charge(found.kernel.name, device)
            reading = None
            if leaves.objects:
                readings, reads = self._readings.get(types, {}), tuple(leaves.reads)
                reading = readings.get(reads) or Reading(reads)
                _keep(readings, reads, reading, _MAX_READINGS)
                _keep(self._readings, types, readings, _MAX_SIGNATURES)
            key = (target, reading, *leaves.types)
            by_layout = dict(self._traces.get(key, {}))
            _keep(by_layout, (*leaves.layouts, *found.pinned), found, _MAX_SIGNATURES)
            _keep(self._traces, key, by_layout, _MAX_SIGNATURES)
            self._count_pins(found)
            return found

    def _count_pins(self, trace: TracedKernel) -> None:
        for pin in trace.pins:
            seen = self._pinned_values.setdefault(pin.name, set())
            is_new = pin.value.value not in seen and len(seen) < _MANY_VALUES
            seen.update([pin.value.value] * is_new)
            if is_new and len(seen) == _MANY_VALUES and pin.location:
                message = (
                    f"kernel {trace.kernel.name} has been compiled for {_MANY_VALUES} values of {pin.name}, which "
                    "this line needs at compile time. Loop over the elements, or pad the arrays to a few sizes."
                )
                warnings.warn_explicit(message, RuntimeWarning, pin.location.file, pin.location.line)

    def overload(
        self, trace: TracedKernel, backend: Backend, overlaps: Overlaps, atomic: frozenset[ir.Memory]
    ) -> Overload:
        """Traces that print alike share an overload, so a global that changes back compiles nothing."""
        if found := trace.overloads.get((overlaps, atomic)):
            return found
        from ka.ir.printer import show

        kernel = trace.updates[overlaps].kernel_with(atomic)
        digest = cache.digest(show(kernel, exact=True))
        with self._lock:
            found = self._by_digest.get((backend, digest)) or Overload(backend, digest, lambda: kernel, trace.written)
            found.function = self.function
            _keep(self._by_digest, (backend, digest), found, len(self.overloads) + _MAX_RETIRED)
            return trace.overloads.setdefault((overlaps, atomic), found)

    def publish(self, trace: TracedKernel, overload: Overload) -> None:
        """List an overload that is ready to run, in place of one that older globals gave."""
        overlaps = overload.kernel.overlaps
        if overlaps not in trace.listed:
            specs = tuple([spec for _, spec in trace.all_specs])
            signature = Signature(overload.backend.name, specs, trace.space, overlaps, trace.pinned)
            with self._lock:
                _keep(self.overloads, signature, overload, _MAX_SIGNATURES)
                trace.listed.add(overlaps)


def _suits(layouts: Sequence[bool], leaves: Leaves) -> bool:
    """Any code suits a last axis that is never stepped along, so a new extent needs no new code."""
    return all(
        known == given or array.size == 0 or array.shape[-1] == 1
        for known, given, array in zip(layouts, leaves.layouts, leaves.arrays)
    )


def _keep(table: dict[Any, _T], key: Hashable, value: _T, limit: int) -> None:
    table.pop(key, None)
    table[key] = value
    while len(table) > limit:
        del table[next(iter(table))]

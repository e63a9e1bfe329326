"""Calls of library routines, as launches.

Note [A routine is a launch]
A product by BLAS or a transform by an FFT library is submitted as a launch of a `RoutineOverload`. So streams, graphs,
`ka.jit` and checkpointed loops keep, order and replay it with no code of their own. It has no IR: it declares what it
reads and writes, its operands keep their layouts, and its derivatives are rules written with array operations.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ka.abi.routines import OperandLayout, RoutineCall, RoutineExecutable
from ka.device import host_routines
from ka.device.commands import Run
from ka.device.queues import Queue
from ka.errors import InternalError
from ka.launch.loading import LoadedKernel
from ka.launch.overloads import Overload
from ka.launch.record import Launch, submit
from ka.memory.arrays import Array
from ka.memory.backends import Backend
from ka.memory.geometry import Ints
from ka.memory.views import address_of, allocation_of, current_queue, is_unaligned, layout_of

if TYPE_CHECKING:
    from ka import ir

_ONE_ITEM = (range(1),)


@dataclass(frozen=True)
class Routine:
    """One of `ka.abi.routines`, whose options are its fields, with its derivatives.

    A rule is given the operands, inputs first. It may read the elements only of those that it `needs`.
    """

    name: ClassVar[str]
    may_fail: ClassVar[bool] = False
    needed: ClassVar[Sequence[int]] = ()

    def needs(self, varied: Sequence[int]) -> Sequence[int]:
        """The operands that `adjoints` reads, if the inputs at these positions have derivatives."""
        return self.needed

    def tangents(self, operands: Sequence[Any], tangents: Sequence[Any]) -> Iterable[Array | None]:
        """Those of the outputs. None stands for zeros, but some input has a tangent."""
        raise NotImplementedError

    def adjoints(self, operands: Sequence[Any], adjoints: Sequence[Any], varied: Sequence[int]) -> Any:
        """The shares of the `varied` inputs, or None to have `tangents` transposed.

        As in JAX, the rule of a complex linear map is its transpose, with no conjugate. An operand that is not needed
        is given as its layout, and the adjoint of an output that nothing used as None.
        """
        return None


def has_library(backend: Backend, name: str) -> bool:
    """Whether a routine can run where the backend's arrays are."""
    device = backend.device
    return host_routines.has_routine(name) if device.is_host else device.has_routine(name)


def call(routine: Routine, inputs: Sequence[Array], *outputs: tuple[Ints, np.dtype[Any]]) -> list[Array]:
    """New arrays of these shapes and types, which the routine fills."""
    backend = inputs[0].backend
    results = [backend.empty(shape, dtype) for shape, dtype in outputs]
    arrays, queue = [*[x.copy() if is_unaligned(x) else x for x in inputs], *results], current_queue(backend)
    submit(Launch(_overload(routine, len(inputs), *map(layout_of, arrays)), queue, _ONE_ITEM, arrays, ()))
    queue.settle()
    return results


@lru_cache(maxsize=256)
def _overload(routine: Routine, inputs: int, *layouts: Any) -> RoutineOverload:
    operands = tuple([OperandLayout(*layout[:3]) for layout in layouts])
    return RoutineOverload(layouts[0][3], routine, RoutineCall(routine.name, astuple(routine), operands, inputs))


class RoutineOverload(Overload):
    routine: Routine

    def __init__(self, backend: Backend, routine: Routine, call: RoutineCall) -> None:
        super().__init__(backend, repr(call), self._outline, tuple(range(call.inputs, len(call.operands))))
        self.routine, self.call = routine, call

    @cached_property
    def reads(self) -> tuple[int, ...]:
        return tuple(range(self.call.inputs))

    def _outline(self) -> ir.Kernel:
        """Its name and arrays, for listings and messages."""
        from ka.ir import Axis, Kernel, Memory

        kernel = Kernel(self.call.name, [Axis.make(0, True, None)])
        for n, (shape, _, dtype) in enumerate(self.call.operands):
            kernel.arrays.append(Memory.argument(f"operand{n}", dtype, len(shape), False))
        return kernel

    def prepared(self) -> ir.Kernel:
        raise InternalError(f"the routine {self.call.name} has no IR.")

    @cached_property
    def executable(self) -> RoutineExecutable:
        device = self.backend.device
        return device.load_routine(self.call) or host_routines.HostRoutine(self.call, device)

    def loaded(self) -> LoadedKernel:
        if self._loaded is None:
            self._loaded = _LoadedRoutine(self.executable)
        return self._loaded


class _LoadedRoutine(LoadedKernel):
    executable: RoutineExecutable

    def __init__(self, executable: RoutineExecutable) -> None:
        self.name, self.executable = executable.call.name, executable

    def launch(
        self, ranges: tuple[range, ...], workgroup: Ints, arrays: Sequence[Array], scalars: Sequence[Any], queue: Queue
    ) -> bool:
        block = self.executable.pack(list(map(address_of, arrays)))
        queue.submit(Run(self.name, self.executable, block, (1,), (1,), list(map(allocation_of, arrays))))
        return True

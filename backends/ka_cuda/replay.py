"""Replays packed commands: as a graph, of which only the nodes whose values have changed are updated.

A few commands are cheaper as plain launches from machine code, which also stand in for a graph that the driver refuses.
A library's call is a child graph, which is captured again when one of its arrays has moved.
"""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ka.abi.packed import PackedCommand
from ka.compiler.gpu.program import PIECE
from ka.errors import BackendError
from ka.machine.helpers import load_helper
from ka_cuda import replay_entry as at
from ka_cuda.driver import PrimaryContext, checked, cu
from ka_cuda.entry import BUFFER_POINTER, BUFFER_SIZE
from ka_cuda.libraries import CudaRoutine
from ka_cuda.native import LaunchConfiguration

if TYPE_CHECKING:
    from ka_cuda.stream import CudaStream

_MOST_PLAIN = 3  # launches that cost the host less than updating a graph and launching it
_WORD, _POINTER = ctypes.c_int64, ctypes.c_void_p
_ANY_WORD = -(1 << 63), (1 << 63) - 1
_NODE_HEAD = struct.Struct("<Q7I")
_ENTRY = ctypes.CFUNCTYPE(_WORD, _POINTER, ctypes.c_char_p, _WORD, _WORD)


class DriverFunctions(NamedTuple):
    """Addresses. The first five are in the order of a table."""

    cuCtxPushCurrent: int
    cuCtxPopCurrent: int
    cuLaunchKernel: int
    cuGraphExecKernelNodeSetParams: int
    cuGraphLaunch: int
    cuGraphCreate: int
    cuGraphAddKernelNode: int
    cuGraphInstantiateWithFlags: int
    cuGraphExecDestroy: int
    cuGraphDestroy: int
    cuGraphAddChildGraphNode: int
    cuGraphExecChildGraphNodeSetParams: int


@cache
def driver_functions() -> DriverFunctions:
    found = [cu.cuGetProcAddress(name.encode(), 11040, 0) for name in DriverFunctions._fields]
    return DriverFunctions(*[int(checked(answer, "find its own functions")) for answer in found])


def _bind(function: int, parameters: int) -> Callable[..., int]:
    return ctypes.CFUNCTYPE(ctypes.c_int, *[_POINTER] * parameters)(function)


class CudaReplay:
    """As `Device.make_replay` describes. The stream's lock guards it."""

    def __init__(
        self,
        functions: DriverFunctions,
        context: PrimaryContext,
        commands: Sequence[PackedCommand],
        stream: CudaStream,
        configure: Callable[[PackedCommand, bytes], LaunchConfiguration],
    ) -> None:
        self._graph, self._executable = _POINTER(), _POINTER()
        self._destroy_graph = _bind(functions.cuGraphDestroy, 1)
        self._destroy_executable = _bind(functions.cuGraphExecDestroy, 1)
        self._functions, self._context, self._commands = functions, context, commands
        self._stream, self._configure = stream, configure
        self._rows = (_WORD * at.ROW_WORDS * len(commands))()
        self._parameters = [ctypes.create_string_buffer(len(each.block) + PIECE.size + 8) for each in commands]
        self._patches = [(_WORD * (at.PATCH_WORDS * len(each.patches)))() for each in commands]
        where = context.address, stream.native, 0, ctypes.addressof(self._rows), len(commands)
        self._table = (_WORD * (at.COUNT + 1))(*functions[: at.CONTEXT], *where)
        self._enter = partial(_ENTRY(load_helper(at, "replay")["replay"]), ctypes.addressof(self._table))
        self._is_started = False
        if not any(command.patches for command in commands):  # a `ka.Graph` is ready when its block ends
            self._start(b"")

    @property
    def has_graph(self) -> bool:
        return bool(self._executable)

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing() and self._graph and not self._context.guard.forked:
            self._drop_graph()

    def __call__(self, values: bytes, first: int) -> int:
        self._context.guard.check()
        with self._stream.lock:
            if not self._is_started:
                self._start(values)
            outcome: int
            patched = first
            while (outcome := self._enter(values, first, patched)) < 0:
                if outcome != at.GRAPH_FAILED and self._refill_row(patched := at.OUT_OF_RANGE - outcome, values):
                    continue
                self._drop_graph()
                patched = first
            return outcome

    def _start(self, values: bytes) -> None:
        for number, command in enumerate(self._commands):
            if not isinstance(command.code, CudaRoutine):
                self._fill_row(number, values)
        if len(self._commands) > _MOST_PLAIN:
            with self._context:
                if not self._build_graph(values):
                    self._drop_graph()
        self._is_started = True

    def _refill_row(self, number: int, values: bytes) -> bool:
        """Whether the graph, if there is one, can still be used."""
        if not isinstance(self._commands[number].code, CudaRoutine):
            self._fill_row(number, values)
            return True
        set_child = _bind(self._functions.cuGraphExecChildGraphNodeSetParams, 3)
        update = partial(set_child, self._executable, self._rows[number][at.NODE])
        with self._context:  # for other alignments a library may launch other kernels, which no update allows
            return self._capture_row(number, values, update) or self._build_graph(values)

    def _capture_row(self, number: int, values: bytes, use: Callable[[int], int]) -> bool:
        """Whether the driver call `use` took the graph of a library's call."""
        command, row, patches = self._commands[number], self._rows[number], self._patches[number]
        parameters, block = self._parameters[number], command.patched(values)
        assert isinstance(command.code, CudaRoutine)
        if command.patches:
            patches[at.LOW], patches[at.HIGH] = _ANY_WORD[::-1]
        try:
            child = command.code.capture(block.tobytes(), self._stream)
        except BackendError:  # nothing has run, and a plain call will raise it again if it matters
            return False
        try:
            if use(child):
                return False
        finally:
            self._destroy_graph(child)
        parameters.raw = block.tobytes()
        row[at.PARAMETERS], row[at.PATCHES] = ctypes.addressof(parameters), ctypes.addressof(patches)
        row[at.PATCH_COUNT] = len(command.patches)
        self._allow(number, {word: (address, address) for word, address in enumerate(block)})
        return True

    def _fill_row(self, number: int, values: bytes) -> None:
        """A row that Ctrl-C leaves half filled takes no values."""
        command, row = self._commands[number], self._rows[number]
        parameters, patches, block = self._parameters[number], self._patches[number], command.patched(values).tobytes()
        function, piece, shared_bytes, ranges = self._configure(command, block)
        if command.patches:
            patches[at.LOW], patches[at.HIGH] = _ANY_WORD[::-1]
        parameters.raw = block + piece.arguments + self._stream.reports.to_bytes(8, "little")
        address, row_address = ctypes.addressof(parameters), ctypes.addressof(row)
        _NODE_HEAD.pack_into(row, 0, function, *piece.grid, *piece.threads, shared_bytes)
        row[at.EXTRA] = row_address + 8 * at.EXTRA_WORDS
        extra = BUFFER_POINTER, address, BUFFER_SIZE, row_address + 8 * at.SIZE, 0
        row[at.PARAMETERS :] = [address, ctypes.addressof(patches), len(command.patches), 1, len(parameters), *extra]
        self._allow(number, ranges)

    def _allow(self, number: int, ranges: Mapping[int, tuple[int, int]]) -> None:
        command = self._commands[number]
        bases = memoryview(command.block).cast("q")
        words: list[Any] = []
        for word, value in command.patches:
            words += (word, value, bases[word], *ranges.get(word, _ANY_WORD))
        self._patches[number][:] = words

    def _build_graph(self, values: bytes) -> bool:
        """A chain of nodes. Updates name them, so the graph lasts as long as its executable."""
        functions, graph = self._functions, self._graph
        self._drop_graph()  # of an attempt that Ctrl-C ended
        if _bind(functions.cuGraphCreate, 2)(ctypes.addressof(graph), 0):
            return False
        add_kernel, add_child = _bind(functions.cuGraphAddKernelNode, 5), _bind(functions.cuGraphAddChildGraphNode, 5)
        previous = 0
        for number, (row, command) in enumerate(zip(self._rows, self._commands)):
            node = ctypes.addressof(row) + 8 * at.NODE
            place = node, graph, previous, int(previous != 0)
            if isinstance(command.code, CudaRoutine):
                if not self._capture_row(number, values, partial(add_child, *place)):
                    return False
            elif add_kernel(*place, ctypes.addressof(row)):
                return False
            row[at.IS_STALE], previous = False, node
        executable = _POINTER()
        if _bind(functions.cuGraphInstantiateWithFlags, 3)(ctypes.addressof(executable), graph, 0):
            return False
        self._executable.value = self._table[at.EXECUTABLE] = executable.value or 0
        return True

    def _drop_graph(self) -> None:
        """The driver lets a replay in flight end first."""
        self._table[at.EXECUTABLE] = 0
        for handle, destroy in (self._executable, self._destroy_executable), (self._graph, self._destroy_graph):
            address, handle.value = handle.value, None
            if address:
                destroy(address)

"""Loads and launches a program's variants."""

from __future__ import annotations

import ctypes
import math
import struct
import sys
import threading
from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ka.abi.block import WORD_BYTES
from ka.abi.contract import LAUNCHED, Allocation, Executable, Resources, Stream
from ka.compiler.gpu.program import (
    MAX_CHOSEN_ITEMS,
    MAX_GRID_YZ,
    PIECE,
    Piece,
    VariantChooser,
    pieces,
    shape_workgroup,
    with_copies,
)
from ka.errors import LaunchError
from ka_cuda.compiler import Cubins
from ka_cuda.driver import OUT_OF_MEMORY, checked, cu, describe, guard
from ka_cuda.entry import BUFFER_POINTER, BUFFER_SIZE
from ka_cuda.native import LaunchConfiguration, LaunchTable, driver_functions
from ka_cuda.stream import CudaStream

if TYPE_CHECKING:
    from ka.abi.packed import PackedCommand
    from ka_cuda.device import CudaDevice

_ADDRESS = struct.Struct("<Q")


class _CudaLaunch(NamedTuple):
    function: Any
    shared_bytes: int
    pieces: list[Piece]


class CudaExecutable(Executable):
    """The general variant, which most programs never need, is loaded when it is first launched."""

    def __init__(self, device: CudaDevice, compiled: Cubins) -> None:
        self._device, self._compiled, self._program = device, compiled, compiled.program
        self._modules: list[Any] = []
        self._functions: dict[bool, Any] = {}
        self._launches: VariantChooser[_CudaLaunch] = VariantChooser(compiled.program)
        self._table: LaunchTable | None = None
        self._lock = threading.Lock()  # of the parameters
        words = 1 if self._program.spills_block else self._program.words
        self._size = ctypes.c_size_t(WORD_BYTES * words + PIECE.size + _ADDRESS.size)
        self._parameters = ctypes.create_string_buffer(self._size.value)
        pointers = ctypes.addressof(self._parameters), ctypes.addressof(self._size)
        self._extra = (ctypes.c_size_t * 5)(BUFFER_POINTER, pointers[0], BUFFER_SIZE, pointers[1], 0)
        self.fits_graph = not self._program.spills_block
        self._function(True)

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing():
            self._device.unload(self._modules)

    def _function(self, is_fast: bool) -> Any:
        if is_fast not in self._functions:
            variant = self._program.variant(is_fast)
            image, action = self._compiled.fast if is_fast else self._compiled.general, f"load {self._program.name}"
            with self._device.context:
                self._modules.append(checked(cu.cuModuleLoadData(image), action))
                function = checked(cu.cuModuleGetFunction(self._modules[-1], variant.entry.encode()), action)
                if variant.dynamic_local_bytes:
                    opt_in = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                    checked(cu.cuFuncSetAttribute(function, opt_in, variant.dynamic_local_bytes), action)
            self._functions[is_fast] = function
        return self._functions[is_fast]

    @cached_property
    def _best_items(self) -> int:
        """The largest group that keeps the most threads resident."""

        def resident(items: int) -> int:
            answer = cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(self._function(True), items, 0)
            return items * int(checked(answer, "choose a workgroup"))

        with self._device.context:
            return max((MAX_CHOSEN_ITEMS, MAX_CHOSEN_ITEMS // 2), key=resident)

    def choose_workgroup(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape_workgroup(shape, self._best_items, self._device.limits.compute_units)

    @property
    def native_entry(self) -> tuple[int, int] | None:
        return table.entry if (table := self._start_table()) else None

    @property
    def stream_entry(self) -> tuple[int, int] | None:
        return table.stream_entry if (table := self._start_table()) else None

    def _start_table(self) -> LaunchTable | None:
        program, device = self._program, self._device
        if guard.forked or program.spills_block:
            return None
        with self._lock:
            if self._table is None:
                where = device.context.address, device.default_stream.for_entries
                self._table = LaunchTable(driver_functions(), *where, program.words, program.tested_words)
        return self._table

    def _prepare(self, block: bytes, is_fast: bool, groups: tuple[int, ...], workgroup: tuple[int, ...]) -> _CudaLaunch:
        variant = with_copies(self._program.variant(is_fast), block)
        parts = pieces(self._program, variant, groups, workgroup, self._device.limits.compute_units)
        return _CudaLaunch(self._function(is_fast), variant.dynamic_local_bytes, list(parts))

    def launch(
        self,
        block: bytes,
        groups: tuple[int, ...],
        workgroup: tuple[int, ...],
        allocations: Sequence[Allocation],
        stream: Stream,
    ) -> Allocation | None:
        assert isinstance(stream, CudaStream)
        if self._table and stream.entry_word:
            guard.check()
            if self._table.launch(block, stream.entry_word) == LAUNCHED:
                return None
        # Allocating may wait for a capture, which takes these locks.
        spilled = self._device.allocate(len(block)) if self._program.spills_block else None
        with self._device.context, stream.lock, self._lock:  # in the order that a replay takes them
            function, shared_bytes, parts = self._launches.find(block, groups, workgroup, partial(self._prepare, block))
            head = block
            if spilled is not None:
                stream.upload(spilled, spilled.address, np.frombuffer(block, np.uint8))
                head = _ADDRESS.pack(spilled.address)
            for piece in parts:
                self._parameters.raw = head + piece.arguments + _ADDRESS.pack(stream.reports)
                call = function, *piece.grid, *piece.threads, shared_bytes, stream.handle, 0
                if stream.timer and piece is parts[0]:
                    cu.cuEventRecord(stream.timer[0], stream.handle)
                (status,) = cu.cuLaunchKernel(*call, ctypes.addressof(self._extra))
                if stream.timer:
                    cu.cuEventRecord(stream.timer[1], stream.handle)
                if status == OUT_OF_MEMORY:  # private arrays take memory at launch
                    self._device.pool.trim()
                    (status,) = cu.cuLaunchKernel(*call, ctypes.addressof(self._extra))
                if status:
                    raise self._refusal(status, workgroup)
            if self._table and len(parts) == 1 and stream.entry_word:
                self._table.add(self._launches.neighbours(block), int(function), piece, shared_bytes)
        return spilled

    def is_one_piece(self, command: PackedCommand) -> bool:
        """Whether one grid holds the launch, whichever variant runs it."""
        program, units = self._program, self._device.limits.compute_units
        return math.prod(command.groups) <= MAX_GRID_YZ or all(
            len(list(pieces(program, variant, command.groups, command.workgroup, units))) == 1
            for variant in (program.fast._replace(repeats=False), program.general)
        )

    def configure(self, command: PackedCommand, block: bytes) -> LaunchConfiguration:
        """For a launch that `is_one_piece`. There are no ranges unless it patches a tested word."""
        tested, patched = self._program.tested_words, {word for word, _ in command.patches}
        with self._lock:
            function, shared_bytes, (piece,) = self._launches.find(
                block, command.groups, command.workgroup, partial(self._prepare, block)
            )
        ends = () if patched.isdisjoint(tested) else zip(*self._launches.neighbours(block))
        return LaunchConfiguration(int(function), piece, shared_bytes, dict(zip(tested, ends)))

    def resources(self, workgroup: tuple[int, ...]) -> Resources:
        function, fast, items = self._function(True), self._program.fast, math.prod(workgroup)
        dynamic = fast.dynamic_local_bytes - (fast.copies.room if fast.copies else 0)
        action = f"describe kernel {self._program.name}"
        with self._device.context:
            registers, shared, private = (
                checked(
                    cu.cuFuncGetAttribute(getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{n}"), function), action
                )
                for n in ("NUM_REGS", "SHARED_SIZE_BYTES", "LOCAL_SIZE_BYTES")
            )
            groups = checked(cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, items, dynamic), action)
        threads = groups * (items + -items % 32)  # whole warps
        return Resources(workgroup, registers, shared + dynamic, private, threads / self._device.unit_threads)

    def _refusal(self, status: Any, workgroup: tuple[int, ...]) -> LaunchError:
        program = self._program
        message = f"CUDA refused to launch kernel {program.name} in workgroups of {workgroup}: {describe(status)}."
        if status == OUT_OF_MEMORY and program.private_bytes:
            message += (
                f" Every resident thread needs {program.private_bytes} bytes for private arrays: use smaller ones."
            )
        return LaunchError(message, program.location)

"""What all launches of the process share: the turn to run, the threads, their memory, and the reports.

Launches run one at a time, as those of one stream must. That is also what lets a launch on one thread skip locks.
"""

from __future__ import annotations

import ctypes
import os
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ka.abi import reports
from ka.abi.reports import FAULT_CLAIM, FAULT_RECORD, PRINT_RECORDS, PRINT_USED, Reports
from ka.machine.image import Image, Mapping, c_function
from ka_cpu import target
from ka_cpu.program import RECORD_BYTES
from ka_cpu.runtime import numba_pool
from ka_cpu.runtime.allocator import Block, new_block
from ka_cpu.runtime.words import Seat, State

_T = TypeVar("_T")
_POINTER, _WORD = ctypes.c_void_p, ctypes.c_int64
# Importing Numba takes a fifth of a second, so it waits for one long launch or many shorter ones.
_LONG_SECONDS, _PATIENCE_SECONDS = 1e-3, 0.03


def cached(name: str, build: Callable[[], _T]) -> _T:
    """Machine code of the backend's own, through the disk cache. It does not count as a kernel."""
    from ka import cache

    return cache.fetch_uncounted(f"ka_cpu {name} {cache._source_stamp('ka_cpu')}", build)[0]


def _build_driver() -> Image:
    from ka.machine import toolchain
    from ka_cpu.runtime import driver

    return toolchain.build(driver.text(), driver.EXPORTS)


class Driver:
    def __init__(self) -> None:
        self._mapping = Mapping(cached(f"driver {target.toolchain()}", _build_driver))
        addresses = self.addresses = self._mapping.addresses
        self.run_phase = ctypes.CFUNCTYPE(None, *[_POINTER] * 3, *[_WORD] * 3)(addresses["run_phase"])
        self.lock = ctypes.PYFUNCTYPE(_WORD, _POINTER)(addresses["lock"])
        self.unlock = ctypes.PYFUNCTYPE(None, _POINTER)(addresses["unlock"])


class Team:
    """Everything but `collect` needs the turn, which `with team:` takes."""

    def __init__(self) -> None:
        self.state = (_WORD * State.WORDS)()
        self.address = ctypes.addressof(self.state)
        self._buffer = np.zeros(reports.REPORT_WORDS, np.int64)
        self.reports_address = self.state[State.REPORTS] = self._buffer.ctypes.data
        self._counters = memoryview(self._buffer)  # type: ignore[arg-type]
        self._turn = threading.RLock()
        self._pending: dict[int, Reports] = {}  # by thread
        self._driver: Driver | None = None
        self._is_shared = False  # native entries take turns too
        self._is_fork = False
        self._waited_seconds = 0.0
        self._scratch: list[Block] = []
        self.seats: Any = []
        self.scratch_address = 0  # of the first seat
        self.reserve(1, RECORD_BYTES)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self._turn, self._is_fork = threading.RLock(), True
        self._pending.clear()
        self._clear_reports()
        self.state[State.LOCK] = self.state[State.OWNER] = 0
        self.dismiss()
        for seat in self.seats:
            seat[Seat.BLOCK] = 0

    def __enter__(self) -> None:
        self._turn.acquire()
        try:
            while self._is_shared and self.driver.lock(self.address) == State.NATIVE:
                time.sleep(2e-5)
            if owner := self.state[State.OWNER]:
                self.keep_reports(owner % (1 << 64))
                self.state[State.OWNER] = 0
        except BaseException:
            self._turn.release()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            if self._is_shared:
                self.driver.unlock(self.address)
        finally:
            self._turn.release()

    @property
    def driver(self) -> Driver:
        if self._driver is None:
            self._driver = Driver()
        return self._driver

    def open_to_native_launches(self) -> int:
        """Gives the address of the native entry."""
        self.state[State.THREAD_SELF] = c_function("pthread_self")
        self.state[State.CLOCK], self.state[State.CLOCK_ID] = c_function("clock_gettime"), time.CLOCK_MONOTONIC
        entry = self.driver.addresses["entry"]
        self._is_shared = True
        return entry

    def reserve(self, threads: int, nbytes: int) -> None:
        """Make sure of that many seats, each with that much scratch memory."""
        if threads > len(self.seats):
            memory = new_block(8 * Seat.WORDS * threads)
            memory.owner[:] = 0
            seats = (_WORD * Seat.WORDS * threads).from_address(memory.address)
            self._seat_memory, self.seats, self.state[State.SEATS] = memory, seats, memory.address
            self._scratch += [memory._replace(nbytes=0)] * (threads - len(self._scratch))
        elif self._scratch[threads - 1].nbytes >= nbytes:  # earlier seats have at least as much
            return
        for number, seat in enumerate(self.seats[:threads]):
            if self._scratch[number].nbytes < nbytes:
                self._scratch[number] = new_block(nbytes)
                _WORD.from_address(self._scratch[number].address).value = 0
            seat[Seat.NUMBER], seat[Seat.SCRATCH] = number, self._scratch[number].address
        self.scratch_address = self._scratch[0].address

    @property
    def has_threads(self) -> bool:
        return bool(self.state[State.PARALLEL_FOR])

    def recruit(self, seconds: float, waited: float = 0.0) -> bool:
        """Whether to use threads for a launch that takes one thread `seconds`. Others like it have taken `waited`."""
        if self.has_threads:
            return True
        self._waited_seconds += seconds + waited
        if seconds < _LONG_SECONDS and self._waited_seconds < _PATIENCE_SECONDS and not numba_pool.is_imported():
            return False
        pool = None if self._is_fork or numba_pool.was_forked() else numba_pool.start()
        self.state[State.THREAD_COUNT] = pool.get_num_threads if pool else 0
        # The workqueue layer aborts the process if the user's own code launches on it at the same time.
        if pool and (pool.layer != "workqueue" or os.name != "posix"):
            self.state[State.PARALLEL_FOR] = pool.parallel_for
        else:
            self.state[State.THREAD_CREATE] = c_function("pthread_create")
            self.state[State.THREAD_JOIN] = c_function("pthread_join")
            self.state[State.PARALLEL_FOR] = self.driver.addresses["spawn"]
        return True

    def dismiss(self) -> None:
        """Choose the source of threads anew at the next `recruit`."""
        self.state[State.THREAD_COUNT] = self.state[State.PARALLEL_FOR] = 0

    @property
    def has_faulted(self) -> bool:
        return bool(self._counters[FAULT_CLAIM])

    def keep_reports(self, thread: int | None = None) -> None:
        """Set aside what the last launch left, for the thread that made it."""
        if not (self._counters[FAULT_CLAIM] or self._counters[PRINT_USED]):
            return
        for _, address, _ in reversed(self._scratch):  # the first seat has the earliest tiles
            record = (_WORD * (PRINT_RECORDS - FAULT_RECORD)).from_address(address)
            if record[0]:
                self._buffer[FAULT_RECORD:PRINT_RECORDS] = record[:]
        try:
            found = reports.decode(self._buffer)
        finally:
            self._clear_reports()
        thread = thread or threading.get_ident()
        earlier = self._pending.get(thread, Reports("", None))
        self._pending[thread] = Reports(earlier.text + found.text, earlier.fault or found.fault)

    def drop_fault(self) -> None:
        """After a launch that was stopped from outside. Its prints are kept."""
        self._buffer[FAULT_CLAIM] = 0
        self.keep_reports()
        self._clear_reports()

    def _clear_reports(self) -> None:
        self._buffer[: PRINT_RECORDS + int(self._buffer[PRINT_USED])] = 0
        for _, address, _ in self._scratch:
            _WORD.from_address(address).value = 0

    def collect(self) -> Reports | None:
        """What the calling thread's launches have left."""
        if self.state[State.OWNER]:
            with self:
                pass
        return self._pending.pop(threading.get_ident(), None) if self._pending else None


team = Team()

"""What all launches of the process share: the lock, the threads, their memory, and the reports.

Launches run one at a time, as those of one stream must. That is also what lets a launch on one thread skip locks.
"""

from __future__ import annotations

import ctypes
import os
import threading
import time
from typing import Any

import numpy as np

from ka.abi import reports
from ka.abi.reports import FAULT_CLAIM, FAULT_RECORD, PRINT_RECORDS, PRINT_USED, Reports
from ka_cpu.binary import RECORD_BYTES
from ka_cpu.runtime import numba_pool
from ka_cpu.runtime.allocator import HostBuffer, new_buffer
from ka_cpu.runtime.structs import SchedulerWords, WorkerWords

_POINTER, _WORD = ctypes.c_void_p, ctypes.c_int64
# Importing Numba takes a fifth of a second, so it waits for one long launch or many shorter ones.
_LONG_SECONDS, _PATIENCE_SECONDS = 1e-3, 0.03


class NativeDriver:
    """The functions of `driver`, for Python to call."""

    def __init__(self, state_address: int) -> None:
        from ka.machine.helpers import load_helper
        from ka_cpu.runtime import driver

        self.state_address = state_address
        addresses = self.addresses = load_helper(driver, *driver.EXPORTS, ka_scheduler=state_address)
        self.run_phase = ctypes.CFUNCTYPE(None, *[_POINTER] * 3, *[_WORD] * 4)(addresses["run_phase"])
        self.entry = ctypes.CFUNCTYPE(_WORD, _POINTER, _POINTER)(addresses["entry"])
        self.interruptible_entry = ctypes.CFUNCTYPE(_WORD, *[_POINTER] * 3)(addresses["interruptible_entry"])
        self.lock = ctypes.PYFUNCTYPE(_WORD, _WORD)(addresses["lock"])
        self.unlock = ctypes.PYFUNCTYPE(None, _WORD)(addresses["unlock"])


class LaunchScheduler:
    """Everything but `collect` needs the lock, which `with scheduler:` takes."""

    def __init__(self) -> None:
        self._state = (_WORD * SchedulerWords.WORDS)()
        self._buffer = np.zeros(reports.REPORT_WORDS, np.int64)
        self.reports_address = self._state[SchedulerWords.REPORTS] = self._buffer.ctypes.data
        self._counters = memoryview(self._buffer)  # type: ignore[arg-type]
        self._lock = threading.RLock()
        self._pending: dict[int, Reports] = {}  # by thread
        self._driver: NativeDriver | None = None
        self._is_shared = False  # native entries take the lock too
        self._is_fork = False
        self._waited_seconds = 0.0
        self._scratch: list[HostBuffer] = []
        self.workers: Any = []
        self.scratch_address = 0  # of the first worker
        self.reserve(1, RECORD_BYTES)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self._lock, self._is_fork = threading.RLock(), True
        self._pending.clear()
        self._clear_reports()
        self._state[SchedulerWords.LOCK] = self._state[SchedulerWords.OWNER] = 0
        self.forget_threads()

    def __enter__(self) -> None:
        self._lock.acquire()
        try:
            while self._is_shared and self.driver.lock(SchedulerWords.PYTHON) == SchedulerWords.NATIVE:
                time.sleep(2e-5)
            if owner := self._state[SchedulerWords.OWNER]:
                self.keep_reports(owner % (1 << 64))
                self._state[SchedulerWords.OWNER] = 0
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            if self._is_shared:
                self.driver.unlock(SchedulerWords.FREE)
        finally:
            self._lock.release()

    @property
    def driver(self) -> NativeDriver:
        if self._driver is None:
            self._driver = NativeDriver(ctypes.addressof(self._state))
        return self._driver

    def open_to_native_launches(self) -> int:
        """Gives the address of the native entry."""
        entry = self.driver.addresses["entry"]
        self._is_shared = True
        return entry

    def reserve(self, threads: int, nbytes: int) -> None:
        """Make sure of that many workers, each with that much scratch memory."""
        if threads > len(self.workers):
            memory = new_buffer(8 * WorkerWords.WORDS * threads)
            memory.owner[:] = 0
            workers = (_WORD * WorkerWords.WORDS * threads).from_address(memory.address)
            self._worker_memory, self.workers, self._state[SchedulerWords.WORKERS] = memory, workers, memory.address
            self._scratch += [memory._replace(nbytes=0)] * (threads - len(self._scratch))
        elif self._scratch[threads - 1].nbytes >= nbytes:  # earlier workers have at least as much
            return
        for number, worker in enumerate(self.workers[:threads]):
            if self._scratch[number].nbytes < nbytes:
                self._scratch[number] = new_buffer(nbytes)
                _WORD.from_address(self._scratch[number].address).value = 0
            worker[WorkerWords.NUMBER], worker[WorkerWords.SCRATCH] = number, self._scratch[number].address
        self.scratch_address = self._scratch[0].address

    @property
    def has_threads(self) -> bool:
        return bool(self._state[SchedulerWords.PARALLEL_FOR])

    def request_threads(self, seconds: float, waited: float = 0.0) -> bool:
        """Whether to use threads for a launch that takes one thread `seconds`. Others like it have taken `waited`."""
        if self.has_threads:
            return True
        self._waited_seconds += seconds + waited
        if seconds < _LONG_SECONDS and self._waited_seconds < _PATIENCE_SECONDS and not numba_pool.is_imported():
            return False
        pool = None if self._is_fork or numba_pool.was_forked() else numba_pool.start()
        self._state[SchedulerWords.THREAD_COUNT] = pool.get_num_threads if pool else 0
        # The workqueue layer aborts the process if the user's own code launches on it at the same time.
        if pool and pool.layer != "workqueue":
            self._state[SchedulerWords.PARALLEL_FOR] = pool.parallel_for
        else:
            self._state[SchedulerWords.PARALLEL_FOR] = self.driver.addresses["spawn"]
        return True

    def forget_threads(self) -> None:
        """Choose the source of threads anew at the next `request_threads`."""
        self._state[SchedulerWords.THREAD_COUNT] = self._state[SchedulerWords.PARALLEL_FOR] = 0

    @property
    def has_faulted(self) -> bool:
        return bool(self._counters[FAULT_CLAIM])

    def keep_reports(self, thread: int | None = None) -> None:
        """Set aside what the last launch left, for the thread that made it."""
        if not (self._counters[FAULT_CLAIM] or self._counters[PRINT_USED]):
            return
        self._counters[FAULT_CLAIM] = 0  # Ctrl-C sets it too, and leaves no record
        for _, address, _ in reversed(self._scratch):  # the first worker has the earliest tiles
            record = (_WORD * (PRINT_RECORDS - FAULT_RECORD)).from_address(address)
            if record[0]:
                self._counters[FAULT_CLAIM], self._buffer[FAULT_RECORD:PRINT_RECORDS] = 1, record[:]
        try:
            found = reports.decode(self._buffer)
        finally:
            self._clear_reports()
        thread = thread or threading.get_ident()
        earlier = self._pending.get(thread, Reports("", None))
        self._pending[thread] = Reports(earlier.text + found.text, earlier.fault or found.fault)

    def _clear_reports(self) -> None:
        self._buffer[: PRINT_RECORDS + int(self._buffer[PRINT_USED])] = 0
        for _, address, _ in self._scratch:
            _WORD.from_address(address).value = 0

    def collect(self) -> Reports | None:
        """What the calling thread's launches have left."""
        if self._state[SchedulerWords.OWNER]:
            with self:
                pass
        return self._pending.pop(threading.get_ident(), None) if self._pending else None


scheduler = LaunchScheduler()

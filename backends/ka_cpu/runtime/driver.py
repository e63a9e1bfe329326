"""The machine code that all kernels share: it deals tiles to threads, and launches without Python.

Python never runs this source; see `ka.machine.words`. `symbols.ka_scheduler` holds the `SchedulerWords`.
"""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from ka.abi.block import AXIS_WORDS, FIRST_AXIS_WORD, GROUPS, SIZE, WORKGROUP
from ka.abi.contract import DECLINED, LAUNCHED, REPORTED
from ka.abi.reports import FAULT_CLAIM, PRINT_USED
from ka.machine.system import IS_WINDOWS
from ka_cpu.runtime.structs import (
    SIGACTION_WORDS,
    KernelWords,
    PhaseWords,
    SchedulerWords,
    ScheduleWords,
    TaskWords,
    WorkerWords,
)

if TYPE_CHECKING:
    from ka.machine.words import array, atomic_word, c, c_int, call, call_int, compare_exchange, fetch_add  # noqa: I001
    from ka.machine.words import set_atomic_word, set_word, stack, symbols, word

SHARED = ("deal", "work", "finish", "nanoseconds", "catch_interrupts", "restore_interrupts")  # with `replay_driver`
EXPORTS = ("run_phase", "spawn", "entry", "interruptible_entry", "lock", "unlock", *SHARED)
_SIGINT, _INFINITE = 2, 0xFFFFFFFF
_CLOCK = getattr(time, "CLOCK_UPTIME_RAW", getattr(time, "CLOCK_MONOTONIC", 0))  # the first is the fine one of macOS
_BOX_WORDS = 2 * 64
_MANY = 1 << 31
_USUAL_CHARGE = 50_000  # nanoseconds


def _worker(number: int) -> int:
    return word(symbols.ka_scheduler, SchedulerWords.WORKERS) + 8 * WorkerWords.WORDS * number


def _run(kernel: int, block: int, box: int, worker: int, flags: int) -> None:
    reports = word(symbols.ka_scheduler, SchedulerWords.REPORTS)
    call(word(kernel, KernelWords.RUN), block, box, word(worker, WorkerWords.SCRATCH), reports, flags)


def work(workers: int, _counts: int, _steps: int, task: int) -> None:
    """One thread's share, with the signature that Numba calls."""
    kernel, phase, worker = word(task, TaskWords.KERNEL), word(task, TaskWords.PHASE), word(workers, 0)
    threads, flags = word(task, TaskWords.THREADS), word(task, TaskWords.FLAGS)
    pitch = word(task, TaskWords.BLOCK_PITCH)  # between the threads' blocks, or if it is negative the tiles'
    block = word(task, TaskWords.BLOCK) + word(worker, WorkerWords.NUMBER) * pitch
    rank, box = word(kernel, KernelWords.RANK), stack(_BOX_WORDS)
    reports = word(symbols.ka_scheduler, SchedulerWords.REPORTS)
    for distance in range(threads):
        victim = _worker((word(worker, WorkerWords.NUMBER) + distance) % threads)
        # Looking first spares the victim's cache line a write from every thread.
        while atomic_word(victim, WorkerWords.NEXT) < word(victim, WorkerWords.END):
            tile = fetch_add(victim, WorkerWords.NEXT, 1)
            if tile >= word(victim, WorkerWords.END):
                break
            if atomic_word(reports, FAULT_CLAIM):
                return
            if pitch < 0:
                block = word(task, TaskWords.BLOCK) - tile * pitch
            for from_last in range(rank):
                axis = rank - 1 - from_last
                tiles = phase + 8 * (PhaseWords.AXES + PhaseWords.AXIS_WORDS * axis)
                count = word(tiles, PhaseWords.COUNT)
                start = word(tiles, PhaseWords.FIRST) + tile % count * word(tiles, PhaseWords.PITCH)
                length = min(word(tiles, PhaseWords.LENGTH), word(tiles, PhaseWords.LIMIT) - start)
                set_word(box, 2 * axis, start)
                set_word(box, 2 * axis + 1, start + length)
                tile //= count
            _run(kernel, block, box, worker, flags)


def deal(first: int, stop: int, threads: int) -> None:
    """Each thread starts on the same tiles in every launch, which are then still in its cache."""
    for number in range(threads):
        set_word(_worker(number), WorkerWords.NEXT, first + (stop - first) * number // threads)
        set_word(_worker(number), WorkerWords.END, first + (stop - first) * (number + 1) // threads)


def run_phase(kernel: int, phase: int, block: int, first: int, stop: int, threads: int, block_pitch: int) -> None:
    if stop - first <= 1:  # all threads or one: OpenMP ends those that a smaller team leaves idle
        threads = 1
    deal(first, stop, threads)
    workers, counts, steps = array(_worker(0)), array(threads), array(8 * WorkerWords.WORDS)
    task = array(kernel, phase, block, threads, word(kernel, KernelWords.FLAGS), block_pitch)
    if threads == 1:
        work(workers, counts, steps, task)
    else:
        call(word(symbols.ka_scheduler, SchedulerWords.PARALLEL_FOR), work, workers, counts, steps, task, 0, 1, threads)


def _start(worker: int) -> None:
    call(word(worker, WorkerWords.FUNCTION), array(worker), 0, 0, word(worker, WorkerWords.TASK))


def spawn(function: int, workers: int, counts: int, steps: int, task: int) -> None:
    """Stands in for Numba's `parallel_for`, with new threads. The tiles of one that cannot start go to the others."""
    for number in range(1, word(counts, 0)):
        worker = _worker(number)
        set_word(worker, WorkerWords.TASK, task)
        set_word(worker, WorkerWords.FUNCTION, function)
        if IS_WINDOWS:
            set_word(worker, WorkerWords.THREAD, c._beginthreadex(0, 0, _start, worker, 0, 0))
        elif c_int.pthread_create(worker + 8 * WorkerWords.THREAD, 0, _start, worker):
            set_word(worker, WorkerWords.THREAD, 0)
    call(function, workers, counts, steps, task)
    for number in range(1, word(counts, 0)):
        if word(_worker(number), WorkerWords.THREAD):
            _join(word(_worker(number), WorkerWords.THREAD))


def _join(thread: int) -> None:
    if IS_WINDOWS:
        c.WaitForSingleObject(thread, _INFINITE)
        c.CloseHandle(thread)
    else:
        c.pthread_join(thread, 0)


def _thread_id() -> int:
    """As `threading.get_ident`."""
    if IS_WINDOWS:
        own: int = c_int.GetCurrentThreadId() & 0xFFFFFFFF
    else:
        own = c.pthread_self()
    return own


def catch_interrupts(saved: int, handler: int) -> None:
    """`saved` has `SIGACTION_WORDS`."""
    if IS_WINDOWS:
        set_word(saved, 0, c.PyOS_setsig(_SIGINT, handler))
    else:
        c.sigaction(_SIGINT, 0, saved)
        c.signal(_SIGINT, handler)


def restore_interrupts(saved: int) -> None:
    if IS_WINDOWS:
        c.PyOS_setsig(_SIGINT, word(saved, 0))
    else:
        c.sigaction(_SIGINT, saved, 0)


def lock(holder: int) -> int:
    """Gives who held it before."""
    return compare_exchange(symbols.ka_scheduler, SchedulerWords.LOCK, SchedulerWords.FREE, holder)


def unlock(next_holder: int) -> None:
    set_atomic_word(symbols.ka_scheduler, SchedulerWords.LOCK, next_holder)


def nanoseconds() -> int:
    moment = stack(2)
    if IS_WINDOWS:
        c.QueryPerformanceCounter(moment)
        c.QueryPerformanceFrequency(moment + 8)
        ticks, rate = word(moment, 0), word(moment, 1)
        set_word(moment, 0, ticks // rate)
        set_word(moment, 1, ticks % rate * 1_000_000_000 // rate)
    else:
        c.clock_gettime(_CLOCK, moment)
    return word(moment, 0) * 1_000_000_000 + word(moment, 1)


def _whole_range(kernel: int, block: int, box: int) -> int:
    """Fills `box`, and gives the number of items, or at least `_MANY` if there are more."""
    items = 1
    for number in range(word(kernel, KernelWords.RANK)):
        axis = block + 8 * (FIRST_AXIS_WORD + AXIS_WORDS * number)
        groups = word(axis, GROUPS)
        extent = groups * word(axis, WORKGROUP) if word(kernel, KernelWords.RUNS_PADDING) else word(axis, SIZE)
        set_word(box, 2 * number, 0)
        set_word(box, 2 * number + 1, groups if word(kernel, KernelWords.COUNTS_GROUPS) else extent)
        items = min(items, _MANY) * (min(extent, _MANY) if extent >= 0 else _MANY)
    return items


def _find_schedule(kernel: int, block: int) -> int:
    """0 if none fits."""
    thread_count = word(symbols.ka_scheduler, SchedulerWords.THREAD_COUNT)
    threads = call_int(thread_count) if thread_count else 0
    for number in range(word(kernel, KernelWords.SCHEDULE_COUNT)):
        schedule = word(word(kernel, KernelWords.SCHEDULES), number)
        fits = word(schedule, ScheduleWords.BUDGET) > 0
        fits &= not threads or threads == word(schedule, ScheduleWords.THREADS)
        for n in range(word(kernel, KernelWords.KEY_LENGTH)):
            fits &= word(block, word(word(kernel, KernelWords.KEY_WORDS), n)) == word(schedule, ScheduleWords.KEY + n)
        if fits:
            return schedule
    return 0


def _launch(kernel: int, block: int) -> int:
    """Whether it ran: a small launch does, as does a larger one for which Python has left a schedule."""
    box = stack(_BOX_WORDS)
    if _whole_range(kernel, block, box) <= word(kernel, KernelWords.INLINE_ITEMS):
        _run(kernel, block, box, _worker(0), 0)
        return 1
    schedule = _find_schedule(kernel, block)
    if not schedule:
        return 0
    phases = word(schedule, ScheduleWords.PHASE_COUNT)
    if phases and not word(symbols.ka_scheduler, SchedulerWords.PARALLEL_FOR):  # after a fork
        return 0
    began = nanoseconds()
    set_word(kernel, KernelWords.FLAGS, word(schedule, ScheduleWords.FLAGS))
    if not phases:
        _run(kernel, block, box, _worker(0), word(schedule, ScheduleWords.FLAGS))
    for number in range(phases):
        phase = word(word(schedule, ScheduleWords.PHASES), number)
        run_phase(kernel, phase, block, 0, word(phase, PhaseWords.TILES), word(schedule, ScheduleWords.THREADS), 0)
    taken = nanoseconds() - began
    charge = min(taken, _USUAL_CHARGE) if taken <= word(schedule, ScheduleWords.USUAL) else taken
    set_word(schedule, ScheduleWords.BUDGET, word(schedule, ScheduleWords.BUDGET) - charge)
    return 1


def finish(has_run: int) -> int:
    """The lock passes to Python if there are reports, so that no launch overwrites them."""
    reports = word(symbols.ka_scheduler, SchedulerWords.REPORTS)
    if word(reports, FAULT_CLAIM) | word(reports, PRINT_USED):
        set_word(symbols.ka_scheduler, SchedulerWords.OWNER, _thread_id())
        unlock(SchedulerWords.PYTHON)
        return REPORTED if has_run else DECLINED
    unlock(SchedulerWords.FREE)
    return LAUNCHED if has_run else DECLINED


def entry(kernel: int, block: int) -> int:
    """An `Executable.native_entry`."""
    return finish(_launch(kernel, block)) if lock(SchedulerWords.NATIVE) == SchedulerWords.FREE else DECLINED


def interruptible_entry(kernel: int, block: int, handler: int) -> int:
    """As `entry`, with `handler` for Ctrl-C while it holds the lock."""
    if lock(SchedulerWords.NATIVE) != SchedulerWords.FREE:
        return DECLINED
    saved = stack(SIGACTION_WORDS)
    catch_interrupts(saved, handler)
    has_run = _launch(kernel, block)
    restore_interrupts(saved)
    return finish(has_run)

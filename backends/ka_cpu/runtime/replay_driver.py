"""The machine code of a replay. Python never runs this source; see `ka.machine.words`.

Note [A team of threads]
A replay enters the pool once, at its first launch that is worth threads. The first thread to arrive leads: it goes
through the rows, and opens a round for each phase of tiles. The others spin until one opens. The leader waits only
for those that joined the round, so a thread that is late, or never starts, holds nothing up.

Note [Trials]
Whether launches of a few microseconds gain from threads depends on the machine, and on where their neighbours left
the data. So they go together: on threads in mode 0, and on one in mode 1. Whole replays are timed in both modes, and
the slower is tried again ever more rarely.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ka.abi.packed import SOURCE, TARGET
from ka.abi.reports import FAULT_CLAIM, PRINT_USED
from ka.machine.system import IS_WINDOWS
from ka_cpu.runtime.structs import (
    SIGACTION_WORDS,
    KernelWords,
    PatchWords,
    PhaseWords,
    PlanWords,
    ReplayWords,
    RowWords,
    SchedulerWords,
    TaskWords,
    WorkerWords,
)

if TYPE_CHECKING:
    from ka.machine.words import array, atomic_word, c, call, call_int, fetch_add, pause  # noqa: I001
    from ka.machine.words import set_atomic_word, set_word, stack, symbols, word

EXPORTS = ("replay", "replay_with_lock", "move_bytes")
# These are nanoseconds of one thread's work.
SHARED_TIME, _SURELY_SHARED_TIME = 3_000, 20_000  # a launch is worth a round, in each mode
TEAM_TIME = 10_000  # all such launches are worth entering the pool
_DOUBTED_TIME = 10_000  # after a round this brief, one thread might do as well, and is tried now and then
_COPYING_TIME = 200_000  # a launch is worth copies that Python makes for each thread
_STALL_TIME, _SHORT_TIME, _PAUSE_TIME = 1_500_000, 5_000_000, 200_000_000  # as in `congestion`
_TRIAL_TIME = 500_000
_SPINS, _YIELDS, _NAP_MICROSECONDS = 1000, 3000, 50
# A team's words start with its task. `_ROUND` is odd while a round is open.
_ROUND = TaskWords.WORDS
_TABLE, _VALUES, _NEXT_ROW, _ARRIVED, _ENDED_AT, _TEAM_WORDS = range(8, 14)
_DISMISSED = -2


def move_bytes(block: int, box: int, _scratch: int, _reports: int, _flags: int) -> None:
    """A copy or a clear, with a kernel's signature."""
    start, count = word(box, 0), word(box, 1) - word(box, 0)
    if word(block, SOURCE):
        c.memmove(word(block, TARGET) + start, word(block, SOURCE) + start, count)
    else:
        c.memset(word(block, TARGET) + start, 0, count)


def _worker(number: int) -> int:
    return word(symbols.ka_scheduler, SchedulerWords.WORKERS) + 8 * WorkerWords.WORDS * number


def _relax(waits: int) -> int:
    """Gives the new count of waits."""
    if waits < _SPINS:
        pause()
    elif IS_WINDOWS:  # whose shortest sleep may last 15 ms
        c.SwitchToThread()
    elif waits < _YIELDS:
        c.sched_yield()
    else:
        c.usleep(_NAP_MICROSECONDS)
    return waits + 1


def _patch(row: int, values: int) -> int:
    """Whether the row's plan holds for these values."""
    block = word(row, RowWords.BLOCK)
    for n in range(word(row, RowWords.PATCH_COUNT)):
        patch = word(row, RowWords.PATCHES) + 8 * PatchWords.WORDS * n
        new = word(patch, PatchWords.BASE) + word(values, word(patch, PatchWords.VALUE))
        if new != word(block, word(patch, PatchWords.WORD)):  # a block that is left alone stays in every cache
            if word(patch, PatchWords.IS_FIXED):
                return False
            set_word(block, word(patch, PatchWords.WORD), new)
    return True


def _run_alone(row: int, worker: int) -> None:
    plan, reports = word(row, RowWords.PLAN), word(symbols.ka_scheduler, SchedulerWords.REPORTS)
    run, block = word(word(row, RowWords.KERNEL), KernelWords.RUN), word(row, RowWords.BLOCK)
    began = c.nanoseconds() if word(plan, PlanWords.PHASE_COUNT) else 0
    call(run, block, plan + 8 * PlanWords.BOX, word(worker, WorkerWords.SCRATCH), reports, word(plan, PlanWords.FLAGS))
    if began:
        taken = c.nanoseconds() - began  # which an interrupt may have stretched
        set_word(plan, PlanWords.ALONE, min(taken, 2 * word(plan, PlanWords.ALONE) + taken // 16))


def _run_in_rounds(row: int, team: int, workers: int) -> None:
    plan, threads, began = word(row, RowWords.PLAN), word(team, TaskWords.THREADS), c.nanoseconds()
    for number in range(word(plan, PlanWords.PHASE_COUNT)):
        phase = word(word(plan, PlanWords.PHASES), number)
        c.deal(0, word(phase, PhaseWords.TILES), threads)
        set_word(team, TaskWords.KERNEL, word(row, RowWords.KERNEL))
        set_word(team, TaskWords.PHASE, phase)
        set_word(team, TaskWords.BLOCK, word(row, RowWords.BLOCK))
        set_word(team, TaskWords.FLAGS, word(plan, PlanWords.TILED_FLAGS))
        set_word(team, TaskWords.BLOCK_PITCH, word(row, RowWords.BLOCK_PITCH))
        fetch_add(team, _ROUND, 1)
        c.work(workers, 0, 0, team)
        fetch_add(team, _ROUND, 1)
        waits = 0
        for other in range(threads):
            while atomic_word(_worker(other), WorkerWords.IS_BUSY):
                waits = _relax(waits)
    taken = c.nanoseconds() - began
    alone = min(word(plan, PlanWords.ALONE), taken * threads)
    set_word(plan, PlanWords.ALONE, alone - alone // 256 if taken < _DOUBTED_TIME else max(alone, taken // 2))


def _follow(team: int, workers: int) -> None:
    worker, last, waits = word(workers, 0), 0, 0
    while last != _DISMISSED:
        current = atomic_word(team, _ROUND)
        if current == last:
            waits = _relax(waits)
        else:
            last, waits = current, 0
            if current & 1:
                fetch_add(worker, WorkerWords.IS_BUSY, 1)  # the leader sees this, or this thread sees the round closed
                if atomic_word(team, _ROUND) == current:
                    c.work(workers, 0, 0, team)
                set_atomic_word(worker, WorkerWords.IS_BUSY, 0)


def _join(workers: int, _counts: int, _steps: int, team: int) -> None:
    """With the signature that Numba calls."""
    if fetch_add(team, _ARRIVED, 1):
        _follow(team, workers)
    else:
        done = _run_rows(word(team, _TABLE), word(team, _VALUES), word(team, _NEXT_ROW), team, workers)
        set_atomic_word(team, _ROUND, _DISMISSED)
        set_word(team, _NEXT_ROW, done)
        set_word(team, _ENDED_AT, c.nanoseconds())


def _run_with_team(table: int, values: int, first: int) -> int:
    team, threads = (stack(_TEAM_WORDS + 8) + 63) & -64, word(table, ReplayWords.THREADS)
    c.memset(team, 0, 8 * _TEAM_WORDS)
    set_word(team, TaskWords.THREADS, threads)
    set_word(team, _TABLE, table)
    set_word(team, _VALUES, values)
    set_word(team, _NEXT_ROW, first)
    for number in range(threads):  # a fork may have caught one set
        set_word(_worker(number), WorkerWords.IS_BUSY, 0)
    workers, counts, steps, began = array(_worker(0)), array(threads), array(8 * WorkerWords.WORDS), c.nanoseconds()
    call(word(symbols.ka_scheduler, SchedulerWords.PARALLEL_FOR), _join, workers, counts, steps, team, 0, 1, threads)
    now, ended = c.nanoseconds(), word(team, _ENDED_AT)
    has_stalled = now - ended > _STALL_TIME and ended - began < _SHORT_TIME
    set_word(table, ReplayWords.STALLS, word(table, ReplayWords.STALLS) + 1 if has_stalled else 0)
    if word(table, ReplayWords.STALLS) >= 2:
        set_word(table, ReplayWords.ALONE_UNTIL, now + _PAUSE_TIME)
    return word(team, _NEXT_ROW)


def _is_worth_a_round(table: int, plan: int) -> int:
    copying = word(plan, PlanWords.COPYING_TIME)
    least = _SURELY_SHARED_TIME + 4 * copying if word(table, ReplayWords.MODE) else SHARED_TIME + copying
    return word(plan, PlanWords.PHASE_COUNT) and copying != PlanWords.BY_PYTHON and word(plan, PlanWords.ALONE) > least


def _run_copy_rows(row: int, first: int, team: int, workers: int) -> None:
    for number in range(first, first + word(row, RowWords.COPIED_ARRAYS)):
        other = word(row, RowWords.COPY_ROWS) + 8 * RowWords.WORDS * number
        _patch(other, word(team, _VALUES))
        if _is_worth_a_round(word(team, _TABLE), word(other, RowWords.PLAN)):
            _run_in_rounds(other, team, workers)
        else:
            _run_alone(other, word(workers, 0))


def _is_worth_a_team(table: int, first: int) -> int:
    total = 0
    for number in range(first, word(table, ReplayWords.COUNT)):
        plan = word(word(table, ReplayWords.ROWS), RowWords.WORDS * number + RowWords.PLAN)
        if _is_worth_a_round(table, plan):
            total += word(plan, PlanWords.ALONE)
            if total > _SHORT_TIME:
                break
    set_word(table, ReplayWords.TILED_TIME, total)
    is_allowed = total > _SHORT_TIME or c.nanoseconds() >= word(table, ReplayWords.ALONE_UNTIL)
    return total > TEAM_TIME and is_allowed and word(symbols.ka_scheduler, SchedulerWords.PARALLEL_FOR)


def _run_rows(table: int, values: int, first: int, team: int, workers: int) -> int:
    """Gives the first row that is not done."""
    reports, may_gather = word(symbols.ka_scheduler, SchedulerWords.REPORTS), not team
    for number in range(first, word(table, ReplayWords.COUNT)):
        row = word(table, ReplayWords.ROWS) + 8 * RowWords.WORDS * number
        plan = word(row, RowWords.PLAN)
        if atomic_word(reports, FAULT_CLAIM) | word(reports, PRINT_USED) or not _patch(row, values):
            return number
        alone = word(plan, PlanWords.ALONE)
        if word(plan, PlanWords.COPYING_TIME) == PlanWords.BY_PYTHON and alone > _COPYING_TIME:
            if alone < _SHORT_TIME:  # so that it is timed again some day
                set_word(plan, PlanWords.ALONE, alone - alone // 64)
            return number
        if may_gather and _is_worth_a_round(table, plan):
            if _is_worth_a_team(table, number):
                return _run_with_team(table, values, number)
            may_gather = False
        if team and _is_worth_a_round(table, plan):
            _run_copy_rows(row, 0, team, workers)
            if atomic_word(reports, FAULT_CLAIM):  # Ctrl-C may have left the copies part filled
                return number + 1
            _run_in_rounds(row, team, workers)
            _run_copy_rows(row, word(row, RowWords.COPIED_ARRAYS), team, workers)
        else:
            _run_alone(row, word(workers, 0))
    return word(table, ReplayWords.COUNT)


def _end_trial(table: int) -> None:
    times, mode = table + 8 * ReplayWords.MODE_TIMES, word(table, ReplayWords.MODE)
    taken, earlier = word(table, ReplayWords.TRIAL_TIME) // word(table, ReplayWords.TRIAL_RUNS), word(times, mode)
    set_word(times, mode, min(taken, earlier + earlier // 8) if earlier else taken)
    trials, faster = word(table, ReplayWords.TRIALS) + 1, word(times, 1) < word(times, 0)
    is_due = trials >= 8 and not trials & (trials - 1)
    set_word(table, ReplayWords.MODE, trials == 2 if trials < 3 else faster ^ is_due)  # the first trial was cold
    set_word(table, ReplayWords.TRIALS, trials)
    set_word(table, ReplayWords.TRIAL_RUNS, 0)
    set_word(table, ReplayWords.TRIAL_TIME, 0)


def replay_with_lock(table: int, values: int, first: int, handler: int) -> int:
    """Gives the first row that is not done, or `THREADS_CHANGED`. Any `handler` is for Ctrl-C meanwhile."""
    thread_count, saved = word(symbols.ka_scheduler, SchedulerWords.THREAD_COUNT), stack(SIGACTION_WORDS)
    if thread_count and call_int(thread_count) != word(table, ReplayWords.THREADS):
        return ReplayWords.THREADS_CHANGED
    if handler:
        c.catch_interrupts(saved, handler)
    if not first and word(table, ReplayWords.TRIAL_TIME) > _TRIAL_TIME and word(table, ReplayWords.TRIAL_RUNS):
        _end_trial(table)
    began = c.nanoseconds()
    done = _run_rows(table, values, first, 0, array(_worker(0)))
    set_word(table, ReplayWords.TRIAL_RUNS, word(table, ReplayWords.TRIAL_RUNS) + (not first))
    set_word(table, ReplayWords.TRIAL_TIME, word(table, ReplayWords.TRIAL_TIME) + c.nanoseconds() - began)
    if handler:
        c.restore_interrupts(saved)
    return done


def replay(table: int, values: int, first: int, handler: int) -> int:
    if c.lock_scheduler(SchedulerWords.NATIVE) != SchedulerWords.FREE:
        return ReplayWords.BUSY
    done = replay_with_lock(table, values, first, handler)
    c.finish(True)
    return done

"""The machine code that all kernels share: it deals tiles to threads, and launches without Python."""

from __future__ import annotations

from collections.abc import Callable

from ka.abi.contract import DECLINED, LAUNCHED, REPORTED
from ka.abi.reports import FAULT_CLAIM, PRINT_USED
from ka.ir import I32, I64, Type
from ka_cpu.llvm.writer import POINTER, Module, Reg, Writer, constant
from ka_cpu.program import AXIS_WORDS, GROUPS, SIZE, WORKGROUP
from ka_cpu.runtime.words import LoadedKernel, Phase, Plan, Seat, State

EXPORTS = ("run_phase", "spawn", "entry", "lock", "unlock")
_BOX_BYTES = 16 * 64
_STATUS = constant(0, I32)
_ZERO, _ONE, _NULL = constant(0), constant(1), Reg("null", POINTER)


def text() -> str:
    module = Module()
    functions: dict[Callable[..., Reg | None], list[Type]] = {
        _work: [POINTER] * 4,
        _run_phase: [POINTER] * 3 + [I64] * 3,
        _start: [POINTER],
        _spawn: [POINTER] * 5 + [I64, I64, I32],
        _entry: [POINTER] * 2,
        _lock: [POINTER],
        _unlock: [POINTER],
    }
    for function, types in functions.items():
        writer, name = Writer(module, types), function.__name__[1:]
        writer.finish(name, function(writer, *writer.parameters), "" if name in EXPORTS else "internal")
    return module.text()


def _get(w: Writer, structure: Reg, word: int | Reg) -> Reg:
    return w.load(w.offset(structure, word), I64)


def _follow(w: Writer, structure: Reg, word: int) -> Reg:
    return w.load(w.offset(structure, word), POINTER)


def _set(w: Writer, structure: Reg, word: int | Reg, value: Reg) -> None:
    w.store(value, w.offset(structure, word))


def _array(w: Writer, *values: Reg) -> Reg:
    array = w.alloca(8 * len(values))
    for word, value in enumerate(values):
        _set(w, array, word, value)
    return array


def _seat(w: Writer, state: Reg, number: Reg) -> Reg:
    return w.offset(_follow(w, state, State.SEATS), w.mul(number, Seat.WORDS))


def _run(w: Writer, routine: Reg, block: Reg, box: Reg, seat: Reg, flags: Reg) -> None:
    reports = _follow(w, _follow(w, routine, LoadedKernel.STATE), State.REPORTS)
    w.call(_follow(w, routine, LoadedKernel.RUN), [block, box, _follow(w, seat, Seat.SCRATCH), reports, flags], _STATUS)


def _work(w: Writer, seats: Reg, _counts: Reg, _steps: Reg, job: Reg) -> None:
    """One thread's share, with the signature that Numba calls."""
    routine, phase, common, threads = _follow(w, job, 0), _follow(w, job, 1), _follow(w, job, 2), _get(w, job, 3)
    state, rank, seat = (
        _follow(w, routine, LoadedKernel.STATE),
        _get(w, routine, LoadedKernel.RANK),
        _follow(w, seats, 0),
    )
    own = _follow(w, seat, Seat.BLOCK)
    block, box = w.select(w.compare("eq", own, _NULL), common, own), w.alloca(_BOX_BYTES)
    faulted = w.offset(_follow(w, state, State.REPORTS), FAULT_CLAIM)

    def place(from_last: Reg, tile: Reg) -> list[Reg]:
        axis = w.sub(w.add(rank, -1), from_last)
        words = w.offset(phase, w.add(w.mul(axis, Phase.AXIS_WORDS), Phase.AXES))
        count = _get(w, words, Phase.COUNT)
        start = w.add(_get(w, words, Phase.FIRST), w.mul(w.binary("urem", tile, count), _get(w, words, Phase.PITCH)))
        length = w.intrinsic("smin", _get(w, words, Phase.LENGTH), w.sub(_get(w, words, Phase.LIMIT), start))
        _set(w, box, w.mul(axis, 2), start)
        _set(w, box, w.add(w.mul(axis, 2), 1), w.add(start, length))
        return [w.binary("udiv", tile, count)]

    def run_tile(tile: Reg) -> None:
        w.leave_if(w.compare("ne", w.effect(I64, 1, f"load atomic i64, {faulted} monotonic, align 8"), 0), None)
        w.count(_ZERO, rank, place, initial=[tile])
        _run(w, routine, block, box, seat, _get(w, routine, LoadedKernel.FLAGS))

    def drain(distance: Reg) -> None:
        victim = _seat(w, state, w.binary("urem", w.add(_get(w, seat, Seat.NUMBER), distance), threads))

        def take() -> list[Reg]:
            tile = w.effect(I64, 1, f"atomicrmw add {w.offset(victim, Seat.NEXT)}, i64 1 monotonic")
            is_left = w.compare("slt", tile, _get(w, victim, Seat.END))
            w.branch(is_left, lambda: run_tile(tile))
            return [is_left]

        w.loop([], take)

    w.count(_ZERO, threads, drain)


def _run_phase(w: Writer, routine: Reg, phase: Reg, block: Reg, first: Reg, stop: Reg, threads: Reg) -> None:
    """Each thread starts on the same tiles in every launch, which are then still in its cache."""
    state = _follow(w, routine, LoadedKernel.STATE)
    # All threads or one: OpenMP ends those that a smaller team leaves idle.
    threads = w.select(w.compare("sgt", w.sub(stop, first), 1), threads, 1)

    def deal(number: Reg) -> None:
        for word, share in ((Seat.NEXT, number), (Seat.END, w.add(number, 1))):
            edge = w.add(first, w.binary("udiv", w.mul(w.sub(stop, first), share), threads))
            _set(w, _seat(w, state, number), word, edge)

    w.count(_ZERO, threads, deal)
    job = _array(w, routine, phase, block, threads)
    args = [_array(w, _seat(w, state, _ZERO)), _array(w, threads), _array(w, constant(8 * Seat.WORDS)), job]
    shape = [_ZERO, _ONE, w.convert("trunc", threads, I32)]
    w.branch(
        w.compare("eq", threads, 1),
        lambda: w.call("work", args),
        lambda: w.call(_follow(w, state, State.PARALLEL_FOR), [Reg("@work", POINTER), *args, *shape]),
    )


def _start(w: Writer, seat: Reg) -> Reg:
    w.call("work", [_array(w, seat), _NULL, _NULL, _follow(w, seat, Seat.JOB)])
    return _NULL


def _spawn(w: Writer, _function: Reg, seats: Reg, counts: Reg, steps: Reg, job: Reg, *_: Reg) -> None:
    """Stands in for Numba's `parallel_for`, with new threads. The tiles of one that cannot start go to the others."""
    state, threads = _follow(w, _follow(w, job, 0), LoadedKernel.STATE), _get(w, counts, 0)

    def create(number: Reg) -> None:
        seat = _seat(w, state, number)
        _set(w, seat, Seat.JOB, job)
        args = [w.offset(seat, Seat.THREAD), _NULL, Reg("@start", POINTER), seat]
        failed = w.compare("ne", w.call(_follow(w, state, State.THREAD_CREATE), args, _STATUS), 0)
        w.branch(failed, lambda: _set(w, seat, Seat.THREAD, _ZERO))

    def join(number: Reg) -> None:
        thread, wait = _get(w, _seat(w, state, number), Seat.THREAD), _follow(w, state, State.THREAD_JOIN)
        w.branch(w.compare("ne", thread, 0), lambda: w.call(wait, [thread, _NULL]))

    w.count(_ONE, threads, create)
    w.call("work", [seats, counts, steps, job])
    w.count(_ONE, threads, join)


def _take_lock(w: Writer, state: Reg, holder: int) -> Reg:
    """Gives who held it before."""
    pair = w.effect(I64, 1, f"cmpxchg {w.offset(state, State.LOCK)}, i64 {State.FREE}, i64 {holder} acquire acquire")
    return w.effect(I64, 1, f"extractvalue {{i64, i1}} {pair.text}, 0")


def _lock(w: Writer, state: Reg) -> Reg:
    return _take_lock(w, state, State.PYTHON)


def _unlock(w: Writer, state: Reg, holder: int = State.FREE) -> None:
    w.line(f"store atomic i64 {holder}, {w.offset(state, State.LOCK)} release, align 8")


def _nanoseconds(w: Writer, state: Reg) -> Reg:
    moment = w.alloca(16)
    w.call(_follow(w, state, State.CLOCK), [w.convert("trunc", _get(w, state, State.CLOCK_ID), I32), moment])
    return w.add(w.mul(_get(w, moment, 0), 10**9), _get(w, moment, 1))


def _whole_range(w: Writer, routine: Reg, block: Reg, box: Reg) -> Reg:
    """Fills `box`, and gives the number of items, or at least 2**31 if there are more."""
    counts_groups, runs_padding = (
        w.compare("ne", _get(w, routine, word), 0) for word in (LoadedKernel.COUNTS_GROUPS, LoadedKernel.RUNS_PADDING)
    )

    def measure(axis: Reg, items: Reg) -> list[Reg]:
        words, many = w.offset(block, w.mul(axis, AXIS_WORDS)), constant(1 << 31)
        size, workgroup, groups = (_get(w, words, word) for word in (SIZE, WORKGROUP, GROUPS))
        extent = w.select(runs_padding, w.mul(groups, workgroup), size)
        _set(w, box, w.mul(axis, 2), _ZERO)
        _set(w, box, w.add(w.mul(axis, 2), 1), w.select(counts_groups, groups, extent))
        return [w.mul(w.intrinsic("umin", items, many), w.intrinsic("umin", extent, many))]

    return w.count(_ZERO, _get(w, routine, LoadedKernel.RANK), measure, initial=[_ONE])[0]


def _find_plan(w: Writer, routine: Reg, block: Reg) -> Reg:
    """Null if none fits."""

    def consider(number: Reg, found: Reg) -> list[Reg]:
        plan = w.load(w.offset(_follow(w, routine, LoadedKernel.PLANS), number), POINTER)

        def compare(n: Reg, fits: Reg) -> list[Reg]:
            given = _get(w, block, _get(w, _follow(w, routine, LoadedKernel.KEY_WORDS), n))
            return [w.both(fits, w.compare("eq", given, _get(w, plan, w.add(n, Plan.KEY))))]

        is_live = w.compare("sgt", _get(w, plan, Plan.BUDGET), 0)
        (fits,) = w.count(_ZERO, _get(w, routine, LoadedKernel.KEY_LENGTH), compare, initial=[is_live])
        return [w.select(fits, plan, found)]

    return w.count(_ZERO, _get(w, routine, LoadedKernel.PLAN_COUNT), consider, initial=[_NULL])[0]


def _repeat(w: Writer, routine: Reg, block: Reg, box: Reg) -> None:
    state, plan = _follow(w, routine, LoadedKernel.STATE), _find_plan(w, routine, block)

    def decline_if(condition: Reg) -> None:
        w.leave_if(condition, constant(DECLINED, I32), lambda: _unlock(w, state))

    decline_if(w.compare("eq", plan, _NULL))
    threads, flags, phases = (_get(w, plan, word) for word in (Plan.THREADS, Plan.FLAGS, Plan.PHASE_COUNT))
    counter = _follow(w, state, State.THREAD_COUNT)
    w.branch(
        w.compare("ne", counter, _NULL),
        lambda: decline_if(w.compare("ne", w.convert("sext", w.call(counter, [], _STATUS), I64), threads)),
    )
    is_inline = w.compare("eq", phases, 0)
    decline_if(w.both(w.invert(is_inline), w.compare("eq", _get(w, state, State.PARALLEL_FOR), 0)))  # after a fork

    def run_one(number: Reg) -> None:
        phase = w.load(w.offset(_follow(w, plan, Plan.PHASES), number), POINTER)
        w.call("run_phase", [routine, phase, block, _ZERO, _get(w, phase, Phase.TILES), threads])

    began = _nanoseconds(w, state)
    _set(w, routine, LoadedKernel.FLAGS, flags)
    w.branch(
        is_inline,
        lambda: _run(w, routine, block, box, _seat(w, state, _ZERO), flags),
        lambda: w.count(_ZERO, phases, run_one),
    )
    _set(w, plan, Plan.BUDGET, w.sub(_get(w, plan, Plan.BUDGET), w.sub(_nanoseconds(w, state), began)))


def _entry(w: Writer, routine: Reg, block: Reg) -> Reg:
    """Runs a small launch, or a larger one for which Python has left a plan."""
    state, box = _follow(w, routine, LoadedKernel.STATE), w.alloca(_BOX_BYTES)
    w.leave_if(w.compare("ne", _take_lock(w, state, State.NATIVE), State.FREE), constant(DECLINED, I32))
    w.branch(
        w.compare("sle", _whole_range(w, routine, block, box), _get(w, routine, LoadedKernel.INLINE_ITEMS)),
        lambda: _run(w, routine, block, box, _seat(w, state, _ZERO), _ZERO),
        lambda: _repeat(w, routine, block, box),
    )
    reports = _follow(w, state, State.REPORTS)

    def hand_over() -> None:
        _set(w, state, State.OWNER, w.call(_follow(w, state, State.THREAD_SELF), [], _ZERO))
        _unlock(w, state, State.PYTHON)

    left = w.binary("or", _get(w, reports, FAULT_CLAIM), _get(w, reports, PRINT_USED))
    w.leave_if(w.compare("ne", left, 0), constant(REPORTED, I32), hand_over)
    _unlock(w, state)
    return constant(LAUNCHED, I32)

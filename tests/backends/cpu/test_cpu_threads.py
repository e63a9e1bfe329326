"""Launches that are large enough for threads."""

import itertools
import math
import os
import threading

import numpy as np
import pytest
from cpu_support import run_script

import ka
from ka.machine.system import HAS_OWN_LINKER
from ka_cpu.binary import ArrayArgument, AtomicArray, Traits
from ka_cpu.runtime import numba_pool, tiling
from ka_cpu.runtime.congestion import Congestion

pytestmark = pytest.mark.timeout(120)
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
links = pytest.mark.skipif(not HAS_OWN_LINKER, reason="LLVM loads the code here")


@pytest.fixture(autouse=True)
def many_threads(monkeypatch):
    """More than there are cores, on threads of ka's own: Numba's pool has a fixed size."""
    from ka_cpu.runtime.scheduler import scheduler

    monkeypatch.setattr(numba_pool, "thread_count", lambda: 5)
    monkeypatch.setattr(numba_pool, "was_forked", lambda: True)
    monkeypatch.setattr("ka_cpu.runtime.congestion._PAUSE_SECONDS", 0)
    monkeypatch.setattr("ka_cpu.runtime.executable._congestion", Congestion())
    monkeypatch.setattr("ka_cpu.runtime.scheduler._LONG_SECONDS", 0)
    monkeypatch.setattr("ka_cpu.runtime.executable._COPYING_SECONDS", 0)
    scheduler.forget_threads()
    yield
    scheduler.forget_threads()


@ka.kernel
def accumulate(near, rows, bins, lowest, sparse, x):
    j, i = ka.global_id()
    for dj, di in ((0, 0), (2, 1), (1, 3)):
        ka.atomic_add(near, (j + dj, i + di), x[j, i])
    ka.atomic_add(rows, j, x[j, i])
    ka.atomic_add(bins, x[j, i], 1)
    ka.atomic_min(lowest, 0, x[j, i] + i + 3)
    ka.atomic_add(sparse, x[j, i] * 1000, 1.0)


@pytest.mark.parametrize("shape", [(300, 700), (2, 100_001)])
def test_no_update_is_lost(shape):
    x = np.random.default_rng(0).integers(0, 9, shape)
    near, rows, bins = np.zeros(np.add(shape, (2, 3)), int), np.zeros(shape[0], int), np.ones(18, int)[::-2]
    lowest, sparse = np.array([99]), np.zeros(1 << 22)
    accumulate(near, rows, bins, lowest, sparse, x, ndrange=shape, backend="cpu")
    counts = np.bincount(x.ravel())
    want = sum(np.pad(x, [(dj, 2 - dj), (di, 3 - di)]) for dj, di in ((0, 0), (2, 1), (1, 3)))
    np.testing.assert_array_equal(near, want)
    np.testing.assert_array_equal(rows, x.sum(1))
    np.testing.assert_array_equal(bins, counts + 1)
    np.testing.assert_array_equal(sparse[:9000:1000], counts)
    assert lowest[0] == (x + np.arange(shape[1])).min() + 3


def test_a_launch_thought_long_stops_using_copies_once_it_proves_short(monkeypatch):
    from ka_cpu.runtime.copies import Copies

    @ka.kernel
    def count(bins, x):
        ka.atomic_add(bins, x[ka.global_id()], 1)

    merged, merge = [], Copies.merge
    monkeypatch.setattr(Copies, "merge", lambda self: merged.append(merge(self)))
    monkeypatch.setattr("ka_cpu.runtime.executable.CYCLES_PER_SECOND", 1)  # so that the first estimate is days
    monkeypatch.setattr("ka_cpu.runtime.executable._COPYING_SECONDS", 1000)
    x, bins = np.arange(90_000) % 9, np.zeros(9, int)
    for _ in range(3):
        count(bins, x, ndrange=x.size, backend="cpu")
    assert len(merged) == 1
    np.testing.assert_array_equal(bins, 30_000)


@ka.kernel
def extremes(total, highest, keys, x):
    i = ka.global_id()
    ka.atomic_add(total, keys[i], x[i])
    ka.atomic_max(highest, keys[i], np.int32(x[i]))


def test_large_copies_are_cleared_and_merged_in_every_launch():
    rng = np.random.default_rng(0)
    keys, x = rng.integers(0, 70_000, 400_000), rng.integers(-99, 0, 400_000).astype(float)
    total, highest, want = np.ones(70_000), np.full(70_000, -200, np.int32), np.full(70_000, -200.0)
    for _ in range(2):
        extremes(total, highest, keys, x, ndrange=len(x), backend="cpu")
    np.maximum.at(want, keys, x)
    np.testing.assert_array_equal(total, 1 + 2 * np.bincount(keys, x, 70_000))
    np.testing.assert_array_equal(highest, want)


def boxes(phase):
    axes = [phase[n : n + 5] for n in range(1, len(phase), 5)]
    starts = [[first + n * pitch for n in range(count)] for first, pitch, _, count, _ in axes]
    for corner in itertools.product(*starts):
        yield [(start, min(start + axis[2], axis[4])) for start, axis in zip(corner, axes)]


def test_tiles_cover_the_range_once_and_those_of_a_phase_are_out_of_reach():
    rng = np.random.default_rng(0)
    for _ in range(60):
        extents = rng.integers(1, 40, rng.integers(1, 4)).tolist()
        reach = {axis: int(rng.integers(0, 6)) for axis in range(len(extents))}
        update = AtomicArray(ArrayArgument(0, 0, "float64", False), 0, None, reach, 1.0)
        traits = Traits(len(extents), False, False, len(extents) - 1, (8, 4), 1e6, True, (), 0, (update,), ())
        covered = np.zeros(extents, int)
        for phase in tiling.cut(traits, extents, [1] * len(extents), 3, [tiling.Footprint(1, 8)]).phases:
            touched = np.zeros(np.add(extents, 6), int)
            for box in boxes(phase):
                covered[tuple(slice(*span) for span in box)] += 1
                touched[tuple(slice(start, stop + reach[axis]) for axis, (start, stop) in enumerate(box))] += 1
            assert touched.max() == 1
        assert (covered == 1).all()


@ka.kernel
def under_lock(lock, total, x):
    i = ka.global_id()
    while ka.atomic_cas(lock, 0, 0, 1) != 0:
        pass
    total[0] = total[0] + x[i]  # `+=` would need no lock
    ka.atomic_exchange(lock, 0, 0)


def test_a_spin_lock_makes_progress_even_if_its_holder_faults():
    lock, total = np.zeros(1, np.int32), np.zeros(1)
    under_lock(lock, total, np.ones(20_000), ndrange=20_000, backend="cpu")
    assert total[0] == 20_000
    with pytest.raises(ka.KernelIndexError):
        under_lock(lock, total, np.ones(15_000), ndrange=20_000, backend="cpu")


@ka.kernel
def count_into(counter, x):
    ka.atomic_add(counter, 0, x[ka.global_id()])


def test_launches_from_many_threads_keep_their_updates_and_their_faults():
    counter, x, faults = np.zeros(1, int), np.ones(200_000, int), [0] * 4

    def launch_often(number):
        for trip in range(300):
            count_into(counter, x, ndrange=len(x) if trip % 100 == 99 else 10, backend="cpu")
            try:
                count_into(np.zeros(1, int), x[: 10 - number % 2], ndrange=10, backend="cpu")
            except ka.KernelIndexError:
                faults[number] += 1

    threads = [threading.Thread(target=launch_often, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (counter[0], faults) == (4 * (3 * len(x) + 297 * 10), [0, 300, 0, 300])


@ka.kernel
def last_item(out):
    i = ka.global_id()
    if i == ka.global_size() - 1:
        out[0] = i


def test_more_items_than_32_bits_count():
    out = np.zeros(1, int)
    last_item(out, ndrange=2**32 + 3, backend="cpu")
    assert out[0] == 2**32 + 2


@ka.kernel
def halve(out, x):
    i = ka.global_id()
    out[i] = x[i] / 2


@pytest.mark.parametrize("skipped", [0, 1])
def test_streaming_stores_at_any_alignment(monkeypatch, skipped):
    monkeypatch.setattr("ka_cpu.runtime.executable._STREAM_BYTES", 0)
    x, out = np.arange(300_001.0), np.zeros(300_002)[skipped:][:300_001]
    halve(out, x, ndrange=len(x), backend="cpu")
    np.testing.assert_array_equal(out, x / 2)


@ka.kernel
def uneven(out):
    i = ka.global_id()
    total = 0.0
    for k in range(i):
        total += math.sqrt(k)
    out[i] = total


def test_work_of_unknown_length_is_done_once_whether_it_proves_short_or_long():
    for n in (5, 3000, 3000, 40):
        out = np.zeros(n)
        uneven(out, ndrange=n, backend="cpu")
        np.testing.assert_allclose(out[1:], np.sqrt(np.arange(n - 1)).cumsum())


def test_two_stalls_in_a_row_pause_threads_for_short_launches_alone(monkeypatch):
    monkeypatch.setattr("ka_cpu.runtime.congestion._PAUSE_SECONDS", 0.2)
    congestion = Congestion()
    for taken in (8e-3, 1e-4, 8e-3):
        congestion.note(10.0, 1e-4, taken)
    assert congestion.allows_threads(10.0, 1e-4)
    congestion.note(10.0, 1e-4, 8e-3)
    assert not congestion.allows_threads(10.1, 1e-4)
    assert congestion.allows_threads(10.1, 0.01) and congestion.allows_threads(10.3, 1e-4)
    assert congestion.note(10.3, 1e-4, 2.0) == 2.0  # the work has grown


DOUBLE = """
    @ka.kernel
    def double(x):
        x[ka.global_id()] *= 2

    def works(n=1 << 24):
        x = np.ones(n, np.float32)
        double(x, ndrange=n)
        return x.min() == x.max() == 2

    def works_in_child():
        if not (child := os.fork()):
            os._exit(0 if works() else 1)
        return os.waitpid(child, 0)[1] == 0
"""


@forks
@pytest.mark.parametrize("layer", ["omp", "workqueue"])
def test_numba_is_imported_for_large_launches_alone_and_forks_survive_it(tmp_path, layer):
    script = """
    print(works(100), "numba" in sys.modules)
    print(works(), sys.modules["numba"].threading_layer(), works_in_child())
    results = []
    threads = [threading.Thread(target=lambda: results.append(works())) for _ in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    print(results == [True] * 3)
    import multiprocessing
    multiprocessing.set_start_method("spawn")
    """
    assert run_script(tmp_path, DOUBLE + script, NUMBA_THREADING_LAYER=layer) == [
        *("True", "False", "True", layer, "True", "True")
    ]


@forks
def test_a_fork_after_the_users_own_prange_and_before_the_first_launch(tmp_path):
    script = """
    import numba

    @numba.njit(parallel=True)
    def fill(x):
        for i in numba.prange(len(x)):
            x[i] = 1

    fill(np.zeros(100))
    print(works_in_child())
    numba.set_num_threads(1)
    from ka_cpu.runtime.numba_pool import thread_count
    print(works(), thread_count())
    """
    assert run_script(tmp_path, DOUBLE + script, NUMBA_THREADING_LAYER="omp") == ["True", "True", "1"]


@links
def test_a_warm_start_loads_no_compiler(tmp_path):
    script = DOUBLE + "    print(works(100), 'llvmlite.binding' in sys.modules, 'ka_cpu.llvm' in sys.modules)"
    runs = [run_script(tmp_path, script, KA_CACHE_DIR=str(tmp_path / "cache")) for _ in range(2)]
    assert runs == [["True", "True", "True"], ["True", "False", "False"]]


@links
def test_a_warm_start_loads_the_driver_and_the_signal_handler_without_llvm(tmp_path):
    script = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)

        @ka.kernel
        def halve(x):
            while x[ka.global_id()] > 1:
                x[ka.global_id()] /= 2

        for _ in range(6):
            halve(x := np.full(1, 12.0), ndrange=1)
        print(x[0], 'llvmlite.binding' in sys.modules)
    """
    runs = [run_script(tmp_path, script, KA_CACHE_DIR=str(tmp_path / "cache")) for _ in range(2)]
    assert runs == [["0.75", "True"], ["0.75", "False"]]


def test_ctrl_c_stops_a_launch_that_would_never_end(tmp_path):
    script = """
        import signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)

        @ka.kernel
        def spin(started, limit):
            n = 0
            while n != limit:
                n = (n + 1) & 255
                ka.atomic_add(started, n & 1, 1)

        def interrupt(started):
            while not started[0]:
                time.sleep(0.01)
            signal.raise_signal(signal.SIGINT)

        for items in (1, 1000):
            started = np.zeros(2, np.int64)
            threading.Timer(0, interrupt, [started]).start()
            try:
                spin(started, -1, ndrange=items)
            except KeyboardInterrupt:
                print("stopped")
        started[0] = 0
        spin(started, 4, ndrange=1000)
        print(started[0])
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            print("restored")
    """
    assert run_script(tmp_path, script) == ["stopped", "stopped", "2000", "restored"]


@pytest.mark.parametrize("items", [1, 8])
def test_ctrl_c_stops_a_launch_that_python_hands_to_the_native_entry(tmp_path, items):
    script = f"""
        import signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)

        @ka.kernel
        def wait(flags):
            while ka.atomic_add(flags, 0, 0):
                ka.atomic_exchange(flags, 1, 1)

        def interrupt():
            while not flags[1]:
                time.sleep(0.01)
            signal.raise_signal(signal.SIGINT)

        flags = np.zeros(2, np.int32)
        for _ in range(6):
            wait(flags, ndrange={items})
        flags[0] = 1
        threading.Thread(target=interrupt).start()
        try:
            wait(flags, ndrange={items})
        except KeyboardInterrupt:
            flags[0] = 0
            wait(flags, ndrange={items})
            print("stopped")
    """
    assert run_script(tmp_path, script, KA_NATIVE_LAUNCH="0") == ["stopped"]

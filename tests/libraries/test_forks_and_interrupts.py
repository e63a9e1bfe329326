"""A fork at any moment of another thread's compile, and Ctrl-C in any loop."""

import os

import numpy as np
import pytest

import ka

posix = pytest.mark.skipif(os.name != "posix", reason="no fork or signals")

FORKING = """
    import gc, os, signal, sys, threading, time, warnings
    import numpy as np, ka

    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)

    @ka.kernel
    def double(y, x):
        y[ka.global_id()] = 2 * x[ka.global_id()]

    def works():
        y = np.zeros(3)
        for _ in range(6):
            double(y, np.ones(3), ndrange=3)
        return y.sum() == 6

    def fork():
        if not (child := os.fork()):
            signal.alarm(100)
            os._exit(not (works() and gc.isenabled() and warnings.filters[0] != ("ignore", None, Warning, None, 0)))
        return child
"""


@posix
def test_a_child_works_whenever_it_was_forked_during_the_first_compile(script, tmp_path):
    """The compiling thread stops at each place in turn, and goes on a little after the fork has begun."""
    source = """
    places = ["frontend/calls.py", "_compiles_to", "ka_cpu/llvm/control.py", "llvmlite/binding/ffi.py", "inside"]
    reached, children = threading.Semaphore(0), []

    def pause(frame, event, argument):
        code = frame.f_code
        is_in_llvm = event == "return" and code.co_name == "__enter__" and code.co_filename.endswith("ffi.py")
        for place in places.copy():
            if code.co_filename.endswith(place) or code.co_name == place or (place == "inside" and is_in_llvm):
                places.remove(place)
                reached.release()
                time.sleep(0.2)

    def compile_slowly():
        sys.setprofile(pause)
        print(works())

    (thread := threading.Thread(target=compile_slowly)).start()
    for _ in range(5):
        assert reached.acquire(timeout=60), places
        children.append(fork())
    thread.join()
    print(*[os.waitpid(child, 0)[1] for child in children])
    """
    assert script(FORKING, source, KA_CACHE_DIR=str(tmp_path / "cache")) == ["True", *"00000"]


@posix
def test_a_fork_does_not_wait_for_ever_for_an_import_that_waits_for_it(script):
    source = """
    ka.forking.PATIENCE_SECONDS = 0.1
    reached, forked = threading.Event(), threading.Event()

    def pause(frame, event, argument):
        if frame.f_globals.get("__name__") == "ka.compiler.frontend":
            sys.setprofile(None)
            reached.set()
            forked.wait()

    threading.Thread(target=lambda: (sys.setprofile(pause), works())).start()
    assert reached.wait(60)
    child = fork()
    forked.set()
    print(os.waitpid(child, 0)[1])
    """
    assert script(FORKING, source) == ["0"]


@posix
def test_ctrl_c_stops_a_kernel_whose_only_loop_is_counted(script):
    source = """
    import os, signal, threading, time
    import numpy as np, ka

    signal.signal(signal.SIGINT, signal.default_int_handler)

    @ka.kernel
    def constant(started, y, n):
        started[ka.global_id()], v = 1, 0.0
        for _ in range(10**15):
            v = v * 0.5 + 1
        y[ka.global_id(), 0] = v

    @ka.kernel
    def given(started, y, n):
        started[ka.global_id()] = 1
        for k in range(n):
            y[ka.global_id(), k % 4] += 1

    @ka.kernel
    def ragged(started, y, n):
        started[ka.global_id()], v = 1, 0.0
        for _ in range(n + ka.global_id()):
            v = v * 0.5 + 1
        y[ka.global_id(), 0] = v

    @ka.kernel(boundscheck=False)
    def along_a_row(started, y, n):
        started[ka.global_id()] = 1
        for k in range(n):
            if k < 4:
                y[ka.global_id(), k] = 1

    def interrupt(started):
        while not started.any():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    for kernel in (constant, given, ragged, along_a_row):
        for items in (1, 1000):
            started = np.zeros(items)
            threading.Timer(0, interrupt, [started]).start()
            try:
                kernel(started, np.zeros((items, 4)), 10**15, ndrange=items)
            except KeyboardInterrupt:
                print("stopped")
    """
    assert script(source) == ["stopped"] * 8


@ka.kernel
def sums(y, counts, n):
    i, same, own = ka.global_id(), 0, 0
    for k in range(n):
        same += k ^ i
    for k in range(counts[i]):
        own += k ^ i
    y[i, 0], y[i, 1] = same, own


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_loop_that_is_cut_into_strips_makes_every_trip_once(dtype):
    counts = np.array([0, 1, 65535, 65536, 65537, 131072, 200001, -1] * 5, dtype)
    for n in counts[:8].tolist():
        y = np.zeros((40, 2), np.int64)
        sums(y, counts, n, ndrange=40)
        assert y.tolist() == [[(np.arange(trips) ^ i).sum() for trips in (n, counts[i])] for i in range(40)]

"""Replays on a team of threads, of which there are more than cores."""

SCRIPT = """
    import os, signal, threading, time
    import numba, numpy as np, ka
    signal.signal(signal.SIGINT, signal.default_int_handler)

    @ka.kernel
    def shift(y, x, flags):
        i = ka.global_id()
        y[i] = x[(i + 5000) % len(x)] + 1
        if flags[0] == i:
            print("item", i)
        while flags[1] and ka.atomic_add(flags, 1, 0):
            ka.atomic_exchange(flags, 2, 1)

    cpu, n = ka.backend("cpu"), 100_000
    x, y, z = (cpu.zeros(n, np.int32) for _ in range(3))
    flags = np.array([-1, 0, 0], np.int32)
    with cpu.capture() as graph:
        for _ in range(10):
            shift(y, x, flags, ndrange=n)
            z[...] = y
            y.fill(0)
            shift(x, z, flags, ndrange=n)

    def is_right():
        x[...] = np.arange(n, dtype=np.int32)
        graph.launch()
        return np.array_equal(x.numpy(), np.arange(n) + 20) and not y.numpy().any()

    for threads in (5, 1, 3, 5):
        numba.set_num_threads(threads)
        print(all([is_right() for _ in range(6)]))
    flags[0] = 77_777
    print(is_right())

    def interrupt():
        while not flags[2]:
            time.sleep(0.005)
        signal.raise_signal(signal.SIGINT)

    flags[:2] = -1, 1
    threading.Thread(target=interrupt).start()
    try:
        graph.launch()
    except KeyboardInterrupt:
        flags[1] = 0
        print("stopped", is_right(), flush=True)
    if not hasattr(os, "fork"):
        print(0)
        raise SystemExit
    if not (child := os.fork()):
        os._exit(not all([is_right() for _ in range(6)]))
    print(os.waitpid(child, 0)[1])
"""


def test_a_team_survives_new_counts_prints_ctrl_c_and_a_fork(python):
    """The child, where OpenMP cannot run, starts threads of its own."""
    lines = python(SCRIPT, NUMBA_NUM_THREADS="5").stdout.splitlines()
    assert lines == [*["True"] * 4, *["item 77777"] * 20, "True", "stopped True", "0"]

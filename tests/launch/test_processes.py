import os

import pytest

KERNEL = """
    import multiprocessing, os, threading
    import numpy as np, ka

    @ka.kernel
    def count(out):
        out[ka.global_id()] += 1

    def total(kernel, n):
        out = np.zeros(n)
        for _ in range(8):
            kernel(out, ndrange=n)
        return out.sum()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_a_forked_child_launches_whatever_its_parents_threads_held(python):
    source = """
    total(count, 1 << 21)
    holding, done = threading.Event(), threading.Event()

    def hold():
        with count._dispatcher._lock:
            holding.set()
            done.wait()

    threading.Thread(target=hold).start()
    holding.wait()
    if not os.fork():
        count(np.zeros(1, int), ndrange=1)
        os._exit(total(count, 1 << 21) != 8 << 21 and 1 or 0)
    done.set()
    print(os.wait()[1])
    """
    assert python(KERNEL + source).stdout == "0\n"


def test_kernels_go_to_spawned_workers(python):
    source = """
    def make(step):
        @ka.kernel
        def add(out):
            out[ka.global_id()] += step
        return add

    if __name__ == "__main__":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(*pool.starmap(total, [(count, 2), (count.bind(workgroup=2), 3), (make(10), 1)]))
    """
    assert python(KERNEL + source).stdout == "16.0 24.0 80.0\n"


def test_a_fault_that_nobody_waited_for_is_reported_at_exit(python, device):
    errors = python(KERNEL + f"\n    count(ka.backend({device.name!r}).zeros(2), ndrange=3)").stderr
    assert "KernelIndexError" in errors and "out[ka.global_id()] += 1" in errors

"""While one thread builds a CUDA graph, others may go on working."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import ka


@ka.kernel
def increment(x):
    x[ka.global_id()] += 1


class OnAnyStream:
    """An array of a library that ka cannot ask for its streams."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def drop_and_allocate(cuda):
    cuda.zeros(8).__dlpack__()
    return cuda.ones(8)


def use_on_any_stream(cuda):
    x = cuda.zeros(8)
    increment(OnAnyStream(x), ndrange=8)
    return x


@pytest.mark.parametrize("work", [drop_and_allocate, use_on_any_stream])
def test_ordering_every_stream_waits_for_a_capture(gpu, work):
    if not gpu.name.startswith("cuda"):
        pytest.skip("only CUDA captures streams")
    x, capturing, done = gpu.zeros(8), threading.Event(), threading.Event()
    work(gpu)  # compiles

    def other_thread():
        capturing.wait()
        try:
            return work(gpu)
        finally:
            done.set()

    def pause(stream):
        capturing.set()
        done.wait(0.5)

    with gpu.capture() as graph:
        increment(x, ndrange=8)
    stream = gpu.device.default_stream
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(other_thread)
        replay = gpu.device.make_graph([pause, *graph._commands], stream)
        assert result.result().tolist() == [1] * 8
    replay(stream)
    assert x.tolist() == [1] * 8

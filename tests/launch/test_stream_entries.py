"""The launcher's side of `Executable.stream_entry`, on a CPU that pretends to have side streams as CUDA does."""

import ctypes
import itertools
import threading
import weakref

import pytest

import ka
from ka import ad
from ka.memory.backends import Backend
from ka.memory.views import allocation_of
from ka_cpu.device import CpuDevice

POINTER = ctypes.c_void_p
NATIVE_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, POINTER, POINTER)
STREAM_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, POINTER, POINTER, ctypes.c_int64)


class Streaming:
    """An executable that notes the stream of each native launch."""

    def __init__(self, inner, words):
        self.inner, self.entry = inner, inner.native_entry
        self.function = STREAM_ENTRY(lambda *args: words.append(args[2]) or NATIVE_ENTRY(self.entry[0])(*args[:2]))
        self.stream_entry = ctypes.cast(self.function, POINTER).value, self.entry[1]

    def __getattr__(self, name):
        return getattr(self.inner, name)


class StreamingDevice(CpuDevice):
    orders_streams = True

    def __init__(self):
        super().__init__()
        self.words, self.numbers = [], itertools.count(1)

    def new_stream(self):
        stream = type(self.default_stream)(self)
        stream.entry_word = next(self.numbers)
        return stream

    def load(self, compiled):
        return Streaming(super().load(compiled), self.words)


@pytest.fixture
def backend():
    return Backend("cpu", StreamingDevice())


@pytest.fixture
def double():
    @ka.kernel
    def double(y, x):
        y[ka.global_id()] = 2 * x[ka.global_id()]

    return double


@pytest.mark.parametrize("is_derivative", [False, True])
def test_native_launches_name_their_stream_and_it_holds_their_memory(backend, double, is_derivative):
    first, second, y, dy = backend.stream(), backend.stream(), backend.zeros(4), backend.zeros(4)

    def launch(x=None, **options):
        x = backend.ones(4) if x is None else x
        if is_derivative:
            ad.forward(double, ad.Duplicated(y, dy), ad.Duplicated(x, backend.ones(4)), ndrange=4, **options)
        else:
            double(y, x, ndrange=4, **options)
        return backend.device.words[-1:]

    for _ in range(30):
        launch(), launch(stream=first)
    assert [launch(stream=each) for each in (second, first, backend.default_stream)] == [[2], [1], [0]]
    with second:
        assert (launch(), launch(stream=first)) == ([2], [1])
        elsewhere = threading.Thread(target=launch)
        elsewhere.start()
        elsewhere.join()
        assert backend.device.words[-1] == 0
    assert launch() == [0]
    backend.synchronize()
    x = backend.full(4, 3.0)
    reference = weakref.ref(allocation_of(x))
    launch(x, stream=second)
    del x
    assert reference()
    second.synchronize()
    assert not reference() and y.tolist() == [6] * 4


def test_a_stream_of_another_backend_is_refused_when_warm(backend, double):
    y, x, side = backend.zeros(4), backend.ones(4), backend.stream()
    for _ in range(30):
        double(y, x, ndrange=4, stream=side, backend=backend)
    with pytest.raises(ka.LaunchError, match="belongs to"):
        double(y, x, ndrange=4, stream=ka.backend("cpu").stream(), backend=backend)

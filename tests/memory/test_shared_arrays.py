import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import stream_support
from stream_support import add, double, slowly_set_ones

import ka
from ka import ad


class Legacy:
    """A producer from before DLPack had versions, of a library that ka does not know."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class ByInterface:
    def __init__(self, array, **changes):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__ | changes


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else ka.backend("cpu")


def test_torch_shares_both_ways(place):
    torch = pytest.importorskip("torch")
    for name in "bool int8 uint8 int32 int64 float16 float32 float64 complex64 complex128".split():
        tensor = torch.arange(24, device=place.name).to(getattr(torch, name)).reshape(4, 6)[1:, ::2].T
        for given in (tensor, Legacy(tensor)):
            array = place.asarray(given)
            assert ka.get_backend(given) is place and array.dtype == name
            assert array.tolist() == tensor.tolist()
            back = torch.from_dlpack(Legacy(array) if given is not tensor else array)
            assert (back.data_ptr(), back.stride(), back.dtype) == (tensor.data_ptr(), tensor.stride(), tensor.dtype)
    whole = torch.arange(8.0, dtype=torch.float64, device=place.name)
    double(whole[4:], whole[:4], ndrange=4)
    assert whole.tolist() == [0, 1, 2, 3, 0, 2, 4, 6]
    assert place.asarray(whole[:0]).shape == (0,) and place.asarray(whole[3]).item() == 3
    with pytest.raises(ka.LaunchError, match="dtype"):
        add(whole.to(torch.float8_e5m2), 1.0, ndrange=8)
    with pytest.raises(BufferError, match="reversed"):
        torch.from_dlpack(place.zeros(4)[::-1])
    with pytest.raises(ka.LaunchError, match="could not be shared"):
        add(whole.to_sparse(), 1.0, ndrange=8)


def test_jax_arrays_are_read_but_not_written(place, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    x = jax.device_put(np.arange(8, dtype=np.float32), jax.devices(place.name)[0]) + 1
    y = place.zeros(8, np.float32)
    double(y, x, ndrange=8)
    assert jax.numpy.from_dlpack(y).tolist() == list(range(2, 18, 2))
    assert place.asarray(x)._address == x.unsafe_buffer_pointer()
    with pytest.raises(ka.LaunchError, match="read-only"):
        double(x, y, ndrange=8)
    with pytest.raises(ValueError, match="read-only"):
        place.asarray(x).fill(0)


def test_an_owner_is_kept_and_then_released(place):
    torch = pytest.importorskip("torch")
    y = place.zeros(8)
    for wrap in (lambda x: x, place.asarray):
        for _ in range(6):  # the later ones take the native path if they can
            x = torch.ones(8, dtype=torch.float64, device=place.name)
            owner = weakref.ref(x)
            double(y, wrap(x), ndrange=8)
            del x
        place.synchronize()
        gc.collect()
        assert owner() is None


def test_an_export_outlives_its_array(place):
    torch = pytest.importorskip("torch")
    array = place.full(1000, 7.0)
    memory, tensor = weakref.ref(array._allocation), torch.from_dlpack(array)
    assert array._allocation.shared
    del array
    others = [place.zeros(1000) for _ in range(20)]
    assert tensor.sum().item() == 7000 and others
    del tensor
    assert memory() is None


def test_an_export_does_not_lose_a_derivative_silently(place):
    with pytest.raises(ka.DifferentiationError, match="another library"):
        ad.grad(lambda x: x.__dlpack__())(place.ones(2))


def replay_in_torch(torch, work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    graph.replay()


def replay_in_cupy(cupy, work):
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        work()
        stream.end_capture().launch(stream)
    stream.synchronize()


@pytest.fixture(params=["torch", "cupy"])
def library(request, cuda):
    """`side()` enters a stream that CUDA does not order with the default one, and `delay()` keeps it busy."""
    module = pytest.importorskip(request.param)
    if request.param == "torch":
        return SimpleNamespace(
            side=lambda: module.cuda.stream(module.cuda.Stream()),
            delay=lambda: module.cuda._sleep(100_000_000),
            zeros=lambda n: module.zeros(n, dtype=module.float64, device="cuda"),
            from_dlpack=module.from_dlpack,
            from_interface=lambda array: module.as_tensor(ByInterface(array), device="cuda"),
            stream=lambda: module.cuda.current_stream().cuda_stream or 1,
            capture_and_replay=lambda work: replay_in_torch(module, work),
        )
    source = 'extern "C" __global__ void nap() { long long t = clock64(); while (clock64() - t < 100000000); }'
    return SimpleNamespace(
        side=lambda: module.cuda.Stream(non_blocking=True),
        delay=lambda: module.RawKernel(source, "nap")((1,), (1,), ()),
        zeros=module.zeros,
        from_dlpack=module.from_dlpack,
        from_interface=lambda array: module.asarray(ByInterface(array)),
        stream=lambda: module.cuda.get_current_stream().ptr or 1,
        capture_and_replay=lambda work: replay_in_cupy(module, work),
    )


@pytest.mark.parametrize("on_side_stream", [False, True])
def test_order_is_kept_with_a_side_stream_of_another_library(cuda, library, on_side_stream):
    n, busy, stream = 1 << 16, cuda.zeros(8), cuda.stream() if on_side_stream else None
    wraps = [lambda x: x, Legacy, cuda.asarray, lambda x: ByInterface(x, version=3, stream=library.stream())]
    for wrap in wraps * 2:  # a first use loads code, which waits for the device
        with library.side():
            x, y = library.zeros(n), library.zeros(n)
            given, result = wrap(x), wrap(y)
            library.delay()
            x += 1
            double(result, given, ndrange=n, stream=stream)
            assert float(y.sum()) == 2 * n
            y *= 0
            slowly_set_ones(busy, stream=stream)
            double(result, given, ndrange=n, stream=stream)
            del x, given
            reused = library.zeros(n)
            assert float(y.sum()) == 2 * n and float(reused.sum()) == 0


def test_an_export_is_ready_on_the_consumers_stream(cuda, library):
    for take in (library.from_dlpack, library.from_interface) * 2:
        x = cuda.zeros(8)
        with library.side():
            slowly_set_ones(x, stream=cuda.stream())
            theirs = take(x)
            assert float(theirs.sum()) == 8
            for _ in range(6):
                add(x, 1.0, ndrange=8)
            library.delay()
            theirs *= 2
            add(x, 1.0, ndrange=8)
            assert float(theirs.sum()) == 8 * 15
            library.delay()
            total = theirs.sum()
            del x, theirs
            others = [cuda.zeros(8) for _ in range(20)]
            assert float(total) == 8 * 15 and others


def test_a_capture_by_another_library_is_refused_and_unharmed(cuda, library):
    x, y = library.zeros(8), library.zeros(8)
    y += 1
    wrapped, stream = cuda.asarray(x), cuda.stream()
    for _ in range(6):  # so that it would take the native path
        add(wrapped, 1.0, ndrange=8)
    cuda.synchronize()

    def work():
        nonlocal y
        for array, on in (x, None), (wrapped, None), (x, stream), (wrapped, stream):
            with pytest.raises(ka.LaunchError, match=r"(?s)capturing.*backend\.capture\(\).*test_shared_arrays"):
                add(array, 1.0, ndrange=8, stream=on)
        y += 1

    library.capture_and_replay(work)
    add(x, 1.0, ndrange=8)
    assert (x.tolist(), y.tolist()) == ([7] * 8, [2] * 8)


def test_bad_cuda_interfaces(cuda):
    x, host = cuda.zeros(8), np.zeros(8)
    for changes, message in [
        ({"stream": 0}, "stream 0"),
        ({"mask": x}, "mask"),
        ({"typestr": "|V8"}, "dtype"),
        ({"data": (x._address + 1, False)}, "aligned"),
        ({"data": (x._address, True)}, "read-only"),
        ({"data": (host.ctypes.data, False)}, "not CUDA memory"),
    ]:
        with pytest.raises(ka.LaunchError, match=message):
            add(ByInterface(x, **changes), 1.0, ndrange=4)
    with pytest.raises(ka.LaunchError, match="is on cuda"):
        add(ByInterface(x), 1.0, ndrange=4, backend="cpu")


def test_only_cuda_arrays_have_the_interface(backend):
    assert hasattr(backend.zeros(1), "__cuda_array_interface__") == backend.name.startswith("cuda")


@ka.kernel
def swap_through(a, b):
    a[0] = 1
    b[0] = 2
    a[1] = a[0]


def test_pyopencl_shares_both_ways(opencl):
    import pyopencl as cl
    import pyopencl.array
    import pyopencl.tools

    queue = cl.CommandQueue(opencl.default_stream.handle.context)
    pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
    for stream in (None, opencl.stream()):
        x = cl.array.to_device(queue, np.arange(16.0), allocator=pool)
        y = cl.array.to_device(queue, np.zeros(8))
        slowly_set_ones(opencl.zeros(8), stream=stream)
        double(y, x[8:], ndrange=8, stream=stream)
        del x
        reused = cl.array.to_device(queue, np.zeros(16), allocator=pool)
        assert y.get().tolist() == list(range(16, 32, 2))
        swap_through(reused[2:], reused[2:], ndrange=1, stream=stream)
        assert opencl.asarray(reused)[:4].tolist() == [0, 0, 2, 2]
        del reused
        opencl.synchronize()
        assert pool.active_blocks == 0

        array = opencl.zeros(16)
        exported = array[8:].to_pyopencl()
        slowly_set_ones(array[8:], stream=stream)
        assert exported.get().tolist() == [1] * 8
        assert opencl.asarray(exported)._address == array[8:]._address
        del array
        others = [opencl.zeros(16) for _ in range(4)]
        assert exported.get().tolist() == [1] * 8 and others


def test_pyopencl_arrays_of_another_context_are_refused(opencl):
    import pyopencl as cl
    import pyopencl.array

    context = cl.Context([opencl.default_stream.handle.device])  # Intel's queues do not keep theirs
    queue = cl.CommandQueue(context)
    with pytest.raises(ka.LaunchError, match=r"default_stream\.handle"):
        add(cl.array.to_device(queue, np.zeros(8)), 1.0, ndrange=8)


# Fixtures
backend, cuda, opencl = stream_support.backend, stream_support.cuda, stream_support.opencl

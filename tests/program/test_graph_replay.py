import gc
import threading
import weakref

import numpy as np
import pytest
import stream_support
from stream_support import add, double

import ka
from ka import ad


def test_captured_work_runs_only_when_replayed(backend):
    x, y = backend.ones(8), backend.zeros(8)
    for _ in range(6):  # so that it would take the native path
        add(y, 0.0, ndrange=8)
    with backend.capture() as graph:
        add(y, 1.0, ndrange=8)
        scratch = backend.full(8, 3.0)
        scratch[::2] = 5
        scratch += backend.asarray([1.0] * 8)
        with backend.stream() as side:
            double(x, scratch.copy(), ndrange=8)
        backend.current_stream.wait(side)
    assert (x.tolist(), y.tolist()) == ([1] * 8, [0] * 8)
    graph.launch()
    graph.launch(backend.stream())
    assert (x.tolist(), y.tolist()) == ([12, 8] * 4, [2] * 8)
    with backend.capture() as twice:
        graph.launch()
        graph.launch()
    twice.launch()
    assert y.tolist() == [4] * 8 and len(twice) == 2 * len(graph)
    with backend.capture() as nothing:
        pass
    nothing.launch()


def test_a_graph_keeps_its_arrays_and_code(backend):
    y, x = backend.zeros(8), backend.full(8, 2.0)

    @ka.kernel
    def accumulate(y, x):
        y[ka.global_id()] += x[ka.global_id()]

    with backend.capture() as graph:
        accumulate(y, x, ndrange=8)
    memory = weakref.ref(x._allocation)
    del x, accumulate
    gc.collect()
    others = [backend.full(8, 100.0) for _ in range(20)]
    graph.launch()
    del graph
    assert y.tolist() == [2] * 8 and others
    gc.collect()
    assert memory() is None


def test_copies_with_the_host_are_made_at_each_replay(backend):
    given, result, x = backend.pinned(8), backend.pinned(8), backend.zeros(8)
    with backend.capture() as graph:
        backend.current_stream.copy(x, given)
        add(x, 1.0, ndrange=8)
        backend.current_stream.copy(result, x)
    for value in (1, 5):
        given[:] = value
        graph.launch()
        backend.synchronize()
        assert result.tolist() == [value + 1] * 8


@ka.kernel
def powers(y, x, scratch, n):
    i = ka.global_id()
    scratch[i] = x[i]
    for _ in range(n):
        scratch[i] = scratch[i] * x[i]
    y[i] = scratch[i]


@pytest.mark.parametrize("split", [False, True])
def test_gradients_replay_on_new_values(backend, split):
    x, dx, y, dy, scratch = (backend.zeros(8) for _ in range(5))
    args = ad.Duplicated(y, dy), ad.Duplicated(x, dx), scratch, 3
    with backend.capture() as graph:
        dx.fill(0)
        dy.fill(1)
        ad.augmented_forward(powers, *args, ndrange=8).reverse() if split else ad.reverse(powers, *args, ndrange=8)
    for values in (np.arange(8.0), np.arange(8.0) - 5):
        x[...] = values
        graph.launch()
        np.testing.assert_allclose(y.numpy(), values**4)
        np.testing.assert_allclose(dx.numpy(), 4 * values**3)


@ka.kernel
def mix(y, x, flag):
    tile, i = ka.local_array(4, np.float64), ka.local_id()
    tile[i] = x[i]
    if flag[0] > 0:
        ka.barrier()
        value = tile[3 - i] * x[i]
        ka.barrier()
        tile[i] = value
    y[i] = tile[i]
    ka.barrier()
    if i == 0:
        flag[0] = 0


def test_a_gradient_whose_barriers_depend_on_the_tape(backend):
    values = np.array([1.0, 2.0, 3.0, 4.0])
    x, dx, y, dy = backend.asarray(values), backend.zeros(4), backend.zeros(4), backend.ones(4)
    with backend.capture() as graph:
        ad.reverse(mix, ad.Duplicated(y, dy), ad.Duplicated(x, dx), backend.ones(1), ndrange=4, workgroup=4)
    graph.launch()
    assert dx.tolist() == list(2 * values[::-1])


@ka.kernel
def grow(x):
    while x[ka.global_id()] < 100:
        x[ka.global_id()] *= x[ka.global_id()]


def test_what_cannot_be_captured_is_refused_by_name(backend):
    x, dx, event = backend.full(8, 2.0), backend.ones(8), backend.default_stream.record()
    refused = [
        ("reading an array on the host", x.numpy),
        ("reading an array on the host", lambda: float(x[0])),
        ("synchronize", backend.synchronize),
        ("synchronize", backend.stream().synchronize),
        ("synchronize", event.synchronize),
        ("event from outside", lambda: backend.default_stream.wait(event)),
        ("Active", lambda: ad.reverse(add, ad.Duplicated(x, dx), ad.Active(1.0), ndrange=8)),
        ("tape of kernel grow", lambda: ad.reverse(grow, ad.Duplicated(x, dx), ndrange=8)),
        ("random generator", lambda: ka.array.random.default_rng(1, backend).random(8)),
        ("ad.checkpointed", lambda: ad.grad(lambda y: ad.checkpointed(lambda y, n: None, y, 2)[0])(x)),
        ("nested", backend.capture().__enter__),
    ]
    if not backend.device.is_host:
        refused += [
            ("staging a NumPy", lambda: add(np.zeros(8), 1.0, ndrange=8, backend=backend)),
            ("staging a NumPy", lambda: x.__setitem__(..., np.zeros(8))),
            ("kernel add on cpu", lambda: add(np.zeros(8), 1.0, ndrange=8)),
        ]
    for name, action in refused:
        with pytest.raises(ka.LaunchError, match=name), backend.capture() as graph:
            add(x, 1.0, ndrange=8)
            action()
        with pytest.raises(ka.LaunchError, match="Capture it again"):
            graph.launch()
    add(x, 1.0, ndrange=8)
    assert x.tolist() == [3] * 8


@ka.kernel
def add_all(y, arrays):
    y[ka.global_id()] += sum(array[0, 0, 0, 0, 0, 0, 0, 0] for array in arrays)


def test_more_arguments_than_a_launch_can_pass(device):
    """They go through scratch memory, which a stream must keep and a CUDA graph cannot hold."""
    y, stream = device.zeros(8), device.stream()
    arrays = tuple(device.full((1,) * 8, float(n)) for n in range(250))
    with device.capture() as graph:
        add(y, 1.0, ndrange=8)
        add_all(y, arrays, ndrange=8)
        add(y, 1.0, ndrange=8)
    graph.launch()
    graph.launch(stream)
    assert y.tolist() == [2 * (sum(range(250)) + 2)] * 8


def test_array_functions_replay_on_new_values(backend):
    x = backend.zeros(5000)
    with backend.capture() as graph:
        total, running = ka.array.sum(x * x), ka.array.cumulative_sum(x)
    for values in (np.arange(5000.0), np.ones(5000)):
        x[...] = values
        graph.launch()
        assert total.item() == values @ values
        np.testing.assert_array_equal(running.numpy(), values.cumsum())


def test_a_graph_is_not_launched_under_grad(backend):
    with backend.capture() as graph:
        backend.zeros(1)
    with pytest.raises(ka.DifferentiationError, match="graph"):
        ad.grad(lambda x: graph.launch() or x)(1.0)


def test_a_fault_in_a_replay_is_raised_on_its_stream(backend):
    x, stream = backend.zeros(8), backend.stream()
    with backend.capture() as graph:
        add(x, 1.0, ndrange=9)
    for where in (backend.default_stream, stream, stream):
        with pytest.raises(ka.KernelIndexError, match="index 8"):
            graph.launch(where)
            where.synchronize()
        backend.synchronize()


def test_other_threads_go_on_during_a_capture(backend):
    x, seen = backend.zeros(8), []

    def work():
        add(x, 1.0, ndrange=8)
        seen.extend(x.tolist())

    with backend.capture() as graph:
        other = threading.Thread(target=work)
        other.start()
        other.join()
    assert seen == [1] * 8 and not len(graph)


# Fixtures
backend, device = stream_support.backend, stream_support.device

"""The program record, and how recorders share a process."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ka
from ka import ad
from ka.device import recording
from ka.memory.views import allocation_of, current_queue
from ka.program import replay
from ka.program.graphs import Capture
from ka.program.record import CopyEntry, FillEntry, LaunchEntry


@pytest.fixture
def backend(ka_backend):
    return ka_backend


@ka.kernel
def sine(y, x):
    i = ka.global_id()
    y[i] = math.sin(x[i])


def test_a_record_replays_on_other_buffers(backend):
    if backend.name == "debug":
        pytest.skip("it records the user's function as a host call")
    x, y, z, queue = backend.ones(8), backend.zeros(8), backend.zeros(8), current_queue(backend)
    with recording.under(capture := Capture(backend)):
        queue.clear(allocation_of(y), allocation_of(y).address, y.nbytes)
        sine(y[::2], x[4:], ndrange=4)
        queue.copy(allocation_of(z), allocation_of(z).address, allocation_of(y), allocation_of(y).address, y.nbytes)
    assert list(map(type, capture.entries)) == [FillEntry, LaunchEntry, CopyEntry]
    touched = [
        [[view.buffer.number for view in views] for views in (entry.reads, entry.writes)] for entry in capture.entries
    ]
    assert touched == [[[], [0]], [[1], [0]], [[0], [2]]]
    others = [backend.ones(8), backend.asarray(np.arange(8.0), copy=True), backend.ones(8)]
    replay.submit_all(capture.entries, {each: allocation_of(others[each.number]) for each in capture.bindings}, queue)
    expected = np.zeros(8)
    expected[::2] = np.sin(np.arange(4.0, 8.0))
    np.testing.assert_allclose(others[2].numpy(), expected)
    assert not z.numpy().any()


def test_a_capture_opened_under_a_tracer_gets_its_launches(backend):
    y, graphs = backend.zeros(4), []

    def f(x):
        with backend.capture() as graph:
            sine(y, backend.ones(4), ndrange=4)
        graphs.append(graph)
        return ka.array.sum(x)

    assert ad.grad(f)(backend.ones(2)).tolist() == [1, 1] and y.tolist() == [0] * 4
    graphs[0].launch()
    np.testing.assert_allclose(y.tolist(), [math.sin(1)] * 4)
    assert recording.thread.recorder is None and not recording.opened


@pytest.mark.parametrize("use", ["launch", "overwrite", "copy", "operator", "element", "assign"])
def test_warm_paths_of_other_threads_are_refused_a_tracers_data(backend, use):
    constant, spare = backend.ones(4), backend.ones(4)
    uses = {
        "launch": lambda x: sine(spare, x, ndrange=4),
        "overwrite": lambda x: sine(constant, spare, ndrange=4),
        "copy": lambda x: x.copy(),
        "operator": lambda x: x + x,
        "element": lambda x: x[0],
        "assign": lambda x: spare.__setitem__(..., x),
    }

    def f(x):
        product = x * constant
        with pytest.raises(ka.DifferentiationError, match="another thread"):
            pool.submit(uses[use], x).result()
        return ka.array.sum(product)

    with ThreadPoolExecutor(1) as pool:
        for _ in range(20):
            pool.submit(uses[use], backend.ones(4)).result()
        values = np.array(constant.tolist())
        np.testing.assert_allclose(ad.grad(f)(backend.ones(4)).tolist(), values)
    assert not allocation_of(constant).watchers


def test_a_tracer_leaves_other_threads_alone(backend):
    x, y, seen = backend.ones(4), backend.zeros(4), []

    def elsewhere():
        seen.append((recording.thread.recorder, recording.is_watched(allocation_of(x))))
        sine(y, x, ndrange=4)

    def f(z):
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        return ka.array.sum(z)

    ad.grad(f)(backend.ones(2))
    assert seen == [(None, False)]
    np.testing.assert_allclose(y.tolist(), [math.sin(1)] * 4)


@ka.kernel
def gather(y, x, period):
    i = ka.global_id()
    y[i] = x[i % period] * np.float32(0.1)


def test_a_plan_is_not_reused_when_an_integer_crowds_a_cell():
    cpu, n = ka.backend("cpu"), 1 << 18

    def f(x, period):
        y = cpu.empty(n, np.float32)
        for each in (n, n, period):
            gather(y, x, each, ndrange=n)
        return ka.array.sum(y)

    for period in (n, 1, n):
        expected = np.bincount(np.arange(n) % period, minlength=n) * float(np.float32(0.1))
        np.testing.assert_allclose(ad.grad(f)(cpu.ones(n, np.float32), period).numpy(), expected, rtol=1e-6)


@ka.kernel
def product(y, a, b):
    i = ka.global_id()
    y[i] = a[i] * b[i]


def test_a_plan_is_not_reused_when_arrays_come_to_overlap(backend):
    def f(x, shift):
        y = backend.empty(64)
        product(y, x[:64], x[shift : shift + 64], ndrange=64)
        return ka.array.sum(y)

    values = np.arange(128.0)
    for shift in (64, 1, 0, 64):
        expected = np.zeros(128)
        expected[:64] += values[shift : shift + 64]
        expected[shift : shift + 64] += values[:64]
        np.testing.assert_allclose(ad.grad(f)(backend.asarray(values, copy=True), shift).numpy(), expected)


def test_a_repeated_launch_notices_that_a_constant_has_gained_a_derivative(backend):
    def f(x):
        y, b = backend.zeros(4), backend.ones(4)
        for _ in range(3):
            product(y, x, b, ndrange=4)
        sine(b, x, ndrange=4)
        product(y, x, b, ndrange=4)
        return ka.array.sum(y)

    values = np.arange(4.0)
    gradient = ad.grad(f)(backend.asarray(values, copy=True)).numpy()
    np.testing.assert_allclose(gradient, np.sin(values) + values * np.cos(values))

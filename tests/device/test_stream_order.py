import gc
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import stream_support
from stream_support import add, churn, double, slowly_set_ones, steps_for

import ka
from ka import ad


def test_a_read_waits_for_the_stream_that_wrote(backend):
    x, stream = backend.zeros(8), backend.stream()
    slowly_set_ones(x, stream=stream)
    assert x.tolist() == [1] * 8
    assert stream.query()


def test_the_default_stream_is_ordered_with_others_both_ways(backend):
    x, y, z, stream = backend.zeros(8), backend.zeros(8), backend.zeros(8), backend.stream()
    for _ in range(6):  # so that these take the native path below
        double(z, y, ndrange=8)
    slowly_set_ones(x)
    double(y, x, ndrange=8, stream=stream)
    assert y.tolist() == [2] * 8
    y.fill(0)
    slowly_set_ones(y, stream=stream)
    double(z, y, ndrange=8)
    assert z.tolist() == [2] * 8


@pytest.mark.parametrize("by_event", [True, False])
def test_one_stream_waits_for_another(backend, by_event):
    x, y, first, second = backend.zeros(8), backend.zeros(8), backend.stream(), backend.stream()
    slowly_set_ones(x, stream=first)
    second.wait(first.record() if by_event else first)
    double(y, x, ndrange=8, stream=second)
    assert y.tolist() == [2] * 8


def test_events_tell_when_they_happened(backend):
    x, stream = backend.zeros(8), backend.stream()
    start = stream.record()
    slowly_set_ones(x, stream=stream)
    end = stream.record()
    end.synchronize()
    assert start.query() and end.query() and stream.query()
    assert end.seconds_since(start) > 0


def test_with_makes_a_stream_current_for_this_thread(backend):
    outer, inner, seen = backend.stream(), backend.stream(), []
    with outer:
        with inner:
            x = backend.zeros(8)
            slowly_set_ones(x)
            y = (x.copy() * 3)[::2]
            y[1:] = 5
            other = threading.Thread(target=lambda: seen.append(backend.current_stream))
            other.start()
            other.join()
            assert backend.current_stream is inner
        assert backend.current_stream is outer
    assert seen == [backend.current_stream] == [backend.default_stream]
    assert y.tolist() == [3, 5, 5, 5]


def test_a_fault_belongs_to_its_stream(device):
    x, y, faulty, sound = device.zeros(8), device.zeros(8), device.stream(), device.stream()
    for _ in range(6):
        add(x, 1.0, ndrange=8)
    for wait in (faulty.synchronize, device.synchronize, x.numpy, lambda: faulty.record().synchronize()):
        with faulty:
            add(x, 1.0, ndrange=9)
        add(y, 1.0, ndrange=8, stream=sound)
        sound.synchronize()
        device.default_stream.synchronize()
        y.numpy()
        with pytest.raises(ka.KernelIndexError):
            wait()
        device.synchronize()


def test_memory_is_not_reused_while_a_stream_needs_it(device):
    first, second, out = device.stream(), device.stream(), device.zeros(8)
    x, busy = device.full(8, 4.0), device.zeros(8)
    memory = weakref.ref(x._allocation)
    slowly_set_ones(busy, stream=first)
    double(out, x, ndrange=8, stream=first)
    del x
    with second:
        others = [device.zeros(8) for _ in range(20)]
    assert out.tolist() == [8] * 8
    assert memory() is None and others


def test_a_stream_that_runs_behind_does_not_hold_all_memory(device, monkeypatch):
    monkeypatch.setattr(device.device, "limits", device.limits._replace(memory_bytes=8 * 64))
    made = []
    with device.stream():
        slowly_set_ones(device.empty(8))
        for _ in range(30):
            made.append(weakref.ref(device.zeros(8)._allocation))
            assert sum(each() is not None for each in made) < 8


def test_dropped_streams_are_used_again(device):
    handles = set()
    for _ in range(40):
        with device.stream() as stream:
            device.zeros(8)
        stream.synchronize()
        handles.add(stream.handle)
    assert len(handles) < 10


def test_asynchronous_copies(backend):
    stream, there, back = backend.stream(), backend.pinned((4, 2)), backend.pinned((4, 2))
    there[...] = np.arange(8.0).reshape(4, 2)
    x = backend.zeros((2, 4))
    slowly_set_ones(x.reshape(8), stream=stream)
    stream.copy(x.T, there)
    del there
    gc.collect()
    add(x.reshape(8), 1.0, ndrange=8, stream=stream)
    stream.copy(back, x.T)
    plain = np.zeros((2, 4))
    stream.copy(plain, x)
    stream.synchronize()
    assert back.ravel().tolist() == plain.T.ravel().tolist() == list(range(1, 9))
    assert backend.pinned(0, np.int8).shape == (0,)


def test_bad_requests(device):
    stream, x = device.stream(), device.zeros(4)
    with pytest.raises(ValueError, match="broadcast or convert"):
        stream.copy(x, np.zeros(4, np.float32))
    with pytest.raises(ValueError, match="contiguous"):
        stream.copy(x, np.zeros(8)[::2])
    with pytest.raises(ValueError, match="read-only"):
        stream.copy(np.frombuffer(bytes(32)), x)
    with pytest.raises(ka.LaunchError, match="cannot copy"):
        stream.copy(np.zeros(4), np.zeros(4))
    with pytest.raises(ka.LaunchError, match="belongs to"):
        add(np.zeros(4), 1.0, ndrange=4, backend="cpu", stream=stream)
    with pytest.raises(ka.LaunchError, match=r"ka\.Stream"):
        add(x, 1.0, ndrange=4, stream=device)


@ka.kernel
def square(x):
    x[ka.global_id()] *= x[ka.global_id()]


def test_derivatives_on_a_stream(backend):
    stream, x, dx = backend.stream(), backend.zeros(8), backend.ones(8)
    slowly_set_ones(x, stream=stream)
    add(x, 2.0, ndrange=8, stream=stream)
    tape = ad.augmented_forward(square, ad.Duplicated(x, dx), ndrange=8, stream=stream)
    tape.reverse()
    assert (x.tolist(), dx.tolist()) == ([9] * 8, [6] * 8)

    def program(x):
        other = backend.stream()
        square(x, ndrange=8, stream=stream)
        other.wait(stream)
        square(x, ndrange=8, stream=other)
        return ka.array.sum(x)

    assert ad.grad(program)(backend.full(8, 2.0)).tolist() == [32] * 8


def test_threads_with_streams_graphs_and_profiles_of_their_own(backend):
    def work(n):
        for _ in range(5):
            with backend.stream():
                x = backend.zeros(8)
                with backend.capture() as graph:
                    add(x, float(n), ndrange=8)
                graph.launch()
                with ka.profile():
                    add(x, 1.0, ndrange=8)
            assert x.copy().tolist() == [n + 1] * 8

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_wait_lets_other_threads_run(device):
    x, stream, looks = device.zeros(8), device.stream(), []
    churn(x, steps_for(device, 0.3), ndrange=8, stream=stream)
    end = stream.record()
    timer = threading.Timer(0.03, lambda: looks.append(end.query()))
    timer.start()
    stream.synchronize()
    timer.join()
    assert looks == [False]


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs POSIX signals")
def test_ctrl_c_ends_a_wait_for_a_kernel_that_would_run_for_minutes(device):
    script = f"""
import faulthandler, os, signal, threading, ka, stream_support as s
signal.signal(signal.SIGINT, signal.default_int_handler)
b = ka.backend({device.name!r})
x, y, side, steps = b.zeros(8), b.zeros(8), b.stream(), s.steps_for(b, 200)
s.add(y, 1.0, ndrange=9, stream=side)
while not side.query():
    pass
s.churn(x, steps, ndrange=8)
faulthandler.dump_traceback_later(15, exit=True)
for wait in (b.synchronize, x.numpy, b.default_stream.record().synchronize):
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        wait()
    except KeyboardInterrupt:
        print("interrupted", flush=True)
threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
b.synchronize()
"""
    paths = os.pathsep.join(sys.path)
    options = {"env": os.environ | {"PYTHONPATH": paths}, "capture_output": True, "text": True, "timeout": 60}
    done = subprocess.run([sys.executable, "-c", script], **options)
    assert done.stdout.split() == ["interrupted"] * 3, done.stderr
    assert done.returncode == -signal.SIGINT and "unreported KernelIndexError" in done.stderr


def test_a_stream_is_idle_once_its_last_event_has_happened(device):
    stream, y = device.stream(), device.zeros(8)
    for _ in range(40):
        add(y, 1.0, ndrange=8, stream=stream)
        stream.record().synchronize()
        assert stream.query()


def test_a_stream_is_not_idle_until_its_copy_has_ended(device):
    stream, host, ones = device.stream(), device.pinned(1 << 22), device.ones(1 << 22)
    host[:] = 0
    device.synchronize()
    stream.copy(host, ones)
    while not stream.query():
        pass
    assert host[-1] == host[len(host) // 2] == 1


# Fixtures
backend, device = stream_support.backend, stream_support.device

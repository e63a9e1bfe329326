"""Each test warms a kernel until Python no longer sees its launches, then changes one thing."""

import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import ka
from ka.device import recording
from ka.launch import calls
from ka.launch.native import plans

SHIFT = 0.0


@pytest.fixture
def backend(ka_backend):
    return ka_backend if ka_backend.name.startswith(("cpu", "cuda")) else pytest.skip("it has no native entry")


@pytest.fixture
def warm(monkeypatch):
    """Repeats a launch until it is native. `warm.seen` counts the launches that ran any Python."""
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        pytest.skip("the launcher needs the GIL")

    def counted(function, *args):
        repeat.seen += 1
        function(*args)

    def repeat(launch):
        for _ in range(50):
            repeat.seen = 0
            launch()
            if not repeat.seen:
                return
        pytest.fail("the launch never became native")

    repeat.seen = 0
    monkeypatch.setattr(calls, "run", partial(counted, calls.run))
    monkeypatch.setattr(plans, "submit", partial(counted, plans.submit))
    return repeat


def scale_function(y, x, a=2.0):
    i = ka.global_id()
    y[i] = a * x[i] + SHIFT


def test_new_values_sizes_and_arrays_stay_native(warm, backend):
    scale = ka.kernel(scale_function)
    warm(lambda: scale(backend.zeros(3), x=backend.ones(3), a=1.0, ndrange=3, backend=backend.name))
    for n in (1, 2, 37, 500):
        y, x = backend.zeros(n + 1), backend.asarray(np.arange(n + 0.0))
        scale(y, x=x, a=n / 2, ndrange=n, backend=backend.name)
        assert y.tolist() == [*(n / 2 * np.arange(n)), 0]
        if not backend.device.is_host:  # Python lays out a GPU's grid, once for each size
            warm.seen = 0
            scale(backend.zeros(n + 1), x=x.copy(), a=1.0, ndrange=n, backend=backend.name)
        assert not warm.seen


def test_whatever_differs_takes_the_python_path(warm, monkeypatch):
    scale = ka.kernel(scale_function)
    y, x = np.zeros(8), np.arange(16.0)
    warm(lambda: scale(y, x, ndrange=8))
    unaligned = np.zeros(129, np.uint8)[1:].view(float)
    unaligned[:] = x
    for other in (x[::2], x[::-1], x.astype("f4"), x.astype(">f8"), x.astype(int), unaligned):
        scale(y, other, ndrange=8)
        assert_array_equal(y, 2 * other[:8])
    locked = np.zeros(8)
    locked.flags.writeable = False
    for out, ndrange in ((locked, 8), (y, -1), (y, 1 << 70), (y, True), (y, 8.0)):
        with pytest.raises(ka.LaunchError):
            scale(out, x, ndrange=ndrange)
    with pytest.raises(ka.LaunchError):
        scale(y, x, workgroup=8)
    warm(lambda: scale(y, x, ndrange=8))
    scale(x, x, ndrange=8)
    assert warm.seen and any(signature.overlaps for signature in scale.overloads)
    warm(lambda: scale(y[::2], x, ndrange=4))
    with pytest.raises(ka.LaunchError, match="overlap each other"):
        scale(as_strided(y, (4,), (0,)), x, ndrange=4)
    monkeypatch.setitem(globals(), "SHIFT", 0.5)
    scale(y, x, ndrange=8)
    assert_array_equal(y, 2 * x[:8] + 0.5)


def test_interleaved_views_stay_native_only_while_they_share_nothing(warm):
    scale = ka.kernel(scale_function)
    a = np.ones(12)
    warm(lambda: scale(a[0::3], a[1::3], ndrange=4))
    b = np.arange(12.0)
    scale(b[0::3], b[1::3], ndrange=4)
    assert not warm.seen and b[::3].tolist() == [2, 8, 14, 20]
    scale(b[0::3], b[1::2], ndrange=1)
    assert warm.seen


class Pair(NamedTuple):
    first: object
    second: object


@dataclass
class State:
    out: object
    parts: dict


def test_records_scalars_and_statics(warm):
    factor, held, table = 1, SimpleNamespace(bias=0), [0]

    @ka.kernel
    def gather(state, count, f, nothing, *numbers):
        total = f(state.parts["pair"].first[-1]) + state.parts["pair"].second + count * factor + held.bias + table[0]
        state.out[0] = total
        for n in ka.unroll(range(len(numbers))):
            state.out[n + 1] = numbers[n]

    def launch(numbers, start=-1, count=3, f=lambda v: v):
        state = State(np.zeros(len(numbers) + 1, complex), {"pair": Pair(ka.offset(np.arange(5.0), start), 0.5)})
        gather(state, ka.Static(count), f, None, *numbers, ndrange=1)
        assert state.out[1:].tolist() == [complex(number) for number in numbers]
        return state.out[0]

    kinds = (bool, int, float, complex, np.bool_, np.int8, np.uint16, np.int32, np.uint64, np.float16, np.float32)
    ones = [kind(1) for kind in (*kinds, np.complex64)]
    warm(lambda: launch(ones))
    others = [False, -5, 0.1, 1 - 2j, np.False_, np.int8(-7), np.uint16(65535), np.int32(-9), np.uint64(1 << 63)]
    assert launch([*others, np.float16(-0.1), np.float32(-0.1), np.complex64(0.1 - 3j)], start=-3) == 5.5
    assert not warm.seen
    assert launch(ones, count=4) == 4.5
    assert launch(ones, f=lambda v: v + 10) == 13.5
    factor = 2
    assert launch(ones) == 6.5
    warm(lambda: launch(ones))
    held.bias = 100
    assert launch(ones) == 106.5
    warm(lambda: launch(ones))
    table[0] = 1000
    assert launch(ones) == 1106.5


@pytest.mark.parametrize("form", [lambda axes: axes, lambda axes: ka.NDRange(axes, (2, 2))], ids=["tuple", "NDRange"])
def test_ranges(warm, form):
    @ka.kernel
    def mark(out):
        out[ka.global_id()] += 1

    warm(lambda: mark(np.zeros((9, 9)), ndrange=form((2, range(0, 4, 2)))))
    out, expected = np.zeros((9, 9)), np.zeros((9, 9))
    mark(out, ndrange=form((5, range(8, 1, -3))))
    assert not warm.seen
    mark(out, ndrange=form((5, range(3, 3, 2))))
    expected[:5, 8:1:-3] = 1
    assert_array_equal(out, expected)
    with pytest.raises(ka.LaunchError, match="64-bit"):
        mark(out, ndrange=(1 << 40, range(0, 1 << 41, 2)))


def test_partial_groups_are_still_refused(warm):
    @ka.kernel
    def reverse(a):
        tile = ka.local_array(4, a.dtype)
        tile[ka.local_id()] = a[ka.global_id()]
        ka.barrier()
        a[ka.global_id()] = tile[3 - ka.local_id()]

    warm(lambda: reverse(np.zeros(8), ndrange=8, workgroup=4))
    for options in ({"ndrange": 7, "workgroup": 4}, {"ndrange": 8, "workgroup": 3}):
        with pytest.raises(ka.LaunchError, match="partial"):
            reverse(np.zeros(8), **options)


def test_faults_and_prints_come_at_once(warm, capsys):
    @ka.kernel
    def show(x, i):
        print(x[i])

    x = np.arange(3)
    fixed = show.specialize(x, 0, ndrange=1)
    warm(lambda: fixed(x, 0))
    capsys.readouterr()
    fixed(x, 2)
    assert capsys.readouterr().out == "2\n"
    with pytest.raises(ka.KernelIndexError, match="index 3"):
        fixed(x, 3)
    assert not warm.seen


def test_no_reference_is_gained_or_lost(warm):
    @ka.kernel
    def touch(state):
        state.out[0] = state.parts["x"][0]

    state = State(np.zeros(1), {"x": np.ones(1)})
    warm(lambda: touch(state, ndrange=1))

    def counts():
        return [sys.getrefcount(value) for value in (state, state.out, state.parts, state.parts["x"], touch)]

    before = counts()
    for n in range(100):
        touch(state, ndrange=n % 2)
    assert counts() == before


def test_an_observer_sees_every_launch(warm):
    scale, y, x, seen = ka.kernel(scale_function).forall(2), np.zeros(2), np.ones(2), []
    warm(lambda: scale(y, x))
    recorder = recording.Recorder()
    recorder.launch = seen.append
    recording.put_at_bottom(recorder)
    try:
        scale(y, x)
    finally:
        recording.remove(recorder)
    scale(y, x)
    assert len(seen) == warm.seen == 1


def test_threads_keep_their_own_results_and_faults():
    scale = ka.kernel(scale_function)

    def work(number):
        x, faults = np.arange(40, dtype=("f4", "f8")[number % 2]), 0
        for n in range(1, 600):
            y, size = np.zeros(40), n % 42
            try:
                scale(y, x, number, ndrange=size)
                assert y.sum() == number * x[:size].sum()
            except ka.KernelIndexError:
                faults += 1
                assert size == 41
        return faults

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [600 // 42] * 4

"""Whatever a jitted function does to memory is replayed, or else refused."""

import contextlib
import functools
import itertools
import threading
import weakref

import numpy as np
import pytest

import ka
from ka import array as xp

CPU = ka.backend("cpu")
N = 24


@ka.kernel
def add(x, y):
    x[ka.global_id()] += y[ka.global_id()]


@ka.kernel
def shift(x, by):
    x[ka.global_id()] += by


@pytest.fixture
def device(ka_backend):
    if ka_backend.name == "debug":
        pytest.skip("the debug backend just runs the function")
    with ka_backend:
        yield ka_backend


def values(call):
    return np.random.default_rng(call).random(N)


def check(function, reference, convert=lambda v: CPU.asarray(v, copy=True)):
    """Results and writes are the reference's, which works on NumPy's arrays, in two recorded calls and two replays."""
    runs = itertools.count()

    def counted(x):
        next(runs)
        return function(x)

    jitted, results = ka.jit(counted), []
    for call in range(4):
        x, same = convert(values(call)), values(call)
        results.append((jitted(x), reference(same), x, same))
    for result, expected, x, same in results:
        np.testing.assert_allclose(np.asarray(result), expected, rtol=1e-12)
        np.testing.assert_allclose(np.asarray(x), same, rtol=1e-12)
    assert next(runs) == 2
    return results[-1][:2]


def refusal(function, x=None):
    jitted = ka.jit(function)
    with pytest.raises(ka.LaunchError, match=r"ka\.eager|ka\.array") as caught:
        for _ in range(2):
            jitted(CPU.ones(N) if x is None else x)
    assert caught.value.location.file == __file__
    return caught.value.location.text


def assignments(x):
    x[0], x[-1] = x[-2], x[1]
    x[2:6] = x[1:5]
    x[6:8], x[8:12:2], x[12:14] = 0, 2.5, [3, 4]
    x[14:16] = np.array([5, 6], ">i4")
    x[16:20] = x[19:15:-1]
    return x.copy()


def test_assignments(device):
    check(assignments, assignments, lambda v: device.asarray(v, copy=True))


def numpy_arithmetic(x):
    first = x[0]
    kept = first
    first += 1
    x *= 2
    y = np.zeros_like(x)
    y[1:] = np.sin(x[:-1]) + np.arange(N - 1.0)
    return y.reshape(2, -1).T * x.sum() + kept


@pytest.mark.parametrize("function", [assignments, numpy_arithmetic, np.sum, lambda x: x[3], lambda x: x[::2]])
def test_numpys_own_operations_on_an_argument(function):
    result, expected = check(function, function, np.array)
    assert type(result) is type(expected)


def reversed_view(v):
    return v[::-1].copy()[::-1]


@pytest.mark.parametrize("convert", [np.array, reversed_view, lambda v: v.astype(">f8")])
def test_numpy_arguments_of_a_launch(device, convert):
    def function(x):
        add(x[2:], np.arange(N - 2.0), ndrange=N - 2, backend=device)
        shift(x, x[5], ndrange=N, backend=device)
        return x

    def reference(x):
        x[2:] += np.arange(N - 2.0)
        x += x[5]
        return x

    check(function, reference, convert)


def test_moves_between_backends(device):
    def function(x):
        there = device.asarray(x, copy=True)
        add(there, there.copy(), ndrange=N)
        x[...] = there
        return ka.adapt(device, x)

    check(function, lambda x: np.multiply(x, 2, out=x))


def test_streams_and_waits(device):
    side = device.stream()

    def function(x):
        there = device.empty(N)
        side.copy(there, x)
        with side:
            add(there, there.copy(), ndrange=N)
        device.default_stream.wait(side.record())
        device.synchronize()
        side.copy(x, there)
        side.synchronize()
        return there

    check(function, lambda x: np.multiply(x, 2, out=x), np.array)


def test_host_arrays_that_the_function_makes():
    def function(x):
        table = np.ones(N)
        add(x, table, ndrange=N)
        table[0] = 5
        add(x, table, ndrange=N)
        total = CPU.asarray(np.arange(N * 1.0))
        add(total, x, ndrange=N)
        return total

    def reference(x):
        x += 2 + 4 * (np.arange(N) == 0)
        return x + np.arange(N)

    check(function, reference)


def test_constants_that_are_returned_are_new_each_time():
    jitted = ka.jit(lambda: (np.arange(3.0), CPU.asarray([1.0, 2.0])))
    for _ in range(4):
        first, second = jitted()
        assert (first.tolist(), second.tolist()) == ([0, 1, 2], [1, 2])
        first[0] = second[0] = 9


def test_first_call_may_fill_a_cache():
    @functools.cache
    def tables():
        made = CPU.ones(N)
        add(made, CPU.ones(N), ndrange=N)
        return made, np.ones(N), CPU.asarray(np.ones(N))

    @ka.jit
    def jitted(x):
        for table in tables():
            add(x, table, ndrange=N)
        return x[0]

    assert [jitted(CPU.zeros(N)).item() for _ in range(4)] == [4] * 4
    tables()[0][0], tables()[1][0] = 10, 20
    assert jitted(CPU.zeros(N)).item() == 31


def test_graph_launched_inside():
    total, ones = CPU.zeros(N), CPU.ones(N)
    with CPU.capture() as graph:
        add(total, ones, ndrange=N)
        total[:2] = ones[:2]
    jitted = ka.jit(lambda: graph.launch())
    for _ in range(4):
        jitted()
    assert total[:3].tolist() == [1, 1, 4]


@pytest.mark.filterwarnings("error")
def test_random_numbers_are_those_of_plain_calls():
    def draw(rng):
        return rng.random(100), xp.random.default_rng(1, CPU).random(100)

    jitted, (own, other) = ka.jit(draw), [xp.random.default_rng(0, CPU) for _ in range(2)]
    for _ in range(5):
        np.testing.assert_array_equal([x.numpy() for x in jitted(own)], [x.numpy() for x in draw(other)])


def test_operations_that_use_the_host():
    mask = np.arange(N) % 3 == 0
    check(lambda x: xp.sort(x)[np.arange(N) % 3 == 0], lambda x: np.sort(x)[mask])
    power = ka.jit(lambda n: n**n)
    assert [power(CPU.full(1, n)).item() for n in (1, 2, 3)] == [1, 4, 27]
    with pytest.raises(ValueError, match="negative"):
        power(CPU.full(1, -1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.numpy(),
        lambda x: float(x[0]),
        lambda x: 1 if x[0] else 2,
        lambda x: print(x),
        lambda x: x[x > 0],
        lambda x: add(np.zeros(N) + 1, x, ndrange=N),
        lambda x: CPU.default_stream.query(),
        lambda x: CPU.capture().__enter__(),
        lambda x: shift(x, np.random.rand(), ndrange=N),
        lambda x: add(x, np.random.rand(N), ndrange=N),
        lambda x: x.__setitem__(0, np.random.rand()),
        lambda x: xp.random.default_rng(backend=CPU).random(100),
    ],
)
def test_refusal_names_the_line(function):
    assert "lambda x" in refusal(function)


@pytest.mark.parametrize("function", [lambda x: x.tolist(), lambda x: np.median(x), lambda x: x.tobytes()])
def test_what_only_numpy_can_do_is_refused(function):
    assert "lambda x" in refusal(function, np.ones(N))


def test_write_to_a_hidden_numpy_array_is_refused():
    hidden = functools.cache(lambda: np.ones(N))
    assert "lambda x" in refusal(lambda x: CPU.asarray(hidden()).fill(1))


def test_caught_errors_are_refused():
    def reads(x):
        with contextlib.suppress(ka.LaunchError):
            x.numpy()

    def faults(x):
        with contextlib.suppress(IndexError):
            shift(x, 1.0, ndrange=N + 1)

    assert "x.numpy()" in refusal(reads)
    assert "+= by" in refusal(faults)


def test_work_on_another_thread_is_refused():
    def function(x):
        worker = threading.Thread(target=lambda: shift(x, 1.0, ndrange=N))
        worker.start()
        worker.join()

    assert "shift(x" in refusal(function)


def test_recording_keeps_no_array():
    seen = []

    def function(x):
        temporary = x.copy()
        gone = weakref.ref(temporary._allocation)
        del temporary
        assert gone() is None

    jitted = ka.jit(function)
    for _ in range(3):
        x = CPU.ones(N)
        seen.append(weakref.ref(x._allocation))
        jitted(x)
    del x
    assert [each() for each in seen] == [None] * 3


def test_host_step_keeps_its_default_backend(device):
    @ka.jit
    def jitted():
        with CPU:
            return ka.eager(xp.ones)(2)

    assert [jitted().backend for _ in range(4)] == [CPU] * 4


def test_host_step_may_give_numpy_other_layouts_and_its_own_argument():
    calls = itertools.count()

    @ka.eager
    def solve(x):
        doubled = np.asarray(x) * 2
        return reversed_view(doubled) if next(calls) % 2 else doubled, x

    def function(x):
        doubled, same = solve(x)
        add(same, doubled, ndrange=N)
        return doubled

    for convert in (np.array, CPU.asarray):
        check(function, lambda x: np.multiply(x, 3, out=x) * 2 / 3, convert)


def test_branch_on_what_the_host_read_is_right():
    @ka.jit
    def jitted(x):
        if ka.eager(float)(x[0]) > 1.5:
            shift(x, 10.0, ndrange=N)
        return x[0]

    assert [jitted(CPU.full(N, v)).item() for v in (1.0, 1.0, 2.0, 1.0)] == [1, 1, 12, 1]

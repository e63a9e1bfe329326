"""Records replayed on other buffers and numbers."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import ka
from ka.abi.contract import Allocation
from ka.device import recording
from ka.memory.views import address_of, allocation_of, array_at, current_queue
from ka.program.arena import Lifetimes, assign_offsets
from ka.program.graphs import Capture
from ka.program.pinning import pin_buffers
from ka.program.record import CopyEntry, LaunchEntry, Parameter, ProgramBuffer, Record
from ka.program.replay import Replay, stop_of


@pytest.fixture
def backend(ka_backend):
    if ka_backend.name == "debug":
        pytest.skip("it records the user's function as a host call")
    return ka_backend


@ka.kernel
def blend(y, x, scale, shift):
    i = ka.global_id()
    y[i] = scale * x[(i + 1) % len(x)] + x[min(i, len(x) - 1) + shift]


def blended(x, scale):
    return np.float32(scale) * np.roll(x, -1) + x


def record_of(backend, function, inputs):
    """Every launch takes the parameters for its scalars. The function returns its outputs."""
    with recording.under(capture := Capture(backend)):
        outputs = function(*inputs)
    buffers = {allocation: buffer for buffer, allocation in capture.bindings.items()}
    entries = [
        replace(each, scalars=list(map(Parameter, range(len(each.scalars))))) if isinstance(each, LaunchEntry) else each
        for each in capture.entries
    ]
    return Record(backend, entries, *[[buffers[allocation_of(each)] for each in group] for group in (inputs, outputs)])


def run(replay, arrays, parameters):
    backend = replay.record.backend
    allocations, addresses = list(map(allocation_of, arrays)), list(map(address_of, arrays))
    outputs = replay.run(allocations, parameters, current_queue(backend), addresses)
    return [array_at(backend, each, each.address, (each.nbytes // 4,), (4,), np.dtype("f4")) for each in outputs]


def zeros(backend, n):
    array = backend.empty(n, np.float32)
    current_queue(backend).clear(allocation_of(array), address_of(array), array.nbytes)
    return array


def chain(backend, n, steps):
    """Steps through temporaries. Gives the last, and zeros."""

    def function(x):
        x = x.copy()
        for _ in range(steps):
            blend(y := backend.empty(n, np.float32), x, np.float32(0), 0, ndrange=n)
            x = y
        return x, zeros(backend, n)

    return record_of(backend, function, [backend.empty(n, np.float32)])


def chained(x, scale, steps):
    for _ in range(steps):
        x = blended(x, scale)
    return x


@pytest.mark.parametrize(("n", "steps"), [(5, 1), (1000, 20), (300_001, 6)])
def test_a_replay_takes_new_buffers_and_numbers(backend, n, steps):
    replay, values = Replay(chain(backend, n, steps)), np.random.default_rng(0).random(n + 3, np.float32)
    x = backend.asarray(values, copy=True)
    results = [run(replay, [x[k : k + n]], [k / 4, 0]) for k in range(4)]
    with ka.profile() as profile:
        results.append(run(replay, [x[3:]], [1.0, 0]))
    assert [(row.kernel, row.launches) for row in profile.rows] == [("blend", steps)]
    for k, (last, cleared) in enumerate(results):
        np.testing.assert_allclose(last.numpy(), chained(values[min(k, 3) :][:n], k / 4, steps), rtol=1e-5)
        assert not cleared.numpy().any()


def test_threads_and_streams_share_a_replay(backend):
    n, steps = 20_000, 8
    replay, values = Replay(chain(backend, n, steps)), np.random.default_rng(0).random((4, n), np.float32)

    def work(k):
        with backend.stream() if k % 2 else backend:
            x = backend.asarray(values[k], copy=True)
            return [last.numpy() for last, _ in [run(replay, [x], [k, 0]) for _ in range(10)]]

    with ThreadPoolExecutor(4) as pool:
        for k, results in enumerate(pool.map(work, range(4))):
            np.testing.assert_allclose(results, [chained(values[k], k, steps)] * 10, rtol=1e-5)


@pytest.mark.parametrize("n", [8, 300_001])
def test_a_number_that_leaves_an_array_faults(backend, n):
    replay, x = Replay(chain(backend, n, 6)), backend.ones(n, np.float32)
    for _ in range(2):
        assert run(replay, [x], [1.0, 0])[0].numpy().tolist() == [64] * n
        with pytest.raises(ka.KernelIndexError, match=f"index {n} is out of bounds") as caught:
            run(replay, [x], [1.0, 1])
            backend.synchronize()
        if backend.device.is_host:
            assert stop_of(caught.value).entry is replay.record.entries[1]


@ka.kernel
def scatter(y, x, period):
    i = ka.global_id()
    y[(i + 1) % period] += x[i]
    y[i % period] += x[i]


def test_atomics_are_right_for_any_period():
    cpu, n = ka.backend("cpu"), 1 << 18

    def function(x):
        scatter(y := zeros(cpu, n), x, n, ndrange=n)
        return [y]

    x = cpu.ones(n, np.float32)
    replay = Replay(record_of(cpu, function, [x]))
    for period in (n, n, 3, n // 2 + 1, n):
        expected = sum(np.bincount((np.arange(n) + k) % period, minlength=n) for k in (0, 1))
        np.testing.assert_array_equal(run(replay, [x], [period])[0].numpy(), expected)


def test_buffers_that_many_launches_use_are_pinned(backend):
    def function(x):
        y = backend.empty(40, np.float32)
        for k in range(20):
            blend(y[2 * k : 2 * k + 2], x[k + 3 : k + 5][::-1], np.float32(0), 0, ndrange=2)
        return [y]

    values = np.arange(30, dtype=np.float32)
    record = pin_buffers(record_of(backend, function, [x := backend.asarray(values, copy=True)]))
    assert [type(each) for each in record.entries] == [CopyEntry, *[LaunchEntry] * 20, CopyEntry]
    assert not {view.buffer for each in record.entries[1:-1] for view in each.views} & {*record.inputs, *record.outputs}
    expected = np.concatenate([blended(values[k + 3 : k + 5][::-1], 2) for k in range(20)])
    np.testing.assert_array_equal(run(Replay(record), [x], [2.0, 0])[0].numpy(), expected)


def test_live_temporaries_never_share_bytes():
    rng, lives, spans = np.random.default_rng(0), Lifetimes({}, {}), {}
    for number in range(300):
        buffer = ProgramBuffer(number, None, Allocation(0, int(rng.integers(1, 5000)), None))
        first, last = spans[buffer] = number // 2, number // 2 + int(rng.integers(0, 12))
        lives.starts.setdefault(first, []).append(buffer)
        lives.ends.setdefault(last, []).append(buffer)
    offsets, size = assign_offsets(lives)
    for a, b in itertools.combinations(spans, 2):
        if spans[a][0] <= spans[b][1] and spans[b][0] <= spans[a][1]:
            assert offsets[a] + a.nbytes <= offsets[b] or offsets[b] + b.nbytes <= offsets[a]
    peak = max(sum(each.nbytes for each, (first, last) in spans.items() if first <= n <= last) for n in range(150))
    assert max(offsets[each] + each.nbytes for each in spans) <= size <= 1.5 * peak


@ka.kernel
def tally(sums, least, x):
    i = ka.global_id()
    ka.atomic_add(sums, int(x[i]) % len(sums), x[i])
    ka.atomic_min(least, int(x[i]) % len(least), i)


@pytest.mark.parametrize("stride", [1, 2])
def test_each_threads_copies_are_merged_into_arrays_that_move(stride):
    cpu, n = ka.backend("cpu"), 1 << 18

    def function(sums, least, x):
        for _ in range(3):
            tally(sums[::stride], least, x, ndrange=n)
        return []

    def arrays(values):
        return [cpu.ones(4000 * stride), cpu.asarray(np.full(50, n, np.int32), copy=True), cpu.asarray(values)]

    given = [arrays(values) for values in np.random.default_rng(0).integers(0, 9000, (8, n)).astype(float)]
    replay = Replay(record_of(cpu, function, given[0]))
    for sums, least, x in given:
        run(replay, [sums, least, x], [])
        cells = x.numpy().astype(int)
        np.testing.assert_array_equal(sums.numpy()[::stride], 1 + 3 * np.bincount(cells % 4000, cells))
        np.testing.assert_array_equal(least.numpy(), np.unique(cells % 50, return_index=True)[1])

"""The order of items is changed by permuting their data. An exact sum is `math.fsum`'s."""

import math
import threading

import numpy as np
import pytest

import ka
import ka.array as xp
from ka import ad

N = 3000
rng = np.random.default_rng(0)
VALUES = rng.standard_normal(N) * 10.0 ** rng.integers(-4, 4, N)
KEYS = rng.integers(0, 5, N)
ORDERS = [np.arange(N), rng.permutation(N)]


@pytest.fixture(autouse=True)
def mode(monkeypatch):
    """The CPU adds integers too, as the other devices do."""
    monkeypatch.setattr(ka.backend("cpu").device, "orders_adds", False)
    with ka.deterministic():
        yield


def exact(values, keys, cells):
    return np.array([math.fsum(values[keys == cell].tolist()) for cell in range(cells)])


@ka.kernel
def scatter(y, keys, values):
    i = ka.global_id()
    y[keys[i]] += values[i]


def scattered(backend, keys, values, cells=5, launch=scatter):
    y = backend.zeros(cells, values.dtype)
    launch(y, backend.asarray(keys), backend.asarray(values), ndrange=len(keys))
    return y.numpy()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sums_are_the_exact_ones_rounded(ka_backend, dtype):
    limits = np.finfo(dtype)
    rare = [[np.inf, 1], [-np.inf, -np.inf], [np.inf, -np.inf], [np.nan, -np.inf], [limits.max, -limits.max / 2]]
    rare += [[limits.smallest_subnormal] * 2]
    values = np.concatenate([VALUES, *rare]).astype(dtype)
    keys = np.concatenate([KEYS, np.arange(5, 11).repeat(2)])
    expected = [*exact(values, keys, 5), np.inf, -np.inf, np.nan, np.nan, limits.max / 2, 2 * rare[-1][0], 0]
    found = {scattered(ka_backend, keys[p], values[p], 12).tobytes() for p in map(rng.permutation, [len(keys)] * 8)}
    assert len(found) == 1  # the later launches were warm
    np.testing.assert_array_equal(np.frombuffer(found.pop(), dtype), np.array(expected, dtype))


def test_local_memory_tickets_and_updates_in_place(ka_backend):
    @ka.kernel
    def tangled(local, by_ticket, total, ticket, keys, values):
        i, tile = ka.global_id(), ka.local_array(5, np.float32)
        if i < 5:
            tile[i] = 1
        ka.barrier()
        for n in range(i, len(keys), 8):
            ka.atomic_add(tile, keys[n], values[n])
            ka.atomic_add(by_ticket, min(ka.atomic_add(ticket, 0, 1), 0), np.float64(values[n]))
            values[n] *= 2
            ka.atomic_add(total, (), values[n])
        ka.barrier()
        if i < 5:
            local[i] = tile[i]

    singles, found = VALUES.astype(np.float32), set()
    for order in ORDERS:
        outs = [ka_backend.zeros(*each) for each in [(5, "f"), (1, "d"), ((), "f"), (1, "i")]]
        values = ka_backend.asarray(singles[order])
        tangled(*outs, ka_backend.asarray(KEYS[order]), values, ndrange=8, workgroup=8)
        local, by_ticket, total, ticket = [out.numpy() for out in outs]
        if not ka_backend.device.is_host:  # whose one thread has a fixed order
            np.testing.assert_allclose(local, 1 + exact(singles, KEYS, 5), rtol=2e-7)
        whole = math.fsum(singles.tolist())
        assert (by_ticket[0], total, ticket[0]) == (pytest.approx(whole, rel=4e-16), np.float32(2 * whole), N)
        np.testing.assert_array_equal(values.numpy(), 2 * singles[order])
        found.add((by_ticket.tobytes(), ka_backend.device.is_host or local.tobytes()))
    assert len(found) == 1


@ka.kernel
def look_up(y, table, keys, values, scale):
    i = ka.global_id()
    y[i] = table[keys[i]] * values[i] * scale


def test_gradients_plain_and_jitted(quick_backend):
    def gradients(table, keys, values):
        def loss(table, scale):
            y = xp.empty_like(values)
            look_up(y, table, keys, values, scale, ndrange=N)
            return y

        return ad.vjp(loss, table, 2.0)[1](xp.ones_like(values))

    table, found = quick_backend.ones(5, np.float64), set()
    for run in [gradients, *[ka.jit(gradients)] * 2]:
        for order in ORDERS:
            by_table, by_scale = run(table, quick_backend.asarray(KEYS[order]), quick_backend.asarray(VALUES[order]))
            found.add((*by_table.tolist(), float(by_scale)))
    assert found == {(*2 * exact(VALUES, KEYS, 5), math.fsum(VALUES))}


def test_the_lowest_of_equal_maxima_takes_the_gradient(quick_backend):
    @ka.kernel
    def largest(best, x):
        i = ka.global_id()
        ka.atomic_max(best, i % 2, x[i])

    x = np.minimum(np.arange(N), 2000.0)
    best, dx = quick_backend.asarray([0.0, 5000.0]), quick_backend.zeros(N, np.float64)
    ad.reverse(largest, ad.Duplicated(best, xp.ones_like(best)), ad.Duplicated(quick_backend.asarray(x), dx), ndrange=N)
    assert (best.tolist(), np.flatnonzero(dx.numpy()).tolist()) == ([2000, 5000], [2000])


def test_complex_shadows_that_overlap_themselves():
    @ka.kernel
    def read(y, windows, keys):
        i = ka.global_id()
        y[i] = windows[keys[i], i % 2]

    x, dx = np.zeros((2, 12), complex)
    windows = [np.lib.stride_tricks.sliding_window_view(each[::-2], 2, writeable=True) for each in (x, dx)]
    ad.reverse(read, ad.Duplicated(np.zeros(N, complex), VALUES * (1 + 2j)), ad.Duplicated(*windows), KEYS, ndrange=N)
    np.testing.assert_array_equal(dx[::-2], exact(VALUES, KEYS + np.arange(N) % 2, 6) * (1 + 2j))
    assert not dx[::2].any()


def test_what_depends_on_order_is_refused():
    @ka.kernel
    def running(out, total):
        out[ka.global_id()] = ka.atomic_add(total, 0, 1.0)

    with pytest.raises(ka.LaunchError, match=r"(?s)its result depends on the order of items.*atomic_add\(total"):
        running(np.zeros(4), np.zeros(1), ndrange=4)
    thread = threading.Thread(target=running, args=(out := np.zeros(4), np.zeros(1)), kwargs={"ndrange": 4})
    thread.start(), thread.join()
    assert sorted(out) == [0, 1, 2, 3]  # the mode is this thread's


def test_plans_and_graphs_from_outside_the_mode_and_torchs_switch():
    torch = pytest.importorskip("torch")
    cpu, values, found = ka.backend("cpu"), np.array([1e8, 1, -1e8], np.float32), []
    keys, y = np.zeros(3, int), np.zeros(1, np.float32)

    def outside():
        for _ in range(8):
            scattered(cpu, keys, values, 1)
        with cpu.capture() as graph:
            scatter(y, keys, values, ndrange=3)
        torch.use_deterministic_algorithms(True)
        try:
            found.append(scattered(cpu, keys, values, 1)[0])
            graph.launch()
        finally:
            torch.use_deterministic_algorithms(False)

    thread = threading.Thread(target=outside)
    thread.start(), thread.join()
    assert (found, y[0]) == ([1], 1)

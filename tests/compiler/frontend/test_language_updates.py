"""`a[k] += v` adds every item's share, and other updates that items would certainly lose are refused."""

import dataclasses
import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ka
from ka import ad
from ka.testing import check_gradients
from ka.testing.suite.support import COMPLEX, REALS, supported

N = 96


def serially(function, *args, ndrange):
    """Plain Python on NumPy, for a function whose first parameter is the item's id."""
    for index in np.ndindex(ndrange):
        function(index if len(index) > 1 else index[0], *args)


def launch(function, *args, **options):
    def body(*args):
        function(ka.global_id(), *args)

    ka.kernel(body)(*args, **options)


def deposit(row, j, v):
    row[j] += v


def one_cell(i, y, z, x, at):
    y[0] += x[i]
    y[-1] -= 2 * x[i]
    y[i % 2 + 1] += 1
    y[i // 32 + 3] += x[i]


def histogram(i, y, z, x, at):
    y[at[i]] += 1
    if x[i] > 2:
        z[at[i] % 3, at[i] // 3] -= x[i]


def neighbours(i, y, z, x, at):
    y[i // 16] += x[i]
    y[i // 16 + 1] += x[i]


def views(i, y, z, x, at):
    row = z[i % 3]
    row[1] += x[i]
    deposit(z.T[2], i % 3, x[i])
    z[1, :] += x[i]
    row -= x[:3]
    y[2:4] += (1, x[i])


def loops(i, y, z, x, at):
    for k in range(at[i]):
        y[k] += x[i]
    k = 0
    while k < 3:
        z[k, k] += k
        k += 1


def chosen_array(i, y, z, x, at):
    (y if x[i] > 2 else z[0])[1] += x[i]
    (y, z[1], z[2])[at[i] % 3][0] -= 1


@pytest.mark.parametrize("function", [one_cell, histogram, neighbours, views, loops, chosen_array])
def test_every_share_is_added(ka_backend, function):
    rng = np.random.default_rng(0)
    x, at = rng.integers(0, 6, N).astype(np.float32), rng.integers(0, 8, N)
    found, expected = ([np.ones(8, np.float32), np.ones((3, 3), np.float32)] for _ in range(2))
    serially(function, *expected, x, at, ndrange=N)
    launch(function, *found, x, at, ndrange=N, backend=ka_backend)
    assert_array_equal(found[0], expected[0])
    assert_array_equal(found[1], expected[1])


def test_sums_along_either_axis_of_a_range(ka_backend):
    @ka.kernel
    def margins(rows, columns, diagonals, total, x):
        i, j = ka.global_id()
        rows[i] += x[i, j]
        columns[j] += x[i, j]
        diagonals[i + j] += x[i, j]
        total += x[i, j]

    x = np.arange(7 * 33, dtype=np.float32).reshape(7, 33)
    outputs = [np.zeros(shape, np.float32) for shape in (7, 33, 39, ())]
    margins(*outputs, x, ndrange=x.shape, backend=ka_backend)
    diagonals = [x[::-1].trace(k) for k in range(-6, 33)]
    for found, expected in zip(outputs, (x.sum(1), x.sum(0), diagonals, x.sum())):
        assert_array_equal(found, expected)


def test_every_type_is_summed(ka_backend):
    @ka.kernel
    def sums(cases):
        i = ka.global_id()
        for y, x in cases:
            y[i % 2] += x[i]
            if y.dtype != np.bool_:
                y[2] -= x[i]

    values = {t: np.arange(N) % 7 * (1 + 2j if t in COMPLEX else 1) for t in supported(ka_backend, REALS + COMPLEX)}
    cases = tuple((np.zeros(3, t), x.astype(t)) for t, x in values.items())
    sums(cases, ndrange=N, backend=ka_backend)
    for y, x in cases:
        taken = 0 if y.dtype == bool else -x.sum().item()
        assert_array_equal(
            y, np.array([x[::2].sum().item(), x[1::2].sum().item(), taken]).astype(y.dtype), str(y.dtype)
        )


def test_mixed_types_are_summed_as_numpy_does(ka_backend):
    def sums(i, cases):
        for y, x in cases:
            y[0] += x[i]
            y[1] += 0

    pairs = [("f4", "i8"), ("f2", "f4"), ("f4", "?"), ("i4", "?"), ("i8", "i1"), ("c8", "f4"), ("?", "i4")]
    pairs += [("i2", "i8"), ("i4", "f4"), ("u1", "f4")]
    values = np.where(np.arange(N) % 3, 1.75, 0)
    found, expected = (tuple((np.full(2, 3).astype(a), values.astype(b)) for a, b in pairs) for _ in range(2))
    serially(sums, expected, ndrange=N)
    launch(sums, found, ndrange=N, backend=ka_backend)
    for (y, _), (z, _), pair in zip(found, expected, pairs):
        assert_array_equal(y, z, str(pair))


def test_members_offsets_and_overlapping_arguments(ka_backend):
    @dataclasses.dataclass
    class Model:
        bins: np.ndarray
        halo: np.ndarray

        def add(self, i):
            self.bins[i % 2] += 1
            self.halo[-1] += 2

    @ka.kernel
    def step(model, a, b):
        i = ka.global_id()
        model.add(i)
        a[i] += 1
        b[i] += 10

    bins, halo, line = np.zeros(2, np.int32), np.zeros(3, np.int32), np.zeros(N + 1, np.int32)
    step(Model(bins, ka.offset(halo, -1)), line[1:], line[:-1], ndrange=N, backend=ka_backend)
    assert (bins.tolist(), halo.tolist(), line.tolist()) == ([N // 2] * 2, [2 * N, 0, 0], [10] + [11] * (N - 1) + [1])


@dataclasses.dataclass
class Periodic:
    cells: np.ndarray

    def __getitem__(self, i):
        return self.cells[i % len(self.cells)]

    def __setitem__(self, i, value):
        self.cells[i % len(self.cells)] = value


def test_an_object_that_stands_for_an_array(ka_backend):
    @ka.kernel
    def count(grid):
        grid[ka.global_id()] += 1

    cells = np.zeros(4, np.float32)
    count(Periodic(cells), ndrange=N, backend=ka_backend)
    assert cells.tolist() == [N / 4] * 4


@pytest.mark.parametrize(("masked", "items"), [(True, 10), (False, 16)])
def test_padding_items_add_only_if_they_run(ka_backend, masked, items):
    @ka.kernel(masked=masked)
    def count(y, z, w):
        y[0] += 1
        z[ka.group_id()] += ka.group_sum(1)
        w[ka.global_id() % ka.global_size()] += 1

    y, z, w = np.zeros(1, np.int32), np.zeros(2, np.int32), np.zeros(10, np.int32)
    count(y, z, w, ndrange=10, workgroup=8, backend=ka_backend)
    assert (y[0], z.tolist()) == (items, [64, (items - 8) ** 2])
    assert_array_equal(w, np.bincount(np.arange(items) % 10))


def test_shares_that_no_launch_can_foresee_are_added_beside_other_accesses(ka_backend):
    @ka.kernel
    def count(y, at):
        y[at[ka.global_id()]] += y[3]

    y = np.array([0, 0, 0, 2], np.float32)
    count(y, np.arange(N) % 3, ndrange=N, backend=ka_backend)
    assert y.tolist() == [2 * N / 3] * 3 + [2]


def test_a_stride_that_is_an_argument_decides_at_each_launch(ka_backend):
    @ka.kernel
    def flat(y, n):
        i, j = ka.global_id()
        y[i * n + j] += 1

    for n in [20] * 6 + [0, 19, 21]:
        y = np.zeros(200, np.float32)
        flat(y, n, ndrange=(5, 20), backend=ka_backend)
        assert_array_equal(y, np.bincount(np.add.outer(np.arange(5) * n, np.arange(20)).ravel(), minlength=200))
        assert ("atomic" in flat.inspect(y, n, ndrange=(5, 20), backend=ka_backend)) == (n < 20)


def test_both_modes_differentiate_sums(ka_backend):
    @ka.kernel
    def squares(y, x, at):
        i = ka.global_id()
        y[at[i]] += x[i] ** 2
        y[0] -= x[i]

    x, at, seed = np.linspace(0, 1, N, dtype=np.float32), np.arange(N) % 3, np.array([1, 2, 3], np.float32)
    y, dy, dx = np.zeros(3, np.float32), seed.copy(), np.zeros_like(x)
    ad.reverse(squares, ad.Duplicated(y, dy), ad.Duplicated(x, dx), at, ndrange=N, backend=ka_backend)
    assert_allclose(y, np.bincount(at, x**2) - [x.sum(), 0, 0], rtol=1e-5)
    assert_allclose(dx, 2 * x * seed[at] - 1, atol=1e-6)
    assert_array_equal(dy, seed)
    dy, dx = np.zeros(3, np.float32), np.ones_like(x)
    ad.forward(squares, ad.Duplicated(y, dy), ad.Duplicated(x, dx), at, ndrange=N, backend=ka_backend)
    assert_allclose(dy, np.bincount(at, 2 * x) - [N, 0, 0], rtol=1e-5)


def test_adds_beside_other_accesses_are_differentiated(ka_backend):
    @ka.kernel
    def mixed(y, summary, x, order):
        i = ka.global_id()
        y[order[i]] += y[order[i]] * x[i]
        y[order[i]] *= x[i]
        y[order[i]] -= x[i] ** 2
        ka.atomic_max(summary, 1, x[i])
        if i == 0:
            summary[0] += x[3]

    x, order = np.linspace(1, 2, 8), np.arange(8) * 3 % 8
    check_gradients(mixed, x[::-1].copy(), np.zeros(2), x, order, ndrange=8, backend=ka_backend)


# Each of these is launched on vectors `y` and `x`, a matrix `c` and the number 4.


def saxpy(y, x, c, n):
    y[ka.global_id()] += n * x[ka.global_id()]


def shifted_and_reversed(y, x, c, n):
    i = ka.global_id()
    y[len(y) - 1 - i - (n if n > 2 else 0) + int(x[0])] -= 1


def components(y, x, c, n):
    i = ka.global_id()
    for k in range(2):
        y[3 * i + k] += 1
    y[3 * i + 2] += 1


def own_row(y, x, c, n):
    i = ka.global_id()
    c[i, :] += 1
    for j in range(n):
        y[i * n + j] += c[i, j]


def planes(y, x, c, n):
    for k in ka.unroll(range(3)):
        y[k * ka.global_size() + ka.global_id()] += 1


def chunks(y, x, c, n):
    i = ka.global_id()
    for k in range(i * n, min((i + 1) * n, len(y))):
        y[k] += 1


def grid_stride(y, x, c, n):
    for k in range(ka.global_id(), len(y), ka.global_size()):
        y[k] += 1


def grid_stride_by_hand(y, x, c, n):
    k = ka.group_id() * ka.group_size() + ka.local_id()
    while k < len(y):
        y[k] += 1
        k += ka.num_groups() * ka.group_size()


def row_for_each_group(y, x, c, n):
    for k in range(ka.local_id(), n, ka.group_size()):
        y[ka.group_id() * n + k] += 1
        c[ka.group_id(), k] += 1


def row_for_each_group_by_hand(y, x, c, n):
    k = ka.local_id()
    while k < n:
        y[ka.group_id() * n + k] += 1
        k += ka.group_size()


def tiles(y, x, c, n):
    for k in range(4):
        y[(ka.group_id() * 4 + k) * ka.group_size() + ka.local_id()] += 1


def leader(y, x, c, n):
    total = ka.group_sum(x[ka.global_id()])
    if ka.local_id() == 0 and total > 0:
        y[ka.group_id()] += total
    if ka.local_id():
        return
    c[ka.group_id(), 0] += total


def one_item(y, x, c, n):
    if ka.global_id() == n:
        y[0] += 1


def divided(y, x, c, n):
    i = ka.global_id()
    c[i // n, i % n] += 1
    if i % 2 == 0:
        y[i // 2] += 1


def rotated(y, x, c, n):
    y[(ka.global_id() + n) % len(y)] += 1
    c[ka.global_id() ^ n, 0] += 1


def narrow(y, x, c, n):
    y[ka.global_id() * np.int32(n) + 1] += 1


def matmul(y, x, c, n):
    i, j = ka.global_id()
    for k in range(n):
        c[i, j] += x[k]


def flattened(y, x, c, n):
    i, j = ka.global_id()
    y[i * c.shape[1] + j] += c[i, j]


def linear(y, x, c, n):
    y[ka.global_linear_id()] += 1
    if ka.local_linear_id() == 0:
        c[ka.group_id()] += 1


def diagonal(y, x, c, n):
    i, j = ka.global_id()
    if i == j:
        y[i] += 1


def register_tile(y, x, c, n):
    i, j = ka.global_id()
    for a in ka.unroll(range(2)):
        for b in ka.unroll(range(2)):
            y[(2 * i + a) * 2 * n + 2 * j + b] += 1


ALONG_ONE_AXIS = [saxpy, shifted_and_reversed, components, own_row, planes, chunks, grid_stride, grid_stride_by_hand]
ALONG_ONE_AXIS += [row_for_each_group, row_for_each_group_by_hand, tiles, leader, one_item, divided, rotated]
OWNED = [(function, 32) for function in ALONG_ONE_AXIS] + [(saxpy, range(30, 0, -3)), (components, range(1, 30, 2))]
OWNED += [(narrow, 32)] + [(function, (16, 4)) for function in (matmul, flattened, linear, diagonal, register_tile)]


@pytest.mark.parametrize(("function", "ndrange"), OWNED)
def test_an_add_to_the_items_own_cell_is_a_plain_store(function, ndrange):
    arguments = np.zeros(256), np.zeros(32), np.zeros((32, 4)), 4
    workgroup = (4, 2) if isinstance(ndrange, tuple) else 8
    assert "atomic" not in ka.kernel(function).inspect(*arguments, ndrange=ndrange, workgroup=workgroup)


def maximum(y, x):
    y[0] = max(y[0], x[ka.global_id()])  # here


def by_choice(y, x):
    y[0] = x[ka.global_id()] if x[ka.global_id()] > y[0] else y[0]  # here


def product(y, x):
    y[-1] *= x[ka.global_id()]  # here


def spelt_out(y, x):
    old = y[0]
    for k in range(len(x)):
        old += x[k]
    y[0] = old  # here


def among_others(y, x):
    y[1] = y[:3].sum()  # here


def by_way_of_a_private_array(y, x):
    kept = ka.private_array(2, y.dtype)
    kept[:] = y[:2]
    y[0] = kept[0] + 1  # here


def pairs(y, x):
    i = ka.global_id()
    y[i // 2] = y[i // 2] * 2  # here


def overlapping_windows(y, x):
    for k in range(2):
        y[ka.global_id() + k] *= 2  # here


def also_read(y, x):
    i = ka.global_id()
    y[0] += x[i]  # here
    x[i] = y[0]


def within_bounds(y, x):
    i = ka.global_id()
    if i >= len(x):
        return
    if i < len(y):
        y[:2] /= x[i]  # here


def in_a_tile(y, x):
    tile = ka.local_array(1, x.dtype)
    tile[0] += x[ka.global_id()]  # here
    ka.barrier()
    y[ka.global_id()] = tile[0]


def by_each_leader(y, x):
    best = ka.group_max(x[ka.global_id()])
    if ka.local_id() == 0:
        y[0] = max(y[0], best)  # here


RACES = [maximum, by_choice, product, spelt_out, pairs, overlapping_windows, also_read, within_bounds]
RACES += [among_others, by_way_of_a_private_array, in_a_tile, by_each_leader]


@pytest.mark.parametrize("function", RACES)
def test_a_certain_race_is_refused_but_one_item_may_do_the_same(ka_backend, function):
    kernel = ka.kernel(function, masked=True).bind(ka_backend, 8)
    y, x = np.full(2001, 2, np.float32), np.full(2000, 4, np.float32)
    for _ in range(8):  # until the launch is native
        kernel(y, x, ndrange=1)
    assert (y != 2).any()
    before = y.copy()
    lines, first = inspect.getsourcelines(function)
    for size in (9, 2000):
        with pytest.raises(ka.RaceError, match="(?s)would both write.*ka.atomic_") as caught:
            kernel(y, x, ndrange=size)
        assert lines[caught.value.location.line - first].endswith("# here\n")
    assert_array_equal(y, before)


def test_a_race_depends_on_extents_and_arguments(ka_backend):
    @ka.kernel
    def scale(y, period):
        i, _ = ka.global_id()
        y[i % period] *= 2

    y = np.ones(1500, np.float32)
    for _ in range(6):
        scale(y, 1500, ndrange=(1500, 1), backend=ka_backend)
    for period, ndrange, items in [(1500, (1500, 2), r"\(0, 0\) and \(0, 1\)"), (1400, (1500, 1), r"\(1400, 0\)")]:
        with pytest.raises(ka.RaceError, match=items):
            scale(y, period, ndrange=ndrange, backend=ka_backend)
    assert (y == 64).all()


def test_a_sum_into_an_array_that_is_read_under_another_name_is_refused(ka_backend):
    @ka.kernel
    def total(y, x):
        y[0] += x[ka.global_id()]

    x = np.ones(8, np.float32)
    with pytest.raises(ka.RaceError, match="also reads y as x, which overlaps it"):
        total(x[:1], x, ndrange=8, backend=ka_backend)


def test_races_are_refused_in_graphs_and_derivatives(ka_backend):
    kernel = ka.kernel(product)
    y, x = (ka.array.ones(4, dtype=np.float32, device=ka_backend) for _ in range(2))
    with pytest.raises(ka.RaceError), ka.Graph(ka_backend):
        kernel(y, x, ndrange=4)
    for mode in (ad.forward, ad.reverse):
        with pytest.raises(ka.RaceError):
            mode(kernel, ad.Duplicated(y, ad.make_zero(y)), x, ndrange=4)

    def loss(x):
        kernel(y, x, ndrange=4)
        return y.sum()

    with pytest.raises(ka.RaceError):
        ad.grad(loss)(x)


def test_guarded_updates_are_not_refused(ka_backend):
    @ka.kernel
    def guarded(y, x, chosen):
        i, me = ka.global_id(), ka.local_id()
        if i == chosen:
            y[0] *= 2
        if x[i] == 3:
            y[1] *= 3
        for turn in range(ka.group_size()):
            if me == turn:
                y[2 + ka.group_id()] *= 2
            ka.barrier()
        y[4 + i] *= 2
        ka.barrier()
        y[4 + (i ^ 1)] *= 3
        if x[i] != 5:
            return
        y[12] *= 5

    y = np.ones(13, np.float32)
    guarded(y, np.arange(8, dtype=np.float32), 6, ndrange=8, workgroup=4, backend=ka_backend)
    assert y.tolist() == [2, 3, 16, 16] + [6] * 8 + [5]


def test_a_store_that_this_launch_does_not_base_on_the_old_value_is_no_update():
    @ka.kernel
    def flag(y, keep):
        y[0] = (y[0] if keep else 0) + 1

    y = np.zeros(1)
    flag(y, False, ndrange=N, backend="cpu")
    assert y[0] == 1
    with pytest.raises(ka.RaceError):
        flag(y, True, ndrange=N, backend="cpu")


def test_an_update_under_a_lock_is_not_refused():
    @ka.kernel
    def locked(y, lock):
        while ka.atomic_cas(lock, 0, 0, 1):
            pass
        y[0] = 2 * y[0] + 1
        ka.atomic_exchange(lock, 0, 0)

    y = np.zeros(1, np.int64)
    locked(y, np.zeros(1, np.int32), ndrange=20, backend="cpu")
    assert y[0] == 2**20 - 1


@pytest.mark.parametrize("count", [1000, 1_000_000])
def test_many_groups_and_threads_add_to_one_cell(ka_backend, count):
    if ka_backend.name == "debug" and count > 1000:
        pytest.skip("too slow to interpret")

    @ka.kernel
    def total(one, two, x):
        i = ka.global_id()
        one[0] += x[i]
        two[i % 2] += x[i]

    one, two = np.zeros(1, np.float32), np.zeros(2, np.float32)
    total(one, two, np.ones(count, np.float32), ndrange=count, backend=ka_backend)
    assert (one.tolist(), two.tolist()) == ([count], [count / 2] * 2)

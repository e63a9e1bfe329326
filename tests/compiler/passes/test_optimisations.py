"""What the passes make of ordinary kernels. `test_random_ir` shows that they keep the meaning."""

from collections import Counter

import numpy as np
import pytest

import ka
from ka import ad
from ka.compiler.passes.dead_code import remove_dead_code
from ka.compiler.passes.pipeline import lower
from ka.compiler.passes.retire_on_fault import retire_on_fault
from ka.ir import F16, U32, U64, Scope, hints

f64 = np.zeros


def prepared(function, *args, ndrange=16, workgroup=None, **options):
    launch = {"ndrange": ndrange, "workgroup": workgroup, "backend": "cpu"}
    return ka.kernel(**options)(function)._resolve(args, launch).launch.overload.prepared()


def lowered(*args, **options):
    return lower(prepared(*args, **options))[0]


def census(block):
    return Counter(op.name for op in block.walk())


def hot_loops(kernel):
    """The census of each innermost loop that touches memory."""
    counts = [census(op.blocks[0]) for op in kernel.body.walk() if op.name in ("for", "loop")]
    return [count for count in counts if count["load"] + count["store"] and not count["for"] + count["loop"]]


def test_a_stencil_has_one_check_and_loads_each_element_once():
    def stencil(out, u):
        y, x = ka.global_id()
        j, i = y + 1, x + 1
        out[y, x] = u[j - 1, i] + u[j + 1, i] + u[j, i - 1] + u[j, (i + 2) - 1] - 4 * u[j, i] + u[y + 1, x + 1]

    kernel = lowered(stencil, f64((4, 4)), f64((6, 6)), ndrange=(4, 4))
    (check,) = [op for op in kernel.body.walk() if op.name == "check"]
    assert len(check.args[0].op.args) == 2 * 4  # two indices against two arrays
    assert census(kernel.body)["load"] == 5


def test_periodic_neighbours_are_shared(ka_backend):
    def fluxes(out, u, n):
        def flux(i):
            return u[i % n] - 2 * u[(i - 1) % n]

        i = ka.global_id()
        out[i] = flux((i + 1) % n) - flux(i)

    out, u = f64(16), np.arange(16.0) ** 2
    assert census(prepared(fluxes, out, u, 16).body)["load"] == 3
    ka.kernel(fluxes)(out, u, 16, ndrange=16, backend=ka_backend)
    np.testing.assert_array_equal(out, np.roll(u, -1) - 3 * u + 2 * np.roll(u, 1))


def test_a_remainder_of_a_huge_number_is_not_regrouped():
    @ka.kernel
    def twice(out, x, n):
        out[0] = (x % n + 2) % n

    out = np.zeros(1, np.int64)
    twice(out, 2**63 - 1, 10, ndrange=1, backend="cpu")
    assert out[0] == (2**63 + 1) % 10


def test_loads_are_repeated_after_a_store_that_may_overlap():
    def twice(a, b):
        i = ka.global_id()
        a[i] = b[i] + 1
        a[i] = b[i] * 2

    a = f64(16)
    assert [census(prepared(twice, a, b).body)["load"] for b in (f64(16), a)] == [1, 2]


def test_checks_leave_counted_loops():
    def sums(out, a, b, stride):
        i = ka.global_id()
        total, n = 0.0, 0
        for j in range(a.shape[0]):
            for k in range(a.shape[1] - 1, 0, -2):
                total += a[j, k] * a[j, k - 1] * b[j * stride + k]
        while n < len(b):
            total += b[n] * b[i]
            n += 1
        out[i] = total

    loops = hot_loops(lowered(sums, f64(16), f64((4, 4)), f64(16), 4))
    assert [(count["load"], count["check"]) for count in loops] == [(3, 0), (1, 0)]


def test_a_gather_keeps_only_its_own_check():
    def csr(y, starts, columns, values, x):
        row, total = ka.global_id(), 0.0
        for n in range(starts[row], starts[row + 1]):
            total += values[n] * x[columns[n]]
        y[row] = total

    indices = np.zeros(17, np.int32)
    assert [count["check"] for count in hot_loops(lowered(csr, f64(16), indices, indices, f64(4), f64(4)))] == [1, 2]


def test_a_recurrence_stays_in_a_register():
    def running(x):
        for k in range(1, len(x)):
            x[k, ka.global_id()] += x[k - 1, ka.global_id()]

    assert [count["load"] for count in hot_loops(lowered(running, f64((4, 16))))] == [1]


def test_ranges_remove_checks_and_signed_division():
    def ranged(out, bytes_):
        me, tile = ka.local_id(), ka.local_array(256, np.float64)
        for n in range(len(bytes_)):
            tile[bytes_[n]] += tile[(me + n) % 256] + tile[me // 3] + tile[min(n, 255)] + n // 7
        if me < 128:
            tile[me] += tile[me + 128]
        for n in range(len(out)):
            out[n] = tile[n & 63] / 4

    kernel = lowered(ranged, f64(16), np.zeros(4, np.uint8), ndrange=256, workgroup=256)
    assert {op.result.type for op in kernel.body.walk() if op.name == "floordiv"} == {U32, U64}
    assert not census(kernel.body).keys() & {"check", "mod", "div"}


def test_short_loops_unroll_and_small_private_arrays_vanish():
    def small(out, x):
        i, q = ka.global_id(), ka.private_array((3, 5), np.float64)
        for n in range(len(x)):
            for row in range(3):
                for column in range(5):
                    if x[n] > row:
                        q[row, column] += x[n] * q[2 - row, 4 - column] + 1
        out[i] = q[2, 2] + q[0, 4]

    kernel = prepared(small, f64(16), f64(16))
    assert not kernel.memories(Scope.PRIVATE)
    assert census(kernel.body)["for"] == 1


def test_long_loops_and_large_private_arrays_stay_rolled():
    def large(out, size, trips):
        q = ka.private_array((size, size), np.float64)
        for n in range(trips):
            for row in range(size):
                q[row, n % size] += out[0]
        out[ka.global_id()] = q[1, 2]

    sizes = [
        census(lowered(large, f64(16), ka.Static(n), ka.Static(m)).body).total() for n, m in [(20, 20), (70, 4000)]
    ]
    assert max(sizes) < 1.3 * min(sizes) < 150


def test_branches_become_selects_only_after_differentiation():
    def face(a, b, c):
        return (2 * a + 5 * b - c) / (1 + (a - b) * (a - b)) + (b - c) / (1 + a * c)

    def upwind(out, u, v):
        i = ka.global_id()
        a, b, c, d = u[i], u[i + 1], u[i + 2], u[i + 3]
        out[i] = (face(a, b, c) if v > 0 else face(d, c, b)) + (a if a > 0 and b > 0 else -a)

    before = prepared(upwind, f64(16), f64(19), 1.0)
    after = census(lower(before)[0].body)
    assert not any(op.name == "select" and op.result.type.is_float for op in before.body.walk())
    assert (census(before.body)["div"], after["div"], after["if"]) == (4, 2, 0)


def test_markers_last_until_lowering_and_float16_is_widened():
    def double(x):
        return x + x

    ad.custom_rule(double)(lambda x: (3.0,))

    def marked(a):
        i = ka.global_id()
        a[i] = double(a[i]) * ka.stop_gradient(a[i]) + ka.group_sum(a[i])

    before = prepared(marked, np.zeros(16, np.float16), workgroup=4)
    after = lower(before)[0]
    assert census(before.body).keys() >= {"ruled", "stop_gradient"}
    narrow = {op.name for op in after.body.walk() if F16 in [value.type for value in op.args + op.results]}
    assert narrow <= {"load", "store", "cast", "select", "if"}


def test_a_tiled_loop_gets_no_group_reduction_and_no_check_on_a_gpu():
    def tiled(out, a):
        me, tile, total = ka.local_id(), ka.local_array(16, np.float64), 0.0
        for base in range(0, len(a), 16):
            tile[me] = a[base + me]
            ka.barrier()
            for k in range(16):
                total += tile[k]
            ka.barrier()
        out[ka.global_id()] = total

    (loop,) = hot_loops(retire_on_fault(lowered(tiled, f64(16), f64(32), workgroup=16)))
    assert (loop["group_reduce"], loop["report"], loop["if"]) == (0, 0, 2)


def test_many_returns_do_not_nest_deeply():
    def leaving(out, x):
        for n in ka.unroll(range(400)):
            if x[n] > 0:
                return
        out[ka.global_id()] = 1

    def depth(block):
        return 1 + max((depth(inner) for op in block.ops for inner in op.blocks), default=0)

    assert depth(lowered(leaving, f64(16), f64(400)).body) < 20


@ka.kernel
def faulty(out, a, b, shift, step, count):
    i = ka.global_id()
    total = a[i + 1] + b[i] + a[i + shift]
    for n in range(count):
        total += b[n + 1] + a[2 + step * n]
    out[i] = total


@pytest.mark.parametrize(
    ("sizes", "shift", "step", "count", "message"),
    [
        ((1, 0), 5, 0, 0, "index 1 is out of bounds for a"),
        ((9, 0), 50, 0, 0, "index 0 is out of bounds for b"),
        ((9, 9), -1, 0, 0, "index -1 is out of bounds for a"),
        ((9, 9), 0, 3, 100, "index 11 is out of bounds for a"),
        ((9, 9), 0, -1, 100, "index -1 is out of bounds for a"),
        ((9, 3), 0, 3, 2**63 - 1, "index 3 is out of bounds for b"),
        ((9, 9), 0, 2**62, 5, f"index {2**62 + 2} is out of bounds for a"),  # the last index wraps back to 2
        ((9, 9), 0, -1, 3, None),
        ((2, 1), 0, 1, 0, None),
    ],
)
def test_the_first_bad_access_is_named(ka_backend, sizes, shift, step, count, message):
    out, args = f64(1), (*map(np.ones, sizes), shift, step, count)
    if message:
        with pytest.raises(ka.KernelIndexError, match=message):
            faulty(out, *args, ndrange=1, backend=ka_backend)
    else:
        faulty(out, *args, ndrange=1, backend=ka_backend)
        assert out[0] == 3 + 2 * count


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.complex64])
def test_adds_to_one_cell_leave_their_loop(ka_backend, dtype):
    def sparse_rows(y, rows, starts, columns, x):
        i = ka.global_id()
        row = rows[i]
        for n in range(starts[i], starts[i + 1]):
            y[row] += x[columns[n]]

    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 9, 200)
    rows = np.where(lengths, rng.integers(0, 5, 200), 1 << 40)  # an empty row's index is never used
    columns, x = rng.integers(0, 50, lengths.sum()), np.arange(50).astype(dtype)
    y, expected = np.ones(5, dtype), np.ones(5, dtype)
    np.add.at(expected, np.repeat(rows, lengths), x[columns])
    arguments = y, rows, np.r_[0, lengths.cumsum()], columns, x
    assert not any(loop["atomic"] for loop in hot_loops(lowered(sparse_rows, *arguments, ndrange=200)))
    ka.kernel(sparse_rows)(*arguments, ndrange=200, backend=ka_backend)
    np.testing.assert_array_equal(y, expected)


def test_adds_that_another_name_reads_stay_in_their_loop(ka_backend):
    def double(y, same, n):
        for _ in range(n):
            ka.atomic_add(y, 0, same[0])

    y = np.ones(1, np.int64)
    ka.kernel(double)(y, y, 10, ndrange=1, backend=ka_backend)
    assert y[0] == 1024


def test_hoisted_checks_say_what_they_are():
    def flat_rows(out, x, n, m):
        for j in range(n):
            for k in range(m):
                out[0] = out[0] * x[(n - 1 - j) * m + k]

    def asserting(out, x, n, m):
        for k in range(n):
            assert x[k * m] >= 0

    for function, hint in ((flat_rows, hints.RESCAN), (asserting, hints.VERSIONED)):
        kernel = remove_dead_code(lowered(function, f64(1), f64(64), 8, 8, ndrange=1))
        assert [op.attr for op in kernel.body.walk() if op.name == "if" and op.attr] == [hint]


@pytest.mark.parametrize(("n", "m", "bad"), [(8, 8, None), (8, 9, 64), (2, 1 << 62, 1 << 62), (3, -1, None)])
def test_a_product_of_a_counter_and_a_scalar_is_checked_exactly(ka_backend, n, m, bad):
    @ka.kernel
    def flat_rows(out, x, n, m):
        total = 0.0
        for j in range(n):
            for k in range(min(m, 9)):
                total += x[(n - 1 - j) * m + k]
        out[0] = total

    out = f64(1)
    if bad:
        with pytest.raises(IndexError, match=f"index {bad} is out of bounds for x"):
            flat_rows(out, np.arange(64.0), n, m, ndrange=1, backend=ka_backend)
    else:
        flat_rows(out, np.arange(64.0), n, m, ndrange=1, backend=ka_backend)
        assert out[0] == sum(range(n * m))


def test_the_passes_of_every_stage_go_through_the_pipeline(ka_backend, monkeypatch, capsys):
    if ka_backend.device.runs_python:
        pytest.skip("it has no passes of its own")

    @ka.kernel
    def total(out, x):
        out[0] += ka.group_sum(x[ka.global_id()])

    monkeypatch.setenv("KA_DUMP_IR", "total")
    total.inspect(f64(1), f64(64), ndrange=64, workgroup=32, backend=ka_backend, stage="source")
    stages = {line.split()[1] for line in capsys.readouterr().err.splitlines() if line.startswith("# ")}
    assert stages == {"traced", "prepared", "lowered", "cpu" if ka_backend.device.is_host else "gpu"}

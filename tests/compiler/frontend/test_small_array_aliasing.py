"""Views alias and values copy as in NumPy, through helpers, branches and loops; what cannot is refused."""

import numpy as np
import pytest
from array_harness import agree

import ka

RNG = np.random.default_rng(1)
V, M, COUNTS = RNG.normal(size=(3, 3)), RNG.normal(size=(3, 3, 3)), np.array([0, 1, 3])


def views_see_writes(v, m, n):
    a = 2 * m
    row, turned, flat, kept = a[1], a.T, a.ravel(), a.copy()
    turned[0] += v
    flat[4] = 7
    a.T.ravel()[0] = 9  # a copy
    return a, row, flat, kept


def arguments_are_read_late(v, m, n):
    row, flat, total = m[0], m.reshape(9), v + m[0]
    flat[1:3] = 5
    np.asarray(v)[0] = np.diag(m)[1]
    return row, total, np.diag(m)


def overlaps_read_first(v, m, n):
    a = m + 1
    a[1:] += a[:-1]
    a += a.T
    a[:, 0] = a[1]
    m[0] = m[:, 2]
    m -= m[0]
    v[:] = v[::-1]
    a @= a
    np.add(a, a.T, out=m)
    return a


def constants_can_be_written(v, m, n):
    a, b = np.eye(3), np.arange(3) * 2
    same = a
    a[n % 3, 0] = v[0]
    b += 1
    np.fill_diagonal(same, v)
    return a, b


def a_branch_chooses(v, m, n):
    a, b = v + 1, v + 2
    c = a
    if n:
        c = b
    c[0] = 10
    b[1] = 20
    lazy = v if n > 1 else a
    v[2] = 30
    lazy[0] += 1
    return a, b, c, lazy


def a_loop_carries(v, m, n):
    F = start = np.eye(3)
    p = v
    for _ in range(n):
        F = m @ F
        F[0, 0] += 1
        p = p + F[0]
    F[1, 1] = 5  # is `start` too if the loop never ran
    p[0] = 6
    return F, start, p


def a_loop_swaps(v, m, n):
    old, new, best = v * 1, np.zeros(3), None
    for k in range(n):
        new[:] = np.roll(old, 1) + k
        old, new = new, old
        if best is None or old[0] > best[0]:
            best = old.copy()
    return old, new, v if best is None else best


def sums_start_from_zero(v, m, n):
    total = 0
    for k in range(n + 1):
        total += v * k
    return total[1], m @ total, sum(row * 2 for row in m)


def index_arrays_and_masks(v, m, n):
    a, picks = v * 1, np.array([0, n % 3, 0])
    a[picks] += (1, 2, 4)
    np.add.at(m, (picks, 1), v)
    m[m < 0] *= 2
    v[v > 0] = 0
    m[picks[1:], ::2] = a[:2]
    return a


def fields_of_objects(v, m, n):
    state = {"x": v * 1, "rows": [m[0] * 1, m[1] * 1]}
    for k in range(n):
        state["x"] = state["x"] + state["rows"][k % 2]
        state["rows"][k % 2][0] += 1
    return state["x"], state["rows"]


def stretches_of_run_time_length(v, m, n):
    a = v * 2
    a[:n] += m[0, :n]
    a[3 - n :] = a[:n]
    return a, a[:n].sum(), a[:n] @ v[:n]


def a_constant_loop_keeps_two_names(v, m, n):
    a, row = m * 1, v
    for _ in range(3):
        row += 1
        a = a * 2
        row = a[1]
    return a


CASES = [
    views_see_writes, arguments_are_read_late, overlaps_read_first, constants_can_be_written, a_branch_chooses,
    a_loop_carries, a_loop_swaps, sums_start_from_zero, index_arrays_and_masks, fields_of_objects,
    stretches_of_run_time_length, a_constant_loop_keeps_two_names,
]  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_aliasing_is_numpys(case, interpreter):
    for backend in (interpreter, "debug"):
        agree(backend, [case], V, M, COUNTS)


def test_large_values_cross_joins(interpreter):
    def carried(a, n):
        F, G = np.eye(9), a * 2
        for k in range(n):
            F, G = G, 0.1 * (F + a[0])
            if k == 1:
                F = -F
        return F.sum(0), (F, G)[n % 2].sum(1)

    agree(interpreter, [carried], RNG.normal(size=(3, 9, 9)), COUNTS)


def two_names_round_a_loop(out, n):
    a, b = np.zeros(3), np.zeros(3)
    for _ in range(n):
        a[0] += 1
        out[0] += b
        a = b = a * 2


def ravel_of_an_unknown_layout(out, n):
    a = out.T * 2
    a.ravel()[1] = n
    out[:] = a


@pytest.mark.parametrize("function", [two_names_round_a_loop, ravel_of_an_unknown_layout])
def test_what_cannot_be_represented_is_refused(function):
    with pytest.raises(ka.CompileError, match=r"\.copy\(\)"):
        ka.kernel(function)(np.ones((3, 3)), 2, ndrange=1, backend="cpu")


def test_a_copied_view_is_not_read_after_an_overlapping_argument_is_written():
    @ka.kernel
    def late(out, x, flag):
        v = x[0] * 2 if flag else x[0]
        out[0] = 0
        out[1] = v

    x, out = np.ones((2, 3)), np.ones((2, 3))
    late(out, x, False, ndrange=1, backend="cpu")
    assert out.tolist() == [[0] * 3, [1] * 3]
    with pytest.raises(ka.CompileError, match="overlap"):
        late(x, x, False, ndrange=1, backend="cpu")


def test_a_chosen_view_of_local_memory_is_read_after_a_barrier(interpreter):
    @ka.kernel(masked=True)
    def exchange(out):
        me, tile = ka.local_id(), ka.local_array((2, 2), float)
        seen = tile[1 - me] if me else np.full(2, out[0, 0])
        ka.barrier()
        if not me:
            tile[0] = np.array([3, 4])
        ka.barrier()
        out[1 + me] = seen

    exchange(out := np.ones((3, 2)), ndrange=2, workgroup=2, backend=interpreter)
    assert out.tolist() == [[1, 1], [1, 1], [3, 4]]

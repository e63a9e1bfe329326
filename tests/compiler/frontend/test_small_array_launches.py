"""Small arrays in whole launches: signatures, shared sums, faults, printing, generated code and derivatives."""

import re

import numpy as np
import pytest

import ka
from ka import ad

RNG = np.random.default_rng(2)


def drift(x, v, dt):
    i = ka.global_id()
    x[i] += dt * v[i]


def powers(out, x, count):
    i = ka.global_id()
    scratch = ka.private_array(count, x.dtype, fill=1)
    out[i] = (x[i] ** np.arange(count)).sum() + scratch.sum()


def test_only_the_extents_that_are_needed_join_the_signature():
    kernel = ka.kernel(drift)
    for rows, width in [(4, 3)] * 30 + [(9, 3), (4, 2), (5, 3), (6, 2)] * 15:  # long enough for the native launcher
        x = np.zeros((rows, width))
        kernel(x, v := RNG.normal(size=x.shape), 0.5, ndrange=rows, backend="cpu")
        assert (x == 0.5 * v).all()
    assert sorted(dict(signature.pinned)["v.shape[1]"] for signature in kernel.overloads) == [2, 3]
    with pytest.raises(ka.CompileError, match=r"shape \(2,\).*shape \(3,\)(?s:.*)x\[i\] \+= dt"):
        kernel(np.zeros((4, 3)), np.zeros((4, 2)), 0.5, ndrange=4, backend="cpu")


def test_rows_of_any_length_share_their_code():
    @ka.kernel
    def rows(out, x, y):
        i = ka.global_id()
        y[i] = x[i]
        out[i] = x[i].sum() + x[i] @ y[i] + (x[i, :2] * 2).sum()

    for width in [3] * 30 + [2, 5, 2000, 1] * 8:
        x, out = RNG.normal(size=(2, width)), np.zeros(2)
        rows(out, x, np.zeros_like(x), ndrange=2, backend="cpu")
        np.testing.assert_allclose(out, x.sum(1) + (x * x).sum(1) + 2 * x[:, :2].sum(1))
    assert len(rows.overloads) == 2  # `x[i, :2]` is shorter once
    ka.kernel(lambda x, y: y[0].fill(x[0]))(x, y := np.zeros((2, 4)), ndrange=1, backend="cpu")
    assert (y[0] == x[0, 0]).all()


@pytest.mark.parametrize("wrap", [lambda f: f, ka.jit], ids=["plain", "jit"])
def test_an_integer_argument_joins_the_signature(wrap):
    kernel, backend = ka.kernel(powers), ka.backend("cpu")
    step = wrap(lambda out, x, count: kernel(out, x, count + 1, ndrange=2))
    out, x = backend.zeros(2, float), backend.asarray(np.array([2.0, 3.0]))
    for count in [1] * 30 + [2, 1] * 10:
        step(out, x, count)
        assert out.numpy().tolist() == [sum(base**n + 1 for n in range(count + 1)) for base in (2, 3)]
    assert len(kernel.overloads) == 2


def test_warm_derivatives_and_jitted_steps_follow_the_extents():
    kernel, backend = ka.kernel(drift), ka.backend("cpu")

    @ka.jit
    def twice(x, v):
        kernel(x, v, 0.5, ndrange=len(x))
        kernel(x, v, 0.25, ndrange=len(x))

    for width in [3] * 30 + [2, 3] * 5:
        x, v, dx, dv = np.zeros((4, width)), np.ones((4, width)), np.ones((4, width)), np.zeros((4, width))
        ad.reverse(kernel, ad.Duplicated(x, dx), ad.Duplicated(v, dv), 0.5, ndrange=4, backend=backend)
        twice(moved := backend.asarray(x.copy()), backend.asarray(v))
        assert (dv == 0.5).all() and (moved.numpy() == 1.25).all()


def test_whether_a_reshape_is_a_view_follows_the_layout():
    @ka.kernel
    def mark(m):
        m[ka.global_id()].reshape(4)[1] = 1

    for rows in [slice(2)] * 30 + [slice(2), slice(0, 4, 2)] * 15:
        found, expected = np.zeros((2, 3, 4, 2))[:, :, rows]
        mark(found, ndrange=3, backend="cpu")
        for matrix in expected:
            matrix.reshape(4)[1] = 1
        assert (found == expected).all()


def test_the_32nd_value_of_an_extent_warns():
    kernel = ka.kernel(drift)
    for width in range(1, 32):
        kernel.inspect(np.zeros((1, width)), np.zeros((1, width)), 1.0, ndrange=1, backend="cpu")
    with pytest.warns(RuntimeWarning, match=r"32 values of [xv]\.shape\[1\]"):
        kernel.inspect(np.zeros((1, 32)), np.zeros((1, 32)), 1.0, ndrange=1, backend="cpu")


def test_a_branch_on_a_pinned_extent_is_settled(interpreter):
    @ka.kernel
    def turn(x):
        i = ka.global_id()
        x[i] = np.cross(x[i], (0, 0, 1)) if x.shape[1] == 3 else np.array([x[i, 1], -x[i, 0]])

    for x, expected in ((np.array([[1.0, 2]]), [2, -1]), (np.array([[1.0, 2, 3]]), [2, -1, 0])):
        turn(x, ndrange=1, backend=interpreter)
        assert x[0].tolist() == expected


def test_slices_of_a_fixed_length(interpreter):
    @ka.kernel
    def windows(out, u, d):
        i = ka.global_id()
        out[i] = u[i * d : (i + 1) * d] * u[i + 1 : i + 3].sum() + u.reshape(-1, 2)[i] * u[i + 2 : i : -1]

    u, out = np.arange(6.0), np.zeros((4, 2))
    windows(out, u, 2, ndrange=3, backend=interpreter)
    assert out[:3].tolist() == [(u[2 * i : 2 * i + 2] * (2 * i + 3 + u[i + 2 : i : -1])).tolist() for i in range(3)]
    with pytest.raises(ka.KernelIndexError, match="slice of 2 reaches outside u"):
        windows(out, u, 2, ndrange=4, backend=interpreter)


def test_every_items_share_is_added(ka_backend):
    @ka.kernel
    def scatter(grid, nodes, counts, most, x, cells):
        i = ka.global_id()
        grid[tuple(cells[i])] += np.outer(x[i], x[i])
        nodes[cells[i]] -= x[i]
        ka.atomic_add(counts, cells[i, 0], np.array([1, 2]))
        ka.atomic_max(most, (), x[i])

    x, cells = RNG.integers(-9, 9, (70, 3)).astype("f4"), RNG.integers(0, 2, (70, 2))
    found, expected = ([np.zeros(s, "f4") for s in ((2, 2, 3, 3), (2, 3), (2, 2), 3)] for _ in range(2))
    scatter(*found, x, cells, ndrange=70, backend=ka_backend)
    for row, cell in zip(x, cells):
        expected[0][tuple(cell)] += np.outer(row, row)
        expected[1][cell] -= row
        expected[2][cell[0]] += (1, 2)
    expected[3] = x.max(0)
    assert all((a == b).all() for a, b in zip(found, expected))


@pytest.mark.parametrize("runner", ["interpreter", "debug"])
def test_faults_and_printing(runner, interpreter, capsys):
    @ka.kernel
    def show(x, k):
        v = x[0] * 1.5
        print(v, f"{x.astype(np.int8)!r}", x[0] > 1)
        x[0, 0] = v[k]

    x, backend = np.array([[1.0, 20.0]]), interpreter if runner == "interpreter" else runner
    with pytest.raises(ka.KernelIndexError, match=r"index 2 is out of bounds for v with shape \(2,\)"):
        show(x, 2, ndrange=1, backend=backend)
    assert capsys.readouterr().out == f"{x[0] * 1.5} {x.astype(np.int8)!r} {x[0] > 1}\n"


def test_the_debug_backend_finds_races_through_views():
    @ka.kernel
    def shift(x):
        i = ka.global_id()
        x[i].reshape(2, 2).T[:] = np.reshape(2 * x[1 - i], (2, 2))

    with pytest.raises(ka.RaceError):
        shift(np.zeros((2, 4)), ndrange=2, backend="debug")


REFUSED = [
    (lambda v, m: v + m[:2, :2], r"shapes \(3,\) and \(2, 2\) cannot be broadcast"),
    (lambda v, m: m[:, :2] @ v, r"shapes \(3, 2\) and \(3,\)"),
    (lambda v, m: np.stack([v, m]), r"np.stack cannot take the shapes \(3,\) and \(3, 3\)"),
    (lambda v, m: np.array([v, v[1:]]), r"shapes \(3,\) and \(2,\)"),
    (lambda v, m: m.reshape(2, 4), r"\(3, 3\)"),
    (lambda v, m: np.einsum("ij,j", m, m), r"'j' do not suit the shape \(3, 3\)"),
    (lambda v, m: m.sum(axis=2), "no axis 2"),
    (lambda v, m: np.median(v + 1), r"numpy.median .* shape \(3,\)"),
    (lambda v, m: np.zeros((len(v), 342)), r"\(3, 342\).*1,024.*loop"),
    (lambda v, m: np.ones(len(v) * 400).sum(), "1,024"),
    (lambda v, m: np.tile(v, (1000, 1000, 1000)), "1,024"),
    (lambda v, m: np.zeros(int(v[0])), "cannot differ between items"),
    (lambda v, m: v[v > 0], "np.where"),
    (lambda v, m: 1 if v > 0 else 0, r"\.any\(\)"),
    (lambda v, m: np.add(v, 0.5, out=np.zeros(3, int)), "float64 results in an array of int64"),
]


@pytest.mark.parametrize(("function", "pattern"), REFUSED, ids=[pattern for _, pattern in REFUSED])
def test_refusals_give_the_shapes_and_the_line(function, pattern):
    with pytest.raises(ka.CompileError, match=pattern) as caught:
        ka.kernel(function)(np.ones(3), np.ones((3, 3)), ndrange=1, backend="cpu")
    assert caught.value.location.line == function.__code__.co_firstlineno


def chain(out, a, steps):
    i = ka.global_id()
    F = np.eye(len(a[i]), dtype=a.dtype)
    for _ in range(steps):
        F = np.sin(a[i] @ F)
    out[i] = F


def code_of(size):
    a = np.zeros((1, size, size), "f4")
    return ka.kernel(chain).inspect(a.copy(), a, 2, ndrange=1, backend="cpu")


def test_small_values_are_registers_and_large_ones_loops():
    code = code_of(3)
    assert "private" not in code and [len(re.findall(f"= {op} ", code)) for op in ("load", "mul", "sin")] == [9, 27, 9]
    assert code_of(32).count("\n") < 600


@pytest.mark.parametrize("size", [2, 9])
def test_derivatives_to_second_order(size):
    backend, kernel = ka.backend("cpu"), ka.kernel(chain)
    a, direction = RNG.normal(size=(2, 3, size, size)) / size

    def loss(a):
        out = backend.zeros(a.shape, a.dtype)
        kernel(out, a, 2, ndrange=3)
        return ka.array.sum(out * out)

    def along(step):
        moved = a + step * direction
        return (np.sin(moved @ np.sin(moved)) ** 2).sum()

    def slope(step):
        return along(step + 1e-30j).imag / 1e-30

    given = backend.asarray(a), backend.asarray(direction)
    assert np.vdot(ad.grad(loss)(given[0]).numpy(), direction) == pytest.approx(slope(0))
    if size == 2:
        curvature = ad.jvp(ad.grad(loss), given[:1], given[1:])[1].numpy()
        assert np.vdot(curvature, direction) == pytest.approx((slope(1e-5) - slope(-1e-5)) / 2e-5, rel=1e-6)

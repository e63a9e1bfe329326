"""Group operations with an `op`, tuples and a `width`, against folds in plain Python."""

import functools
import operator

import numpy as np
import pytest

import ka
from ka import ad


def compose(f, g):
    """Of affine maps, which does not commute."""
    return f[0] * g[0], f[1] * g[0] + g[1]


def runs(keep, workgroup, width):
    """For each active item: its index, and those of the active items of its run, in order."""
    found = {}
    for at in zip(*np.nonzero(keep)):
        group, local = zip(*map(divmod, at, workgroup))
        rank = np.ravel_multi_index(local, workgroup)
        found.setdefault((group, rank // (width or 2**30)), []).append(at)
    return [(at, run) for run in found.values() for at in run]


@ka.kernel
def combine(out, x, keep, width):
    at = ka.global_id()
    if not keep[at]:
        return
    v = x[at]
    a, b = ka.group_scan((v | 1, v), compose, width=width)
    total = ka.group_reduce(compose, (v | 1, v), width=width)
    sums = ka.group_sum((v, v > 9), width=width)
    for n, value in enumerate((a, b, *total, *sums, ka.group_scan(v, width=width), ka.group_min(v, width=width))):
        out[n][at] = value


@pytest.mark.parametrize(("shape", "workgroup", "width"), [((100,), (70,), None), ((7, 20), (6, 13), 8)])
def test_runs_with_gaps_and_ragged_ends(ka_backend, shape, workgroup, width):
    random = np.random.default_rng(0)
    x, keep = random.integers(0, 20, shape), random.random(shape) < 0.8
    keep.flat[30:66] = False
    out = np.zeros((8, *shape), int)
    combine(out, x, keep, ka.Static(width), ndrange=shape, workgroup=workgroup, backend=ka_backend)
    for at, run in runs(keep, workgroup, width):
        values = [int(x[other]) for other in run]
        maps, count = [(v | 1, v) for v in values], run.index(at) + 1
        expected = [*functools.reduce(compose, maps[:count]), *functools.reduce(compose, maps)]
        expected += [sum(values), sum(v > 9 for v in values), sum(values[:count]), min(values)]
        assert [int(v) % 2**64 for v in out[(slice(None), *at)]] == [v % 2**64 for v in expected], at


def test_floats_round_alike_on_every_backend(ka_backend):
    @ka.kernel
    def sums(out, x):
        i = ka.global_id()
        out[0, i], out[1, i] = ka.group_sum(x[i], width=32), ka.group_scan(x[i], width=4)
        out[2, i] = ka.group_reduce(operator.add, x[i], width=8)
        out[3, i] = ka.group_broadcast(x[i], (5 * i + 3) % 32, width=32)

    x, out = np.random.default_rng(1).normal(size=64).astype(np.float32), np.zeros((4, 64), np.float32)
    sums(out, x, ndrange=64, workgroup=128, backend=ka_backend)

    def pairwise(v, levels):
        return pairwise(v[::2] + v[1::2], levels - 1) if levels else v

    assert (out[0] == pairwise(x, 5).repeat(32)).all() and (out[2] == pairwise(x, 3).repeat(8)).all()
    assert (out[1, 3::4] == pairwise(x, 2)).all() and (out[1, 2::4] == x[::4] + x[1::4] + x[2::4]).all()
    assert (out[3] == x[np.arange(64) // 32 * 32 + (5 * np.arange(64) + 3) % 32]).all()


def test_small_arrays(ka_backend):
    @ka.kernel
    def chain(products, sums, matrices):
        i = ka.global_id()
        products[i] = ka.group_scan(matrices[i], operator.matmul, width=4)
        sums[i] = ka.group_broadcast(ka.group_sum(2 * matrices[i, 0], width=2), 0)

    matrices = np.random.default_rng(3).integers(-3, 4, (7, 2, 2))
    products, sums = np.zeros_like(matrices), np.zeros((7, 2), int)
    chain(products, sums, matrices, ndrange=7, workgroup=8, backend=ka_backend)
    assert (products == [functools.reduce(np.matmul, matrices[i & -4 : i + 1]) for i in range(7)]).all()
    assert (sums == 2 * matrices[:2, 0].sum(axis=0)).all()


@ka.kernel
def smooth(y, x):
    i = ka.global_id()
    v = x[i]
    y[i] = (
        ka.group_scan((v, v * v), compose, width=4)[1] * ka.group_scan(v, width=4)
        + ka.group_max(v, width=2) * ka.group_sum(v * v, width=8)
        + ka.group_reduce(operator.mul, v) * ka.group_broadcast(v, i % 2, width=4)
    )


def smooth_in_numpy(x):
    y, keep = np.zeros_like(x), np.ones(len(x), bool)
    of = {width: {at[0]: [j for (j,) in run] for at, run in runs(keep, (6,), width)} for width in (2, 4, 8)}
    for i in range(len(x)):
        before = [x[j] for j in of[4][i] if j <= i]
        y[i] = functools.reduce(compose, [(v, v * v) for v in before])[1] * sum(before)
        y[i] += max(x[of[2][i]], key=np.real) * (x[of[8][i]] ** 2).sum() + x[of[8][i]].prod() * x[of[4][i][i % 2]]
    return y


def test_derivatives_to_second_order(ka_backend):
    x, direction = np.random.default_rng(2).uniform(0.5, 1.5, (2, 10))

    def loss(x):
        y = ka_backend.zeros(10, float)
        smooth(y, x, ndrange=10, workgroup=6)
        return ka.array.sum(y)

    def gradient(x):
        return np.array([smooth_in_numpy(x + 1e-30j * step).sum().imag * 1e30 for step in np.eye(10)])

    first, second = ad.jvp(ad.grad(loss), (ka_backend.asarray(x),), (ka_backend.asarray(direction),))
    np.testing.assert_allclose(first.numpy(), gradient(x), rtol=1e-12)
    difference = (gradient(x + 1e-6 * direction) - gradient(x - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose(second.numpy(), difference, rtol=1e-7)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda v: ka.group_sum(v, width=3), "power of two"),
        (lambda v: ka.group_sum(v, width=0), "power of two"),
        (lambda v: ka.group_sum(v, width=v), "compile-time constant"),
        (lambda v: ka.group_sum(v, width=4096), "Pass a `workgroup`"),
        (lambda v: ka.group_broadcast(v, 4, width=4), "lane 4, but the width is 4"),
        (lambda v: ka.group_reduce(v, max), "must be a function"),
        (lambda v: ka.group_reduce(max, v) if v else 0, r"must reach this ka.group_reduce\("),
    ],
)
def test_refusals(body, message):
    @ka.kernel
    def run(x):
        x[ka.global_id()] = body(x[ka.global_id()])

    with pytest.raises(ka.CompileError, match=message):
        run(np.zeros(8, int), ndrange=8, backend="cpu")


def test_bad_lanes_are_faults(ka_backend):
    @ka.kernel
    def take(x, lane):
        x[ka.global_id()] = ka.group_broadcast(1, lane, width=4)

    for lane, message in [(4, "lane 4"), (-1, "lane -1"), (3, "item 7")]:
        with pytest.raises(ka.KernelIndexError, match=message):
            take(np.zeros(7, int), lane, ndrange=7, workgroup=8, backend=ka_backend)
            ka_backend.synchronize()

"""Idioms of real programs, where small arrays meet joins, records, group operations and derivatives."""

import os

import numpy as np
import pytest
from array_harness import agree

import ka
from ka import ad
from ka.compiler.frontend import tracing

ROWS = np.random.default_rng(0).normal(size=(4, 6))


def primitives(q):
    density, *momentum, energy = q
    first, *rest = q[1:4]
    return np.array(momentum) / density, energy, np.array(rest) * first


def march(ray):
    origin, direction = ray[:3], ray[3:]
    while origin @ origin < 20:
        origin = origin + direction
    return origin


def either_half(q):
    half = q[:3] if q[0] > 0 else q[3:]
    if q[1] > 0:
        half = half + 1
    half *= 2
    return half


def slopes(q):
    start = int(q[0] > 0)
    window = q[start : start + 3]
    return window[1:] - window[:-1], sorted(q[3:])


def assemble(q):
    nodes, matrix = np.argsort(q[:3])[:2], np.zeros((3, 3))
    matrix[np.ix_(nodes, nodes)] += np.outer(q[:2], q[2:4])
    return matrix, np.r_[1, q[:2], q[3]], np.c_[q[:2], q[2:4]], np.r_[0.5, q[:2].astype(np.float32)]


def test_unpacking_slices_across_joins_and_blocks(quick_backend):
    agree(quick_backend, [primitives, march, either_half, slopes, assemble], ROWS)


def test_a_ufunc_method_does_not_make_each_launch_compile():
    @ka.kernel
    def scatter(out, x):
        np.add.at(out, [0, 0], np.maximum.reduce(x[ka.global_id()]))

    traces, out, trace = [], np.zeros(1), tracing._trace
    with pytest.MonkeyPatch.context() as patch:
        scatter(out, ROWS, ndrange=4, backend="cpu")
        patch.setattr(tracing, "_trace", lambda *args: traces.append(args) or trace(*args))
        scatter(out, ROWS, ndrange=4, backend="cpu")
    assert not traces and np.isclose(out[0], 4 * ROWS.max(axis=1).sum())


def test_group_operations_take_structured_records(quick_backend):
    @ka.kernel
    def heaviest(out, p):
        i = ka.global_id()
        out[i] = ka.group_reduce(lambda a, b: a if a.body.mass > b.body.mass else b, p[i])
        out[i].id += 10 * ka.group_broadcast(p[i], (i + 1) % 2, width=2).id

    p = np.zeros(4, [("id", "i2"), ("body", [("x", "f8", 3), ("mass", "f8")])])
    p["id"], p["body"]["x"], p["body"]["mass"] = range(4), ROWS[:, :3], [1, 2, 5, 3]
    out = np.zeros_like(p)
    heaviest(out, p, ndrange=4, workgroup=4, backend=quick_backend)
    assert out["id"].tolist() == [12, 2, 32, 22] and (out["body"] == p["body"][2]).all()


def test_a_squared_length_has_its_curvature_at_zero(quick_backend):
    def energy(d):
        r = np.sqrt(d @ d)
        return np.linalg.norm(d) ** 2 + r * r + abs(d[0]) ** 2 + abs(d[0] + 1j * d[1]) ** 2

    @ka.kernel
    def stiffness(out, x):
        out[ka.global_id()] = ad.hessian(energy)(x[ka.global_id()])

    out = np.zeros((2, 2, 2))
    stiffness(out, np.array([[0.0, 0], [1, -2]]), ndrange=2, backend=quick_backend)
    assert np.allclose(out, np.diag([8, 6]))


@pytest.mark.skipif(not os.environ.get("KA_ALL_MATRICES"), reason="it takes seconds: KA_ALL_MATRICES=1 runs it")
def test_linalg_fourth_derivative_of_a_very_singular_determinant_is_a_fault():
    def slope(f):
        return lambda x: ad.jvp(f, (x,), (1.0,))[1]

    @ka.kernel
    def fourth(out, x):
        out[0] = slope(slope(slope(slope(lambda s: np.linalg.det(s * np.eye(4))))))(x)

    out = np.zeros(1)
    fourth(out, 2.0, ndrange=1, backend="debug")
    assert np.isclose(out[0], 24)
    with pytest.raises(ka.DifferentiationError, match="three orders"):
        fourth(out, 0.0, ndrange=1, backend="debug")

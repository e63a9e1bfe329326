"""Operators and NumPy's functions on small arrays give NumPy's values, dtypes and shapes."""

import numpy as np
import pytest
from array_harness import agree

import ka

RNG = np.random.default_rng(0)
V, M = RNG.normal(size=(2, 3)), RNG.normal(size=(2, 3, 3))
K = np.int32([[2, 0, 1], [1, 1, -1]])
TABLE = np.arange(6.0).reshape(2, 3)
TABLE.setflags(write=False)

OPERATORS = [
    lambda v, m, k: (v + m, 2 * v - 1, -v, abs(m), v / k[0], v**2, 2.0**v, m // 0.3, v[:, None] % v, +k, ~k),
    lambda v, m, k: (k * 2, k / 2, k // 2, k % 2, k << 1, k & 1, k * 0.5, k + v, k**2, divmod(k, 2)),
    lambda v, m, k: (v < 0, m >= v, k == 1, k != (1, 1, 0), (v > 0) & (k > 0), ~(v > 0), 0 < v, (v > 0) + (k > 0)),
    lambda v, m, k: (
        v.astype(np.float32) * 0.1,
        np.float32(v) * k,
        np.float32(v) + [1.0, 2, 3],
        v * TABLE,
        (1, 2, 3) - v,
    ),
    lambda v, m, k: (
        m @ v,
        v @ m,
        m @ m.T,
        v @ v,
        k @ m,
        TABLE @ v,
        m @ (1, 2, 3),
        np.stack([m, m.T]) @ m,
        (v > 0) @ (m > 0),
    ),
    lambda v, m, k: (
        np.sin(v),
        np.arctan2(m, v),
        np.maximum(v, 0),
        np.floor(m),
        np.sqrt(k * k),
        np.modf(v),
        np.isnan(v),
    ),
    lambda v, m, k: (
        np.where(v > 0, m, 0),
        np.clip(m, -0.5, v * v),
        v.clip(0),
        m.round(1),
        np.isclose(v, v[::-1]),
        np.sinc(v),
    ),
    lambda v, m, k: (np.add.reduce(m), np.multiply.outer(v, k), np.maximum.accumulate(v), np.add(k, 1, dtype=float)),
    lambda v, m, k: (
        (z := v + 1j * m[0]),
        z * z,
        z.real,
        z.imag,
        z.conj() @ m,
        abs(z),
        np.exp(z),
        np.vdot(z, z),
        z.sum(),
    ),
]
INDEXING = [
    lambda v, m, k: (
        m[1],
        m[:, -1],
        m[::-1, 1:],
        m[..., 0],
        v[None],
        m[:, None, 1],
        m[None, ..., None],
        v[3:],
        m[k[0], k[1]],
    ),
    lambda v, m, k: (
        (2 * m)[k[0]],
        (2 * m)[:, k[1]],
        (2 * m).T[k[0], 1:],
        v[k],
        m[k, k],
        m[:, [0, -1]],
        m[k[:, None], k],
    ),
    lambda v, m, k: (
        v[[True, False, True]],
        np.take(m, k),
        m.take(k[2], axis=1),
        [a * b for a, b in zip(2 * v, m)],
        (*(m + 1),),
    ),
]
CREATION = [
    lambda v, m, k: (
        np.array([v[0], 1, k[0]]),
        np.array([v, k, (1, 2, 3)]),
        np.array(k, np.int8),
        np.asarray((k[0], k[1])),
    ),
    lambda v, m, k: (
        np.zeros(3),
        np.ones((2, 1), k.dtype),
        np.full(len(v), k[0]),
        np.full((2, 3), v),
        np.eye(len(v), k=1),
    ),
    lambda v, m, k: (
        np.zeros_like(k),
        np.ones_like(m),
        np.full_like(k, 2.5),
        np.identity(2, int),
        np.zeros(m.shape, bool),
    ),
    lambda v, m, k: (
        np.arange((n := int(k[0])) - 1, n + 2),
        np.arange(len(v)),
        np.linspace(v[0], v[1], 4),
        v.tolist(),
        m.copy(),
    ),
    lambda v, m, k: (np.array([[m[a, b] * a for a in range(len(v))] for b in range(2)]), np.array(v, ndmin=2)),
]
SHAPES = [
    lambda v, m, k: (
        m.reshape(9),
        m.T.reshape(-1, 1),
        (2 * m).ravel(),
        m.T.ravel(),
        m.flatten(),
        v.reshape(1, 3),
        m[:2].reshape(3, 2),
    ),
    lambda v, m, k: (
        np.transpose(m),
        m[None].transpose(2, 0, 1),
        np.swapaxes(m, 0, 1),
        np.moveaxis(m[None], 0, -1),
        m.mT,
    ),
    lambda v, m, k: (
        np.expand_dims(v, 1),
        v[None].squeeze(),
        np.flip(m, 1),
        np.broadcast_to(v, (2, 3)),
        np.split(v, [1]),
    ),
    lambda v, m, k: (
        np.diag(v),
        np.diag(m),
        np.diag(2 * m, 1),
        m.diagonal(-1),
        np.diag(k, -1),
        np.triu(m),
        np.tril(m, -1),
    ),
    lambda v, m, k: (
        np.stack([v, k], 1),
        np.concatenate((m, v[None])),
        np.concatenate([v, [1]]),
        np.hstack([v, 1]),
        np.vstack([m, v]),
    ),
    lambda v, m, k: (
        np.column_stack([v, k]),
        np.block([[m, v[:, None]]]),
        np.tile(k, 2),
        k.repeat(2),
        np.roll(m, 1, axis=0),
    ),
    lambda v, m, k: (np.append(v, 1), np.delete(m, 1, 0), np.insert(k, 1, 7), np.pad(v, 1), np.pad(k, (1, 2), "edge")),
]
REDUCTIONS = [
    lambda v, m, k: (
        m.sum(),
        m.sum(0),
        np.sum(2 * m, axis=-1, keepdims=True),
        k.sum(0),
        (v > 0).sum(),
        k.prod(0),
        np.sum([v, v]),
    ),
    lambda v, m, k: (
        m.min(1),
        np.max(2 * m),
        m.mean(0),
        k.mean(0),
        m.var(),
        m.std(1, ddof=1),
        np.ptp(v),
        np.max(v, initial=0),
    ),
    lambda v, m, k: (
        m.argmin(),
        np.argmax(m, 0),
        (k * 1).argmax(),
        (m > 0).any(1),
        np.all(v > -9),
        np.count_nonzero(k),
        sum(m),
    ),
    lambda v, m, k: (
        m.cumsum(),
        np.cumsum(k),
        m.cumprod(1),
        np.diff(m),
        np.sort(m, 0),
        np.argsort(k),
        np.average(m, 0, v),
    ),
    lambda v, m, k: [np.linalg.norm(v, order) for order in (None, 0, 1, 2, 3, np.inf, -np.inf)],
    lambda v, m, k: [np.linalg.vector_norm(m, axis=(0, 1), ord=order) for order in (0, 1, 2, 3, np.inf, -np.inf)],
    lambda v, m, k: [np.linalg.vector_norm(np.stack((m, m * m)), axis=axis) for axis in (None, 1, (2, 0), (0, 1, 2))],
    lambda v, m, k: [np.linalg.matrix_norm(m, ord=order) for order in ("fro", 1, -1, np.inf)],
    lambda v, m, k: [np.linalg.norm(m, order) for order in (None, "fro", 1, np.inf)] + [np.linalg.norm(k * m, axis=0)],
    lambda v, m, k: (
        np.allclose(v, v + 1e-12),
        np.array_equal(k, k[::-1]),
        np.linalg.norm(k * 1),
        min(2 * v),
        v[3:].sum(0),
    ),
]
PRODUCTS = [
    lambda v, m, k: (
        np.dot(m, v),
        m.dot(m),
        np.dot(v, 2),
        np.inner(m, v),
        np.outer(v, k),
        np.trace(m),
        (m * 2).trace(1),
        np.kron(k, v),
    ),
    lambda v, m, k: (
        np.cross(v, k),
        np.cross(m, v),
        np.cross(m, m.T, axis=0),
        np.vecdot(m, v),
    ),
    lambda v, m, k: (np.tensordot(m, m.T), np.tensordot(m, v, (0, 0)), np.linalg.matrix_power(m, 3)),
    lambda v, m, k: (
        [np.einsum(s, m) for s in ("ii", "ii->i", "ji", "ij->", "...j->...")] + [np.einsum("i,ij,j", v, m, k)]
    ),
    lambda v, m, k: (np.einsum("ij,kj->ik", m, m), np.einsum("...i,...i->...", m, v), np.einsum("i,j->ji", v, k)),
]


def with_outputs(v, m, k):
    sums, products, finite = np.ones(3), np.zeros(3), v / 0
    np.add(TABLE[0], 1, sums)
    np.einsum("i,i->i", np.int8(k * 50), np.int8(k * 50), out=products)
    np.nan_to_num(finite, copy=False)
    return sums, products, finite, np.add(v, 1, out=None)


OPTIONS = [
    with_outputs,
    lambda v, m, k: (np.less(v, m, dtype=bool), np.isnan(v * np.nan, dtype=bool), np.ldexp(v, k, dtype=float)),
    lambda v, m, k: (np.hypot.reduce(-abs(m[:1])), np.gcd.reduce(-k[:1]), np.bitwise_and.reduce(np.uint8(k[:0]))),
    lambda v, m, k: (np.take(v, [True, False, True]), m.take(k > 0, 1), np.delete(v, np.arange(3) > 0), m.item(-2)),
    lambda v, m, k: (np.concatenate((np.float32(v), 1.5), axis=None), np.pad(m, np.array([[1, 0], [0, 2]]))),
    lambda v, m, k: (v.var(dtype=np.float32), np.polyval(v, m), np.lcm(np.int8(k * 7 + 8), 11)),
    lambda v, m, k: [f(m, axis=0, keepdims=True) for f in (np.ptp, np.count_nonzero, np.linalg.vector_norm)],
    lambda v, m, k: [f((np.int8(k[0] * 60), np.int8(100))) for f in (np.sum, np.prod, np.mean)],
    lambda v, m, k: (np.sum(k[0]), k[0].mean(), np.max((np.float32(v[0]), 0.1)), np.dot(k, (2**31, 1, 0))),
]


@pytest.mark.parametrize("family", ["OPERATORS", "INDEXING", "CREATION", "SHAPES", "REDUCTIONS", "PRODUCTS", "OPTIONS"])
def test_a_family_agrees_with_numpy(family, interpreter):
    for backend in (interpreter, "debug"):
        agree(backend, globals()[family], V, M, K)


@pytest.mark.parametrize("value", [np.float16(1.5), np.int64(2**61), np.True_, np.complex64(1 + 2j)], ids=repr)
def test_loops_of_any_length_add_in_numpys_types(value):
    agree("cpu", [lambda a: (a.sum(), a.mean(), a @ a, np.dot(a, a), np.linalg.norm(a))], np.full((1, 5000), value))


def test_a_write_by_numpy_to_constants_is_refused(interpreter):
    def written(v):
        sums = np.ones(3)
        np.nancumsum(TABLE[0], out=sums)
        return sums

    with pytest.raises(ka.CompileError, match="cannot write to its argument"):
        agree(interpreter, [written], V)


def test_a_loop_over_a_shape_that_may_be_empty(interpreter):
    @ka.kernel
    def extents(out, m):
        for axis, extent in enumerate(np.shape(sum(m))):
            out[axis] = extent

    extents(out := np.zeros(1), np.ones((2, 3)), ndrange=1, backend=interpreter)
    assert out[0] == 3


def test_on_each_backend(ka_backend):
    agree(ka_backend, [lambda v, m, k: ((m @ m.T)[k[0]] + v, np.argmax(m, 0))], np.float32(V), np.float32(M), K)


def test_large_values_become_loops(interpreter):
    def large(a):
        b = a @ a.T + np.eye(12)
        b[1:] -= b[:-1]
        joined = np.pad(np.hstack([a, b]), 1, constant_values=a[0, 0])
        return (
            b.sum(0),
            np.argmax(b),
            np.cumsum(b, 1)[-1],
            np.sort(b[0]),
            np.sqrt(abs(b)).max(),
            b.T.ravel()[5:8],
            joined[::7],
        )

    agree(interpreter, [large], RNG.normal(size=(1, 12, 12)))


def test_large_values_on_each_backend(ka_backend):
    agree(ka_backend, [lambda a: (a @ a.T + np.eye(20)).sum()], RNG.normal(size=(2, 20, 20)))

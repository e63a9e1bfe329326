# ruff: noqa: B023
import operator

import numpy as np
import pytest
from array_cases import DTYPES, IS_LONG, ROUNDS, agrees, check, is_thorough, scrambled, values

import ka
from ka import array as xp
from ka.array.elementwise import BY_UFUNC

CPU = ka.backend("cpu")


@pytest.mark.parametrize("ufunc", BY_UFUNC, ids=lambda ufunc: ufunc.__name__)
def test_each_function_matches_its_ufunc(ufunc):
    rng = np.random.default_rng(list(ufunc.__name__.encode()))
    for dtype in DTYPES if IS_LONG else [DTYPES[rng.integers(len(DTYPES))], np.dtype("f4")]:
        operands = [values(rng, 70, dtype, special=dtype.kind == "f") for _ in range(ufunc.nin)]
        if ufunc is np.reciprocal and dtype.kind in "biu":
            operands[0][operands[0] == 0] = 1  # NumPy leaves that one to the C compiler
        agrees(lambda: BY_UFUNC[ufunc](*map(CPU.asarray, operands)), lambda: ufunc(*operands))


def test_broadcasting_and_strides(ka_backend):
    rng = np.random.default_rng(1)
    for _ in range(12 * ROUNDS if is_thorough(ka_backend) else 2):
        shape = rng.choice([0, 1, 2, 3, 17, 40], rng.integers(5), p=[0.04, 0.2, 0.26, 0.2, 0.2, 0.1])
        a, b = [values(rng, np.where(rng.random(len(shape)) < 0.3, 1, shape)[rng.integers(2) :], "f4") for _ in "ab"]
        check(scrambled(rng, ka_backend, a) - scrambled(rng, ka_backend, b), a - b)


def test_more_axes_than_a_range_has():
    x = np.arange(2.0**10).reshape((2,) * 10)
    check(CPU.asarray(x).T + CPU.asarray(x)[0], x.T + x[0])


@pytest.mark.parametrize(
    "scalar", [True, 3, -1, 1000, 2**70, 0.1, 1j, np.float64(2), np.int8(-3), np.array(2.5)], ids=repr
)
def test_python_numbers_are_weak(scalar):
    for dtype in DTYPES[1:] if IS_LONG else ("u1", "f4"):
        x = values(np.random.default_rng(2), 9, dtype)
        for op in (operator.mul, operator.lt):
            agrees(lambda: op(scalar, CPU.asarray(x)), lambda: op(scalar, x))


def test_integer_corner_cases():
    a, b = np.array([-7, 7, 5, -(2**63), 0]), np.array([2, -2, 0, -1, 0])
    for op in (operator.floordiv, operator.mod, operator.pow):
        agrees(lambda: op(CPU.asarray(a), b), lambda: op(a, b))
    big = np.array([2**63, 0, 5, 2**63, 1], np.uint64)
    check(CPU.asarray(a) < big, a < big)
    check(CPU.asarray(a) ** 3, a**3)
    with pytest.raises(ValueError, match="negative"):
        CPU.asarray(a) ** -1


def test_every_operator_form():
    a, b = np.array([[5, 3], [2, 7]]), np.array([[1, 2], [3, 1]])
    for name in "add sub mul floordiv mod pow matmul and or xor lshift rshift".split():
        op, x = getattr(operator, f"__{name}__"), CPU.asarray(a.copy())
        check(op(b, x), op(b, a))
        assert getattr(operator, f"__i{name}__")(x, b) is x
        check(x, op(a, b))
    x = CPU.asarray(a)
    for found, expected in zip((-x, +x, ~x, abs(x), x.mT, *divmod(x, b)), (-a, a, ~a, a, a.T, *divmod(a, b))):
        check(found, expected)
    assert (x == None) is False and 7 in x and 4 not in x and {x: 1}[x] == 1  # noqa: E711
    assert x.__array_namespace__() is xp
    with pytest.raises(TypeError, match="astype"):
        x /= 2
    with pytest.raises(TypeError):
        x + "text"


def test_numpy_calls_stay_on_the_backend(ka_backend):
    a = np.arange(6, dtype=np.float32)
    x = ka_backend.asarray(a.copy())
    for found, expected in ((a * x, a * a), (np.multiply(x, x), a * a)):
        assert found.backend is ka_backend
        check(found, expected)
    total = a.copy()
    total *= x
    assert type(total) is np.ndarray and (total == a * a).all()
    assert np.add.reduce(x) == 15  # NumPy's own, on the host
    np.add.at(x, [0, 0], 1)
    assert x[0].item() == 2


def test_overlapping_out_behaves_as_in_numpy():
    for write in (
        lambda m, x: m.add(x[:-1], x[1:], out=x[1:]),
        lambda m, x: m.add(x, x[::-1], out=x),
        lambda m, x: m.add(x, x[0], out=x),
        lambda m, x: m.add(x, x.T, out=x),
        lambda m, x: m.add(x[0], 1.0, out=x),
    ):
        a = np.arange(400.0).reshape(20, 20)
        x = CPU.asarray(a.copy())
        write(np, a), write(xp, x)
        check(x, a)


def test_bad_outputs_and_operands_are_refused():
    x = CPU.ones(3)
    with pytest.raises(ValueError, match="shape"):
        xp.add(x, x, out=CPU.ones(1))
    with pytest.raises(ValueError, match="read-only"):
        xp.add(x, x, out=xp.broadcast_to(x, (3,)))
    with pytest.raises(ValueError, match="broadcast"):
        x + CPU.ones(4)
    with pytest.raises(ka.LaunchError, match="cpu and debug"):
        x + ka.backend("debug").ones(3)


def test_where_clip_round_and_parts():
    rng = np.random.default_rng(3)
    a, n, z = values(rng, 50, "f4", special=True), values(rng, 50, "i1"), values(rng, 50, "c8")
    x = CPU.asarray(a)
    check(xp.where(x > 0, x, 0.5), np.where(a > 0, a, 0.5))
    check(xp.where(n, 1, 2.0), np.where(n, 1, 2.0))
    check(xp.clip(x, -1, n), np.clip(a, -1, n))
    check(xp.clip(n, -1000, 3), np.clip(n, -1000, 3))
    check(xp.round(x, 1), np.round(a, 1))
    check(xp.round(n, -1), np.round(n, -1))
    check(xp.isclose(x, x[::-1], atol=1), np.isclose(a, a[::-1], atol=1))
    check(xp.real(z), z.real), check(CPU.asarray(z).imag, z.imag), check(x.imag, a.imag)


SCALE = 2


def test_map_infers_its_type_and_sees_new_globals(ka_backend, monkeypatch):
    a, n = np.arange(6, dtype=np.float32).reshape(2, 3), np.arange(3, dtype=np.int8)
    check(xp.map(lambda p, q, r: p * q + r, ka_backend.asarray(a), n, 0.5), a * n + 0.5)
    if is_thorough(ka_backend):
        for scale in (2, 2.5):
            monkeypatch.setitem(globals(), "SCALE", scale)
            check(xp.map(lambda q: q * SCALE if q else q, ka_backend.asarray(n)), n * scale)


def test_map_blames_the_users_function():
    with pytest.raises(ka.CompileError, match="missing_name"):
        xp.map(lambda v: missing_name * v, CPU.ones(3))  # noqa: F821
    with pytest.raises(ka.CompileError, match=r"missing the argument[^/]*.*test_array_elementwise"):
        xp.map(lambda v, w: v, CPU.ones(3))
    with pytest.raises(ka.CompileError, match="one number"):
        xp.map(lambda v: (v, v), CPU.ones(3))
    with pytest.raises(IndexError):
        xp.map(lambda k: (1.0, 2.0)[k], np.arange(3))


def test_a_new_size_or_lambda_compiles_nothing():
    def run(size):
        return xp.map(lambda v: v + 1, CPU.ones((size, 3))) * 2.0

    run(5)
    before = ka.stats()
    check(run(77), np.full((77, 3), 4.0))
    assert (ka.stats().compiles, ka.stats().cache_hits) == (before.compiles, before.cache_hits)


@pytest.mark.parametrize("name", ["cpu", "debug"])
def test_the_functions_of_ka_array_work_in_a_kernel(name):
    def formula(m):
        return lambda a: m.where(m.less(a, 2), m.sqrt(a), m.clip(m.pow(a, 2), 0, 20)) + m.round(m.real(a) / 3)

    x = np.arange(7, dtype=np.float32)
    check(xp.map(formula(xp), xp.asarray(x, device=name)), formula(np)(x))
    check(xp.reduce(xp.maximum, xp.asarray(x, device=name)), x.max())


def test_out_may_be_in_a_tuple():
    x = xp.zeros(3, device="cpu")
    assert xp.add(x, 1, out=(x,)) is x and x.tolist() == [1, 1, 1]


def test_crossed_operands_on_a_device_with_small_workgroups():
    values = np.arange(17.0 * 17).reshape(17, 17)
    x = ka.backend("debug").asarray(values)
    np.testing.assert_array_equal((x + x.T).numpy(), values + values.T)

"""NumPy's own functions on differentiated and jitted data. Each case is plain NumPy, and so is its own reference."""

import numpy as np
import pytest
from array_cases import IS_LONG

import ka
from ka import ad

X = np.random.default_rng(0).uniform(0.5, 2, (3, 4))
W, MASK = np.arange(1.0, 5), np.array([True, False, True, True])
GRID = np.array([0.0, 0.5, 2.0, 2.25])


def added_at(x):
    total = np.zeros_like(x[0], shape=3)
    np.add.at(total, [0, 2, 0, 0], x[1])
    return total


def written(x):
    y = np.ones_like(x)
    np.multiply(x, 3, out=y, where=MASK)
    np.copyto(y[0], x[1], where=~MASK)
    np.dot(x[:, :3], x[0, :3], out=y[1, :3])
    return np.concatenate([x[1, :2], x[2, :2]], out=y[2]), y


# These launch little but copies, sums and arithmetic, whose kernels they share.
CASES = {
    "roll": lambda x: np.roll(x, (1, -1), axis=(0, 1)),
    "joining": lambda x: (np.concatenate([x, W[None]]), np.concatenate(([x[0, 0], 2.0], x[1])), np.stack([x, x], -1)),
    "stacks": lambda x: (np.hstack([x, x]), np.vstack([x, W]), np.dstack([x, x]), np.column_stack([W, x.T])),
    "views": lambda x: (np.transpose(x), np.swapaxes(x, 0, 1), x.swapaxes(0, -1), np.rot90(x, 3), np.fliplr(x)),
    "axes": lambda x: (np.atleast_2d(x[0]), *np.atleast_3d(x, x[0], x[0, 0]), np.expand_dims(x, 1), np.flipud(x)),
    "order": lambda x: (np.reshape(x, (2, 6), order="F"), np.ravel(x, "F"), x.flatten("F"), np.copy(x, order="F")),
    "splitting": lambda x: (*np.split(x, 2, axis=1), *np.array_split(x[0], 3), *np.split(x, [1]), np.append(x, W)),
    "editing": lambda x: (np.block([[x, x[:, :1]], [W, 1.0]]), np.insert(x, 1, x[:, 0], axis=1), np.delete(x, [0, 5])),
    "diagonals": lambda x: (np.diag(x[0], -1), np.diag(x, 1), np.diagonal(x, -1), np.trace(x), x.trace(1)),
    "moments": lambda x: (np.std(x, ddof=1), np.var(x, 0, keepdims=True), np.average(x, 1, W), np.mean(a=x, axis=0)),
    "where=": lambda x: (np.sum(x, 1, where=MASK, initial=2), x.mean(where=MASK), np.var(x, 1, ddof=1, where=MASK)),
    "differences": lambda x: (np.diff(x, prepend=0), *np.gradient(x, 0.5), np.gradient(x, GRID, axis=1, edge_order=2)),
    "integrals": lambda x: (np.trapezoid(x, GRID), np.trapezoid(x, dx=0.5, axis=0), np.polyval(x[0], x[1])),
    "products": lambda x: (np.dot(x, W), np.outer(W, x[0]), np.inner(x, x), np.vdot(x, x), np.kron(x[0], x[:2, :2])),
    "einsum": lambda x: (
        np.einsum("ij,kj,k", x, x, x[:, 0]),
        np.einsum("ii->i", x[:, :3]),
        np.einsum("...j,...j->...", x, W),
        np.einsum(x, [0, 1], x[:1], [0, 2], [2, 0], optimize=True),
    ),
    "ufunc methods": lambda x: (np.add.reduce(x), np.subtract.outer(x[0], W), np.add.accumulate(x, 1), added_at(x)),
    "out=": written,
    "choosing": lambda x: (np.where(x > 1, x, 0), np.clip(x, a_min=0.8, a_max=None), np.select([x > 1], [x], -x)),
    "interp": lambda x: np.interp(x[0] * 2 - 1, GRID + x[1] / 100, x[2], right=5.0),
    "convolve": lambda x: [np.convolve(x[0, :2], x[1], mode) for mode in ("full", "same", "valid")],
    "extensions": lambda x: (np.fft.rfft(x, axis=0, norm="ortho"), np.linalg.solve(x[:, :3], W[:3]), np.linalg.norm(x)),
    "pad": lambda x: np.pad(x, 1, mode="wrap"),
}
LONG_CASES = {
    "extremes": lambda x: (np.amax(x, 0), np.ptp(x), np.maximum.reduce(x, 1), np.min(x, 0, initial=1, where=MASK)),
    "nan": lambda x: [f(np.where(MASK, x, np.nan), 1) for f in (np.nansum, np.nanmean, np.nanmax, np.nanmin)],
    "formulas": lambda x: (np.sinc(x - 1), np.angle(x + 1j, True), np.nan_to_num(np.where(MASK, x, np.inf), posinf=2)),
    "ufuncs": lambda x: (np.power(x, W), np.deg2rad(x), np.fabs(x), *np.divmod(x, 0.3), np.add(x, 1, dtype=complex)),
    "vectors": lambda x: (np.cross(x, x[::-1] ** 2, axis=0), np.vecdot(x, x, axis=0), np.logaddexp.reduce(x)),
    "take": lambda x: (np.take(x, [1, 5], 1, mode="wrap"), np.take(x, [0, 13], mode="clip"), np.sort(x), np.tile(x, 2)),
    "grids": lambda x: (*np.meshgrid(x[0], x[1, :2], sparse=True), *np.linspace(x[0], x[1], 3, retstep=True, axis=1)),
    "periodic": lambda x: np.interp(x * 3, GRID, x[2], period=2.5),
    "likes": lambda x: (np.full_like(x, x[0, 0], order="F"), np.broadcast_to(x[0], (2, 4)), np.repeat(x, 2, axis=0)),
}
if IS_LONG:
    CASES |= LONG_CASES


def members(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def check(found, expected, tolerance=1e-12):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected):
        np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), tolerance, tolerance, strict=True)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with ka.backend("cpu"):
        yield


@pytest.mark.parametrize("name", CASES)
def test_numpy_follows_differentiated_arrays(name):
    def case(x):
        return members(CASES[name](x))

    direction, step = np.cos(np.arange(12.0)).reshape(X.shape), 1e-6
    slopes = [(a - b) / (2 * step) for a, b in zip(case(X + step * direction), case(X - step * direction))]
    values, tangents = ad.jvp(case, (X,), (direction,))
    check(values, case(X))
    check(tangents, slopes, 1e-7)
    if IS_LONG or name in ("interp", "convolve", "ufunc methods"):  # which have kernels of their own
        (gradient,) = ad.vjp(case, X)[1]([np.ones_like(slope) for slope in slopes])
        np.testing.assert_allclose(
            np.sum(gradient * direction), sum(np.sum(slope.real) for slope in slopes), 1e-6, 1e-6
        )


@pytest.mark.parametrize("name", CASES if IS_LONG else ["roll", "out="])
@pytest.mark.parametrize("convert", [np.array, ka.array.asarray])
def test_numpy_follows_jitted_arrays(name, convert):
    jitted = ka.jit(lambda x: members(CASES[name](x)))
    for k in range(4):
        found = jitted(convert(X + k / 64))
        check(found, members(CASES[name](X + k / 64)))
        assert all(isinstance(each, ka.Array) != (convert is np.array) for each in found)


def changed(function, x, *args, **options):
    function(x := x.copy(), *args, **options)
    return x


SMALL = np.array([[100, 7, 90], [120, 3, 80]], np.int8)
RARE_TYPES = {
    "einsum into a wider out": (SMALL, lambda x: np.einsum("ij,ij->i", x, x, out=np.zeros_like(x[:, 0], int))),
    "reduce into a wider out": (SMALL, lambda x: np.hypot.reduce(x, out=np.zeros_like(x[0], float))),
    "accumulate into a wider out": (SMALL, lambda x: np.hypot.accumulate(x, out=np.zeros_like(x, float))),
    "mean into a wider out": (X.astype("f4"), lambda x: np.mean(x, 1, out=np.zeros_like(x[:, 0], float))),
    "initial of another type": (SMALL, lambda x: np.fmin.reduce(x, initial=5.5)),
    "reduce of nothing": (X[:0], np.logaddexp.reduce),
    "mean of many halves": (np.full((1, 4), 30_000, "f2"), lambda x: np.mean(x, 1, where=MASK)),
    "std as an integer": (SMALL, lambda x: np.std(x, dtype=int)),
    "subtracting unsigned numbers": (W, lambda x: changed(np.subtract.at, x, [0, 0], np.uint8(3))),
    "copyto beside large integers": (
        np.arange(4) + 2**60,
        lambda x: changed(np.copyto, x, W, casting="unsafe", where=MASK),
    ),
    "narrow indices": (np.arange(200.0), lambda x: np.take(x, np.int8([-1, 100]), mode="wrap")),
    "nanmin of infinities": (np.array([complex(np.inf, 1), np.nan]), np.nanmin),
    "angle of truths": (MASK, np.angle),
    "pinv": (np.diag([1, 7e-16]), lambda x: (np.linalg.pinv(x), np.linalg.pinv(x, rtol=None))),
}


@pytest.mark.parametrize("name", RARE_TYPES)
def test_keywords_with_rare_types(name):
    x, case = RARE_TYPES[name]
    found, expected = members(ka.jit(lambda x: case(x))(ka.array.asarray(x))), members(case(x))
    check(found, expected)
    if x.dtype == int:
        assert found[0].tolist() == expected[0].tolist()


@pytest.mark.parametrize(
    ("error", "case"),
    [
        (TypeError, lambda x: np.add.at(x.astype(int), [0, 0], 1.5)),
        (TypeError, lambda x: np.copyto(x.astype(int), 1.5)),
        (TypeError, lambda x: np.einsum("i,i", x, x, dtype=int)),
        (TypeError, lambda x: np.interp(x * 1j, GRID, W)),
        (ValueError, lambda x: np.linalg.pinv(x[None], 0.1, rtol=0.2)),
        (ka.LaunchError, lambda x: np.delete(x, np.argmax(x))),
    ],
)
def test_what_would_lose_part_of_an_argument_is_refused(error, case):
    with pytest.raises(error):
        ka.jit(case)(ka.array.asarray(W))


def test_numpy_tiles_and_takes_a_plain_array():
    x = ka.array.asarray(X, copy=True)
    np.tile(x, 1).fill(0)
    check([x, np.take_along_axis(x, np.array([5, 0]), None)], [X, X.ravel()[[5, 0]]])


def test_pinv_follows_the_singular_values_that_it_drops():
    a, direction, step = X + 1j * X[::-1] ** 2, np.cos(np.arange(12.0)).reshape(X.shape) * (1 + 2j), 1e-6
    slope = (np.linalg.pinv(a + step * direction, 0.5) - np.linalg.pinv(a - step * direction, 0.5)) / (2 * step)
    check([ad.jvp(lambda a: np.linalg.pinv(a, 0.5), (a,), (direction,))[1]], [slope], 1e-8)


def test_numpy_follows_differentiated_floats():
    def cost(a, b):
        bounded = np.clip(a, 0, 1) * np.where(b > 0, b, 0) + np.arctan2(a, b)
        assert np.ndim(a) == 0 and not isinstance(bounded, ka.Array)
        return bounded + np.sum(np.hstack([a, W, b]) * 2) + np.interp(a, GRID, W) + np.linspace(0, b, 3)[1]

    np.testing.assert_allclose(ad.grad(cost, (0, 1))(0.25, 2.0), [6 + 2 / 4.0625, 2.75 - 0.25 / 4.0625])


def test_a_differentiated_float_meets_complex_numbers_and_lists():
    assert ad.grad(lambda a: np.abs(a * 3j) + np.real(2 + 1j * a) + np.sum(np.multiply(a, [1.0, 2.0])))(2.0) == 6


def test_interp_beside_an_infinite_sample():
    x, points, values = [np.nan, 0, 0.5, 1, 1.5, 2, 3], [0, 1, 2], [1, np.inf, 3]
    check([ka.array.interp(x, points, values)], [np.interp(x, points, values)])


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (np.median, "numpy.median"),
        (np.emath.sqrt, "scimath.sqrt"),
        (lambda x: np.add.reduceat(x, [0, 2]), "add.reduceat"),
        (lambda x: np.subtract.reduce(x), "subtract.reduce"),
        (lambda x: np.pad(x, 1, "linear_ramp", end_values=1), "end_values"),
    ],
)
def test_what_ka_array_lacks_is_named(function, words):
    with pytest.raises(ka.DifferentiationError, match=f"{words}.*lacks") as caught:
        ad.grad(lambda x: function(x).sum())(X)
    assert caught.value.location.file == __file__
    for x in (X, ka.array.asarray(X)):
        with pytest.raises(ka.LaunchError, match=f"{words}.*ka.eager"):
            ka.jit(lambda x: function(x))(x)


def test_a_refusal_is_not_taken_for_inequality():
    def compare(x):
        assert np.array_equal(x, X) and np.array_equiv(x[:1], X[0]) and not np.array_equal(x, X[0])
        return x.sum()

    ad.grad(compare)(X)


def test_numpy_does_its_own_work_on_other_data():
    def check_forms(x):
        on_host = [np.roll(x, 1), np.concatenate([x, x]), np.swapaxes(x, 0, 1), np.take(x, [0]), np.split(x, 3)[0]]
        on_host += [np.add.reduce(x), np.median(x, 0), np.zeros_like(x), np.searchsorted(x[0], [1.0]), np.fft.fft(x)]
        assert {type(each) for each in on_host} == {np.ndarray}
        assert {type(each) for each in (np.sum(x), np.sin(x), np.transpose(x), np.clip(x, 0, 1))} == {ka.Array}
        return 1.0

    constant = ka.array.asarray(X)
    check_forms(constant)
    ad.grad(lambda a: a * check_forms(constant))(1.0)


def test_another_array_type_is_offered_numpy_arrays():
    class Picky:
        def __array_function__(self, function, types, args, options):
            return args[0] if set(types) <= {Picky, np.ndarray} else NotImplemented

    x = ka.array.asarray(X)
    assert type(np.concatenate([x, Picky()])[0]) is type(np.concatenate([Picky(), x])[1]) is np.ndarray

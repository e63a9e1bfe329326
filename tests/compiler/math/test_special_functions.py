"""scipy.special in kernels, against mpmath. Run as a script, this prints the errors that docs/math.md reports."""

import functools
import sys

import numpy as np
import pytest

import ka
from ka import ad
from ka.ir.elementwise import ELEMENTWISE

special, mp = pytest.importorskip("scipy.special"), pytest.importorskip("mpmath")

NAMES = "expit logit erfcx ndtr erfinv erfcinv ndtri digamma j0 j1 i0 i1".split()
FUNCTIONS = tuple(getattr(special, name) for name in NAMES)
BOUNDS = np.array([8, 12, 24])  # of the value and its two derivatives, in roundings


@ka.kernel
def evaluate(out, x):
    i = ka.global_id()
    for n, function in enumerate(FUNCTIONS):
        out[n, i] = function(x[n, i])


def derivatives(backend, x):
    def values(x):
        out = backend.zeros(x.shape, x.dtype)
        evaluate(out, x, ndrange=x.shape[1])
        return out

    at, ones = backend.asarray(x), backend.asarray(np.ones_like(x))
    (value, slope), (_, curvature) = ad.jvp(lambda x: ad.jvp(values, (x,), (ones,)), (at,), (ones,))
    return np.array([each.numpy() for each in (value, slope, curvature)])


def arguments(dtype, count):
    """A row for each function."""
    random, info = np.random.default_rng(0), np.finfo(dtype)
    top = np.log(info.max)

    def spread(low, high, signed=True):
        signs = random.choice([-1, 1], count) if signed else 1
        return signs * np.exp(random.uniform(np.log(low), np.log(high), count))

    even, tiny = functools.partial(random.uniform, size=count), spread(info.tiny, 0.5, False)
    chances = [even(0, 1), tiny, 1 - spread(info.eps, 0.5, False)]
    rows = {
        "expit": [even(-8, 8), even(-top, top), spread(1e-20, 1)],
        "logit": chances,
        "erfcx": [even(-3, 8), even(-(top**0.5), 30), spread(1e-9, 1e30, False)],
        "ndtr": [even(-4, 4), even(-((2 * top) ** 0.5), 9), spread(1e-20, 1)],
        "erfinv": [even(-1, 1), spread(1e-30, 1), chances[2]],
        "erfcinv": [even(0, 2), tiny, 2 - spread(2 * info.eps, 1, False)],
        "ndtri": chances,
        "digamma": [even(0, 4), even(-20, 0), spread(1e-9, 1e30, False)],
        **dict.fromkeys(("j0", "j1"), [even(-6, 6), even(-40, 40), spread(1e-20, 1e15)]),
        **dict.fromkeys(("i0", "i1"), [even(-10, 10), even(-top, top), spread(1e-20, 30)]),
    }
    return np.array([np.concatenate(rows[name]) for name in NAMES]).astype(dtype)


def inverse_of_erfc(q):
    y = mp.mpf(special.erfcinv(float(q)))
    for _ in range(3):
        y += (mp.erfc(y) - q) * mp.sqrt(mp.pi) / 2 * mp.exp(y * y)
    slope = -mp.sqrt(mp.pi) / 2 * mp.exp(y * y)
    return y, slope, 2 * y * slope**2


def exact(name, x):
    """The value and two derivatives, and the least sizes against which their errors count."""
    floors = (0, 0, 0)
    if name == "expit":
        y, rest = 1 / (1 + mp.exp(-x)), 1 / (1 + mp.exp(x))
        found = y, y * rest, y * rest * (rest - y)
    elif name == "logit":
        found = mp.log(x / (1 - x)), 1 / x + 1 / (1 - x), 1 / (1 - x) ** 2 - 1 / x**2
    elif name == "erfcx":
        with mp.workdps(200):
            y = mp.erfc(x) * mp.exp(x * x)
            slope = 2 * x * y - 2 / mp.sqrt(mp.pi)
            found = y, slope, 2 * y + 2 * x * slope
    elif name == "ndtr":
        found = mp.ncdf(x), mp.npdf(x), -x * mp.npdf(x)
    elif name in ("erfinv", "erfcinv", "ndtri"):
        inner, outer = {"erfinv": (-1, 1), "erfcinv": (1, 1), "ndtri": (2, -mp.sqrt(2))}[name]
        found = [outer * inner**n * each for n, each in enumerate(inverse_of_erfc((inner < 0) + inner * x))]
    elif name == "digamma":
        found = [mp.psi(n, x) for n in range(3)]
        floors = (1 + mp.log(1 - x), 0, 1) if x < 0 else floors
    else:
        bessel, order = mp.besselj if name[0] == "j" else mp.besseli, int(name[1])
        found = [bessel(order, x, derivative=n) for n in range(3)]
        floors = [1 / mp.sqrt(abs(x))] * 3 if name[0] == "j" and abs(x) > 1 else floors
    return [float(mp.re(each)) for each in (*found, *floors)]


@functools.cache
def references(dtype, count):
    x = arguments(dtype, count)
    with mp.workdps(60):
        table = np.array([[exact(name, mp.mpf(float(v))) for v in row] for name, row in zip(NAMES, x)])
    return x, *np.split(np.moveaxis(table, 2, 0), 2)


def errors(backend, dtype, count):
    """The largest for each order and function, in units of eps times the exact size."""
    (x, wanted, floors), info = references(dtype, count), np.finfo(dtype)
    found = derivatives(backend, x)
    with np.errstate(all="ignore"):
        gaps = abs(found - wanted) / np.maximum(np.maximum(abs(wanted), floors), info.tiny) / info.eps
        return np.where(found == wanted.astype(dtype), 0, gaps).max(axis=2)


def test_values_and_two_derivatives(ka_backend):
    dtype = np.float64 if ka_backend.name == "cpu" else np.float32  # the backends share the formulas of both
    found = errors(ka_backend, dtype, 4)
    found[0] *= ka_backend.name != "debug"  # whose values are SciPy's
    assert (found.T <= BOUNDS).all(), dict(zip(NAMES, found.T.round(1)))

    edges = np.array([0, -0.0, 0.5, 1, -1, 2, -2, 3, -1e4, np.inf, -np.inf, np.nan], dtype)
    values, slopes, curvatures = derivatives(ka_backend, np.tile(edges, (len(NAMES), 1)))
    for name, function, row in zip(NAMES, FUNCTIONS, values):
        wanted = function(edges)
        np.testing.assert_allclose(row, wanted, rtol=1e-5 if dtype is np.float32 else 1e-12, err_msg=name)
        assert (np.signbit(row) == np.signbit(wanted))[wanted == 0].all(), name
    np.testing.assert_allclose(slopes[-4:, 0], [0, 0.5, 0, 0.5], rtol=1e-6)
    np.testing.assert_allclose(curvatures[-4:, 0], [-0.5, 0, 0.5, 0], rtol=1e-6)
    assert not slopes[[0, 3], 9:11].any() and not curvatures[[0, 3], 9:11].any()


def test_small_arrays_and_reverse_mode(ka_backend):
    @ka.kernel
    def rows(out, x):
        i = ka.global_id()
        out[i] = special.j1(x[i]) + special.gammaln(x[i] + 2)

    x, out, dx = np.array([[0, 0.5], [3, 20.0]]), np.zeros((2, 2)), np.zeros((2, 2))
    ad.reverse(rows, ad.Duplicated(out, np.ones((2, 2))), ad.Duplicated(x, dx), ndrange=2, backend=ka_backend)
    np.testing.assert_allclose(out, special.j1(x) + special.gammaln(x + 2), rtol=1e-13)
    np.testing.assert_allclose(dx, special.jvp(1, x) + special.digamma(x + 2), rtol=1e-13)


def test_fma_rounds_once():
    fma, single = ELEMENTWISE["fma"].value, np.float32
    assert single(fma(single(1 + 2**-12), single(1 + 2**-12), single(2**-80))) == 1 + 2**-11 + 2**-23
    assert fma(np.float64(2**1023), np.float64(2), np.float64(-(2.0**1023))) == 2.0**1023


if __name__ == "__main__":
    for name in sys.argv[2:]:
        for dtype in (np.float32, np.float64):
            found = errors(ka.backend(name), dtype, int(sys.argv[1]))
            print(name, dtype.__name__, *(f"{n} {e.round(1)}" for n, e in zip(NAMES, found.T)), sep="\n  ")

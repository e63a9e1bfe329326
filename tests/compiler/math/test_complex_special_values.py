"""Complex functions on a grid of special and extreme parts, against NumPy's."""

import cmath
import contextlib
import itertools

import numpy as np
import pytest

import ka
from ka import ad

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

UNARY = (
    "exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh "
    "arccosh arctanh sign absolute reciprocal square rint"
).split()


def grid(dtype, parts=None):
    limits = np.finfo(dtype)
    edge, root = np.log(limits.max), np.sqrt(limits.max)
    small = [0, limits.smallest_subnormal, limits.tiny, 1 / root / 8, 1e-5, 0.5, 0.8, 1, 1 + limits.eps]
    large = [2, 3.5, 40, edge - 2, edge + 0.2, edge + 0.8, 2.01 * edge, 1.444 * edge, root / 8, root * 2, limits.max]
    parts = parts or [*small, *large, np.inf]
    parts = [*parts, *[-part for part in parts], np.nan]
    return np.array(list(itertools.product(parts, parts)), limits.dtype).view(dtype).ravel()


def mismatches(found, expected, zeros=True, roundings=16):
    """NaN, infinities and the signs of zeros must agree, and other parts to a few roundings of the larger one."""
    limits = np.finfo(found.dtype)
    a, b = (np.stack([each.real, each.imag]).astype(np.longdouble) for each in (found, expected.astype(found.dtype)))
    size = np.where(np.isfinite(b), abs(b), 0).max(0)
    allowed = roundings * (limits.eps * size + limits.smallest_subnormal)
    close = (a == b) | (np.isnan(a) & np.isnan(b)) | (abs(a - b) <= allowed)
    signed = (a == 0) & (b == 0) & (np.signbit(a) != np.signbit(b)) & zeros
    return (~close | signed).any(0)


def unfused_square(z):
    """Where both squares overflow, the real part is NaN here, and infinite on a machine that fuses."""
    result = np.empty_like(z)
    result.real, result.imag = z.real * z.real - z.imag * z.imag, z.real * z.imag + z.imag * z.real
    return result


# NumPy's own formulas for these overflow, make NaN or cancel where the function has a value. Either result will do.
EXACT = {
    "expm1": lambda z: np.exp(z) - 1,
    "log1p": lambda z: np.where(abs(z) < 1e-4, z - z**2 / 2 + z**3 / 3 - z**4 / 4, np.log(z + 1)),
    "square": unfused_square,
    "sign": lambda z: np.sign(z * np.where(abs(z) < 1, 2**60, 0.5).astype(z.real.dtype)),
}


@pytest.fixture(params=[np.complex64, np.complex128])
def dtype(request, ka_backend):
    if request.param is np.complex128 and not ka_backend.limits.has_float64:
        pytest.skip("no float64")
    return request.param


@pytest.mark.parametrize("name", UNARY)
def test_functions_of_one_number(ka_backend, dtype, name):
    """ka.array runs a kernel that calls NumPy's function."""
    z, function = grid(dtype), getattr(np, name)
    found = function(ka_backend.asarray(z)).numpy()
    roundings = 16 + np.nan_to_num(abs(z.real)).clip(0, 2000) * (name == "exp2")  # NumPy rounds z * log(2)
    bad = mismatches(found, function(z), roundings=roundings)
    if name in EXACT:
        bad &= mismatches(found, EXACT[name](z), zeros=False)
    assert not bad.any(), list(zip(z[bad], found[bad], function(z[bad])))[:5]


def test_results_that_a_plain_formula_loses(ka_backend, dtype):
    inf = np.inf
    z = np.array([complex(inf, inf), complex(-inf, inf), 710 + 0.8j, 3e38 + 3e38j], dtype)
    for function in (np.arccos, np.exp, np.log):
        assert not mismatches(function(ka_backend.asarray(z)).numpy(), function(z)).any(), function


@pytest.mark.parametrize("function", [np.power, np.divide, np.multiply])
def test_functions_of_two_numbers(ka_backend, dtype, function):
    z, w = (each.ravel() for each in np.meshgrid(*[grid(dtype, [0, 0.5, 1, 2, 3, 4, np.inf])] * 2))
    found = function(ka_backend.asarray(z), ka_backend.asarray(w)).numpy()
    bad = mismatches(found, function(z, w), zeros=function is not np.power, roundings=64)
    assert not bad.any(), list(zip(z[bad], w[bad], found[bad], function(z[bad], w[bad])))[:5]


@ka.kernel
def with_cmath(out, z):
    i = ka.global_id()
    out[i, 0], out[i, 1], out[i, 2] = cmath.exp(z[i]), cmath.acos(z[i]), cmath.rect(z[i].real, z[i].imag)


def test_cmath_gives_pythons_values(ka_backend, dtype):
    z = grid(dtype)
    out = np.zeros((z.size, 3), dtype)
    with_cmath(out, z, ndrange=z.size, backend=ka_backend)
    for column, function in enumerate([cmath.exp, cmath.acos, lambda z: cmath.rect(z.real, z.imag)]):
        expected = {}
        for n, each in enumerate(z.tolist()):
            with contextlib.suppress(ValueError, OverflowError):
                expected[n] = function(each)
        rows, values = np.array(list(expected)), np.array(list(expected.values()))
        if column == 1:  # C leaves the sign of the infinity in acos(inf + nan j) open
            rows, values = rows[~np.isnan(z[rows].imag)], values[~np.isnan(z[rows].imag)]
        assert not z[rows][mismatches(out[rows, column], values, zeros=False)].tolist()


SLOPES = {
    "exp": np.exp,
    "expm1": np.exp,
    "log": np.reciprocal,
    "sqrt": lambda z: 0.5 / np.sqrt(z),
    "sin": np.cos,
    "cosh": np.sinh,
    "tanh": lambda z: np.cosh(z) ** -2,
    "arcsin": lambda z: 1 / np.sqrt(1 - z * z),
    "arctanh": lambda z: 1 / (1 - z * z),
    "reciprocal": lambda z: -1 / z**2,
}


@pytest.mark.parametrize("name", SLOPES)
def test_derivatives_on_the_axes_and_far_out(ka_backend, name):
    points = [0.5, 0.5j, -0.5j, 2j, 0.3 - 0.8j, -2 + 1j]
    points += [] if name in ("log", "sqrt", "reciprocal") else [0, -0.5]
    points += [1e20 + 1e20j, 1e19j] if name in ("log", "sqrt", "arcsin") else []
    points += [88 + 0.8j, 88] if name in ("exp", "cosh") else []
    z, expected = ka_backend.asarray(points, np.complex64), SLOPES[name](np.complex64(points).astype(complex))
    function = getattr(np, name)
    for direction in (1, 1j):
        tangent = ad.jvp(function, (z,), (ka_backend.full(z.shape, direction, z.dtype),))[1]
        np.testing.assert_allclose(tangent.numpy(), direction * expected, rtol=1e-5)
    np.testing.assert_allclose(ad.grad(lambda z: function(z).real.sum())(z).numpy(), expected, rtol=1e-5)

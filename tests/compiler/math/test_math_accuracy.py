"""Errors in ULP against long double and mpmath. Run as a script, this prints the table of docs/math.md."""

import functools
import math
import os
import platform
import re
import subprocess
import sys

import numpy as np
import pytest

import ka

pytest.importorskip("scipy")
from scipy import special

mpmath = pytest.importorskip("mpmath")

pytestmark = pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="the reference needs a wide long double")

IN_NUMPY = "exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
UNARY = {name: getattr(np, name) for name in IN_NUMPY.split()}
UNARY |= {name: getattr(math, name) for name in ("erf", "erfc", "gamma", "lgamma")}
BINARY = {"pow": np.power, "atan2": np.atan2, "hypot": np.hypot, "fmod": np.fmod}
NAMES = [*UNARY, *BINARY]
UNARY_FUNCTIONS, BINARY_FUNCTIONS = tuple(UNARY.values()), tuple(BINARY.values())
# Where the result is neither a limit nor a pole, mpmath's value; elsewhere SciPy's.
BY_MPMATH = {
    "erf": (mpmath.erf, special.erf),
    "erfc": (mpmath.erfc, special.erfc),
    "gamma": (mpmath.gamma, special.gamma),
    "lgamma": (lambda x: mpmath.loggamma(x).real, lambda x: np.where(np.isinf(x), np.inf, special.gammaln(x))),
}
CPU_BOUND = 4
# Where a device's library may exceed the CPU's bound: the looser of OpenCL's limit and CUDA's.
DEVICE_BOUNDS = dict.fromkeys(("tan", "atan", "tanh", "atanh"), 5) | {"atan2": 6}
DEVICE_BOUNDS |= dict.fromkeys(("erf", "erfc", "gamma", "lgamma", "pow"), 16)


def evaluate(out, x, y):
    i = ka.global_id()
    for n, function in enumerate(UNARY_FUNCTIONS):
        out[n, i] = function(x[i])
    for n, function in enumerate(BINARY_FUNCTIONS):
        out[len(UNARY_FUNCTIONS) + n, i] = function(x[i], y[i])


@functools.cache
def arguments(dtype, count):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    edges = np.array([0, 0.5, 1, 2, 3, 2**23 + 1, 2**52 + 1, info.smallest_subnormal, info.tiny, info.max, np.inf])
    edges = np.array([*edges, *-edges, np.nan], dtype)

    def draw():
        signs = rng.choice([-1, 1], count)
        families = [
            signs * 2 ** rng.uniform(info.minexp - info.nmant, info.maxexp - 0.01, count),
            signs * 10 ** rng.uniform(-10, 14, count),
            *(rng.uniform(-reach, reach, count) for reach in (0.4, 1, 2, 6, 30, 180)),
            signs * (1 + rng.normal(size=count) * 10 ** rng.uniform(-16, 0, count)),
            np.rint(2 ** rng.uniform(0, 42, count)) * (np.pi / 2),
            rng.uniform(0.98, 1.02, count) * rng.choice(np.log([info.max, info.tiny, info.smallest_subnormal]), count),
        ]
        return np.concatenate(families).astype(dtype)

    x, y = draw(), rng.permutation(draw())
    y[::3] = np.rint(y[::3])
    with np.errstate(all="ignore"):  # powers that span the whole range, where a logarithm's error is magnified
        y[1::3] = rng.uniform(-1.05, 1, y[1::3].size) * np.log(info.max) / np.log(abs(x[1::3]))
    return np.append(x, np.repeat(edges, edges.size)), np.append(y, np.tile(edges, edges.size))


def by_mpmath(name, x):
    precise, at_limits = BY_MPMATH[name]
    want = at_limits(x.astype(float)).astype(np.longdouble)
    is_pole = ("gamma" in name) & (x <= 0) & (x == np.rint(x))
    if name == "gamma":  # SciPy loses the sign of a result that underflows
        want[(want == 0) & (np.floor(x) % 2 == 0)], want[(want == 0) & (np.floor(x) % 2 == 1)] = 0.0, -0.0
    with mpmath.workprec(90):
        for n in np.flatnonzero((abs(x) < (1e305 if name == "lgamma" else 200)) & (x != 0) & ~is_pole):
            fraction, exponent = mpmath.frexp(precise(mpmath.mpf(float(x[n]))))
            want[n] = np.ldexp(np.longdouble(float(fraction)) + float(fraction - float(fraction)), exponent)
    return want


@functools.cache
def reference(name, dtype, count):
    x, y = arguments(dtype, count)
    with np.errstate(all="ignore"):
        if name in BY_MPMATH:
            return by_mpmath(name, x)
        wide = x.astype(np.longdouble)
        return UNARY[name](wide) if name in UNARY else BINARY[name](wide, y.astype(np.longdouble))


def ulps(got, want, floor=0):
    """Infinite for a wrong NaN, infinity or sign of zero."""
    with np.errstate(all="ignore"):
        rounded = want.astype(got.dtype)
        spacing = np.spacing(np.clip(abs(rounded), floor, np.finfo(got.dtype).max * 0.75))
        errors = np.nan_to_num(abs(got - want) / spacing, nan=np.inf, posinf=np.inf)
    errors[(got == rounded) & ~np.isfinite(got) | np.isnan(got) & np.isnan(want)] = 0
    errors[(got == 0) & (want == 0) & (np.signbit(got) != np.signbit(want))] = np.inf
    return errors


def worst_errors(backend, dtype, count):
    """{name: (ULP, x, y)}"""
    x, y = arguments(dtype, count)
    out, worst = np.zeros((len(NAMES), x.size), dtype), {}
    ka.kernel(evaluate)(out, x, y, ndrange=x.size, backend=backend)
    for name, got in zip(NAMES, out):
        # Only the CPU promises lgamma a relative error near its zeros, and the sign of a gamma that underflows.
        is_loose = "gamma" in name and backend.name != "cpu"
        want = reference(name, dtype, count)
        errors = ulps(got, want, floor=8 if is_loose and name == "lgamma" else 0)
        errors[is_loose & (got == 0) & (want == 0)] = 0
        n = errors.argmax()
        worst[name] = float(errors[n]), x[n], y[n]
    return worst


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_function_is_within_its_bound(ka_backend, dtype):
    bounds = {} if ka_backend.name == "cpu" else DEVICE_BOUNDS
    errors = worst_errors(ka_backend, dtype, 20 if ka_backend.name == "debug" else 400)
    assert {name: worst for name, worst in errors.items() if worst[0] > bounds.get(name, CPU_BOUND)} == {}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other processors all have fused multiply-adds")
def test_a_cpu_without_fused_multiply_adds_keeps_the_bound():
    env = {**os.environ, "KA_CPU_FEATURES": "sse2", "PYTHONPATH": os.pathsep.join(sys.path)}
    table = subprocess.check_output([sys.executable, __file__, "100", "cpu"], env=env, text=True)
    errors = [float(error) for error in re.findall(r"\d+\.\d", table)]
    assert len(errors) == 2 * len(NAMES) and max(errors) <= CPU_BOUND, table
    assert max(map(float, re.findall(r"\d+\.\d", re.search(r"`cbrt`.*", table)[0]))) < 1  # glibc's is 3


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fastmath_does_not_break_the_cpus_argument_reductions(dtype):
    x = np.concatenate([np.linspace(0.01, 0.99, 99), 10.0 ** np.arange(-12, -2), np.linspace(1.5, 9, 50)]).astype(dtype)
    y, out = x[::-1].copy(), np.zeros((len(NAMES), x.size), dtype)
    ka.kernel(evaluate, fastmath=True)(out, x, y, ndrange=x.size, backend="cpu")
    with np.errstate(all="ignore"):
        want = [np.vectorize(f)(x.astype(float)) for f in UNARY_FUNCTIONS] + [f(x, y) for f in BINARY_FUNCTIONS]
    for name, got, values in zip(NAMES, out, want):
        defined = np.isfinite(values)
        np.testing.assert_allclose(got[defined], values[defined], rtol=200 * np.finfo(dtype).eps, err_msg=name)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_results_that_users_expect_exactly_are_exact_on_the_cpu(dtype):
    @ka.kernel
    def invert(out, n, two):
        i = ka.global_id()
        out[0, i] = (n[i] ** two) / n[i]
        out[1, i] = math.cbrt(n[i] * n[i] * n[i])
        out[2, i] = math.log2(math.exp2(n[i]))
        out[3, i] = math.hypot(3 * n[i], 4 * n[i]) / 5
        out[4, i] = n[i] ** (two + 1) / (n[i] * n[i])
        out[5, i] = n[i] * math.exp(two - 2) * math.cos(two - 2) + math.log(two - 1)

    n = np.arange(1, 120, dtype=dtype)
    out = np.zeros((6, n.size), dtype)
    invert(out, n, dtype(2), ndrange=n.size, backend="cpu")
    np.testing.assert_array_equal(out, np.broadcast_to(n, out.shape))


def test_whole_powers_of_ten_have_whole_logarithms_on_the_cpu():
    @ka.kernel
    def digits(out, x):
        out[ka.global_id()] = math.log10(x[ka.global_id()])

    for dtype, count in (np.float32, 11), (np.float64, 23):
        out = np.zeros(count, dtype)
        digits(out, np.array([float(10**n) for n in range(count)], dtype), ndrange=count, backend="cpu")
        np.testing.assert_array_equal(out, np.arange(count))


if __name__ == "__main__":
    _, count, *backends = sys.argv
    columns = [worst_errors(ka.backend(name), t, int(count)) for name in backends for t in (np.float32, np.float64)]
    for name in NAMES:
        print(f"| `{name}` |", " | ".join(f"{math.ceil(10 * min(c[name][0], 1e9)) / 10}" for c in columns), "|")

import cmath
import math
import operator

import numpy as np
import pytest
from language_harness import agree, grid

import ka

INF, NAN = math.inf, math.nan
SAMPLES = {
    "bool": [True, False],
    "int": [1, 2, 7],
    "float": [-2.5, 0.1, 3.0],
    **{code: np.array([-100, -3, 1, 2, 127], code) for code in ("i1", "i4", "i8")},
    **{code: np.array([1, 3, np.iinfo(code).max], code) for code in ("u1", "u4", "u8")},
    **{code: np.array([-7.5, -0.25, 0.1, 3], code) for code in ("f2", "f4", "f8")},
    "?": np.array([True, False]),
    "c8": np.array([1 - 2j, 0.5j], "c8"),
}
OPERATORS = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: (a == b, a != b),
    lambda a, b: (a & b, a | b, a ^ b),
]
DIVISIONS = [lambda a, b: a / b, lambda a, b: (a // b, a % b)]


def works(function, a, b):
    try:
        with np.errstate(all="ignore"):
            function(a[0], b[0])
    except TypeError:
        return False
    return True


@pytest.mark.parametrize("first", SAMPLES)
def test_operators_promote_as_numpy_does(interpreter, first):
    partners = ["bool", "int", "float", "?", "i1", "u4", "i8", "f4", "c8"]
    for second in partners[list(SAMPLES).index(first) % 2 :: 2]:
        a, b = grid(SAMPLES[first], SAMPLES[second])
        functions = OPERATORS + DIVISIONS * (second not in ("bool", "?"))
        if "c8" not in (first, second):
            functions += [lambda a, b: (a < b, a <= b, a > b, a >= b)]
        agree(interpreter, [f for f in functions if works(f, a, b)], a, b, ulps=2 * ("c8" in (first, second)))


def test_integers_of_any_types_compare_exactly(ka_backend):
    def compare(signed, unsigned, small, weak):
        return (
            (signed < unsigned, signed == unsigned, unsigned <= signed, signed != unsigned),
            (small < weak, small == weak, weak >= unsigned),
            (small < 1000, small > -1000, unsigned > -1, unsigned == 2**64 - 1, weak < 2**70),
        )

    signed = np.array([-1, 2**63 - 1, 2**53 + 1])
    unsigned = np.array([2**64 - 1, 2**63, 2**53], "u8")
    agree(ka_backend, [compare], *grid(signed, unsigned, np.array([44], "i1"), [300, -1]))


def test_python_ints_and_bools(ka_backend):
    functions = [
        lambda a, b: (a // b, a % b, divmod(a, b), a / b, -a, abs(a), ~a),
        lambda a, b: (a**2, a**0, a ** abs(b), 2 ** abs(b), b**-2, a << abs(b), a >> abs(b), pow(a, abs(b), 1000003)),
        lambda a, b: ((a > 0) + (b > 0), (a > 0) & (b > 0), -(a > 0), not a, a and b, a or b, (a > 0) * 2.5),
        lambda a, b: (min(a, b), max(a, b, 0), math.gcd(a, b), math.lcm(a, b), math.isqrt(abs(a)), round(a * 15, -1)),
        lambda a, b: (a.bit_length(), a.bit_count(), math.comb(abs(a), abs(b)), math.factorial(abs(a))),
        lambda a, b: (a in (7, 8), a not in range(-7, 9, 3), -6 < a < b < 3, (a, b) < (7, 0), (a, b) == (-7, 2)),
        lambda a, b: (pow(a, 10**15 + b, 2**61 - 1), operator.add(a, b), float(a), bool(a), complex(a, b)),
    ]
    agree(ka_backend, functions, [-7, 7, -5, 0, 12], [2, -2, 3, 5, -1], ulps=1)


def test_a_python_int_is_not_wrapped_before_it_divides_or_shifts(interpreter):
    @ka.kernel
    def mixed(out, small, n, large):
        out[0], out[1], out[2], out[3] = small // n, n % small, small >> n, math.isqrt(large)

    out = np.zeros(4, int)
    mixed(out, np.uint8(200), 256, 2**63 - 1, ndrange=1, backend=interpreter)
    assert out.tolist() == [0, 56, 0, math.isqrt(2**63 - 1)]


def test_float_division_floors_as_numpy_does(ka_backend):
    values = np.array([0.0, -0.0, 1, -1, 0.1, -5.5, 7, 1e30, INF, -INF, NAN])
    functions = [
        lambda a, b: (a // b, a % b, a / b, np.signbit(a % b) and a % b == 0, np.signbit(a // b) and a // b == 0)
    ]
    agree(ka_backend, functions, *grid(values, values))


def test_math_on_python_floats(ka_backend):
    functions = [
        lambda x, y: (math.floor(x), math.ceil(x), math.trunc(x), int(x), round(x), round(x, 1), x.is_integer()),
        lambda x, y: (math.modf(x), math.frexp(x), math.ldexp(x, 3), math.nextafter(x, y), math.remainder(x, y)),
        lambda x, y: (math.fabs(x), math.copysign(x, y), math.fmod(x, y), math.degrees(x), math.radians(x)),
        lambda x, y: (math.isnan(x), math.isinf(x), math.isfinite(x), math.isclose(x, y), math.hypot(x, y, 2)),
        lambda x, y: (math.log(abs(x), 3), math.pow(x, 2), x**3, x**-1, abs(x) ** 0.5, abs(x) ** y, 2**x),
        lambda x, y: (math.dist((x, y), (1, 2)), math.prod((x, y, 2)), sum((x, y), 1), math.atan2(x, y), math.erf(x)),
    ]
    agree(ka_backend, functions, [2.5, -3.5, 0.3, -7.0, 1.5], [2.0, 1.5, -0.3, -7.0, 1.0], ulps=6)


UFUNCS = (
    "sqrt exp log1p arctan tanh floor rint sign signbit isnan isinf isfinite square abs negative "
    "frexp modf deg2rad logical_not conjugate real imag nan_to_num round"
).split()
BINARY_UFUNCS = (
    "add true_divide minimum maximum fmin fmax hypot copysign nextafter heaviside logaddexp logaddexp2 less "
    "logical_xor isclose"
).split()


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i2", "u8"])
def test_numpy_functions_have_numpy_types_and_values(interpreter, dtype):
    if dtype[0] == "f":
        info = np.finfo(dtype)
        values = np.array([0, -0.0, 0.3, -2.5, 7, info.smallest_subnormal * 3, INF, -INF, NAN], dtype)
    else:
        values = np.array([0, 1, 5, 12], dtype)
    agree(interpreter, [lambda x, name=name: getattr(np, name)(x) for name in UFUNCS], values, ulps=2)
    binary = [lambda x, y, name=name: [getattr(np, name)(x, z) for z in (y, 2)] for name in BINARY_UFUNCS]
    others = [
        lambda x, y: (np.clip(x, 1, 6), np.where(x > y, x, 0)[()], np.power(x, 2), np.sum((x, y)) == x + y),
        lambda x, y: [np.ldexp(x, n) for n in (-1080, -140, -3, 10, 1030)],
    ]
    agree(interpreter, binary + others, *grid(values, values[::2]), ulps=4)


def test_numpy_results_are_strong_and_math_keeps_the_type(interpreter):
    @ka.kernel
    def types(x, n, w):
        assert type(math.sin(x[0])) is np.float32 and type(math.atan2(x[0], w)) is np.float32
        assert type(math.sqrt(w)) is float and type(math.sqrt(n[0])) is float
        assert type(np.sqrt(w)) is np.float64 and type(np.sqrt(2.0) * x[0]) is np.float64
        assert type(x[0] * w) is np.float32 and type(x[0] * ka.global_id()) is np.float32
        assert type(x[0] * n[0]) is np.float64 and type(x.dtype.type(w)) is np.float32
        assert type(min(x[0], 0)) is np.float32 and type(cmath.exp(x[0])) is np.complex64
        x[0] = 5

    x = np.ones(1, "f4")
    types(x, np.ones(1, "i4"), 2.0, ndrange=1, backend=interpreter)
    assert x[0] == 5


COMPLEX = "exp log log10 sqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh phase polar isnan".split()
POINTS = [1 + 2j, -3 + 0.5j, -0.2 - 0.1j, 0.6 + 0.8001j, 1e-9 + 2e-9j, complex(-4, 0.0), complex(-4, -0.0), 30 - 2j]


def test_cmath(interpreter):
    agree(interpreter, [lambda z, name=name: getattr(cmath, name)(z) for name in COMPLEX], POINTS, ulps=8)


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_complex_arithmetic(ka_backend, dtype):
    big = np.finfo(dtype).max / 8
    functions = [
        lambda z, w: (z + w, z - 2, z / w, 1 / z, z * 1j, -z, abs(z), z.conjugate(), z.real, z.imag, z == w),
        lambda z, w: (np.sqrt(z), np.angle(z), (z / abs(z)) ** 2, (z / abs(z)) ** 1.5, np.exp(z / abs(z))),
    ]
    z = np.array([1 + 2j, -3 + 0.5j, complex(big, big)], dtype)
    agree(ka_backend, functions, z, np.array([2 - 1j, 0.5j, complex(big, -big)], dtype), ulps=16)


def test_min_and_max_propagate_nan_and_ieee_replaces_exceptions(ka_backend):
    @ka.kernel
    def special(out, nan, zero, small):
        out[0], out[1], out[2] = min(1.0, nan), max(nan, 1.0), min(1.0, math.nan)
        out[3], out[4], out[5] = 1 / zero, math.log(zero), math.sqrt(zero - 1)
        out[6], out[7], out[8] = 1.0 / 0, math.log(0), math.exp(1000)
        out[9] = min(ka.global_id() + 300, small[0])

    out = np.zeros(10)
    special(out, NAN, 0.0, np.array([100], "u1"), ndrange=1, backend=ka_backend)
    np.testing.assert_equal(out, [NAN, NAN, NAN, INF, -INF, NAN, INF, -INF, INF, 100])


PI = math.pi


def test_literals_keep_float32_in_float32_and_float64_exact(ka_backend):
    @ka.kernel
    def single(out, x):
        sign = 1.0 if x[0] > 0 else -1.0 if x[1] > 0 else 0.5
        total = 0.0
        for value in x:
            total += value * 0.1
        out[0] = (x[0] + 1.0) - x[0]
        out[1] = sign * math.sqrt(x[1] * 2) + float(ka.global_id()) + total * 0

    @ka.kernel
    def double(out, x):
        pi = 3.141592653589793
        out[0], out[1], out[2] = x[0] * 3.141592653589793, x[0] * pi, x[0] * PI

    out, x = np.ones(2, "f4"), np.array([2**24, 8], "f4")
    single(out, x, ndrange=1, backend=ka_backend)
    assert out.tolist() == [0, 4]
    assert "f64" not in single.inspect(out, x, ndrange=1, backend=ka_backend, stage="ir")
    out = np.zeros(3)
    double(out, np.ones(1), ndrange=1, backend=ka_backend)
    assert out.tolist() == [math.pi] * 3


def test_stores_convert_and_bools_stay_bytes_of_0_and_1(ka_backend):
    @ka.kernel
    def store(negated, inverted, small, flags, x):
        i = ka.global_id()
        negated[i], inverted[i] = not flags[i], ~flags[i]
        small[i] = x[i]
        small[i] += np.int8(100)
        flags[i] = x[i]

    negated, inverted, flags = np.ones(2, bool), np.ones(2, bool), np.array([False, True])
    small = np.zeros(2, "i1")
    store(negated, inverted, small, flags, np.array([-2.7, 99.9]), ndrange=2, backend=ka_backend)
    assert negated.view("u1").tolist() == inverted.view("u1").tolist() == [1, 0]
    assert small.tolist() == [98, -57] and flags.view("u1").tolist() == [1, 1]

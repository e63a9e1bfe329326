"""Functions on real numbers that have no op of their own, written in the kernel language.

They are compiled, never run. As in any kernel, `math` keeps its operand's type. Each is written so that its
derivative is right too.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ka.compiler.frontend import arithmetic, registry
from ka.compiler.frontend.values import Builtin
from ka.language import stop_gradient

# Rounding that keeps a float's type, which the language has no spelling for.
truncated: Any = Builtin(lambda t, x: arithmetic.apply(t, "trunc", arithmetic.kind(x), x))
nearest: Any = Builtin(lambda t, x: arithmetic.apply(t, "rint", arithmetic.kind(x), x))


def float_mod(a: Any, b: Any) -> Any:
    rest = math.fmod(a, b)
    if rest != 0 and (rest < 0) != (b < 0):
        rest += b
    return rest + 0.0 if b > 0 else -(0.0 - rest)  # a zero takes the sign of b


def float_floordiv(a: Any, b: Any) -> Any:
    a, b = stop_gradient(a), stop_gradient(b)
    rest = math.fmod(a, b)
    quotient = (a - rest) / b
    if rest != 0 and (rest < 0) != (b < 0):
        quotient -= 1
    whole = truncated(quotient)
    if quotient - whole > 0.5:
        whole += 1
    elif quotient - whole <= -0.5:
        whole -= 1
    return a / b if b == 0 else math.copysign(whole, a / b) if whole == 0 else whole


def remainder(a: Any, b: Any) -> Any:
    size = abs(b)
    rest = math.fmod(a, size)
    is_odd = abs(math.fmod(a, 2 * size)) >= size
    if 2 * abs(rest) > size or (2 * abs(rest) == size and is_odd):
        rest -= math.copysign(size, rest)
    return rest


def integer_fmod(a: Any, b: Any) -> Any:
    rest = a % b
    return rest - b if rest != 0 and (a < 0) != (b < 0) else rest


def half_power(x: Any) -> Any:
    return math.inf if x == -math.inf else math.sqrt(x) + 0.0


def integer_power(base: Any, exponent: Any, result: Any) -> Any:
    while exponent > 0:
        if exponent & 1:
            result *= base
        base *= base
        exponent >>= 1
    return result


def modular_power(base: Any, exponent: Any, modulus: Any) -> Any:
    assert exponent >= 0, "pow() with a modulus needs an exponent of 0 or more in a kernel"
    result, base = 1 % modulus, base % modulus
    while exponent > 0:
        if exponent & 1:
            result = _modular_product(result, base, modulus)
        base = _modular_product(base, base, modulus)
        exponent >>= 1
    return result


def _modular_product(a: Any, b: Any, modulus: Any) -> Any:
    if abs(modulus) < 2**31:
        return a * b % modulus
    total, b = 0, b % abs(modulus)
    while b > 0:  # by doubling, and subtracting the modulus first, so that nothing overflows
        if b & 1:
            total = (total - modulus + a) % modulus
        a = (a - modulus + a) % modulus
        b >>= 1
    return total


def isnan(x: Any) -> Any:
    return x != x


def isinf(x: Any) -> Any:
    return abs(x) == math.inf


def isfinite(x: Any) -> Any:
    return abs(x) < math.inf


def is_integer(x: Any) -> Any:
    return math.isfinite(x) and bool(math.modf(x)[0] == 0)


def signbit(x: Any) -> Any:
    return math.copysign(1.0, x) < 0


def sign(x: Any) -> Any:
    if isinstance(x, np.unsignedinteger):
        return x > 0
    return 1 if x > 0 else -1 if x < 0 else 0 if x == 0 else stop_gradient(x)


def degrees(x: Any) -> Any:
    return x * (180 / math.pi)


def radians(x: Any) -> Any:
    return x * (math.pi / 180)


def square(x: Any) -> Any:
    return x * x


def reciprocal(x: Any) -> Any:
    return (1 // x) * (x >= -1) if isinstance(x, np.integer) else 1 / x


def modf(x: Any) -> Any:
    whole = truncated(x)
    fraction = 0.0 if math.isinf(x) else x - whole
    return (-(0.0 - fraction) if signbit(x) else fraction), whole


def _bits(x: Any) -> Any:
    return x.view(f"i{x.itemsize}")


def _power_of_two(exponent: Any, dtype: Any) -> Any:
    info = np.finfo(dtype)
    return (np.dtype(f"i{dtype.itemsize}").type(exponent + info.maxexp - 1) << info.nmant).view(dtype)


def ldexp(x: Any, n: Any) -> Any:
    info = np.finfo(x.dtype)
    up, down = info.maxexp - 1, info.minexp + info.nmant + 1  # going down stops short, so as to round only once
    for _ in (0, 1):
        step = up if n > up else down if n < info.minexp else 0
        x *= _power_of_two(step, x.dtype)
        n -= step
    return x * _power_of_two(min(max(n, info.minexp), up), x.dtype)


def frexp(x: Any) -> Any:
    info = np.finfo(x.dtype)
    if x == 0 or not math.isfinite(x):
        return x, 0
    shift = info.nmant if abs(x) < info.smallest_normal else 0
    exponent = int(_bits(abs(x) * _power_of_two(shift, x.dtype)) >> info.nmant) - (info.maxexp - 2) - shift
    return ldexp(x, -exponent), exponent


def nextafter(x: Any, toward: Any) -> Any:
    if math.isnan(x) or math.isnan(toward):
        return x + toward
    if x == toward:
        return toward if x == 0 else x
    if x == 0:
        neighbour = math.copysign(np.finfo(x.dtype).smallest_subnormal, toward)
    else:
        neighbour = (_bits(x) + (1 if (toward > x) == (x > 0) else -1)).view(x.dtype)
    return neighbour - (stop_gradient(x) - x) if math.isfinite(x) else neighbour


def spacing(x: Any) -> Any:
    x = stop_gradient(x)
    return math.nextafter(x, -math.inf if x < 0 else math.inf) - x


def ulp(x: Any) -> Any:
    x = abs(x)
    return x if math.isinf(x) else spacing(x) if x < np.finfo(x.dtype).max else spacing(x / 2) * 2


def fmin(a: Any, b: Any) -> Any:
    return b if a != a else a if b != b else min(a, b)


def fmax(a: Any, b: Any) -> Any:
    return b if a != a else a if b != b else max(a, b)


def heaviside(x: Any, at_zero: Any) -> Any:
    return at_zero if x == 0 else 1.0 if x > 0 else 0.0 if x < 0 else stop_gradient(x)


def logaddexp(a: Any, b: Any) -> Any:
    high, low = max(a, b), min(a, b)
    return high if math.isinf(high) else high + math.log1p(math.exp(low - high))


def logaddexp2(a: Any, b: Any) -> Any:
    high, low = max(a, b), min(a, b)
    return high if math.isinf(high) else high + math.log1p(math.exp2(low - high)) * (1 / math.log(2))


def gcd(a: Any, b: Any) -> Any:
    while b != 0:
        a, b = b, a % b
    return abs(a)


def lcm(a: Any, b: Any) -> Any:
    divisor = gcd(a, b)
    return abs(a // divisor) * abs(b) if divisor != 0 else divisor


def isqrt(n: Any) -> Any:
    assert n >= 0, "math.isqrt() of a negative number"
    root, bit = 0, 2**62
    while bit != 0:
        trial, root = root + bit, root >> 1
        if n >= trial:
            n -= trial
            root += bit
        bit >>= 2
    return root


def bit_length(n: Any) -> Any:
    n = abs(int(n))
    for shift in (1, 2, 4, 8, 16, 32):
        n |= n >> shift
    return int(np.bitwise_count(np.uint64(n)))


def factorial(n: Any) -> Any:
    return perm(n, n)


def perm(n: Any, k: Any) -> Any:
    assert n >= 0 and k >= 0, "the argument is negative"
    product = int(k <= n)
    for factor in range(n - k + 1, n + 1 if k <= n else n - k):
        assert product <= (2**63 - 1) // factor, "the result does not fit a 64-bit int"
        product *= factor
    return product


def comb(n: Any, k: Any) -> Any:
    assert n >= 0 and k >= 0, "the argument is negative"
    product = int(k <= n)
    for taken in range(1, min(k, n - k) + 1):
        shared = gcd(product, taken)
        product, factor = product // shared, (n - taken + 1) // (taken // shared)
        assert product <= (2**63 - 1) // factor, "the result does not fit a 64-bit int"
        product *= factor
    return product


def isclose(a: Any, b: Any, *, rel_tol: Any = 1e-09, abs_tol: Any = 0.0) -> Any:
    gap = abs(a * 1.0 - b)
    return bool(a == b or (math.isfinite(gap) and gap <= max(rel_tol * max(abs(a), abs(b)), abs_tol)))


def round_to(x: Any, digits: Any) -> Any:
    if isinstance(x, (int, np.integer)):
        unit = 10 ** max(-digits, 0)
        quotient, rest = divmod(x, unit)
        return (quotient + int(rest > unit - rest or (rest == unit - rest and quotient % 2 == 1))) * unit
    scale = 10.0 ** abs(digits)
    rounded = nearest(x * scale) / scale if digits >= 0 else nearest(x / scale) * scale
    return rounded if math.isfinite(rounded) else x


registry.define(globals())

"""Fits the polynomials of the CPU's inline math. From the repository's root:

python tools/fit_math.py > backends/ka_cpu/passes/vector_math/coefficients.py
"""

import textwrap

import mpmath as mp
import numpy as np

mp.mp.dps = 90
NODES, REWEIGHTINGS = 120, 12
HALF_LN2, QUARTER_TURN = 0.3468, 0.802  # with room for an argument reduction that rounds the wrong way
MANTISSA_LOW, MANTISSA_HIGH = 0.707, 1.4143


def odd(function, first=1):
    """P(z) in function(x) = first * x + x**3 P(x**2), and what turns P's error into a relative one."""

    def target(z):
        x = mp.sqrt(z)
        return (function(x) - first * x) / x**3, x**3 / function(x)

    return target


def erf_exponent(x):
    return -mp.log(mp.erfc(x)) / x - 1, x * mp.erfc(x) / mp.erf(x)


def erfc_scaled(q):
    x = 3 * (1 + q) / (1 - q)
    return (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x) - 1, 1


def log_tail(z):
    s = mp.sqrt(z)
    return (2 * mp.atanh(s) - 2 * s - 2 * s**3 / 3) / s**5, z * z / 2


# name: (x -> (value, weight), start, end, terms for float32, terms for float64). The end may differ by type.
FITS = {
    "expm1": (lambda r: ((mp.expm1(r) - r) / r**2, r**2 / abs(mp.expm1(r))), -HALF_LN2, HALF_LN2, 5, 11),
    "log1p": (lambda f: ((mp.log1p(f) - f) / f**2, f**2 / abs(mp.log1p(f))), MANTISSA_LOW - 1, MANTISSA_HIGH - 1, 8, 0),
    "log_ratio": (odd(lambda s: 2 * mp.atanh(s), 2), 0, 0.0295, 4, 7),
    "log_tail": (log_tail, 0, 0.0295, 0, 8),
    "sin": (odd(mp.sin), 0, QUARTER_TURN**2, 3, 6),
    "cos": (lambda z: ((mp.cos(mp.sqrt(z)) - 1) / z, z / mp.cos(mp.sqrt(z))), 0, QUARTER_TURN**2, 4, 7),
    "tan": (odd(mp.tan), 0, QUARTER_TURN**2, 7, 14),
    "asin": (odd(mp.asin), 0, 0.25, 5, 12),
    "atan": (odd(mp.atan), 0, 1, 8, 20),
    "sinh": (odd(mp.sinh), 0, 1, 4, 7),
    "erf": (erf_exponent, 0, (4, 6), 9, 23),
    "erfc": (erfc_scaled, -1, (0.55, 0.81), 10, 24),
    "cbrt": (lambda m: (mp.cbrt(m), 1 / mp.cbrt(m)), MANTISSA_LOW, MANTISSA_HIGH, 5, 5),
}


def fit(target, start, end, terms, dtype):
    """Near-minimax coefficients, by Lawson's reweighted least squares, and their largest weighted error."""
    xs = [start + (end - start) * (1 - mp.cospi(mp.mpf(2 * n + 1) / (2 * NODES))) / 2 for n in range(NODES)]
    values, weights = zip(*map(target, xs))
    powers = [[x**k for x in xs] for k in range(2 * terms)]

    def errors(coefficients):
        return [abs(w * (mp.fdot(coefficients, row) - v)) for row, v, w in zip(zip(*powers), values, weights)]

    def solve(fixed):
        """The best coefficients after the given first ones."""
        moments, free = [mp.fdot(emphasis, row) for row in powers], range(len(fixed), terms)
        weighted = [e * v for e, v in zip(emphasis, values)]
        right = [mp.fdot(weighted, powers[j]) - mp.fdot(fixed, moments[j:]) for j in free]
        return list(mp.lu_solve([[moments[j + k] for k in free] for j in free], right))

    emphasis = [w * w for w in weights]
    for _ in range(REWEIGHTINGS):
        misses = errors(solve([]))
        worst = max(misses)
        emphasis = [e * (miss / worst + 0.01) for e, miss in zip(emphasis, misses)]
    rounded = []
    while len(rounded) < terms:  # later coefficients make up for the rounding of earlier ones
        rounded.append(float(dtype(float(solve(rounded)[0]))))
    return rounded, max(errors(rounded))


def main():
    print('"""Polynomials by name and float width, constant term first. Written by tools/fit_math.py."""\n')
    print("COEFFICIENTS: dict[tuple[str, int], tuple[float, ...]] = {")
    for name, (target, start, ends, *counts) in FITS.items():
        for dtype, end, terms in zip((np.float32, np.float64), np.broadcast_to(ends, 2).tolist(), counts):
            if terms:
                coefficients, error = fit(target, mp.mpf(start), mp.mpf(end), terms, dtype)
                print(f'    ("{name}", {np.finfo(dtype).bits}): (  # error 2**{float(mp.log(error, 2)):.1f}')
                text = " ".join(f"{dtype(c)!s}," for c in coefficients)
                print(
                    textwrap.fill(text, 120, initial_indent=" " * 8, subsequent_indent=" " * 8, break_on_hyphens=False)
                )
                print("    ),")
    print("}  # fmt: skip")


if __name__ == "__main__":
    main()

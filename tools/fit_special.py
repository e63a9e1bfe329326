"""Fits the polynomials of the special functions. From the repository's root:

python tools/fit_special.py > ka/compiler/frontend/library/special_coefficients.py
"""

import textwrap

import mpmath as mp
import numpy as np

mp.mp.dps = 60
NODES = 44
ROOT = mp.findroot(mp.digamma, 1.46) - 1


def erfcx_derivative(order):
    def target(t):
        x = 4 * (1 + t) / (1 - t)
        y = mp.erfc(x) * mp.exp(x * x)
        slope = 2 * x * y - 2 / mp.sqrt(mp.pi)
        return [y * (x + 0.5), slope * (x + 0.75) ** 2, (2 * y + 2 * x * slope) * (x + 1) ** 3][order]

    return target


def erfinv_at(w):
    """Of the x for which -log(1 - x * x) is w."""
    log_q = -w - mp.log1p(mp.sqrt(-mp.expm1(-w)))
    return mp.findroot(lambda y: mp.log(mp.erfc(y)) - log_q, 0.9 * mp.sqrt(w), tol=1e-50)


def erfinv_tail(log_w):
    return erfinv_at(mp.exp(log_w)) / mp.exp(log_w / 2)


def hankel(order, part):
    """P or Q in J(x) = (P cos(phase) - Q sin(phase)) * sqrt(2 / (pi x)), over sqrt(pi), as a function of 1 / x."""

    def target(u):
        phase = 1 / u - (2 * order + 1) * mp.pi / 4
        return part(mp.hankel1(order, 1 / u) * mp.expj(-phase)) / mp.sqrt(2 * u)

    return target


def over_power(function, order):
    return lambda z: function(order, mp.sqrt(z)) / mp.sqrt(z) ** order


def scaled_i(order):
    return lambda u: mp.besseli(order, 1 / u) * mp.exp(-1 / u) / mp.sqrt(u)


# The function, its interval, the point about which it is expanded, and the size against which its error counts.
FITS = {
    **{f"erfcx{n}": (erfcx_derivative(n), -1, 1, 0, 0.5) for n in range(3)},
    "erfinv_centre": (lambda w: erfinv_at(w) / mp.sqrt(-mp.expm1(-w)), 0, 6.25, 3.125, 0.9),
    "erfinv_tail": (erfinv_tail, 1.83, 3.5, 2.625, 0.9),
    "erfinv_far": (erfinv_tail, 3.5, 6.62, 5, 0.9),
    "digamma_near0": (lambda t: mp.digamma(1 + t) / (t - ROOT), 0, 1, 0.5, 0.8),
    "digamma_near1": (lambda t: mp.psi(1, 1 + t), 0, 1, 0.5, 0.6),
    "digamma_near2": (lambda t: mp.psi(2, 1 + t), 0, 1, 0.5, 0.4),
    "digamma_far0": (lambda u: (mp.digamma(1 / u) + mp.log(u)) / u, 0, 0.5, 0.25, 0.8),
    "digamma_far1": (lambda u: mp.psi(1, 1 / u) / u, 0, 0.5, 0.25, 1),
    "digamma_far2": (lambda u: mp.psi(2, 1 / u) / u**2, 0, 0.5, 0.25, 1),
    "j0": (lambda z: (mp.besselj(0, mp.sqrt(z)) - 1) / z, 0, 25, 12.5, 0.02),
    "j1": (over_power(mp.besselj, 1), 0, 25, 12.5, 0.07),
    "j2": (over_power(mp.besselj, 2), 0, 25, 12.5, 0.05),
    **{f"{name}{n}": (hankel(n, part), 0, 0.2, 0.125, 0.5) for n in (0, 1) for name, part in zip("pq", (mp.re, mp.im))},
    **{f"i{n}": (over_power(mp.besseli, n), 0, 64, 0, (1, 0.5, 0.125)[n]) for n in range(3)},
    **{f"i{n}_far": (scaled_i(n), 0, 0.125, 0.0625, 0.4) for n in (0, 1)},
}


def chebyshev_series(function, low, high):
    angles = [mp.pi * (k + 0.5) / NODES for k in range(NODES)]
    values = [function(low + (high - low) * (1 + mp.cos(angle)) / 2) for angle in angles]
    return [mp.fdot(values, [mp.cos(n * a) for a in angles]) * (2 if n else 1) / NODES for n in range(NODES)]


def as_powers(series, low, high, centre):
    """The coefficients in powers of `u - centre`, highest first."""
    t = np.array([2 / (high - low), (2 * centre - low - high) / (high - low)], object)
    total, current, previous = np.array([0], object), np.array([1], object), t
    for coefficient in series:
        total = np.polyadd(total, coefficient * current)
        current, previous = np.polysub(2 * np.convolve(t, current), previous), current
    return total[-len(series) :]


def main():
    print('"""Polynomials for the special functions, from `tools/fit_special.py`. Do not edit."""\n')
    print("# By name and bits: the centre of each expansion, and its coefficients from the highest power down.")
    print("POLYNOMIALS: dict[tuple[str, int], tuple[float, tuple[float, ...]]] = {")
    for name, (function, low, high, centre, size) in FITS.items():
        low, high = mp.mpf(low), mp.mpf(high)
        series = chebyshev_series(function, low, high)
        for cls in (np.float32, np.float64):
            allowed = size * float(np.finfo(cls).eps) / 8
            count = next(n for n in range(1, NODES - 4) if sum(map(abs, series[n:])) < allowed)
            text = ", ".join(str(cls(float(c))) for c in as_powers(series[:count], low, high, centre))
            print(f'    ("{name}", {np.finfo(cls).bits}): ({float(centre)}, (')
            print(
                textwrap.fill(
                    f"{text},", 120, initial_indent=" " * 8, subsequent_indent=" " * 8, break_on_hyphens=False
                )
            )
            print("    )),")
    print("}  # fmt: skip")


if __name__ == "__main__":
    main()

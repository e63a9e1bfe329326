"""Time whole programs and their gradients under ka.jit and jax.jit, and print the ratios against the targets.

The exit status is 1 if a row fails or gives a wrong result. A missed target does not change it.
"""

import argparse
import sys
from statistics import geometric_mean

from benchmarks import turns

ROWS = {  # the program is the first word, and these are its arguments at each size
    "wave_small": ((16, 9, False), (128, 500, False), (128, 500, False)),
    "wave_large": ((32, 9, True), (1024, 100, True), (2048, 100, True)),
    "chain_1e4": ((100,), (10**4,), (10**4,)),
    "chain_1e7": ((1000,), (10**7,), (10**7,)),
    "ocean_small": ((8, 2), (32, 20), (32, 20)),
    "ocean_large": ((12, 2), (128, 20), (512, 20)),
    "convection": (((4, 6, 8), 2), ((32, 64, 64), 50), ((32, 64, 64), 50)),
    "reaction_small": ((8, 3), (64, 100), (64, 100)),
    "reaction_large": ((12, 3), (512, 20), (2048, 20)),
    "recurrent": ((2, 4, 3), (32, 64, 50), (128, 256, 50)),
    "overheads": ((3, 1), (50, 5), (50, 5)),
}
HEADER = (
    f"{'':16}{'ka ms':>10}{'JAX ms':>10}{'ratio':>7}{'gradient':>10}{'JAX':>10}{'ratio':>7}"
    f"{'MiB':>9}{'JAX':>9}{'first s':>9}{'error':>8}"
)


def line(name, row):
    if name == "overheads":
        times = ", ".join(f"{key} {1e6 * row['seconds'][key]:.1f}" for key in ("unit", "plain", "step", "grad"))
        return f"us: {times}"
    times = [(1e3 * row[kind], 1e3 * row[f"peer_{kind}"]) for kind in ("value", "gradient")]
    return (
        f"{''.join(f'{ours:10.3f}{theirs:10.3f}{ours / theirs:7.2f}' for ours, theirs in times)}"
        f"{row['bytes'] / 2**20:9.1f}{row['peer_bytes'] / 2**20:9.1f}{row['first_calls']:9.1f}"
        f"{row['error']:8.0e}"
    )


def targets(results, is_gpu=False):
    """(what, measured, the most that it may be). A wrong result meets none."""
    rows = {name: row for name, row in results.items() if row and row["is_right"]}
    overheads = rows.pop("overheads", None)
    for kind, mean, most in (("gradient", 0.5, 1.25), ("value", 1, 1.25), ("bytes", None, 1)) if rows else ():
        ratios = {name: row[kind] / row[f"peer_{kind}"] for name, row in rows.items()}
        worst = max(ratios, key=ratios.get)
        if mean:
            yield f"{kind} over JAX's, geometric mean of {len(ratios)}", geometric_mean(ratios.values()), mean
        yield f"{kind} over JAX's, at worst ({worst})", ratios[worst], most
    if overheads:
        yield "units of a jitted step beyond its kernels", overheads["units"], 10
        yield "the same under ad.grad", overheads["units_under_grad"], 40
        yield "recording over an eager call", overheads["recording"], 2
        yield "recording and optimising ten times the launches", overheads["growth"], 12


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jit", description=__doc__)
    return turns.main(parser, argv, "benchmarks.jit.worker", ROWS, HEADER, line, targets)


if __name__ == "__main__":
    sys.exit(main())

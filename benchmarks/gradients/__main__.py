"""Time single kernels and their gradients under ka.jit and jax.jit, and print the ratios against the targets.

The exit status is 1 if a row fails or gives a wrong result. A missed target does not change it.
"""

import argparse
import sys
from statistics import geometric_mean

from benchmarks import turns

ROWS = {  # the workload is the first word, and these are its arguments at each size
    "gmm_d10": ((100, 10), (10_000, 10), (200_000, 10)),
    "gmm_d32": ((100, 32), (10_000, 32), (200_000, 32)),
    "ba": ((5, 31, 200), (257, 65_132, 225_911), (1778, 993_923, 5_001_946)),
    "mpm": ((3,), (24,), (64,)),
    "conv": ((1, 8), (4, 64), (32, 128)),
    "thomas": ((8, 50), (64, 16_000), (128, 130_000)),
    "lbm": ((8,), (512,), (2048,)),
    "lookup": ((100, 8), (500_000, 64), (16_000_000, 64)),
    "neighbours": ((4,), (32,), (100,)),
    "ensemble": ((10, 5), (10_000, 100), (250_000, 100)),
    "norm": ((6, 256), (1024, 1024), (16384, 4096)),
    "layer": ((6, 40), (1024, 1024), (16384, 1024)),
    "heat3d": ((8,), (128,), (512,)),
    "blackscholes": ((100,), (2**20,), (2**26,)),
}
BOUND_BY_MEMORY = "heat3d", "blackscholes"  # which have a target of their own
HEADER = (
    f"{'':16}{'ka ms':>10}{'JAX ms':>10}{'ratio':>7}{'gradient':>10}{'JAX':>10}{'ratio':>7}"
    f"{'/ value':>9}{'compile s':>11}{'JAX':>6}{'error':>8}"
)


def line(name, row):
    times = [(1e3 * row[kind], 1e3 * row[f"peer_{kind}"]) for kind in ("value", "gradient")]
    return (
        f"{''.join(f'{ours:10.3f}{theirs:10.3f}{ours / theirs:7.2f}' for ours, theirs in times)}"
        f"{row['gradient'] / row['value']:9.1f}{row['compile']:11.1f}{row['peer_compile']:6.1f}{row['error']:8.0e}"
    )


def targets(results, is_gpu=False):
    """(what, measured, the most that it may be). A wrong result meets none."""
    rows = {name: row for name, row in results.items() if row and row["is_right"]}
    for name in BOUND_BY_MEMORY:
        if (row := rows.pop(name, None)) and is_gpu:
            yield f"gradient over JAX's ({name})", row["gradient"] / row["peer_gradient"], 1
    if not rows:
        return
    mean, most = (1 / 2.5, 2) if is_gpu else (1 / 6.5, 1.25)
    gradients = [row["gradient"] / row["peer_gradient"] for row in rows.values()]
    yield f"gradient over JAX's, geometric mean of {len(rows)}", geometric_mean(gradients), mean
    for kind, limit in (("gradient", most), ("value", most), ("compile", 2)):
        ratios = {name: row[kind] / row[f"peer_{kind}"] for name, row in rows.items()}
        worst = max(ratios, key=ratios.get)
        yield f"{kind} over JAX's, at worst ({worst})", ratios[worst], limit
    yield "gradient over value, geometric mean", geometric_mean(r["gradient"] / r["value"] for r in rows.values()), 4


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gradients", description=__doc__)
    parser.epilog = "On a busy machine, set BENCHMARK_CLOCK=process_time and give the run one core with taskset."
    return turns.main(parser, argv, "benchmarks.gradients.worker", ROWS, HEADER, line, targets)


if __name__ == "__main__":
    sys.exit(main())

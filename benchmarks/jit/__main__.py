"""Time whole programs and their gradients under ka.jit and jax.jit, and print the ratios against the targets.

The exit status is 1 if a row fails or gives a wrong result. A missed target does not change it.
"""

import argparse
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from statistics import geometric_mean

from benchmarks.programs import ROOT

SIZES = ("tiny", "cpu", "gpu")
ROWS = {  # the program is the first word, and these are its arguments at each size
    "wave_small": ((16, 9, False), (128, 500, False), (128, 500, False)),
    "wave_large": ((32, 9, True), (1024, 100, True), (2048, 100, True)),
    "chain_1e4": ((100,), (10**4,), (10**4,)),
    "chain_1e7": ((1000,), (10**7,), (10**7,)),
    "ocean_small": ((8, 2), (32, 20), (32, 20)),
    "ocean_large": ((12, 2), (128, 20), (512, 20)),
    "reaction_small": ((8, 3), (64, 100), (64, 100)),
    "reaction_large": ((12, 3), (512, 20), (2048, 20)),
    "recurrent": ((2, 4, 3), (32, 64, 50), (128, 256, 50)),
    "overheads": ((3, 1), (50, 5), (50, 5)),
}
HEADER = (
    f"{'':16}{'ka ms':>10}{'JAX ms':>10}{'ratio':>7}{'gradient':>10}{'JAX':>10}{'ratio':>7}"
    f"{'MiB':>9}{'JAX':>9}{'first s':>9}{'error':>8}"
)


def start(name, backend, size):
    paths = [str(ROOT), str(ROOT / "backends"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    env |= {"JAX_PLATFORMS": backend}
    arguments = [name.partition("_")[0], backend, json.dumps(ROWS[name][SIZES.index(size)])]
    command = [sys.executable, "-m", "benchmarks.jit.worker", *arguments]
    return subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def run(names, backend, size, jobs):
    """Each row's name and result, or None if it failed. Rows compile together, and are then timed one at a time."""
    for first in range(0, len(names), jobs):
        workers = {name: start(name, backend, size) for name in names[first : first + jobs]}
        for worker in workers.values():
            worker.stdout.readline()
        for name, worker in workers.items():
            printed, _ = worker.communicate("\n")
            yield name, None if worker.returncode else json.loads(printed.splitlines()[-1])


def line(name, row):
    if row is None:
        return f"{name:16}FAILED"
    verdict = "" if row["is_right"] else "  WRONG"
    if name == "overheads":
        times = ", ".join(f"{key} {1e6 * row['seconds'][key]:.1f}" for key in ("unit", "plain", "step", "grad"))
        return f"{name:16}us: {times}{verdict}"
    times = [(1e3 * row[kind], 1e3 * row[f"peer_{kind}"]) for kind in ("value", "gradient")]
    return (
        f"{name:16}{''.join(f'{ours:10.3f}{theirs:10.3f}{ours / theirs:7.2f}' for ours, theirs in times)}"
        f"{row['bytes'] / 2**20:9.1f}{row['peer_bytes'] / 2**20:9.1f}{row['first_calls']:9.1f}"
        f"{row['error']:8.0e}{verdict}"
    )


def targets(results):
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
    parser.add_argument("--gpu", action="store_true", help="run on an NVIDIA GPU, at larger sizes")
    parser.add_argument("--tiny", action="store_true", help="tiny sizes, to check the results; the times mean nothing")
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help=f"parts of names: {', '.join(ROWS)}")
    parser.add_argument("--jobs", type=int, help="rows that compile at once (default: all with --gpu, or else one)")
    parser.add_argument("--profile", action="store_true", help="print each gradient's launches and their times")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results there")
    args = parser.parse_args(argv)
    if unknown := [text for text in args.only if not any(text in name for name in ROWS)]:
        parser.error(f"no row's name contains {unknown[0]!r}. The rows are {', '.join(ROWS)}.")
    names = [name for name in ROWS if any(text in name for text in args.only)]
    size, results = "tiny" if args.tiny else "gpu" if args.gpu else "cpu", {}
    print(HEADER, flush=True)
    for name, row in run(names, "cuda" if args.gpu else "cpu", size, args.jobs or (len(names) if args.gpu else 1)):
        results[name] = row
        print(line(name, row), flush=True)
        if args.profile and row and "profile" in row:
            print(textwrap.indent(row["profile"], "    "), flush=True)
    for what, measured, most in targets(results):
        print(f"{what:56}{measured:8.2f}  at most {most:<5}{'' if measured <= most else 'missed'}".rstrip())
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    return int(not all(row and row["is_right"] for row in results.values()))


if __name__ == "__main__":
    sys.exit(main())

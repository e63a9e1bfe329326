"""Time the tracer model's gradient beside JAX's, over ten times the steps, and under checkpoints.

The exit status is 1 if a run fails or two gradients disagree. A missed target does not change it.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import python_path

SNAPSHOTS = 20
TOLERANCE = 1e-7  # of the largest entry. Far from the tracer, WENO's weights magnify rounding
PAIRS = ("ka", "jax"), ("ka-long", "ka-checkpointed")  # that must agree


def measure(name, settings, gpu, folder):
    env = {**os.environ, "PYTHONPATH": python_path(), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    env |= {"KA_BACKEND": "cuda" if gpu else "cpu", "PEERS_GPU": "1" if gpu else ""}
    command = ["-m", "benchmarks.programs.worker", name.partition("-")[0], json.dumps(settings), f"{folder}/{name}"]
    done = subprocess.run([sys.executable, *command], env=env, capture_output=True, text=True)
    if done.returncode:
        print(f"{name} failed: {done.stderr[-2000:]}", flush=True)
        return None
    result = settings | json.loads(done.stdout.splitlines()[-1])
    print(
        f"{name:16}{result['steps']:6}{result['seconds']:10.3f}{result['cpu_seconds']:10.3f}"
        f"{result['bytes'] / 2**20:10.0f}   {result['version']}",
        flush=True,
    )
    return result


def disagreement(folder, *names):
    """The worst of the cost, both scalars' gradients, and the field's."""
    with np.load(f"{folder}/{names[0]}.npz") as ours, np.load(f"{folder}/{names[1]}.npz") as theirs:
        return float(np.max([np.abs(ours[key] - theirs[key]).max() / np.abs(theirs[key]).max() for key in ours]))


def targets(results, gpu):
    """(what, measured, the most that it may be)"""
    ka, jax, long, checkpointed = map(results.get, ("ka", "jax", "ka-long", "ka-checkpointed"))
    if ka and jax:
        yield "time over JAX's", ka["seconds"] / jax["seconds"], 1 if gpu else 0.5
        yield "memory over JAX's", ka["bytes"] / jax["bytes"], 1
    if ka and long:
        yield "time of ten times the steps", long["seconds"] / ka["seconds"], 12
    if checkpointed:
        # One step's tape is its copy of the state.
        yield f"states of memory beyond a step's tape, {SNAPSHOTS} snapshots", checkpointed["states"] - 1, 25
        yield "evaluations a step before the taped one", checkpointed["evaluations"], 3


def main(argv=None):
    names = [name for pair in PAIRS for name in pair]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.programs", description=__doc__)
    add = parser.add_argument
    add("--gpu", action="store_true", help="run on an NVIDIA GPU")
    add("--json", type=Path, metavar="FILE", help="write the results there")
    add("--shape", type=int, nargs=3, default=[32, 256, 256], metavar=("NZ", "NY", "NX"))
    add("--steps", type=int, default=100, help="the long runs take ten times as many; ka-long keeps a field for each")
    add("--runs", nargs="+", choices=names, default=names)
    args = parser.parse_args(argv)
    if min(*args.shape, args.steps) < 1:
        parser.error("the shape and the steps must be positive.")
    if "jax" in args.runs and not importlib.util.find_spec("jax"):
        print("JAX is not installed, so it is left out.")
        args.runs = [name for name in args.runs if name != "jax"]
    short, long = ({"shape": args.shape, "steps": steps} for steps in (args.steps, 10 * args.steps))
    settings = {"ka": short, "jax": short, "ka-long": long, "ka-checkpointed": long | {"snapshots": SNAPSHOTS}}

    print(f"{'run':16}{'steps':>6}{'seconds':>10}{'CPU s':>10}{'peak MiB':>10}")
    with tempfile.TemporaryDirectory() as folder:
        results = {name: measure(name, settings[name], args.gpu, folder) for name in args.runs}
        errors = {" and ".join(pair): disagreement(folder, *pair) for pair in PAIRS if all(map(results.get, pair))}
    for pair, error in errors.items():
        print(f"{pair} {'agree to' if error <= TOLERANCE else 'DISAGREE by'} {error:.1e}")
    rows = list(targets(results, args.gpu))
    for what, measured, most in rows:
        print(f"{what:52}{measured:8.2f}   target {most:<4} {'met' if measured <= most else 'MISSED'}")
    if args.json:
        args.json.write_text(
            json.dumps({"gpu": args.gpu, "runs": results, "errors": errors, "targets": rows}, indent=1)
        )
    return int(not all(results.values()) or not all(error <= TOLERANCE for error in errors.values()))


if __name__ == "__main__":
    sys.exit(main())

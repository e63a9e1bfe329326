"""Time kernels in NumPy's style beside the same in scalars, and a material-point step and its gradient beside Warp's.

The exit status is 1 if a run fails or a result is wrong. A missed target does not change it.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile

from benchmarks import python_path
from benchmarks.vectors import styles

TOLERANCE = {"ka": 1e-4, "warp": 1e-2}  # Warp's svd3 stops after four sweeps
TARGETS = {"step": 3, "gradient": 3, "compile": 1}  # Warp's time over ka's on a CPU, at least
STYLE_TARGET = 1.05


def measure(peer, width, gpu):
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"PYTHONPATH": python_path(), "KA_CACHE_DIR": cache, "WARP_CACHE_PATH": cache}
        command = [sys.executable, "-m", "benchmarks.vectors.worker", peer, str(width), "gpu" if gpu else "cpu"]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        print(f"{peer} failed: {done.stderr[-2000:]}")
        return None
    found = json.loads(done.stdout.splitlines()[-1])
    is_right = all(error <= TOLERANCE[peer] for error in found["errors"])
    print(
        f"{found['version']:14}{1e3 * found['step']:10.2f}{1e3 * found['gradient']:14.2f}{found['compile']:12.1f}"
        f"   {found['errors'][0]:.0e} and {found['errors'][1]:.0e}{'' if is_right else ', WRONG'}",
        flush=True,
    )
    return found if is_right else None


def main(argv=None):
    parts = "styles", "ka", "warp"
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vectors", description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="run on an NVIDIA GPU, without Warp unless it is named")
    parser.add_argument("--only", nargs="+", choices=parts)
    parser.add_argument("--width", type=int, help="of the block of particles, in cells: 24, or 48 on a GPU")
    args = parser.parse_args(argv)
    width = (48 if args.gpu else 24) if args.width is None else args.width
    if width < 1:
        parser.error("the width must be positive.")
    chosen = args.only or parts[: 2 if args.gpu else 3]
    if "styles" in chosen:
        print(f"{'kernel':14}{'NumPy, µs':>10}{'scalars, µs':>14}{'ratio':>12}")
        for name, ours, scalars in styles.times("cuda" if args.gpu else "cpu"):
            verdict = "met" if ours <= STYLE_TARGET * scalars else "MISSED"
            print(f"{name:14}{1e6 * ours:10.0f}{1e6 * scalars:14.0f}{ours / scalars:12.2f}   {STYLE_TARGET} {verdict}")
    peers = [peer for peer in parts[1:] if peer in chosen]
    if "warp" in peers and not importlib.util.find_spec("warp"):
        print("Warp is not installed, so it is left out.")
        peers.remove("warp")
    if peers:
        print(f"{8 * width**3:<14,}{'step, ms':>10}{'gradient, ms':>14}{'compile, s':>12}   errors", flush=True)
    results = {peer: measure(peer, width, args.gpu) for peer in peers}
    if results.get("ka") and results.get("warp") and not args.gpu:
        for what, least in TARGETS.items():
            ratio = results["warp"][what] / results["ka"][what]
            print(f"Warp's {what} over ka's: {ratio:.1f}, target {least} {'met' if ratio >= least else 'MISSED'}")
    return int(not all(results.values()))


if __name__ == "__main__":
    sys.exit(main())

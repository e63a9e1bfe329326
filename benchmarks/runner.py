"""Which peer runs which task, each in a process of its own."""

import compileall
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

from benchmarks import ROOT, python_path
from benchmarks.workloads import CORE, DIFFERENTIATED, FURTHER

CACHE_VARIABLES = (
    "KA_CACHE_DIR", "PEERS_CACHE", "NUMBA_CACHE_DIR", "WARP_CACHE_PATH", "TI_OFFLINE_CACHE_FILE_PATH",
    "JAX_COMPILATION_CACHE_DIR", "POCL_CACHE_DIR", "CUPY_CACHE_DIR", "XDG_CACHE_HOME",
)  # fmt: skip
TIMEOUT_SECONDS = 300


def named(kind, *names):
    return [f"{kind}:{name}" for name in names]


KERNELS, TILED, DG = named("forward", *CORE), ["forward:matmul.tiled"], ["forward:dg"]
MORE_KERNELS, GRADIENTS = named("forward", *FURTHER), named("gradient", *DIFFERENTIATED)
COMMON = [*KERNELS, "launch:add", *named("start", "triad", "weno")]
WITH_AD = [*COMMON, *GRADIENTS, "start-gradient:weno"]
KA_LAUNCHES = named("launch", "add", "add.specialised", "add.record")
KA_ONLY = [
    "forward:softmax.grouped",
    *named("helpers", "heat3d", "nbody"),
    *named("threads", "nbody", "mandelbrot"),
    *named("growth", "blackscholes", "weno"),
    "compile:length",
]
ON_GPU = KERNELS + TILED + DG


class Peer(NamedTuple):
    module: str
    needs: str  # a package, or a program
    tasks: list
    environment: dict = {}

    def is_installed(self):
        if self.module == "with_c":
            return bool(shutil.which(self.needs))
        if not importlib.util.find_spec(self.needs):
            return False
        if self.needs != "pyopencl":
            return True
        import pyopencl

        try:
            platforms = pyopencl.get_platforms()
        except pyopencl.Error:
            return False
        if self.module == "with_pocl":
            return any("PoCL" in platform.version for platform in platforms)
        return any(d.type & pyopencl.device_type.GPU for platform in platforms for d in platform.get_devices())


CPU_PEERS = {
    "ka": Peer("with_ka", "numpy", WITH_AD + TILED + DG + MORE_KERNELS + KA_LAUNCHES + KA_ONLY, {"KA_BACKEND": "cpu"}),
    "c": Peer("with_c", "gcc", COMMON),
    "c+simd": Peer("with_c", "gcc", KERNELS, {"PEERS_OMP_SIMD": "1"}),
    "numba": Peer("with_numba", "numba", COMMON + MORE_KERNELS),
    "pocl": Peer("with_pocl", "pyopencl", COMMON + TILED),
    "taichi": Peer("with_taichi", "taichi", WITH_AD),
    "taichi+fast": Peer("with_taichi", "taichi", KERNELS + GRADIENTS, {"PEERS_FAST_MATH": "1"}),
    "warp": Peer("with_warp", "warp", WITH_AD),
    "jax": Peer("with_jax", "jax", [t for t in WITH_AD if t != "forward:matmul"]),  # that would time a GEMM library
    "memory": Peer("with_memory", "numpy", ["bandwidth:copy"]),
}
GPU_PEERS = {
    "ka": Peer(
        "with_ka", "numpy", ON_GPU + GRADIENTS + named("active", "heat3d", "weno") + KA_LAUNCHES, {"KA_BACKEND": "cuda"}
    ),
    "ka-opencl": Peer("with_ka", "pyopencl", [*ON_GPU, "launch:add"], {"KA_BACKEND": "opencl"}),
    "cuda_c": Peer("with_cuda_c", "cupy", [*ON_GPU, "launch:add"]),
    "taichi": Peer("with_taichi", "taichi", GRADIENTS),
    "jax": Peer("with_jax", "jax", GRADIENTS, {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}),
    "memory": Peer("with_memory", "cupy", ["bandwidth:copy"]),
}


class Settings(NamedTuple):
    gpu: bool
    size: str
    sampled: bool
    scratch: str


def spawn(peer, tasks, settings, cache):
    """{row: result} from one process."""
    env = {**os.environ, **peer.environment, **{name: os.path.join(cache, name) for name in CACHE_VARIABLES}}
    env |= {"PYTHONPATH": python_path(), "PEERS_GPU": "1" if settings.gpu else ""}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # no peer's start should include compiling its own Python
    check = "sample" if settings.sampled else "whole"
    command = [sys.executable, "-m", "benchmarks.worker", peer.module, settings.size, check, settings.scratch, *tasks]
    started = time.monotonic()
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            output, errors = process.communicate(timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            output, errors = process.communicate()[0], f"no result in {TIMEOUT_SECONDS} s"
    finished = dict(
        json.loads(line.removeprefix("RESULT")) for line in output.splitlines() if line.startswith("RESULT")
    )
    died = {"": {"failed": f"exit {process.returncode}: {errors[-2000:]}"}}
    rows = {f"{task} {label}".strip(): result for task in tasks for label, result in finished.get(task, died).items()}
    for result in rows.values():
        if "first_result_at" in result:
            result["ms"] = 1e3 * (result.pop("first_result_at") - started)
    return rows


def measure(peer, tasks, settings):
    with tempfile.TemporaryDirectory() as cache:
        if not tasks[0].startswith("start"):
            return spawn(peer, tasks, settings, cache)
        return {f"{tasks[0]} {state}": spawn(peer, tasks, settings, cache)[tasks[0]] for state in ("cold", "warm")}


def jobs(peers, wanted, settings):
    """(peer's name, tasks) for each process. A CPU timing gets its own, beside the same task's other peers."""
    chosen = {name: [t for t in dict.fromkeys(peer.tasks) if wanted(t)] for name, peer in peers.items()}
    for task in dict.fromkeys(task for tasks in chosen.values() for task in tasks):
        if settings.size == "cpu" and not settings.gpu or task.startswith("start"):
            yield from ((name, [task]) for name, tasks in chosen.items() if task in tasks)
    if settings.gpu or settings.size == "tiny":
        for name, tasks in chosen.items():
            # In order of workload, so that its inputs are made once.
            if shared := sorted((t for t in tasks if not t.startswith("start")), key=lambda t: t.split(":")[1]):
                yield name, shared


def run(peers, wanted, settings, rounds):
    """{row: {peer: [result of each round]}}, and each peer's version."""
    results, versions = {}, {}
    for folder in ("ka", "ndrange", "backends", "benchmarks"):  # pip has done this for the peers
        compileall.compile_dir(ROOT / folder, quiet=2)
    for name, tasks in list(jobs(peers, wanted, settings)) * rounds:
        for row, result in measure(peers[name], tasks, settings).items():
            if "version" in result:
                versions[name] = result.pop("version")
            results.setdefault(row, {}).setdefault(name, []).append(result)
            wrong = "" if result.get("ok") else f" WRONG by {result.get('error')}"
            print(name, row, result.get("failed") or f"{result['ms']:.4g} ms{wrong}", file=sys.stderr, flush=True)
    return results, versions

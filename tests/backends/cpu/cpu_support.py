"""Runs IR and Python kernels on a chosen instruction set."""

import functools
import os
import subprocess
import sys
import textwrap
from unittest import mock

import pytest

import ka
from ka.errors import BackendError
from ka.launch.loading import LoadedKernel, compile_kernel
from ka.memory.backends import Backend
from ka.memory.views import default_queue
from ka_cpu import target
from ka_cpu.device import CpuDevice

LEVELS = ["", "avx2", "sse2", "wide"]


class WideDevice(CpuDevice):
    """Writes the LLVM IR that is meant for AVX-512, which LLVM then fits to this processor."""

    def cache_key(self):
        return super().cache_key() + " wide"

    def compile(self, kernel):
        with _wide_target():
            return super().compile(kernel)

    def render(self, kernel, stage):
        with _wide_target():
            return super().render(kernel, stage)


def _wide_target():
    wide = target.find("")._replace(vector_bytes=64, registers=32, has_mask_registers=True, converts_int64=True)
    return mock.patch.object(target, "find", lambda level: wide)


@functools.cache
def backend_for(level):
    if level == "wide":
        return Backend("cpu", WideDevice())
    with mock.patch.dict(os.environ, KA_CPU_FEATURES=level):
        try:
            return Backend("cpu", CpuDevice())
        except BackendError:
            pytest.skip(f"this processor cannot run {level}")


def run_ir(kernel, arrays, ndrange, level=""):
    device = backend_for(level).device
    routine = LoadedKernel(compile_kernel(kernel, device), device)
    wrapped = [ka.backend("cpu").asarray(array) for array in arrays]
    routine.launch((range(ndrange),), routine.workgroup_for((ndrange,)), wrapped, [], default_queue(backend_for(level)))
    device.default_stream.synchronize()


def run_script(folder, source, **environment):
    """What a script prints, in a process of its own with two threads."""
    path = folder / "script.py"
    path.write_text("import os, sys, threading\nimport numpy as np\nimport ka\n" + textwrap.dedent(source))
    paths = os.pathsep.join(sys.path)
    environment = {**os.environ, "PYTHONPATH": paths, "KA_BACKEND": "cpu", "NUMBA_NUM_THREADS": "2", **environment}
    done = subprocess.run([sys.executable, path], env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()

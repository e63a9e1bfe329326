"""What the host's processor can do. Found without LLVM where possible, as a warm start never loads it."""

from __future__ import annotations

import os
import sys
from functools import cache
from typing import NamedTuple

from ka.errors import BackendError
from ka.machine import system

# What KA_CPU_FEATURES may name: an x86-64 level, and a flag that the host must have to run it.
_LEVELS = {"sse2": ("x86-64", "sse2"), "sse": ("x86-64-v2", "sse4_2"), "avx2": ("x86-64-v3", "avx2")}
_LEVELS["avx512"] = ("x86-64-v4", "avx512vl")
_IDENTIFYING = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU implementer", "CPU part")


class CpuTarget(NamedTuple):
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    has_fma: bool
    has_mask_registers: bool  # masked loads and stores of any type cost no more than plain ones
    has_masked_moves: bool  # of 4- and 8-byte elements
    converts_float16: bool
    converts_int64: bool  # in vectors, to and from floats


@cache
def processor() -> dict[str, str]:
    """The first processor's entry in /proc/cpuinfo; empty where there is none."""
    if sys.platform != "linux":
        return {}
    try:
        with open("/proc/cpuinfo", "rb", buffering=0) as file:
            text = file.read(16384).decode(errors="replace").partition("\n\n")[0]
    except OSError:
        return {}
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in text.splitlines())}


def _flags() -> list[str]:
    """Of an x86-64 processor, as Linux spells them."""
    if system.ARCHITECTURE != "x86_64":
        return []
    if "flags" in processor():
        return processor()["flags"].split()
    return [name[1:].replace(".", "_") for name in find("").features.split(",") if name.startswith("+")]


def requested_level() -> str:
    """The value of KA_CPU_FEATURES, or "" for the host's own."""
    level = os.environ.get("KA_CPU_FEATURES", "").lower()
    if level and level not in _LEVELS:
        raise BackendError(f"KA_CPU_FEATURES is {level!r}. Unset it, or use one of: {', '.join(_LEVELS)}.")
    if level and _LEVELS[level][1] not in _flags():
        raise BackendError(f"KA_CPU_FEATURES is {level!r}, which this processor cannot run. Unset it.")
    return level


def describe(level: str) -> str:
    """Text that differs wherever `find(level)` or the object format does."""
    import llvmlite

    found = [processor().get(key, "") for key in _IDENTIFYING]
    return " ".join([system.DESCRIPTION, llvmlite.__version__, level, *(found if any(found) else find(level)[:2])])


@cache
def find(level: str) -> CpuTarget:
    import llvmlite.binding as llvm

    if level:
        cpu, features = _LEVELS[level][0], ""
        names = {"avx2": ["avx", "fma", "f16c"], "avx512": ["avx", "fma", "f16c", "avx512vl", "avx512bw"]}.get(
            level, []
        )
    else:
        host = llvm.get_host_cpu_features()
        cpu, features, names = llvm.get_host_cpu_name(), host.flatten(), [name for name in host if host[name]]
    if system.ARCHITECTURE == "aarch64":
        return CpuTarget(cpu, features, 16, 32, True, False, False, True, True)
    wide = "avx512vl" in names and "avx512bw" in names
    vector_bytes = 64 if wide else 32 if "avx" in names else 16
    registers = 32 if wide else 16
    return CpuTarget(
        cpu, features, vector_bytes, registers, "fma" in names, wide, "avx" in names, "f16c" in names, wide
    )

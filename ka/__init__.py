"""Differentiable workgroup kernels in plain Python, for SIMD CPUs, CUDA and OpenCL."""

from typing import TYPE_CHECKING, Any

from ka.errors import (
    BackendError,
    CompileError,
    DifferentiationError,
    Error,
    KernelAssertionError,
    KernelIndexError,
    KernelZeroDivisionError,
    LaunchError,
    RaceError,
)
from ka.language import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_exchange,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_sub,
    atomic_xor,
    barrier,
    global_id,
    global_linear_id,
    global_size,
    group_broadcast,
    group_id,
    group_linear_id,
    group_max,
    group_min,
    group_reduce,
    group_scan,
    group_size,
    group_sum,
    in_range,
    local_array,
    local_id,
    local_linear_id,
    num_groups,
    private_array,
    stop_gradient,
    unroll,
)

if TYPE_CHECKING:
    from ml_dtypes import bfloat16 as bfloat16

    from ka import ad as ad
    from ka import array as array
    from ka import jax as jax
    from ka import mpi as mpi
    from ka import testing as testing
    from ka import torch as torch
    from ka.array.matrix_functions import matrix_function, polar
    from ka.cache import stats
    from ka.device.determinism import deterministic
    from ka.device.events import Event
    from ka.device.profiling import Profile, profile
    from ka.launch.dispatch import Kernel, kernel
    from ka.matrices import KernelLinAlgError
    from ka.memory.arrays import Array
    from ka.memory.backends import Backend, backend, backends
    from ka.memory.interop.foreign import get_backend
    from ka.memory.offsets import offset
    from ka.memory.staging import adapt
    from ka.memory.streams import Stream
    from ka.program.graphs import Graph
    from ka.program.jit.eager import eager
    from ka.program.jit.function import jit
    from ka.random import random_bits, random_normal, random_uniform
    from ka.wrappers import Static
    from ndrange import NDRange

__version__ = "0.2.0"

__all__ = [
    "Array", "Backend", "Event", "Graph", "Kernel", "NDRange", "Profile", "Static", "Stream",
    "adapt", "backend", "backends", "deterministic", "eager", "get_backend", "jit", "kernel", "offset",
    "profile", "stats",
    "global_id", "local_id", "group_id", "global_linear_id", "local_linear_id", "group_linear_id",
    "global_size", "group_size", "num_groups", "in_range", "local_array", "private_array", "barrier",
    "group_sum", "group_min", "group_max", "group_reduce", "group_scan", "group_broadcast",
    "atomic_add", "atomic_sub", "atomic_min", "atomic_max", "atomic_and", "atomic_or", "atomic_xor",
    "atomic_exchange", "atomic_cas", "random_bits", "random_normal", "random_uniform", "stop_gradient", "unroll",
    "matrix_function", "polar",
    "Error", "BackendError", "CompileError", "DifferentiationError", "LaunchError", "RaceError",
    "KernelAssertionError", "KernelIndexError", "KernelLinAlgError", "KernelZeroDivisionError",
]  # fmt: skip

# Imported at first use, so that start-up pays only for what a program needs.
_SUBMODULES = ("ad", "array", "jax", "mpi", "testing", "torch")
_LAZY_NAMES = {
    name: module
    for module, names in {
        "ka.random": ("random_bits", "random_normal", "random_uniform"),
        "ka.matrices": ("KernelLinAlgError",),
        "ka.array.matrix_functions": ("matrix_function", "polar"),
        "ka.memory.arrays": ("Array",),
        "ka.memory.backends": ("Backend", "backend", "backends"),
        "ka.memory.interop.foreign": ("get_backend",),
        "ka.memory.offsets": ("offset",),
        "ka.memory.staging": ("adapt",),
        "ka.cache": ("stats",),
        "ka.launch.dispatch": ("Kernel", "kernel"),
        "ka.program.graphs": ("Graph",),
        "ka.program.jit.eager": ("eager",),
        "ka.program.jit.function": ("jit",),
        "ka.device.profiling": ("Profile", "profile"),
        "ka.device.determinism": ("deterministic",),
        "ka.device.events": ("Event",),
        "ka.memory.streams": ("Stream",),
        "ka.wrappers": ("Static",),
        "ndrange": ("NDRange",),
    }.items()
    for name in names
}


def _load(name: str) -> Any:
    from importlib import import_module

    if name in _SUBMODULES:
        try:
            return import_module(f"ka.{name}")
        except ModuleNotFoundError as error:
            if error.name != f"ka.{name}":
                raise
    elif name == "bfloat16":  # not in `__all__`, as `from ka import *` must not need its package
        return globals().setdefault(name, import_module("ka.dtypes").bfloat16())
    elif name in _LAZY_NAMES:
        from ka.collector import paused

        with paused():
            return globals().setdefault(name, getattr(import_module(_LAZY_NAMES[name]), name))
    raise AttributeError(f"module 'ka' has no attribute {name!r}")


if not TYPE_CHECKING:  # so that type checkers still catch a misspelt name
    __getattr__ = _load


def __dir__() -> list[str]:
    return sorted({*__all__, *_SUBMODULES, "__version__"})

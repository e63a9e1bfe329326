"""Tensors as `ka.Array`s and back, and what torch is doing with them."""

from __future__ import annotations

import math
import sys
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import torch
from torch._C import _functorch
from torch.autograd import forward_ad

from ka.abi.contract import Allocation
from ka.ad.tracing import operations
from ka.device.queues import Loan
from ka.dtypes import is_bfloat16, named
from ka.errors import LaunchError
from ka.memory import backends, geometry
from ka.memory.arrays import DTYPES, Array
from ka.memory.backends import Backend
from ka.memory.interop import sharing
from ka.memory.interop.tensors import is_transformed
from ka.memory.views import allocation_of, array_at, current_queue, default_queue, is_contiguous, is_writable, view_of

TORCH_DTYPES = {dtype: getattr(torch, dtype.name) for dtype in DTYPES.values() if hasattr(torch, dtype.name)}
with suppress(ImportError):  # of ml_dtypes, without which a bfloat16 tensor is refused
    TORCH_DTYPES[named("bfloat16")] = torch.bfloat16
NUMPY_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_UNMAPPED_BYTES = 32 << 20  # from this size on, torch's host memory is new pages each time, and ka's pool is quicker
_c_strides = lru_cache(1024)(geometry.c_strides)


def to_ka(tensor: torch.Tensor, writable: bool = False) -> Array:
    if tensor.layout != torch.strided or tensor.device.type not in ("cpu", "cuda"):
        raise LaunchError(
            f"ka.torch takes dense tensors on the CPU or CUDA, not a {tensor.layout} one on {tensor.device}."
        )
    tensor = tensor.detach().resolve_conj().resolve_neg()
    dtype, backend = NUMPY_DTYPES.get(tensor.dtype), _backend_of(tensor.device)
    if backend is None or dtype is None or not _has_aligned_memory(tensor, dtype):
        return operations.shared(tensor, writable)
    if not backend.device.is_host:
        return operations.shared(sharing.from_torch(tensor), writable)
    address, shape, strides = (
        tensor.data_ptr(),
        tuple(tensor.shape),
        tuple([dtype.itemsize * n for n in tensor.stride()]),
    )
    low, high = geometry.span(address, shape, strides, dtype.itemsize)
    return array_at(backend, Allocation(low, high - low, tensor, True), address, shape, strides, dtype, writable)


def _has_aligned_memory(tensor: torch.Tensor, dtype: Any) -> bool:
    if type(tensor) not in PLAIN_TENSORS or tensor.is_nested or is_transformed(tensor) or not tensor.numel():
        return False
    try:
        address = tensor.data_ptr()
    except RuntimeError:
        return False
    return bool(address) and not address % dtype.alignment


def to_torch(array: Array) -> torch.Tensor:
    cuda = array.backend.device.dlpack_device
    if not array.size:
        return torch.empty(array.shape, dtype=TORCH_DTYPES[array.dtype], device=f"cuda:{cuda[1]}" if cuda else "cpu")
    return torch.from_dlpack(array) if cuda or is_bfloat16(array.dtype) else torch.from_numpy(array.numpy())


def unshared(arrays: list[Array]) -> list[Array]:
    """Arrays that torch can own: those whose memory something else can still reach are copied. Empties `arrays`."""
    views = [view_of(array, 0, array.shape, array.strides) for array in arrays]
    arrays.clear()

    def is_free(view: Array) -> bool:
        is_alone = sys.getrefcount(allocation_of(view)) == 2  # the view's reference, and the argument
        return is_alone and not allocation_of(view).shared and is_writable(view) and is_contiguous(view)

    return [view if is_free(view) else view.copy() for view in views]


@cache
def _backend_of(device: torch.device) -> Backend | None:
    return backends.backend(str(device)) if device.type in ("cpu", "cuda") and not torch.version.hip else None


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Its values, contiguous in memory."""
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_contiguous():
        return tensor
    return (tensor.detach() if tensor.requires_grad else tensor).contiguous()


class ReplayViews:
    """Views of tensors for a pure replay that is about to be queued. No user's code may get one."""

    __slots__ = ("_backend", "_is_tied", "device")

    def __init__(self, device: torch.device) -> None:
        self.device, self._backend = device, _backend_of(device)
        self._is_tied = False
        if self._backend and not self._backend.device.is_host:
            # On torch's own stream, neither the order of work nor the memory's lifetime needs any care.
            queue = current_queue(self._backend)
            self._is_tied = queue.is_side or not queue.has_no_foreign_streams()

    def takes(self, tensor: torch.Tensor) -> bool:
        dtype = NUMPY_DTYPES.get(tensor.dtype)
        if self._backend is None or dtype is None or tensor.device != self.device:
            return False
        return tensor.layout is torch.strided and _has_aligned_memory(tensor, dtype)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> torch.Tensor:
        backend: Any = self._backend
        if backend.device.is_host and math.prod(shape) * dtype.itemsize >= _UNMAPPED_BYTES:
            return to_torch(backend.empty(shape, dtype))
        return torch.empty(shape, dtype=TORCH_DTYPES[dtype], device=self.device)

    def memory(self, tensor: torch.Tensor) -> Allocation:
        """Of a `dense` tensor that it `takes`."""
        backend: Any = self._backend
        if self._is_tied:
            return Loan(default_queue(backend), tensor.data_ptr(), tensor.nbytes, None, tensor, None)
        return Allocation(tensor.data_ptr(), tensor.nbytes, tensor, backend.device.is_host)

    def of(self, tensor: torch.Tensor, writable: bool) -> Array:
        backend: Any = self._backend
        memory, shape, dtype = self.memory(tensor), tuple(tensor.shape), NUMPY_DTYPES[tensor.dtype]
        return array_at(backend, memory, memory.address, shape, _c_strides(shape, dtype.itemsize), dtype, writable)


def is_inexact(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def may_have_tangent(tensor: torch.Tensor) -> bool:
    return is_transformed(tensor) or has_tangent(tensor)


def needs_gradient(tensor: torch.Tensor) -> bool:
    return bool(tensor.requires_grad and torch.is_grad_enabled())


def has_derivative(tensor: torch.Tensor) -> bool:
    """In either mode, at any level of `torch.func`."""
    while _functorch.is_batchedtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return needs_gradient(tensor) or may_have_tangent(tensor)


def is_transforming() -> bool:
    """Whether `torch.func` or forward mode is at work."""
    return bool(forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active())


def is_intercepting() -> bool:
    """Whether a tracer or a mode is to see each operation."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())

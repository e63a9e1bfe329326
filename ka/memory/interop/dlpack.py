"""Reads and relabels DLPack capsules, versioned or not.

ka never consumes a capsule. It keeps one for as long as it uses the memory, and the capsule's own destructor then
calls the producer's deleter. Likewise its exports are NumPy's capsules, whose deleter is safe in any thread.
"""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p, py_object
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ka.dtypes import is_bfloat16, named
from ka.memory import geometry
from ka.memory.arrays import DTYPES, SUPPORTED

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
_READ_ONLY, _IS_COPIED = 1, 2
_BFLOAT = 4
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_DTYPES: dict[tuple[str, int], np.dtype[Any]] = {(dtype.kind, 8 * dtype.itemsize): dtype for dtype in DTYPES.values()}
_IMMUTABLE_LIBRARIES = ("jax", "jaxlib", "pyarrow", "tensorflow")

_name_of = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("queues", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


class ForeignLayout(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: np.dtype[Any]
    writable: bool


@lru_cache(maxsize=64)
def library_of(cls: type) -> str:
    """Where it, or a base class that ka knows, was defined."""
    names = [base.__module__.partition(".")[0] for base in cls.__mro__]
    return next((name for name in names if name in ("torch", "cupy", *_IMMUTABLE_LIBRARIES)), names[0])


def is_immutable(value: Any) -> bool:
    """These libraries' capsules do not all say so."""
    return library_of(value.__class__) in _IMMUTABLE_LIBRARIES


def request(value: Any, **options: Any) -> Any:
    try:
        return value.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        return value.__dlpack__(**options)


def _open(capsule: Any) -> tuple[_Tensor, int]:
    name = _name_of(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_pointer_of(capsule, name)), 0
    if name != b"dltensor_versioned":
        raise BufferError(f"its capsule is named {name!r}, so it is not DLPack's or has been used")
    versioned = _Versioned.from_address(_pointer_of(capsule, name))
    if versioned.major != 1:
        raise BufferError(f"it uses DLPack {versioned.major}, and ka knows version 1")
    return versioned.tensor, versioned.flags


def read(capsule: Any) -> ForeignLayout:
    """A copy that the producer made is not writable, as it would never see the results."""
    tensor, flags = _open(capsule)
    is_bfloat = (tensor.code, tensor.bits) == (_BFLOAT, 16)
    dtype = named("bfloat16") if is_bfloat else _DTYPES.get((_KINDS.get(tensor.code, ""), tensor.bits))
    if dtype is None or tensor.queues != 1:
        raise BufferError(f"kernels take {SUPPORTED}, and its dtype is none of them. Convert it")
    ndim, size = tensor.ndim, dtype.itemsize
    shape = tuple(tensor.shape[:ndim]) if ndim else ()
    given = ndim and tensor.strides
    strides = tuple([size * step for step in tensor.strides[:ndim]]) if given else geometry.c_strides(shape, size)
    if not tensor.data and 0 not in shape:
        raise BufferError("it has no memory. Pass a copy of it")
    address = (tensor.data or 0) + tensor.byte_offset
    return ForeignLayout(address, shape, strides, dtype, not flags & (_READ_ONLY | _IS_COPIED))


def export(array: np.ndarray[Any, Any], options: dict[str, Any]) -> Any:
    """NumPy's capsule, also for bfloat16."""
    if np.__version__.startswith("2.0."):  # it takes no options, and a consumer must accept its unversioned capsule
        if tuple(options.get("dl_device", (CPU, 0))) != (CPU, 0):
            raise BufferError("an array on the host cannot be given to another device. Use ka.adapt first.")
        array, options = array.copy() if options.get("copy") else array, {}
    if not is_bfloat16(array.dtype):
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _open(capsule)[0].code = _BFLOAT
    return capsule


def relabel(capsule: Any, device: tuple[int, int]) -> Any:
    tensor = _open(capsule)[0]
    tensor.device_type, tensor.device_id = device
    return capsule


def rebase(capsule: Any, handle: int, offset: int) -> Any:
    tensor = _open(capsule)[0]
    tensor.data, tensor.byte_offset = handle, offset
    return capsule

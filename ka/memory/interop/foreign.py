"""Other libraries' arrays as `ka.Array`s, without a copy. Every one that ka takes comes through `as_array`."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import numpy as np

from ka.abi.contract import Allocation
from ka.containers import contents
from ka.dtypes import is_bfloat16
from ka.errors import LaunchError
from ka.memory import geometry
from ka.memory.arrays import DTYPES, SUPPORTED, Array, HostArray, can_hold, is_native
from ka.memory.backends import Backend, backend
from ka.memory.interop.tensors import is_dense_cuda_tensor, without_autograd
from ka.wrappers import without_origin

_DATA_FIELD = object.__basicsize__


class Borrowed(Array):
    """A host array of another library, which a launch may copy to its device. Users never see one."""

    __slots__ = ()
    _is_borrowed = True


class Irregular(Borrowed):
    """Unaligned, byte-swapped or with strides between elements, so that even the CPU works on a copy."""

    __slots__ = ()
    _is_irregular = True


class SingleRecord(Borrowed):
    """An `np.void`. Like a number, it goes to whichever device the launch's arrays are on."""

    __slots__ = ()


def _address_from_field(array: HostArray) -> int:
    return ctypes.c_size_t.from_address(id(array) + _DATA_FIELD).value


def _address_from_interface(array: HostArray) -> int:
    return int(array.__array_interface__["data"][0])


_probe = np.empty(2)[1:]
# Reading the field is ten times as fast.
_address = (
    _address_from_field if _address_from_field(_probe) == _address_from_interface(_probe) else _address_from_interface
)


def borrow(array: HostArray, may_hold_objects: bool = False) -> Borrowed:
    """Records that hold objects serve only for views of their other fields."""
    dtype, flags, shape, strides = array.dtype, array.flags, array.shape, array.strides
    native = DTYPES.get(dtype)
    if native is None and is_bfloat16(dtype):
        native = DTYPES[dtype]
    if native is not None:
        is_regular = flags.aligned and dtype.isnative
    elif can_hold(dtype) or (may_hold_objects and dtype.names):
        native, is_regular = dtype, is_native(dtype)  # each launch sees to the alignment of its fields
    else:
        remedy = "Pass the fields that are numbers." if dtype.names else "Convert it with astype."
        raise LaunchError(f"an array of dtype {dtype} is not supported; kernels take {SUPPORTED}. {remedy}")
    address = _address(array)
    if flags.forc:
        allocation = Allocation(address, array.nbytes, array, True)
    else:
        low, high = geometry.span(address, shape, strides, dtype.itemsize)
        allocation = Allocation(low, high - low, array, True)
    cls = Borrowed if is_regular else Irregular
    return cls._at(
        backend("cpu"), allocation, address, shape, strides, native if dtype.isnative else dtype, flags.writeable
    )


def is_record(value: Any) -> bool:
    """One element of an array of records. It is a view of that array, so ka takes it for a 0-d one."""
    return isinstance(value, np.void) and bool(value.dtype.names)


def _borrow_record(value: Any, may_hold_objects: bool = False) -> Borrowed:
    view = borrow(np.asarray(value), may_hold_objects)
    view.__class__ = SingleRecord if type(view) is Borrowed else type(view)
    return view


def as_argument(value: Any) -> Array | None:
    """As `as_array`, for a kernel, which leaves any objects in records alone."""
    if is_record(value):
        return _borrow_record(value, True)
    if isinstance(value, np.ndarray) and value.dtype.names:
        return borrow(np.asarray(contents(value)), True)
    return as_array(value)


def as_records_like(model: Any, values: HostArray) -> Any:
    """As one record or a recarray, if `model` is."""
    return values[()] if is_record(model) else values.view(np.recarray) if isinstance(model, np.recarray) else values


def as_array(value: Any) -> Array | None:
    """A view of `value`'s memory, or None if it is not an array. Raises for one with units or a mask."""
    if type(value) is np.ndarray:
        return borrow(value)
    if isinstance(value, Array):
        return value
    if isinstance(value, np.generic | type):
        return _borrow_record(value) if is_record(value) else None
    value = contents(value)
    if isinstance(value, Array):
        return value
    if isinstance(value, np.ndarray):
        return borrow(np.asarray(value))
    if hasattr(value, "requires_grad"):
        value = without_autograd(value)
        if is_dense_cuda_tensor(value):
            from ka.memory.interop import sharing

            return sharing.from_torch(value)
    if hasattr(value, "aval") and isinstance(value, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        raise LaunchError(
            "this array is being traced by jax.jit, grad or vmap, and has no memory yet. Make it an argument of a "
            "function wrapped in ka.jax.function."
        )
    if hasattr(value, "__dlpack__"):
        return _from_dlpack(value)
    if isinstance(value, getattr(sys.modules.get("pyopencl.array"), "Array", ())):
        from ka.memory.interop import sharing

        return sharing.from_platform(value)
    if hasattr(value, "__cuda_array_interface__"):
        from ka.memory.interop import sharing

        return sharing.from_cuda_interface(value)
    if hasattr(value, "__array_interface__"):
        return borrow(np.asarray(value))
    return None


def get_backend(array: Any) -> Backend:
    """The backend on which an array lives. NumPy's arrays live on "cpu".

    Args:
        array: a `ka.Array`, a NumPy array, or another library's array.
    """
    found = as_array(without_origin(array))
    if found is None:
        raise LaunchError(f"ka.get_backend takes an array, not a {type(array).__name__}.")
    return found.backend


def _from_dlpack(value: Any) -> Array:
    from ka.memory.interop import dlpack

    try:
        kind, index = value.__dlpack_device__()
        if kind in (dlpack.CUDA, dlpack.CUDA_MANAGED):
            from ka.memory.interop import sharing

            return sharing.from_dlpack(value, int(index))
        if kind not in (dlpack.CPU, dlpack.CUDA_HOST):
            raise BufferError("it is neither on the host nor on a CUDA device. Copy it to the host first")
        capsule = dlpack.request(value)
        address, shape, strides, dtype, writable = dlpack.read(capsule)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error).rstrip(".")
        raise LaunchError(f"a {type(value).__name__} could not be shared through DLPack: {reason}.") from None
    owner = Allocation(address, 0, (value, capsule))
    writable = writable and not dlpack.is_immutable(value)
    return borrow(Array._at(backend("cpu"), owner, address, shape, strides, dtype, writable)._as_numpy())

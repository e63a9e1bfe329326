"""Other libraries' arrays as `ka.Array`s, without a copy. Every one that ka takes comes through `as_array`."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from ka.errors import LaunchError
from ka.runtime import geometry
from ka.runtime.array_operators import operation
from ka.runtime.arrays import DTYPES, SUPPORTED, Array, HostArray
from ka.runtime.backends import backend
from ka.runtime.blame import calling_line
from ka.runtime.contract import Allocation

_Function = TypeVar("_Function", bound=Callable[..., Any])
_DATA_FIELD = object.__basicsize__
_uncompiled: dict[Callable[..., Any], Any] = {}


class Borrowed(Array):
    """A host array of another library, which a launch may copy to its device. Users never see one."""

    __slots__ = ()


class Irregular(Borrowed):
    """Unaligned, byte-swapped or with strides between elements, so that even the CPU works on a copy."""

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


def borrow(array: HostArray) -> Borrowed:
    dtype, flags, shape, strides = array.dtype, array.flags, array.shape, array.strides
    native = DTYPES.get(dtype)
    if native is None:
        remedy = "Pass its fields one by one." if dtype.names else "Convert it with astype."
        raise LaunchError(f"an array of dtype {dtype} is not supported; kernels take {SUPPORTED}. {remedy}")
    address = _address(array)
    if flags.forc:
        allocation = Allocation(address, array.nbytes, array, True)
    else:
        low, high = geometry.span(address, shape, strides, dtype.itemsize)
        allocation = Allocation(low, high - low, array, True)
    cls = Borrowed if flags.aligned and dtype.isnative else Irregular
    return cls._at(
        backend("cpu"), allocation, address, shape, strides, native if dtype.isnative else dtype, flags.writeable
    )


def as_array(value: Any) -> Array | None:
    """A view of `value`'s memory, or None if it is not an array."""
    if type(value) is np.ndarray:
        return borrow(value)
    if isinstance(value, Array):
        return value
    if isinstance(value, np.generic | type):
        return None
    if isinstance(value, np.ndarray):
        if hasattr(value, "mask") and hasattr(value, "filled"):
            raise LaunchError("a masked array would lose its mask. Pass its .filled(value), or its .data and .mask.")
        return borrow(np.asarray(value))
    if hasattr(value, "requires_grad"):
        value = _without_autograd(value)
        if _is_dense_cuda_tensor(value):
            return _sharing("from_torch")(value)
    if hasattr(value, "aval") and isinstance(value, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        raise LaunchError(
            "this array is being traced by jax.jit, grad or vmap, and has no memory yet. Make it an argument of a "
            "function wrapped in ka.jax.function."
        )
    if hasattr(value, "__dlpack__"):
        return _from_dlpack(value)
    if isinstance(value, getattr(sys.modules.get("pyopencl.array"), "Array", ())):
        return _sharing("from_platform")(value)
    if hasattr(value, "__cuda_array_interface__"):
        return _sharing("from_cuda_interface")(value)
    if hasattr(value, "__array_interface__"):
        return borrow(np.asarray(value))
    return None


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def mark_written(values: Iterable[Any]) -> None:
    """Tell torch of the tensors among them, so that it refuses a backward pass that needs their old contents."""
    if (torch := sys.modules.get("torch")) and (tensors := list(filter(is_tensor, values))):
        torch.autograd.graph.increment_version(tensors)


def uncompiled(function: _Function) -> _Function:
    """A lasting `function` as one that torch.compile calls between its graphs. It would fail to trace ka."""
    if "torch._dynamo" not in sys.modules:  # it is not in use, and importing it is slow
        return function
    if function not in _uncompiled:
        _uncompiled[function] = sys.modules["torch"].compiler.disable(function)
    disabled: _Function = _uncompiled[function]
    return disabled


def _refuse_compiling() -> None:
    raise LaunchError(
        "torch.compile cannot trace this use of a tensor by ka. Put it in a function wrapped in ka.torch.function or "
        "torch.compiler.disable.",
        calling_line(),
    )


def is_transformed(tensor: Any) -> bool:
    """Whether a torch tensor stands for another under `torch.func`."""
    return bool(sys.modules["torch"]._C._functorch.is_functorch_wrapped_tensor(tensor))


def _without_autograd(tensor: Any) -> Any:
    """A torch tensor that can be shared, unless torch is following a derivative that a launch would lose."""
    if not is_tensor(tensor):
        return tensor
    torch = sys.modules["torch"]
    if torch.compiler.is_dynamo_compiling():
        uncompiled(_refuse_compiling)()  # an error that torch.compile traced would only make it try the next frame
    if is_transformed(tensor):
        raise LaunchError(
            "this tensor is being transformed by torch.func, and has no memory of its own. Make it an argument of a "
            "function wrapped in ka.torch.function."
        )
    if tensor.requires_grad and torch.is_grad_enabled():
        problem = "requires grad"
    elif torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        problem = "has a forward-mode tangent"
    elif tensor.is_neg() or tensor.is_conj():
        raise LaunchError("the tensor's memory lacks a sign that torch applies later. Pass its .clone().")
    else:
        return tensor.detach() if tensor.requires_grad else tensor
    raise LaunchError(
        f"the tensor {problem}, and torch cannot follow its derivative through a plain launch. Make it an argument "
        "of a function wrapped in ka.torch.function, or pass its .detach() if no derivative is needed."
    )


def _is_dense_cuda_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or type(value) not in (torch.Tensor, torch.nn.Parameter) or not value.is_cuda:
        return False
    try:
        return bool(
            value.layout is torch.strided and not value.is_nested and not torch.version.hip and value.data_ptr()
        )
    except RuntimeError:  # it has no memory, which DLPack will explain
        return False


def _sharing(name: str) -> Callable[..., Array]:
    wrap: Callable[..., Array] = operation(name, "ka.runtime.sharing")
    return wrap


def _from_dlpack(value: Any) -> Array:
    from ka.runtime import dlpack

    try:
        kind, index = value.__dlpack_device__()
        if kind in (dlpack.CUDA, dlpack.CUDA_MANAGED):
            return _sharing("from_dlpack")(value, int(index))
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

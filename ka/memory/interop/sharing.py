"""Device memory that ka shares with other libraries: theirs as `ka.Array`s, and ka's through their protocols.

The order of work is kept by `Queue.submit`, at each use of an allocation that is `shared`.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import numpy as np

from ka.abi.contract import Allocation
from ka.device import recording, registry
from ka.device.commands import Order
from ka.device.queues import Loan, refuse_in_capture
from ka.dtypes import named
from ka.errors import LaunchError
from ka.fields import is_numeric
from ka.memory import backends, geometry
from ka.memory.arrays import DTYPES, SUPPORTED, Array
from ka.memory.backends import Backend
from ka.memory.interop import dlpack
from ka.memory.interop.dlpack import ForeignLayout

LEGACY_STREAM = 1  # as both protocols number ka's default stream on CUDA
ANY_STREAM = -1  # as a loan's source: its library may use it on a stream that ka cannot ask for
_TORCH_DTYPES = {f"torch.{dtype.name}": dtype for dtype in DTYPES.values()}
_ASKABLE = ("torch", "cupy", "jax", "jaxlib")  # ka can ask the first two for their streams, and the others only read


def from_dlpack(value: Any, index: int) -> Array:
    backend = backends.backend(f"cuda:{index}")
    library = dlpack.library_of(value.__class__)
    if library == "cupy":  # refuses a capturing stream before CuPy's export spoils the capture
        backend.device.foreign_streams((), backend._default.inner)
    with value.device if library == "cupy" else nullcontext():  # it orders the stream of its current device
        capsule = dlpack.request(value, stream=LEGACY_STREAM)
    layout = dlpack.read(capsule)
    if dlpack.is_immutable(value):
        layout = layout._replace(writable=False)
    return _wrap(backend, layout, (value, capsule), None if library in _ASKABLE else ANY_STREAM)


def from_torch(tensor: Any) -> Array:
    """Much quicker than torch's DLPack, which also refuses a tensor that is not on its current device."""
    name = str(tensor.dtype)
    dtype = named("bfloat16") if name == "torch.bfloat16" else _TORCH_DTYPES.get(name)
    if dtype is None:
        raise LaunchError(f"a tensor of dtype {tensor.dtype} is not supported; kernels take {SUPPORTED}. Convert it.")
    strides = tuple([dtype.itemsize * step for step in tensor.stride()])
    layout = ForeignLayout(tensor.data_ptr(), tuple(tensor.shape), strides, dtype, True)
    backend = backends.backend(f"cuda:{tensor.get_device()}")
    array = _wrap(backend, layout, (tensor, tensor.untyped_storage()), None)  # `.data = ...` may swap the storage
    if backend.device.foreign_streams([array._allocation], backend._default.inner):
        _touch(array)
    return array


def from_cuda_interface(value: Any) -> Array:
    interface = value.__cuda_array_interface__
    dtype = _supported(np.dtype(interface["typestr"]))
    shape, stream = tuple(map(int, interface["shape"])), interface.get("stream")
    if interface.get("mask") is not None:
        raise LaunchError("a masked array would lose its mask. Pass its data and its mask as two arrays.")
    if stream == 0:
        raise LaunchError("its __cuda_array_interface__ names stream 0, which is not allowed. Use 1, 2 or None.")
    address, is_read_only = interface["data"]
    strides = tuple(map(int, interface.get("strides") or geometry.c_strides(shape, dtype.itemsize)))
    index = 0 if 0 in shape else registry.device_of("cuda", address or 0)
    if index is None:
        raise LaunchError(f"the address in a {type(value).__name__}'s __cuda_array_interface__ is not CUDA memory.")
    writable = not is_read_only and not dlpack.is_immutable(value)
    layout = ForeignLayout(address or 0, shape, strides, dtype, writable)
    array = _wrap(backends.backend(f"cuda:{index}"), layout, value, stream)
    _touch(array)
    return array


def from_platform(value: Any) -> Array:
    """An array that only a device itself can recognise, which must be open already."""
    for backend in backends.opened():
        if found := backend.device.adopt(value):
            address, handle, owner = found
            shape, strides = tuple(map(int, value.shape)), tuple(map(int, value.strides))
            layout = ForeignLayout(address, shape, strides, _supported(value.dtype), True)
            return _wrap(backend, layout, owner, value, handle)
    raise LaunchError(
        "this pyopencl array is in a context that is not ka's, and OpenCL cannot share memory between contexts. Make "
        "it with the queue ka.backend('opencl').default_stream.handle, or pass its .get()."
    )


def _supported(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if not is_numeric(dtype) or not dtype.isnative:
        raise LaunchError(f"an array of dtype {dtype} is not supported; kernels take {SUPPORTED}. Convert it.")
    return DTYPES[dtype]


def _wrap(backend: Backend, layout: ForeignLayout, owner: Any, source: Any, whole: Allocation | None = None) -> Array:
    address, shape, strides, dtype, writable = layout
    part = dtype.itemsize // (2 if dtype.kind == "c" else 1)
    if 0 not in shape and (address % part or any(step % part for step, n in zip(strides, shape) if n > 1)):
        raise LaunchError(f"its elements are not aligned to {part} bytes, which a device needs. Pass a copy of it.")
    if whole:
        loan = Loan(backend._default, whole.address, whole.nbytes, whole.handle, owner, source)
    else:
        low, high = geometry.span(address, shape, strides, dtype.itemsize)
        loan = Loan(backend._default, low, high - low, None, owner, source)
    return Array._at(backend, loan, address, shape, strides, dtype, writable)


def _touch(array: Array) -> None:
    """Order the default stream, and so all of ka's, with the streams that other libraries are using now."""
    if not recording.deferred_on():
        array._backend._default.submit(Order(lambda stream: None, (array._allocation,)))


def _expose(array: Array) -> None:
    if not array._dtype.names and geometry.is_unaligned(array._address, array._shape, array._strides, array._dtype):
        raise BufferError("this field of packed records is not aligned, as a device needs. Share its .copy().")
    refuse_in_capture(array._backend, "giving an array to another library", "Do that before or after the capture.")
    array._allocation.shared = True
    recording.expose(array)
    _touch(array)


def to_dlpack(array: Array, stream: Any, request: dict[str, Any]) -> Any:
    """`request` holds the other arguments of `__dlpack__` that are not None."""
    device, queue = array.__dlpack_device__(), array._backend._default
    if tuple(request.pop("dl_device", device)) != device:
        raise BufferError(f"an array on {array._backend.name} cannot be given to another device. Use ka.adapt first.")
    if stream is not None and (not isinstance(stream, int) or stream < -1):
        raise ValueError(f"stream must be None, -1 or a CUDA stream's handle, not {stream!r}.")
    if request.pop("copy", False):
        array = array.copy()
    capsule = dlpack.relabel(dlpack.export(array._as_numpy(), request), device)
    if array._backend.device.dlpack_device is None:  # OpenCL, for which DLPack has buffers and no streams
        exported = to_platform(array)
        array._backend.synchronize()
        return dlpack.rebase(capsule, exported.base_data.int_ptr, exported.offset)
    _expose(array)
    if stream is not None and stream > LEGACY_STREAM:
        array._backend.device.foreign_stream(stream).follow(queue.mark())
    return capsule


def to_cuda_interface(array: Array) -> dict[str, Any]:
    _expose(array)
    return {
        "version": 3,
        "shape": array._shape,
        "strides": None if array._is_contiguous() else array._strides,
        "typestr": array._dtype.str,
        **({"descr": array._dtype.descr} if array._dtype.names else {}),
        "data": (array._address if array.size else 0, not array._writable),
        "stream": LEGACY_STREAM,
    }


def to_platform(array: Array) -> Any:
    layout = array._address, array._shape, array._strides, array._dtype
    exported = array._backend.device.export(array._allocation, *layout)
    if exported is None:
        raise BufferError(f"an array on {array._backend.name} cannot be a pyopencl array. Use ka.adapt('opencl', ...).")
    _expose(array)
    return exported

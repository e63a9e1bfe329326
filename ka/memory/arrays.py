"""`ka.Array`: a strided view of memory on one backend.

There is one way in and out of each kind: `_view` makes every view, `_assign` makes every change other than a launch,
and `_read` hands values to the host. `_peek` is for showing or testing them, which loses no derivative.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ka.bases import ArrayBase
from ka.containers import contents
from ka.device import recording
from ka.device.commands import HostArray as HostArray
from ka.dtypes import is_bfloat16, named
from ka.errors import BackendError, LaunchError
from ka.fields import all_fields
from ka.memory import copies, display, geometry, structured, transfers
from ka.memory.geometry import Ints
from ka.memory.interop.conversion import require_plain
from ka.memory.operations import operations
from ka.memory.operators import Operators, is_advanced
from ka.tracked import RuntimeNumber, concrete, example, primal

if TYPE_CHECKING:
    from ka.abi.contract import Allocation
    from ka.memory.backends import Backend


class _NativeTypes(dict[np.dtype[Any], np.dtype[Any]]):
    def __missing__(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """Structured dtypes are not listed, but a subscript takes them too."""
        if not can_hold(dtype):
            raise LaunchError(f"a ka.Array cannot hold {dtype}. Pass the fields that are numbers.")
        if is_bfloat16(dtype):
            return self.setdefault(dtype, np.dtype(dtype.type))
        return dtype if is_native(dtype) else dtype.newbyteorder("=")


# Each supported dtype, in either byte order, to the one object that stands for it. Bfloat16 joins at first use.
DTYPES = _NativeTypes(
    (either, np.dtype(code))
    for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()
    for either in (np.dtype(code), np.dtype(code).newbyteorder())
)
SUPPORTED = "bool, integers of 8 to 64 bits, float16, bfloat16, float32, float64, complex64 and complex128"
_DLPACK_CPU, _DLPACK_OPENCL = (1, 0), 4


def can_hold(dtype: np.dtype[Any]) -> bool:
    return dtype in DTYPES or is_bfloat16(dtype) or (bool(dtype.names) and dtype.itemsize > 0 and not dtype.hasobject)


def is_native(dtype: np.dtype[Any]) -> bool:
    """`dtype.isnative` overlooks array fields."""
    return all(field.dtype.isnative for field in all_fields(dtype)) if dtype.names else dtype.isnative


def as_dtype(dtype: Any) -> np.dtype[Any]:
    native = DTYPES.get(dtype := named(dtype) if type(dtype) is str else np.dtype(dtype))
    if native is None and not can_hold(dtype):
        raise TypeError(f"a ka.Array cannot hold {dtype}. It holds {SUPPORTED}, and records without objects.")
    return DTYPES[dtype] if native is None else native


_layout = operator.attrgetter("_allocation", "_shape", "_strides", "_dtype")


def _read_only(slot: str, doc: str) -> property:
    return property(operator.attrgetter(slot), doc=doc)  # which calls no Python


class Array(Operators, ArrayBase):
    """An array on one backend, with NumPy's indexing, operators and broadcasting.

    Make one with the backend's `empty`, `zeros`, `ones`, `full` or `asarray`, or with `ka.array`. It never moves by
    itself. `numpy()` brings its values to the host.
    """

    __module__ = "ka"
    __slots__ = ("__weakref__", "_address", "_allocation", "_backend", "_dtype", "_shape", "_strides", "_writable")

    _backend: Backend
    _allocation: Allocation
    _address: int  # of the element whose indices are all 0
    _shape: Ints
    _strides: Ints
    _dtype: np.dtype[Any]
    _writable: bool
    _is_borrowed = _is_irregular = False  # see the subclasses

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("ka.Array has no constructor. Use ka.backend().asarray(x), or its zeros, ones, full or empty.")

    @classmethod
    def _at(
        cls,
        backend: Backend,
        allocation: Allocation,
        address: int,
        shape: Ints,
        strides: Ints,
        dtype: np.dtype[Any],
        writable: bool = True,
    ) -> Self:
        array = object.__new__(cls)
        array._backend = backend
        array._allocation = allocation
        array._address = address
        array._shape = shape
        array._strides = strides
        array._dtype = dtype
        array._writable = writable
        return array

    if TYPE_CHECKING:
        backend: Backend
        shape: Ints
        strides: Ints
        dtype: np.dtype[Any]
    else:
        backend = _read_only("_backend", "The backend that holds its memory.")
        shape = _read_only("_shape", "The extent of each axis.")
        strides = _read_only("_strides", "The step in bytes along each axis, as in NumPy.")
        dtype = _read_only("_dtype", "The NumPy dtype of its elements.")

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    @property
    def itemsize(self) -> int:
        """The bytes in one element."""
        return self._dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes in all its elements."""
        return self.size * self.itemsize

    def _span(self) -> tuple[int, int]:
        return geometry.span(self._address, self._shape, self._strides, self._dtype.itemsize)

    def _is_contiguous(self) -> bool:
        return geometry.is_c_contiguous(self._shape, self._strides, self._dtype.itemsize)

    def _as_numpy(self) -> HostArray:
        """A NumPy view of these addresses, without waiting. Only a host array's may be read."""
        interface = {
            "version": 3,
            "data": (self._address or 1, not self._writable),  # NumPy takes a null pointer to mean "allocate"
            "shape": self._shape,
            "strides": self._strides,
            "typestr": self._dtype.str,
        }
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=self._allocation))
        return array.view(self._dtype) if self._dtype.kind == "V" and not self._dtype.hasobject else array

    def _view(self, offset: int, shape: Ints, strides: Ints, dtype: np.dtype[Any] | None = None) -> Array:
        view = object.__new__(type(self))  # not through `_at`: array operations make several for each launch
        view._backend, view._allocation, view._writable = self._backend, self._allocation, self._writable
        view._address = self._address + offset if offset and 0 not in shape else self._address
        view._shape, view._strides, view._dtype = shape, strides, self._dtype if dtype is None else dtype
        return view

    def _assign(self, value: Any) -> None:
        transfers.check_writable(self)
        if type(value) not in (Array, int, float):
            require_plain(value)
        if isinstance(value, Array) and value._address == self._address and _layout(value) == _layout(self):
            return  # as at the end of `x[1:] += y`
        if self._dtype.names:
            return structured.assign(self, value)
        if getattr(getattr(value, "dtype", None), "names", None):
            raise TypeError(f"records cannot be assigned to an array of {self._dtype}. Choose one of their fields.")
        if recording.assign(self, value):
            return
        if isinstance(primal(value), RuntimeNumber):
            return transfers.fill_at_run_time(self, primal(value))
        source = value = concrete(value)
        if type(value) in (int, float):
            source = None
        elif type(value) is not Array:
            from ka.memory.interop import foreign

            source = foreign.as_array(value)
        transfers.assign(self, value, source)

    def _peek(self) -> HostArray:
        return transfers.read(self)

    def _read(self) -> HostArray:
        if recording.opened:
            recording.expose(self)
        return transfers.read(self)

    def _is_recorded(self) -> bool:
        """Whether a recorder must see what is done with it, so that no short cut may be taken."""
        return bool(recording.opened and (recording.thread.recorder or recording.is_watched(self._allocation)))

    def __getitem__(self, key: Any) -> Array:
        """A view, as in NumPy. One element, or those that a mask or an array of indices names, come as a copy.

        One record is a view, as is the field that a string names.
        """
        if self._dtype.names:
            if isinstance(key, str):
                return structured.named(self, key)
            if is_advanced(key):
                return structured.take(self, key)
            return self._view(*geometry.index(self._shape, self._strides, key))
        if (offset := geometry.element(self._shape, self._strides, key)) is not None:
            if self._backend.device.is_host and not (self._is_borrowed or self._is_recorded()):
                return copies.element(self, offset)
            return self._view(offset, (), ()).copy()
        if is_advanced(key):
            return operations().get(self, key)
        view = self._view(*geometry.index(self._shape, self._strides, key))
        if view._shape or any(part is ... for part in (key if isinstance(key, tuple) else (key,))):
            return view
        return view.copy()

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._dtype.names and isinstance(key, str):
            structured.named(self, key)._assign(value)
        elif is_advanced(key):
            (structured.put if self._dtype.names else operations().put)(self, key, value)
        else:
            self._view(*geometry.index(self._shape, self._strides, key))._assign(value)

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("a 0-d array has no length.")
        return self._shape[0]

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    def transpose(self, *axes: Any) -> Array:
        """A view with the axes in the given order, or reversed.

        Args:
            *axes: the old position of each new axis, as separate ints or as one tuple.
        """
        if len(axes) == 1 and (axes[0] is None or np.iterable(axes[0])):
            axes = () if axes[0] is None else tuple(axes[0])
        ndim = self.ndim
        order = [axis + ndim * (axis < 0) for axis in map(operator.index, axes)] or list(range(ndim))[::-1]
        if sorted(order) != list(range(ndim)):
            raise ValueError(f"{axes} is not an order of the axes of an array of shape {self._shape}.")
        return self._view(0, geometry.picked(self._shape, order), geometry.picked(self._strides, order))

    @property
    def T(self) -> Array:
        """A view with the axes reversed."""
        return self.transpose()

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> Array:
        """The same elements in another shape: a view if the strides allow one, else a copy.

        Args:
            *shape: the new extents, as separate ints or as one tuple. One of them may be -1, for whatever is left.
            order: "C" counts the elements with the last axis fastest, and "F" with the first.
            copy: True always copies, and False raises `ValueError` if a copy is needed.
        """
        wanted = geometry.infer_shape(shape[0] if len(shape) == 1 and np.iterable(shape[0]) else shape, self._shape)
        if order == "F":
            return self.T.reshape(wanted[::-1], copy=copy).T
        if order != "C":
            raise ValueError(f"order must be 'C' or 'F', not {order!r}.")
        strides = None if copy else geometry.reshaped_strides(self._shape, self._strides, self.itemsize, wanted)
        if strides is not None:
            return self._view(0, wanted, strides)
        if copy is False:
            raise ValueError(f"an array with strides {self._strides} cannot take the shape {wanted} without a copy.")
        return self.copy().reshape(wanted)

    def ravel(self, order: str = "C") -> Array:
        """The elements as a contiguous 1-D array, which is a view if they already lie in that order.

        Args:
            order: "C" counts the elements with the last axis fastest, and "F" with the first.
        """
        ordered = self._in_order(order)
        return (ordered if ordered._is_contiguous() else ordered.copy()).reshape(-1)

    def flatten(self, order: str = "C") -> Array:
        """A 1-D copy.

        Args:
            order: "C" counts the elements with the last axis fastest, and "F" with the first.
        """
        return self._in_order(order).copy().reshape(-1)

    def _in_order(self, order: str) -> Array:
        if order not in ("C", "F"):
            raise ValueError(f"order must be 'C' or 'F', not {order!r}.")
        return self if order == "C" else self.T

    def copy(self, order: str = "C") -> Array:
        """A copy on the same backend.

        Args:
            order: "F" gives the copy Fortran's layout. Otherwise it is C-contiguous.
        """
        if order != "C":
            return Array.astype(self, self._dtype, order)
        if self._is_irregular or self._is_recorded() or (self._dtype.names and not self._is_contiguous()):
            return Array.astype(self, self._dtype)
        result = blank(self._backend, self._shape, self._dtype)()
        if copy := copies.copier(self._backend, self._shape, self._dtype.itemsize, self._strides, result._strides):
            copy(result, self)
        else:
            result._assign(self)
        return result

    def astype(self, dtype: Any, order: str = "K", *, copy: bool = True) -> Array:
        """A copy that is converted to another type.

        Args:
            dtype: a NumPy dtype.
            order: "F" gives the copy Fortran's layout. Otherwise it is C-contiguous.
            copy: False returns this array itself if it needs no change.
        """
        if order not in ("K", "A", "C"):
            return Array.astype(self._in_order(order), dtype, "C", copy=copy).T
        if not copy and np.dtype(dtype) == self._dtype and (order != "C" or self._is_contiguous()):
            return self
        result = self._backend.empty(self._shape, dtype)
        result._assign(self)
        return result

    def fill(self, value: Any) -> None:
        """Set every element.

        Args:
            value: one number, or one record.
        """
        if not (self._dtype.names and type(value) is tuple) and np.ndim(contents(example(value))):
            raise ValueError("fill takes one number. To broadcast an array, write a[...] = value.")
        self._assign(value)

    def numpy(self) -> HostArray:
        """The values on the host, after waiting for earlier launches: a view of a host array, else a copy."""
        values = self._read()
        self._allocation.shared |= self._backend.device.is_host
        return values

    def item(self, *index: Any) -> Any:
        """One element as a Python number. This waits for the device.

        Args:
            *index: one int for each axis, or one position in C order. An array of one element needs none.
        """
        if not index and not self._shape:
            if recording.opened:
                recording.expose(self)
            return transfers.read_number(self)
        if len(index) == 1 and isinstance(index[0], tuple):
            index = index[0]
        chosen = (self.reshape(-1) if len(index) == 1 else self)[(*index, ...)]
        if chosen.size != 1:
            raise ValueError(f"an array of shape {chosen._shape} is not one number. Index it, or use .numpy().")
        return chosen._read().item()

    def tolist(self) -> Any:
        """The elements in nested Python lists. This waits for the device."""
        return self._read().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if self._backend.device.is_host:
            return np.array(self._read() if copy else self.numpy(), dtype, copy=copy)
        if copy is False:
            raise ValueError(f"an array on {self._backend.name} cannot reach NumPy without a copy.")
        return np.asarray(self._read(), dtype)

    def __bool__(self) -> bool:
        return bool(self._peek())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self._shape or self._dtype.kind not in "iu":
            raise TypeError("only a 0-d integer array is an index.")
        return int(self)

    def __format__(self, spec: str) -> str:
        return format(self._peek(), spec) if spec else str(self)

    def __str__(self) -> str:
        return display.as_str(self)

    def __repr__(self) -> str:
        return display.as_repr(self)

    __copy__ = copy

    def __deepcopy__(self, memo: Any) -> Array:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._backend, self._read().copy())

    def __dlpack_device__(self) -> tuple[int, int]:
        device, (platform, _, index) = self._backend.device, self._backend.name.partition(":")
        found = _DLPACK_CPU if device.is_host else device.dlpack_device
        if found is None and platform != "opencl":
            raise BufferError(f"an array on {self._backend.name} cannot be shared through DLPack. Use .numpy().")
        return found or (_DLPACK_OPENCL, int(index or 0))

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        """Share the memory, ready for work on `stream`. A device array is copied if the consumer asks for the host."""
        if sys._getframe(1).f_globals.get("__name__") == "torch.utils.dlpack":  # it would abort
            if any(step < 0 and extent > 1 for step, extent in zip(self._strides, self._shape)):
                raise BufferError("torch cannot take a reversed view. Give it the array's .copy().")
            if self.__dlpack_device__()[0] == _DLPACK_OPENCL and dl_device != _DLPACK_CPU:
                raise BufferError("torch cannot take an OpenCL array through DLPack. Give it the array's .numpy().")
        request = {"max_version": max_version, "dl_device": dl_device, "copy": copy}
        request = {name: value for name, value in request.items() if value is not None}
        if self._backend.device.is_host or (dl_device == _DLPACK_CPU and request.get("copy", True)):
            from ka.memory.interop import dlpack

            return dlpack.export(self.numpy(), request)
        from ka.memory.interop import sharing

        return sharing.to_dlpack(self, stream, request)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if is_bfloat16(self._dtype):
            raise AttributeError("__cuda_array_interface__ has no name for bfloat16. Use DLPack.")
        if self._backend.device.dlpack_device is None:
            raise AttributeError(f"an array on {self._backend.name} has no __cuda_array_interface__.")
        from ka.memory.interop import sharing

        return sharing.to_cuda_interface(self)

    def to_pyopencl(self) -> Any:
        """The same memory as a `pyopencl.array.Array`, on the default stream's queue."""
        from ka.memory.interop import sharing

        return sharing.to_platform(self)


@lru_cache(maxsize=512)
def blank(backend: Backend, shape: Ints, dtype: np.dtype[Any]) -> Callable[[], Array]:
    """Makes C-contiguous arrays that are not filled, with all but the allocation done in advance."""
    strides, nbytes = geometry.c_strides(shape, dtype.itemsize), max(math.prod(shape) * dtype.itemsize, 1)
    if nbytes > backend.limits.allocation_bytes:
        raise BackendError(
            f"an array of shape {shape} and dtype {dtype} takes {nbytes} bytes, but the largest that "
            f"{backend.name} can allocate takes {backend.limits.allocation_bytes}. Use a smaller array."
        )
    allocate, new = backend._open.allocate, object.__new__

    def make() -> Array:
        array = new(Array)  # not through `_at`, as every array operation pays for this
        array._allocation = allocation = allocate(nbytes)
        array._backend, array._address, array._writable = backend, allocation.address, True
        array._shape, array._strides, array._dtype = shape, strides, dtype
        return array

    return make


def _unpickle(backend: Backend, values: HostArray) -> Array:
    return backend.asarray(values, copy=not values.flags.writeable or None)

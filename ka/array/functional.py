"""Operations that compile the user's own functions into their kernels."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ka.array import fold_kernels, mapping
from ka.array.cumulative import along
from ka.array.folding import Fold, accumulator, fold, reduced_shape
from ka.array.inference import infer
from ka.array.operands import (
    DType,
    axes_of,
    deliver,
    is_scalar,
    placed,
    planned,
    promotable,
    sliced,
    stretched,
)
from ka.array.scanning import scan_to
from ka.dtypes import result_type
from ka.memory.arrays import Array, as_dtype
from ka.memory.backends import Backend
from ka.memory.views import assign_to
from ka.tracked import RuntimeNumber, at_run_time

# An `op` that turns out to be one of these ops of the IR shares the kernels of the built-in reductions.
_UFUNCS: dict[str | None, np.ufunc] = {
    "add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip


def tag_of(function: Any) -> Any:
    """Alike for the lambdas that one expression makes, and keeps no closure alive."""
    return getattr(function, "__code__", None) or (function if isinstance(function, np.ufunc) else type(function))


class _Users(NamedTuple):
    """The rule of a user's function."""

    result: DType
    tag: Any

    def __call__(self, types: tuple[Any, ...]) -> mapping.TypedLoop:
        return mapping.TypedLoop(None, (None,) * len(types), self.result)


def map(f: Any, /, *arrays: Any, out: Any = None) -> Any:
    """Apply `f` to each element of the broadcast arrays, in one pass.

    Args:
        f: a function in the kernel language, which takes one number from each array.
        *arrays: arrays or numbers.
        out: an array to write the result to.
    """
    if not arrays:
        raise TypeError("map needs at least one array after the function.")
    operands = arrays if all(type(x) is Array for x in arrays) else mapping.normalized(arrays, out)
    backend = next(x.backend for x in operands if type(x) is Array)
    result = infer(f, [mapping.type_of(x) for x in operands], backend).dtype
    return mapping.apply(_Users(result, tag_of(f)), operands, out, f)


class _Operator(NamedTuple):
    dtype: DType  # which it keeps
    commutes: bool
    ufunc: np.ufunc | None


def _operator(op: Any, element: DType, init: Any, dtype: Any, backend: Backend) -> _Operator:
    if dtype is not None:
        element = as_dtype(dtype)
    elif init is not None:
        element = result_type(element, promotable(init))
    found = infer(op, (element, element), backend)
    while dtype is None and found.dtype != element:
        if found.dtype.kind == "b":  # a logical operator
            element, dtype = found.dtype, found.dtype
        elif (wider := result_type(element, found.dtype)) != element:
            element = wider
        else:
            break
        found = infer(op, (element, element), backend)
    return _Operator(element, found.commuting_op is not None, _UFUNCS.get(found.commuting_op))


@planned
def _reduction(kind: _Operator, f: Any, op: Any, has_init: bool, backend: Backend) -> Fold:
    """`f` and `op` are tags, or None for functions that are not the user's."""
    running = accumulator(kind.dtype, backend, True) if kind.ufunc is np.add else kind.dtype
    finish = fold_kernels.start_from_extra if has_init else fold_kernels.keep_state
    is_users = f is not None or op is not None
    return Fold(running, kind.dtype, kind.commutes, finish, (f, op, kind.ufunc), is_users, kind.ufunc is np.add)


@planned
def _accumulation(kind: _Operator, op: Any) -> Fold:
    return Fold(kind.dtype, kind.dtype, kind.commutes, tag=(op, kind.ufunc), is_users=op is not None)


def _initial(init: Any, backend: Backend) -> Any:
    if init is None or is_scalar(init):
        return init
    init = placed(init, backend)
    if init.ndim:
        raise ValueError(f"init must be one number, not an array of shape {init.shape}.")
    return init


class _WithNumbers(NamedTuple):
    """A function of the arrays' elements alone. Python numbers reach the kernel as they are, and so stay weak."""

    f: Any
    operands: tuple[Any, ...]  # None stands for an array

    def __call__(self, *elements: Any) -> Any:
        is_array = [int(x is None) for x in self.operands]
        return self.f(*[elements[sum(is_array[:n])] if x is None else x for n, x in enumerate(self.operands)])


def mapreduce(
    f: Any, op: Any, /, *arrays: Any,
    init: Any = None, axis: Any = None, dtype: Any = None, keepdims: bool = False, out: Any = None,
) -> Any:  # fmt: skip
    """`reduce(op, map(f, *arrays))`, in one pass and without the mapped array.

    Args:
        f: a function in the kernel language, which takes one number from each array.
        op: a function of two values, such as `np.add`. It must be associative, but need not commute.
        *arrays: arrays or numbers, which are broadcast together.
        init: a value that comes before the first element.
        axis: an axis or a tuple of axes to reduce. The default is all of them.
        dtype: the type in which to combine the elements.
        keepdims: whether the reduced axes stay, with length one.
        out: an array to write the result to.
    """
    if not arrays:
        raise TypeError("mapreduce needs at least one array after the two functions.")
    operands = arrays if len(arrays) == 1 and type(arrays[0]) is Array else mapping.normalized(arrays)
    sources = [x for x in operands if type(x) is Array]
    backend, shape = sources[0].backend, sources[0].shape
    if len(sources) > 1:
        shape = np.broadcast_shapes(*[x.shape for x in sources])
        sources = [stretched(x, shape) for x in sources]
    init = _initial(init, backend)
    types = [mapping.type_of(x) for x in operands]
    element = sources[0].dtype if f is mapping.same else infer(f, types, backend).dtype
    kind = _operator(op, element, init, dtype, backend)
    if axis is not None and type(axis) is not int:
        axis = axes_of(axis, len(shape))
    if 0 in shape and any(shape[number] == 0 for number in axes_of(axis, len(shape))):
        if init is None and (kind.ufunc is None or kind.ufunc.identity is None):
            raise ValueError(f"an axis that is reduced in {shape} has no elements. Give the result for that as init=.")
        value = np.array(kind.ufunc.identity).astype(kind.dtype) if init is None and kind.ufunc else init
        return deliver(backend.full(reduced_shape(shape, axes_of(axis, len(shape)), keepdims), value, kind.dtype), out)
    if type(init) in (int, float) or (isinstance(init, RuntimeNumber) and type(init.example) in (int, float)):
        init = at_run_time(kind.dtype.type, init)
    tags = None if f is mapping.same else tag_of(f), None if kind.ufunc else tag_of(op)
    how = _reduction(kind, *tags, init is not None, backend)
    if len(sources) < len(operands):
        f = _WithNumbers(f, tuple([None if type(x) is Array else x for x in operands]))
    return deliver(fold(how, f, kind.ufunc or op, sources, axis, keepdims, init), out)


def reduce(
    op: Any,
    x: Any,
    /,
    init: Any = None,
    *,
    axis: Any = None,
    dtype: Any = None,
    keepdims: bool = False,
    out: Any = None,
) -> Any:
    """Combine the elements in C order, as `op(op(op(init, x[0]), x[1]), ...)`.

    Args:
        op: a function of two values, such as `np.add`. It must be associative, but need not commute.
        x: the array.
        init: a value that comes before the first element.
        axis: an axis or a tuple of axes to reduce. The default is all of them.
        dtype: the type in which to combine the elements.
        keepdims: whether the reduced axes stay, with length one.
        out: an array to write the result to.
    """
    return mapreduce(mapping.same, op, x, init=init, axis=axis, dtype=dtype, keepdims=keepdims, out=out)


def accumulate(
    op: Any, x: Any, /, init: Any = None, *, axis: int | None = None, dtype: Any = None, out: Any = None
) -> Any:
    """The result of `reduce` up to each element along an axis.

    Args:
        op: a function of two values, such as `np.add`. It must be associative, but need not commute.
        x: the array.
        init: a value that comes before the first element.
        axis: the axis to run along. The default is 0, as in NumPy.
        dtype: the type in which to combine the elements.
        out: an array to write the result to.
    """
    x, axis = along(x, axis or 0)
    init = _initial(init, x.backend)
    kind = _operator(op, x.dtype, init, dtype, x.backend)
    if init is not None:
        x = x.astype(kind.dtype)
        first = sliced(x, axis, 0, 1)
        assign_to(first, map(op, x.backend.full((), init, kind.dtype), first))
    how = _accumulation(kind, None if kind.ufunc else tag_of(op))
    return scan_to(how, kind.ufunc or op, x, axis, kind.dtype, out)

"""The table by which NumPy's functions and ufuncs reach `ka.array`, for data that NumPy itself may not read.

A function is found by its name, in `ka.array`, `ka.array.fft` or `ka.array.linalg`, so a new one needs no entry here.
`_SPELLINGS` has those whose name or arguments differ. What has no counterpart gives `NotImplemented`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, reduce
from typing import Any

import numpy as np

import ka.array as xp
from ka.array import elementwise, indexing, mapping
from ka.array.operands import (
    BOOL,
    INDEX,
    array_of,
    arrays_of,
    axis_of,
    check_cast,
    deliver,
    home,
    is_scalar,
    output,
    placed,
    promotable,
    stretched,
)
from ka.array.reductions import wanted_dtype
from ka.dtypes import category, loop_types, result_type
from ka.errors import CompileError
from ka.memory import geometry
from ka.memory.arrays import Array
from ka.memory.numpy_protocols import not_followed

_Parameter = inspect.Parameter
_RENAMED_ARGUMENTS = {"a_min": "min", "a_max": "max", "newshape": "shape"}
_C_ORDER = ("C", "K", "A")  # what ka.array makes is in C order


def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    target = output(dst)
    src = src if is_scalar(src) else placed(src, target.backend)
    kind = promotable(src)
    is_weak = type(kind) in (int, float, complex)
    check_cast(result_type(target.dtype, kind) if is_weak else result_type(kind), target.dtype, casting)
    # Converted first, as a common type could round the elements that stay.
    target[...] = src if where is True else xp.where(where, target.backend.asarray(src, target.dtype), target)


def _transpose(a: Any, axes: Any = None) -> Any:
    return (a if isinstance(a, Array) else array_of(a)).transpose(axes)


def _reshape(a: Any, shape: Any, order: str = "C", copy: bool | None = None) -> Any:
    return (a if isinstance(a, Array) else array_of(a)).reshape(shape, order=order, copy=copy)


def _linspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, retstep: bool = False, dtype: Any = None, axis: int = 0
) -> Any:
    points = xp.linspace(start, stop, num, endpoint=endpoint, dtype=dtype)
    gaps = num - bool(endpoint)
    step = (stop - start) / gaps if gaps > 0 else np.nan
    return (xp.moveaxis(points, 0, axis), step) if retstep else xp.moveaxis(points, 0, axis)


def _where(condition: Any, /, *choices: Any) -> Any:
    return xp.where(condition, *choices) if choices else xp.nonzero(condition)


def _take(a: Any, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise") -> Any:
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}.")
    if mode != "raise":
        a, indices = arrays_of(a, indices)
        extent = a.size if axis is None else a.shape[axis_of(axis, a.ndim)]
        indices = indices.astype(INDEX, copy=False) if indices.dtype.kind in "biu" else indices
        indices = indices % extent if mode == "wrap" else xp.clip(indices, 0, extent - 1)
    return xp.take(a, indices, axis, out=out)


def _like(number: int | None) -> Callable[..., Array]:
    def like(a: Any, fill_value: Any = number, *, dtype: Any = None, order: str = "K", shape: Any = None) -> Array:
        a, step = array_of(a), -1 if order == "F" else 1
        extents = a.shape if shape is None else geometry.as_shape(shape)
        result: Array = a.backend.empty(extents[::step], a.dtype if dtype is None else dtype)
        result = result.T if order == "F" else result
        if fill_value is not None:
            result[...] = fill_value
        return result

    return like


def _joined(join: Callable[..., Array]) -> Callable[..., Any]:
    def joined(arrays: Any, /, axis: Any = 0, out: Any = None, dtype: Any = None, casting: Any = "same_kind") -> Any:
        parts = arrays_of(*arrays)
        for part in parts if dtype is not None else ():
            check_cast(part.dtype, np.dtype(dtype), casting)
        return deliver(join([x if dtype is None else x.astype(dtype, copy=False) for x in parts], axis), out, casting)

    return joined


def _meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Array, ...]:
    lines = arrays_of(*xi)
    if not sparse:
        return xp.meshgrid(*lines, indexing=indexing)
    ones = [line.reshape(-1)[:1] for line in lines]
    return tuple([xp.meshgrid(*ones[:n], x, *ones[n + 1 :], indexing=indexing)[n] for n, x in enumerate(lines)])


def _pinv(a: Any, rcond: Any = None, *, rtol: Any = _Parameter.empty) -> Array:
    """NumPy has the standard's cut-off only if `rtol` is named."""
    if rtol is _Parameter.empty:
        return xp.linalg.pinv(a, 1e-15 if rcond is None else rcond)
    return xp.linalg.pinv(a, rcond, rtol=rtol)


def _array_equiv(a1: Any, a2: Any) -> bool:
    try:
        np.broadcast_shapes(np.shape(a1), np.shape(a2))
    except ValueError:
        return False
    return bool(xp.all(xp.equal(a1, a2)))


_SPELLINGS: dict[Any, Callable[..., Any]] = {
    np.amax: xp.max,
    np.amin: xp.min,
    np.around: xp.round,
    np.array_equiv: _array_equiv,  # NumPy's own would take the refusal to read for "no"
    np.concatenate: _joined(xp.concat),
    np.copy: lambda a, order="K": array_of(a).copy(order),
    np.copyto: _copyto,
    np.empty_like: _like(None),
    np.full_like: _like(None),
    np.linalg.multi_dot: lambda arrays: reduce(xp.dot, arrays_of(*arrays)),
    np.linalg.pinv: _pinv,
    np.linspace: _linspace,
    np.meshgrid: _meshgrid,
    np.ones_like: _like(1),
    np.ravel: lambda a, order="C": array_of(a).ravel(order),
    np.reshape: _reshape,
    np.stack: _joined(xp.stack),
    np.take: _take,
    np.transpose: _transpose,
    np.where: _where,
    np.zeros_like: _like(0),
}


@cache
def _counterpart(function: Any) -> Any:
    if function in _SPELLINGS:
        return _SPELLINGS[function]
    name = function.__name__
    for theirs, ours in ((np, xp), (np.linalg, xp.linalg), (np.fft, xp.fft)):
        if getattr(theirs, name, None) is function and name in ours.__all__:
            return getattr(ours, name)
    return None


@cache
def _signature(function: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except ValueError:  # one in C, before NumPy 2.4
        return None


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (type(value) is type(default) and type(value) in (str, int, float) and value == default)


def _arguments(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """What NumPy requires goes by position, and what differs from its default by name."""
    if (signature := _signature(function)) is None:
        return [*args], {**options}
    positional, named = list[Any](), dict[str, Any]()
    for name, value in signature.bind(*args, **options).arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is _Parameter.VAR_POSITIONAL:
            positional += value
        elif parameter.kind is _Parameter.VAR_KEYWORD:
            named |= value
        elif parameter.default is _Parameter.empty or parameter.kind is _Parameter.POSITIONAL_ONLY:
            positional.append(value)
        elif not _is_default(value, parameter.default):
            named[_RENAMED_ARGUMENTS.get(name, name)] = value
    return positional, named


def call_function(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    if (own := _counterpart(function)) is None:
        return NotImplemented
    positional, named = _arguments(function, args, options)
    known, out = getattr(_signature(own), "parameters", ()), None
    for name in [name for name in named if name not in known]:
        value = named.pop(name)
        if name == "out":
            out = value
        elif name != "subok" and not (name == "order" and value in _C_ORDER):
            raise not_followed(f"the argument {name} of {function.__module__}.{function.__name__}")
    return deliver(own(*positional, **named), out)


def _matvec(a: Any, b: Any, out: Any = None) -> Any:
    a, b = arrays_of(a, b)
    return deliver(xp.matmul(a, b[..., None])[..., 0], out)


def _vecmat(a: Any, b: Any, out: Any = None) -> Any:
    a, b = arrays_of(a, b)
    return _matvec(b.mT, xp.conj(a), out)


_BY_SIGNATURE: dict[str, Callable[..., Any]] = {
    "matmul": xp.matmul, "vecdot": xp.vecdot, "matvec": _matvec, "vecmat": _vecmat,
}  # fmt: skip
_REDUCTIONS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: xp.sum, np.multiply: xp.prod, np.minimum: xp.min, np.maximum: xp.max,
    np.logical_and: xp.all, np.logical_or: xp.any, np.fmin: xp.nanmin, np.fmax: xp.nanmax,
}  # fmt: skip
_ASSOCIATIVE = (*_REDUCTIONS, np.logaddexp, np.hypot, np.bitwise_and, np.bitwise_or, np.bitwise_xor)


def _elementwise(ufunc: np.ufunc, *inputs: Any, out: Any = None) -> Any:
    if ufunc is np.divmod and out is None:
        return xp.floor_divide(*inputs), xp.remainder(*inputs)
    if own := elementwise.BY_UFUNC.get(ufunc):
        return own(*inputs, out=out)
    if ufunc.nout != 1:
        return NotImplemented
    try:  # kernels have more of them, SciPy's too
        return mapping.apply(elementwise.rule_of(ufunc), inputs, out)
    except CompileError:
        return NotImplemented


def _call(
    ufunc: np.ufunc, *inputs: Any,
    out: Any = None, where: Any = True, dtype: Any = None, casting: Any = "same_kind", axis: Any = None,
) -> Any:  # fmt: skip
    compute = _BY_SIGNATURE.get(ufunc.__name__) if ufunc.signature else partial(_elementwise, ufunc)
    if compute is None:
        return NotImplemented
    if axis is not None:
        compute = partial(compute, axis=axis)
    if dtype is not None:
        backend, inputs = home(inputs), tuple(mapping.normalized(inputs))
        types = loop_types(ufunc, [*map(mapping.type_of, inputs)], np.dtype(dtype), casting)
        inputs = tuple([backend.asarray(x, own) for x, own in zip(inputs, types)])
    if out is None or (where is True and casting == "same_kind"):
        return compute(*inputs, out=out)
    if (result := compute(*inputs)) is NotImplemented:
        return result
    target = output(out)
    check_cast(result.dtype, target.dtype, casting)
    result = stretched(result.astype(target.dtype, copy=False), target.shape)
    return deliver(result if where is True else xp.where(where, result, target), out)


def _in_loop_type(ufunc: np.ufunc, x: Array, dtype: Any, out: Any) -> Array:
    """In the type that NumPy reduces in, which `initial` does not change."""
    if ufunc in (np.logical_and, np.logical_or):
        return x.astype(BOOL, copy=False)
    given = x.dtype if (dtype := wanted_dtype(dtype, x, out)) is None else np.dtype(dtype)
    return x.astype(loop_types(ufunc, (given, given))[-1], copy=False)


def _reduce(ufunc: np.ufunc, x: Any, axis: Any = 0, dtype: Any = None, initial: Any = None, **options: Any) -> Any:
    if ufunc not in _ASSOCIATIVE:
        return NotImplemented
    x = array_of(x)
    options |= {"axis": axis if x.ndim or axis not in (0, -1) else None}
    if ufunc in (np.add, np.multiply):
        return _REDUCTIONS[ufunc](x, dtype=dtype, initial=initial, **options)
    x = _in_loop_type(ufunc, x, dtype, options.get("out"))
    if ufunc in (np.minimum, np.maximum):
        return _REDUCTIONS[ufunc](x, initial=initial, **options)
    if options.pop("where", True) is not True:
        return NotImplemented
    if ufunc in _REDUCTIONS and initial is None:
        return _REDUCTIONS[ufunc](x, **options)
    if initial is None and (ufunc is np.hypot or (ufunc is np.logaddexp and not x.size)):
        initial = ufunc.identity
    return xp.reduce(ufunc, x, None if initial is None else x.backend.full((), initial, x.dtype), **options)


def _accumulate(ufunc: np.ufunc, x: Any, axis: int = 0, dtype: Any = None, out: Any = None) -> Any:
    if ufunc in (np.add, np.multiply):
        return (xp.cumsum if ufunc is np.add else xp.cumprod)(x, axis, dtype, out)
    if ufunc not in _ASSOCIATIVE:
        return NotImplemented
    return xp.accumulate(ufunc, _in_loop_type(ufunc, array_of(x), dtype, out), axis=axis, dtype=dtype, out=out)


def _outer(ufunc: np.ufunc, a: Any, b: Any, **options: Any) -> Any:
    a, b = arrays_of(a, b)
    return _call(ufunc, a[(..., *[None] * b.ndim)], b, **options)


def _at(ufunc: np.ufunc, a: Any, key: Any, b: Any = None) -> Any:
    if ufunc not in (np.add, np.subtract):
        return NotImplemented
    target = output(a)
    shares = placed(b, target.backend)
    if category(target.dtype) not in "fc" and category(shares.dtype) in "fc":  # NumPy would truncate after each share
        raise TypeError(f"{ufunc.__name__}.at cannot add {shares.dtype} to {target.dtype}. Convert one with astype.")
    shares = shares.astype(target.dtype, copy=False)  # before the sign changes, which could wrap around
    indexing.add_at(target, key, shares if ufunc is np.add else -shares)
    return None


_METHODS: dict[str, Callable[..., Any]] = {
    "__call__": _call, "reduce": _reduce, "accumulate": _accumulate, "outer": _outer, "at": _at,
}  # fmt: skip


def call_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    named = {name: value for name, value in options.items() if name not in ("subok", "order")}
    if method not in _METHODS or named.keys() & {"signature", "axes"} or len(named.get("out", ())) > 1:
        return NotImplemented
    if ufunc.signature and "keepdims" in named:
        return NotImplemented
    if "out" in named:
        (named["out"],) = named["out"]
    return _METHODS[method](ufunc, *inputs, **named)

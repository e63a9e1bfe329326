"""NumPy's own operators and functions, on arrays of which some may be watched."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ka.dtypes import category, finfo, is_bfloat16, result_type
from ka.errors import KernelAssertionError
from ka_debug import arithmetic
from ka_debug.arithmetic import OPERATORS, Fault, convert, is_number
from ka_debug.views import CheckedArray, contents

if TYPE_CHECKING:
    from ka_debug.hooks import Hooks

_VIEWING = frozenset(
    "asarray asanyarray ascontiguousarray transpose matrix_transpose swapaxes moveaxis expand_dims squeeze atleast_1d "
    "atleast_2d flip flipud fliplr broadcast_to split array_split reshape ravel diagonal diag real".split()
)
_NOT_READING = frozenset(
    "shape ndim size result_type iscomplexobj isscalar zeros_like ones_like full_like empty_like".split()
)
# NumPy sums bfloat16 in bfloat16, and some of these widen it, or do not know that it is a float.
_THROUGH_FLOAT32 = frozenset(
    "sum prod mean average var std trace norm vector_norm matrix_norm dot vdot inner tensordot einsum matmul vecdot "
    "matvec vecmat matrix_power multi_dot clip nan_to_num sinc sort argsort linspace degrees radians".split()
)
_ZEROED: dict[Any, Any] = {np.empty: np.zeros, np.empty_like: np.zeros_like}


def with_bfloat16(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of `_THROUGH_FLOAT32` computes bfloat16 in float32 and rounds once, as compiled code does."""
    if (name := getattr(function, "__name__", "")) not in _THROUGH_FLOAT32:
        return function

    def call(*args: Any, **keywords: Any) -> Any:
        given = (*args, *keywords.values())
        operands = [x for x in given if isinstance(x, np.ndarray | np.generic)]
        half = next((x.dtype for x in operands if is_bfloat16(x.dtype)), None)
        if half is None:
            return function(*args, **keywords)
        if name == "einsum" and len(args) == 2 and "dtype" not in keywords:
            if np.may_share_memory(bits := function(args[0], args[1].view(np.uint16)), args[1]):
                return bits.view(half)
        if name == "nan_to_num":
            limits = [("posinf", finfo(half).max), ("neginf", finfo(half).min)]
            keywords = dict(limits[max(len(args) - 3, 0) :]) | keywords
        result = function(*map(_widened, args), **{key: _widened(x) for key, x in keywords.items()})
        has_dtype = keywords.get("dtype") is not None or any(isinstance(x, type | np.dtype) for x in given)
        is_wide = has_dtype or any(result_type(half, x) == np.float32 for x in operands)
        return result if is_wide or result.dtype != np.float32 else result.astype(half)

    return call


def _widened(x: Any) -> Any:
    return x.astype(np.float32) if isinstance(x, np.ndarray | np.generic) and is_bfloat16(x.dtype) else x


def takes(*operands: Any) -> bool:
    """Whether an operator on these is NumPy's."""
    arrays = [type(x) in (CheckedArray, np.ndarray) for x in operands]
    return any(arrays) and all(
        own or is_number(x) or isinstance(x, tuple | list | range) for own, x in zip(arrays, operands)
    )


def binary(name: str, a: Any, b: Any) -> Any:
    a, b = (x if is_number(x) else np.asarray(x) for x in (a, b))
    if name == "MatMult":
        return _product(np.matmul, a, b)
    if any(is_bfloat16(result_type(x)) for x in (a, b)):  # else ml_dtypes might widen
        common = result_type(a, b)
        a, b = (np.asarray(x).astype(common) for x in (a, b))
    if not all(result_type(x).kind in "biu" for x in (a, b)) or name == "Div" or not np.size(a) * np.size(b):
        return OPERATORS[name][0](a, b)
    # Integers fault and wrap as they do one by one.
    like = np.equal(a, b)
    columns = [[x] * like.size if is_number(x) else np.broadcast_to(x, like.shape).flat for x in (a, b)]
    found = np.array([arithmetic.binary(name, *pair) for pair in zip(*columns)]).reshape(like.shape)
    made = np.empty_like(like, found.dtype)
    made[...] = found
    return made


def _product(function: Callable[..., Any], a: Any, b: Any) -> Any:
    if np.ndim(a) == np.ndim(b) == 1 and len(a) != len(b):
        raise Fault(KernelAssertionError, "these sequences differ in length")
    return with_bfloat16(function)(a, b)


def astype(array: Any, dtype: Any, order: Any = "K", *, copy: bool = True) -> Any:
    """Floats that no integer holds are converted as they are one by one."""
    dtype = np.dtype(dtype)
    if dtype == array.dtype and not copy:
        return array
    values = np.asarray(array)
    made = values.astype(dtype, order)
    if category(values.dtype) == "f" and dtype.kind in "iu":
        made[...] = np.array([convert(x, dtype) for x in values.flat], dtype).reshape(values.shape)
    return made if made.ndim else made[()]


def into(out: Any, result: Any) -> Any:
    (out,) = out if type(out) is tuple else (out,)
    out[...] = result
    return out


def update_at(hooks: Hooks, ufunc: np.ufunc, array: Any, key: Any, operand: Any) -> None:
    target = hooks.indexable(array, "an array")
    for index, given in target.paired(key, contents(operand)):
        old, write = target.place(index, ufunc in (np.add, np.subtract))
        write(hooks.callee(ufunc), old, given)


def of_numpy(function: Callable[..., Any]) -> Callable[..., Any]:
    """One of NumPy's functions other than a ufunc, giving a scalar in place of a 0-d array."""
    name = getattr(function, "__name__", "")

    def call(*args: Any, **keywords: Any) -> Any:
        if keywords.get("out") is not None:
            if name == "einsum" and keywords.get("dtype") is None:  # which computes in the type of `out` too
                common = result_type(keywords["out"].dtype, *map(np.asarray, args[1:]))
                args = (args[0], *[np.asarray(x, common) for x in args[1:]])
            return into(keywords.pop("out"), call(*args, **keywords))
        if name == "copyto":
            into(*args)
            return None
        if name == "nan_to_num" and not (args[1] if len(args) > 1 else keywords.get("copy", True)) and np.ndim(args[0]):
            return into(args[0], call(args[0], True, *args[2:], **{k: x for k, x in keywords.items() if k != "copy"}))
        if name == "astype":
            return astype(*args, **keywords)
        if args and type(args[0]) is CheckedArray:
            if name == "fill_diagonal":
                steps = np.arange(min(args[0].shape))
                args[0][steps, steps] = np.resize(args[1], len(steps))
                return None
            if name in _VIEWING:
                return args[0].viewed(lambda array: function(array, *args[1:], **keywords))
            if name in _NOT_READING:
                args = (args[0].numpy(), *args[1:])
        if name == "einsum" and len(args) == 2 and type(args[1]) is CheckedArray:
            return args[1].viewed(lambda array: with_bfloat16(function)(args[0], array, **keywords))
        given = [np.asarray(x) if type(x) is CheckedArray else x for x in args]
        if name == "dot" and len(given) == 2:
            return _product(function, *given)
        result = with_bfloat16(_ZEROED.get(function, function))(*given, **keywords)
        is_scalar = isinstance(result, np.ndarray) and not result.ndim and name not in ("zeros", "empty")
        return result[()] if is_scalar else result

    return call

"""NumPy's own operators and functions, on arrays of which some may be watched."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ka.dtypes import category, result_type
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
_ZEROED: dict[Any, Any] = {np.empty: np.zeros, np.empty_like: np.zeros_like}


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
    return function(a, b)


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
            return into(keywords.pop("out"), call(*args, **keywords))
        if name == "copyto":
            into(*args)
            return None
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
            return args[1].viewed(lambda array: function(args[0], array, **keywords))
        given = [np.asarray(x) if type(x) is CheckedArray else x for x in args]
        if name == "dot" and len(given) == 2:
            return _product(function, *given)
        result = _ZEROED.get(function, function)(*given, **keywords)
        is_scalar = isinstance(result, np.ndarray) and not result.ndim and name not in ("zeros", "empty")
        return result[()] if is_scalar else result

    return call

"""Array operations with the Array API standard's names and NumPy's results, written as ka kernels."""

# ruff: noqa: I001
from typing import TYPE_CHECKING

from numpy import (
    bool, broadcast_shapes, complex64, complex128, e, float16, float32, float64, inf, int8, int16, int32, int64,
    nan, newaxis, pi, uint8, uint16, uint32, uint64,
)  # fmt: skip

from ka.array import fft, linalg, random
from ka.array.arranging import (
    append, array_split, atleast_1d, atleast_2d, atleast_3d, block, column_stack, delete, diag, diagonal, dstack,
    fliplr, flipud, hstack, insert, rot90, split, swapaxes, vstack,
)  # fmt: skip
from ka.array.creation import (
    arange, asarray, astype, copy, empty, empty_like, eye, from_dlpack, full, full_like, linspace, meshgrid, ones,
    ones_like, tril, triu, zeros, zeros_like,
)  # fmt: skip
from ka.array.cumulative import cumprod, cumsum, cumulative_prod, cumulative_sum
from ka.array.dtypes import can_cast, finfo, iinfo, isdtype, result_type
from ka.array.elementwise import (
    abs, acos, acosh, add, angle, asin, asinh, atan, atan2, atanh, bitwise_and, bitwise_invert, bitwise_left_shift,
    bitwise_or, bitwise_right_shift, bitwise_xor, cbrt, ceil, clip, conj, copysign, cos, cosh, divide, equal, exp, exp2,
    expm1, floor, floor_divide, fmax, fmin, fmod, greater, greater_equal, hypot, imag, isclose, isfinite, isinf, isnan,
    less, less_equal, log, log10, log1p, log2, logaddexp, logical_and, logical_not, logical_or, logical_xor, maximum,
    minimum, multiply, nan_to_num, negative, nextafter, not_equal, positive, pow, real, reciprocal, remainder, rint,
    round, select, sign, signbit, sin, sinc, sinh, sqrt, square, stop_gradient, subtract, tan, tanh, trunc, where,
)  # fmt: skip
from ka.array.functional import accumulate, map, mapreduce, reduce
from ka.array.indexing import take, take_along_axis
from ka.array.inspection import __array_namespace_info__
from ka.array.linalg import dot, matmul, tensordot, vecdot
from ka.array.manipulation import (
    broadcast_arrays, broadcast_to, concat, diff, expand_dims, flip, matrix_transpose, moveaxis, permute_dims, ravel,
    repeat, reshape, roll, squeeze, stack, tile, unstack,
)  # fmt: skip
from ka.array.padding import pad
from ka.array.reductions import all, allclose, any, argmax, argmin, count_nonzero, max, mean, min, prod, std, sum, var
from ka.array.sampled import convolve, gradient, interp, polyval, trapezoid
from ka.array.selection import find_first, flatnonzero, nonzero, searchsorted
from ka.array.sets import unique_all, unique_counts, unique_inverse, unique_values
from ka.array.sorting import argsort, sort
from ka.array.summaries import array_equal, average, nanmax, nanmean, nanmin, nansum, ptp
from ka.array.tensor_products import cross, einsum, inner, kron, outer, trace, vdot
from ka import dtypes as _dtypes

__array_api_version__ = "2024.12"

# NumPy's older names
absolute, arccos, arccosh, arcsin = abs, acos, acosh, asin
arcsinh, arctan, arctan2, arctanh = asinh, atan, atan2, atanh
concatenate, conjugate, invert, left_shift = concat, conj, bitwise_invert, bitwise_left_shift
right_shift, mod, power, transpose = bitwise_right_shift, remainder, pow, permute_dims

__all__ = [
    "__array_namespace_info__", "abs", "absolute", "accumulate", "acos", "acosh", "add", "all", "allclose", "angle",
    "any", "append", "arange", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "argmax",
    "argmin", "argsort", "array_equal", "array_split", "asarray", "asin", "asinh", "astype", "atan", "atan2", "atanh",
    "atleast_1d", "atleast_2d", "atleast_3d", "average", "bitwise_and", "bitwise_invert", "bitwise_left_shift",
    "bitwise_or", "bitwise_right_shift", "bitwise_xor", "block", "bool", "broadcast_arrays", "broadcast_shapes",
    "broadcast_to", "can_cast", "cbrt", "ceil", "clip", "column_stack", "complex128", "complex64", "concat",
    "concatenate", "conj", "conjugate", "convolve", "copy", "copysign", "cos", "cosh", "count_nonzero", "cross",
    "cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "delete", "diag", "diagonal", "diff", "divide", "dot",
    "dstack", "e", "einsum", "empty", "empty_like", "equal", "exp", "exp2", "expand_dims", "expm1", "eye", "fft",
    "find_first", "finfo", "flatnonzero", "flip", "fliplr", "flipud", "float16", "float32", "float64", "floor",
    "floor_divide", "fmax", "fmin", "fmod", "from_dlpack", "full", "full_like", "gradient", "greater", "greater_equal",
    "hstack", "hypot", "iinfo", "imag", "inf", "inner", "insert", "int16", "int32", "int64", "int8", "interp", "invert",
    "isclose", "isdtype", "isfinite", "isinf", "isnan", "kron", "left_shift", "less", "less_equal", "linalg",
    "linspace", "log", "log10", "log1p", "log2", "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor",
    "map", "mapreduce", "matmul", "matrix_transpose", "max", "maximum", "mean", "meshgrid", "min", "minimum", "mod",
    "moveaxis", "multiply", "nan", "nan_to_num", "nanmax", "nanmean", "nanmin", "nansum", "negative", "newaxis",
    "nextafter", "nonzero", "not_equal", "ones", "ones_like", "outer", "pad", "permute_dims", "pi", "polyval",
    "positive", "pow", "power", "prod", "ptp", "random", "ravel", "real", "reciprocal", "reduce", "remainder", "repeat",
    "reshape", "result_type", "right_shift", "rint", "roll", "rot90", "round", "searchsorted", "select", "sign",
    "signbit", "sin", "sinc", "sinh", "sort", "split", "sqrt", "square", "squeeze", "stack", "std", "stop_gradient",
    "subtract", "sum", "swapaxes", "take", "take_along_axis", "tan", "tanh", "tensordot", "tile", "trace", "transpose",
    "trapezoid", "tril", "triu", "trunc", "uint16", "uint32", "uint64", "uint8", "unique_all", "unique_counts",
    "unique_inverse", "unique_values", "unstack", "var", "vdot", "vecdot", "vstack", "where", "zeros", "zeros_like",
]  # fmt: skip


def _load(name: str) -> type:
    if name == "bfloat16":  # whose package is imported only when it is asked for
        scalar: type = _dtypes.bfloat16()
        return scalar
    raise AttributeError(f"module 'ka.array' has no attribute {name!r}")


if TYPE_CHECKING:
    from ml_dtypes import bfloat16 as bfloat16
else:  # so that type checkers still catch a misspelt name
    __getattr__ = _load

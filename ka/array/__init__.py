"""Array operations with the Array API standard's names and NumPy's results, written as ka kernels."""

# ruff: noqa: I001
from numpy import (
    bool, broadcast_shapes, complex64, complex128, e, float16, float32, float64, inf, int8, int16, int32, int64,
    isdtype, nan, newaxis, pi, uint8, uint16, uint32, uint64,
)  # fmt: skip

from ka.array import fft, linalg, random
from ka.array.creation import (
    arange, asarray, astype, copy, empty, empty_like, eye, from_dlpack, full, full_like, linspace, meshgrid, ones,
    ones_like, tril, triu, zeros, zeros_like,
)  # fmt: skip
from ka.array.cumulative import cumprod, cumsum, cumulative_prod, cumulative_sum
from ka.array.dtypes import can_cast, finfo, iinfo, result_type
from ka.array.elementwise import (
    abs, acos, acosh, add, asin, asinh, atan, atan2, atanh, bitwise_and, bitwise_invert, bitwise_left_shift, bitwise_or,
    bitwise_right_shift, bitwise_xor, cbrt, ceil, clip, conj, copysign, cos, cosh, divide, equal, exp, exp2, expm1,
    floor, floor_divide, fmax, fmin, fmod, greater, greater_equal, hypot, imag, isclose, isfinite, isinf, isnan, less,
    less_equal, log, log10, log1p, log2, logaddexp, logical_and, logical_not, logical_or, logical_xor, maximum, minimum,
    multiply, negative, nextafter, not_equal, positive, pow, real, reciprocal, remainder, rint, round, sign, signbit,
    sin, sinh, sqrt, square, stop_gradient, subtract, tan, tanh, trunc, where,
)  # fmt: skip
from ka.array.functional import accumulate, map, mapreduce, reduce
from ka.array.indexing import take, take_along_axis
from ka.array.linalg import dot, matmul, tensordot, vecdot
from ka.array.manipulation import (
    broadcast_arrays, broadcast_to, concat, diff, expand_dims, flip, matrix_transpose, moveaxis, permute_dims, ravel,
    repeat, reshape, roll, squeeze, stack, tile, unstack,
)  # fmt: skip
from ka.array.reductions import all, allclose, any, argmax, argmin, count_nonzero, max, mean, min, prod, std, sum, var
from ka.array.selection import find_first, flatnonzero, nonzero, searchsorted
from ka.array.sets import unique_all, unique_counts, unique_inverse, unique_values
from ka.array.sorting import argsort, sort

__array_api_version__ = "2024.12"

# NumPy's older names
absolute, arccos, arccosh, arcsin = abs, acos, acosh, asin
arcsinh, arctan, arctan2, arctanh = asinh, atan, atan2, atanh
concatenate, conjugate, invert, left_shift = concat, conj, bitwise_invert, bitwise_left_shift
right_shift, mod, power, transpose = bitwise_right_shift, remainder, pow, permute_dims

__all__ = [
    "abs", "absolute", "accumulate", "acos", "acosh", "add", "all", "allclose", "any", "arange", "arccos", "arccosh",
    "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "argmax", "argmin", "argsort", "asarray", "asin", "asinh",
    "astype", "atan", "atan2", "atanh", "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_or",
    "bitwise_right_shift", "bitwise_xor", "bool", "broadcast_arrays", "broadcast_shapes", "broadcast_to", "can_cast",
    "cbrt", "ceil", "clip", "complex128", "complex64", "concat", "concatenate", "conj", "conjugate", "copy", "copysign",
    "cos", "cosh", "count_nonzero", "cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "diff", "divide", "dot",
    "e", "empty", "empty_like", "equal", "exp", "exp2", "expand_dims", "expm1", "eye", "fft", "find_first", "finfo",
    "flatnonzero", "flip", "float16", "float32", "float64", "floor", "floor_divide", "fmax", "fmin", "fmod",
    "from_dlpack", "full", "full_like", "greater", "greater_equal", "hypot", "iinfo", "imag", "inf", "int16", "int32",
    "int64", "int8", "invert", "isclose", "isdtype", "isfinite", "isinf", "isnan", "left_shift", "less", "less_equal",
    "linalg",
    "linspace", "log", "log10", "log1p", "log2", "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor",
    "map", "mapreduce", "matmul", "matrix_transpose", "max", "maximum", "mean", "meshgrid", "min", "minimum", "mod",
    "moveaxis", "multiply", "nan", "negative", "newaxis", "nextafter", "nonzero", "not_equal", "ones", "ones_like",
    "permute_dims", "pi", "positive", "pow", "power", "prod", "random", "ravel", "real", "reciprocal", "reduce",
    "remainder", "repeat", "reshape", "result_type", "right_shift", "rint", "roll", "round", "searchsorted", "sign",
    "signbit", "sin", "sinh", "sort", "sqrt", "square", "squeeze", "stack", "std", "stop_gradient", "subtract", "sum",
    "take", "take_along_axis", "tan", "tanh", "tensordot", "tile", "transpose", "tril", "triu", "trunc", "uint16",
    "uint32", "uint64", "uint8", "unique_all", "unique_counts", "unique_inverse", "unique_values", "unstack", "var",
    "vecdot", "where", "zeros", "zeros_like",
]  # fmt: skip

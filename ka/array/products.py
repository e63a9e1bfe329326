"""Multiplies stacks of matrices, which have three axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from ka.array import mapping, reductions
from ka.array.fold_kernels import start_from_zero
from ka.array.folding import Fold, accumulator, fold
from ka.array.operands import kernel_of, pieces, stretched
from ka.device.recording import is_compiling, thread
from ka.dtypes import category, result_type
from ka.language import barrier, global_id, group_id, local_array, local_id, unroll
from ka.launch.dispatch import Kernel
from ka.launch.routines import Routine, call, has_library
from ka.memory.arrays import Array
from ka.memory.views import view_of

_ROWS = 6  # of the product for each item, which share its loads from the second matrix
_BUSY_ITEMS = 1024  # for each of a GPU's compute units
_SLICED_ROWS, _SLICES, _WARP = 4, 16, 32
_MAX_PACKED = 1 << 16  # elements of a matrix that is transposed to multiply a vector
_LEAST_TERMS = {True: 64**3, False: 96**3}  # for a library, by whether the device is a host
_LEAST_MATRIX_TERMS = 16**3  # of each matrix in a stack
_LEAST_SIDE, _MAX_VECTOR = 8, 1 << 15
_RUN = 256  # terms that are summed in their own type, if a long sum is split


def _totals(to: Any, a: Any, b: Any, block: Any, height: int, first: Any, step: int, is_guarded: bool) -> Any:
    """Of every `step`th term, for `height` rows of this item's column."""
    batch, _, column = global_id()
    rows = [min(block * height + k, a.shape[1] - 1) for k in range(height)]

    def summed(times: Any) -> Any:
        totals = [to(0) for _ in rows]
        for k in range(first, a.shape[2], step):
            factor = to(b[batch, k, column])
            totals = [total + times(to(a[batch, row, k]), factor) for total, row in zip(totals, rows)]
        return totals

    totals = summed(lambda x, y: x * y)
    if is_guarded and np.isnan(sum(totals)):
        totals = summed(_guarded_product)
    return totals


@cache
def _multiplier(height: int, is_guarded: bool) -> Kernel:
    def _multiply_matrices(to: Any, a: Any, b: Any, product: Any) -> None:
        batch, block, column = global_id()
        totals = _totals(to, a, b, block, height, 0, 1, is_guarded)
        for k in unroll(range(height)):
            if k == 0 or block * height + k < a.shape[1]:
                product[batch, block * height + k, column] = totals[k]

    return kernel_of(_multiply_matrices)


@cache
def _sliced_multiplier(is_guarded: bool) -> Kernel:
    """A group's warps share out the terms, as a GPU with few items would wait for memory at each one."""

    def _multiply_matrices(to: Any, a: Any, b: Any, product: Any) -> None:
        (batch, _, column), (_, part, lane), block = global_id(), local_id(), group_id(1)
        totals = _totals(to, a, b, block, _SLICED_ROWS, part, _SLICES, is_guarded)
        parts = local_array((_SLICED_ROWS, _SLICES, _WARP), to, fill=None)
        for k in unroll(range(_SLICED_ROWS)):
            parts[k, part, lane] = totals[k]
        barrier()
        row = block * _SLICED_ROWS + part
        if part < _SLICED_ROWS and row < a.shape[1]:
            product[batch, row, column] = sum([parts[part, k, lane] for k in range(_SLICES)], to(0))

    return kernel_of(_multiply_matrices)


def _guarded_product(a: Any, b: Any) -> Any:
    return type(a)(0) if (a == 0) | (b == 0) else a * b


_GUARDED_PRODUCT = mapping.Formula(_guarded_product)


def dots(f: Any, a: Array, b: Array) -> Array:
    """Along the last axis."""
    shape, dtype = np.broadcast_shapes(a.shape, b.shape), result_type(a.dtype, b.dtype)
    if not shape[-1]:
        return a.backend.zeros(shape[:-1], dtype)
    how = Fold(accumulator(dtype, a.backend, True), dtype, finish=start_from_zero, tag=f, is_sum=True)
    return fold(how, f, np.add, (stretched(a, shape), stretched(b, shape)), -1, False)


def multiply(a: Array, b: Array, is_guarded: bool = False) -> Array:
    """If it `is_guarded`, a term is zero wherever a factor is, as in all of the chain rule."""
    if _suits_library(a, b):
        return _by_library(a, b, is_guarded)
    work = partial(_compute, a, b, is_guarded)
    product: Array = recorder.product(a, b, work) if (recorder := thread.recorder) else work()
    return product


def _suits_library(a: Array, b: Array) -> bool:
    """Small products are quicker in a kernel, which also keeps the long sums of thin ones more exact."""
    (batch, rows, length), columns = a.shape, b.shape[2]
    is_wide = _RUN <= length <= _MAX_VECTOR and rows * columns >= _RUN
    return (
        rows * length * columns >= _LEAST_MATRIX_TERMS
        and batch * rows * length * columns >= _LEAST_TERMS[a.backend.device.is_host]
        and (min(rows, length, columns) >= _LEAST_SIDE or (1 in (rows, columns) and is_wide))
        and result_type(a.dtype, b.dtype).char in "fdFD"
        and has_library(a.backend, "gemm")
    )


def _for_blas(x: Array, dtype: np.dtype[Any]) -> Array:
    (_, rows, columns), (between, down, across), size = x.shape, x.strides, x.itemsize
    down, across = columns * size if rows == 1 else down, size if columns == 1 else across  # neither is stepped along
    is_regular = (across == size and down >= columns * size) or (down == size and across >= rows * size)
    if (
        x.dtype == dtype
        and is_regular
        and between >= 0
        and not any(stride % size for stride in (between, down, across))
    ):
        return view_of(x, 0, x.shape, (between, down, across))
    return stretched((x if between else x[:1]).astype(dtype), x.shape)


def _by_library(a: Array, b: Array, is_guarded: bool) -> Array:
    dtype = result_type(a.dtype, b.dtype)
    a, b = _for_blas(a, dtype), _for_blas(b, dtype)
    (product,) = call(_LibraryProduct(), [a, b], ((*a.shape[:2], b.shape[2]), dtype))
    if is_guarded:
        kernel_of(_guard_products)(product, a, b, ndrange=product.shape)
    return product


def _guard_products(product: Any, a: Any, b: Any) -> None:
    batch, row, column = global_id()
    if np.isnan(product[batch, row, column]):
        total = product.dtype.type(0)
        for k in range(a.shape[2]):
            total += _guarded_product(a[batch, row, k], b[batch, k, column])
        product[batch, row, column] = total


@dataclass(frozen=True)
class _LibraryProduct(Routine):
    name = "gemm"

    def needs(self, varied: Sequence[int]) -> list[int]:
        return [1 - n for n in varied]

    def tangents(self, operands: Sequence[Any], tangents: Sequence[Any]) -> list[Array]:
        pairs = (tangents[0], operands[1]), (operands[0], tangents[1])
        first, *rest = [multiply(a, b, True) for a, b in pairs if a is not None and b is not None]
        return [sum(rest, first)]

    def adjoints(self, operands: Sequence[Any], adjoints: Sequence[Array], varied: Sequence[int]) -> list[Array]:
        others = {n: _flipped(operands[1 - n]) for n in varied}
        return [share_of_factor(*((other, *adjoints) if n else (*adjoints, other))) for n, other in others.items()]


def _compute(a: Array, b: Array, is_guarded: bool) -> Array:
    (batch, rows, length), columns = a.shape, b.shape[2]
    if is_guarded and length == 1:  # as an element-wise operation, it fuses with the add that follows
        product: Array = mapping.apply(_GUARDED_PRODUCT, (a, b))
        return product
    if batch == 1 and columns == 1 < rows:
        return _compute(_flipped(b), _flipped(a), is_guarded).reshape(1, rows, 1)
    is_in_rows = b.strides[2] == b.itemsize
    is_ready = is_in_rows or (is_compiling() and b.size <= _MAX_PACKED)  # a jitted loop packs it once
    if batch == rows == 1 and not (a.backend.device.is_host and is_ready and columns >= 8 and length <= 2 * _RUN):
        return dots(_guarded_product if is_guarded else np.multiply, a, _flipped(b)).reshape(1, 1, columns)
    # Neighbouring items read neighbours in its rows.
    return _launch(a, b.copy() if columns >= 8 and not is_in_rows else b, is_guarded)


def _flipped(x: Array) -> Array:
    return x.transpose(0, 2, 1)


def _launch(a: Array, b: Array, is_guarded: bool) -> Array:
    backend, (batch, rows, _), columns = a.backend, a.shape, b.shape[2]
    product = backend.empty((batch, rows, columns), result_type(a.dtype, b.dtype))
    to, limits = accumulator(product.dtype, backend, False).type, backend.limits
    is_idle = backend.device.is_gpu and product.size < _ROWS * _BUSY_ITEMS * limits.compute_units
    is_long = a.shape[2] >= 2 * _SLICES and 2 * columns >= _WARP and category(product.dtype) in "fc"
    if is_idle and is_long and _SLICES * _WARP <= limits.workgroup_items:
        ndrange = batch, pieces(rows, _SLICED_ROWS) * _SLICES, columns
        _sliced_multiplier(is_guarded)(to, a, b, product, ndrange=ndrange, workgroup=(1, _SLICES, _WARP))
    else:
        height = 1 if is_idle or rows == 1 else _ROWS
        _multiplier(height, is_guarded)(to, a, b, product, ndrange=(batch, pieces(rows, height), columns))
    return product


def share_of_factor(a: Array, b: Array) -> Array:
    """The product of an adjoint and the other factor. A long sum for few results is split, to be exact and parallel."""
    (batch, rows, length), columns = a.shape, b.shape[2]
    is_short = length <= 2 * _RUN or (length <= 16 * _RUN and _suits_library(a, b))
    if batch > 1 or 1 in (rows, columns) or is_short or rows * columns > _RUN * (rows + columns):
        return multiply(a, b, True)
    whole = length - length % _RUN
    runs = a[0, :, :whole].reshape(rows, -1, _RUN).transpose(1, 0, 2), b[0, :whole].reshape(-1, _RUN, columns)
    total: Array = reductions.sum(multiply(*runs, True), axis=0, keepdims=True)
    return total if whole == length else total + multiply(a[:, :, whole:], b[:, whole:], True)

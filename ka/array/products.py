"""Multiplies stacks of matrices, which have three axes."""

from __future__ import annotations

import math
from functools import cache, partial
from typing import Any

import numpy as np

from ka.array import mapping, reductions
from ka.array.fold_kernels import start_from_zero
from ka.array.folding import Fold, accumulator, fold
from ka.array.operands import kernel_of, pieces, stretched
from ka.device.recording import is_compiling, thread
from ka.language import global_id, unroll
from ka.launch.dispatch import Kernel
from ka.memory.arrays import Array

_ROWS = 6  # of the product for each item, which share its loads from the second matrix
_LOADS_IN_FLIGHT = 8  # for each matrix, where a GPU has too few items to hide its waits for memory
_BUSY_ITEMS = 256  # for each of a GPU's compute units
_TILE = (1, 8, 32)  # a GPU's workgroup, whose warps share what they load
_MAX_PACKED = 1 << 16  # elements of a matrix that is transposed to multiply a vector
_RUN = 256  # terms that are summed in their own type, if a long sum is split


@cache
def _multiplier(height: int, unrolled: int, is_guarded: bool) -> Kernel:
    def _multiply_matrices(to: Any, a: Any, b: Any, product: Any) -> None:
        batch, block, column = global_id()
        rows = [min(block * height + k, a.shape[1] - 1) for k in range(height)]
        totals, rest = [to(0) for _ in rows], 0

        def extended(totals: Any, k: Any) -> Any:
            factor = to(b[batch, k, column])
            return [total + to(a[batch, row, k]) * factor for total, row in zip(totals, rows)]

        if unrolled > 1:
            rest = a.shape[2] // unrolled * unrolled
            for trip in range(a.shape[2] // unrolled):
                for k in unroll(range(unrolled)):
                    totals = extended(totals, trip * unrolled + k)
        for k in range(rest, a.shape[2]):
            totals = extended(totals, k)
        if is_guarded and np.isnan(sum(totals)):
            totals = [to(0) for _ in rows]
            for k in range(a.shape[2]):
                factor = to(b[batch, k, column])
                terms = [_guarded_product(to(a[batch, row, k]), factor) for row in rows]
                totals = [total + term for total, term in zip(totals, terms)]
        for k in unroll(range(height)):
            if k == 0 or block * height + k < a.shape[1]:
                product[batch, block * height + k, column] = totals[k]

    return kernel_of(_multiply_matrices)


def _guarded_product(a: Any, b: Any) -> Any:
    return type(a)(0) if (a == 0) | (b == 0) else a * b


_GUARDED_PRODUCT = mapping.Formula(_guarded_product)


def dots(f: Any, a: Array, b: Array) -> Array:
    """Along the last axis."""
    shape, dtype = np.broadcast_shapes(a.shape, b.shape), np.result_type(a.dtype, b.dtype)
    if not shape[-1]:
        return a.backend.zeros(shape[:-1], dtype)
    how = Fold(accumulator(dtype, a.backend, True), dtype, finish=start_from_zero, tag=f, is_sum=True)
    return fold(how, f, np.add, (stretched(a, shape), stretched(b, shape)), -1, False)


def multiply(a: Array, b: Array, is_guarded: bool = False) -> Array:
    """If it `is_guarded`, a term is zero wherever a factor is, as in all of the chain rule."""
    work = partial(_compute, a, b, is_guarded)
    product: Array = recorder.product(a, b, work) if (recorder := thread.recorder) else work()
    return product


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
    product = backend.empty((batch, rows, columns), np.result_type(a.dtype, b.dtype))
    is_gpu, limits = backend.device.is_gpu, backend.limits
    is_idle = is_gpu and product.size < _ROWS * _BUSY_ITEMS * limits.compute_units
    height = 1 if is_idle or rows == 1 else _ROWS
    ndrange = batch, pieces(rows, height), columns
    is_tiled = is_gpu and math.prod(_TILE) <= limits.workgroup_items and all(n >= t for n, t in zip(ndrange, _TILE))
    launch = _multiplier(height, _LOADS_IN_FLIGHT if is_idle else 1, is_guarded)
    to = accumulator(product.dtype, backend, False).type
    launch(to, a, b, product, ndrange=ndrange, workgroup=_TILE if is_tiled else None)
    return product


def share_of_factor(a: Array, b: Array) -> Array:
    """The product of an adjoint and the other factor. A long sum for few results is split, to be exact and parallel."""
    (batch, rows, length), columns = a.shape, b.shape[2]
    if batch > 1 or 1 in (rows, columns) or length <= 2 * _RUN or rows * columns > _RUN * (rows + columns):
        return multiply(a, b, True)
    whole = length - length % _RUN
    runs = a[0, :, :whole].reshape(rows, -1, _RUN).transpose(1, 0, 2), b[0, :whole].reshape(-1, _RUN, columns)
    total: Array = reductions.sum(multiply(*runs, True), axis=0, keepdims=True)
    return total if whole == length else total + multiply(a[:, :, whole:], b[:, whole:], True)

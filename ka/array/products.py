"""The kernel that multiplies stacks of matrices, which have three axes."""

from __future__ import annotations

import math
from functools import cache, partial
from typing import Any

import numpy as np

from ka.array import reductions
from ka.array.folding import accumulator
from ka.array.operands import kernel_of, pieces
from ka.device.recording import thread
from ka.language import global_id, unroll
from ka.launch.dispatch import Kernel
from ka.memory.arrays import Array

_ROWS = 6  # of the product for each item, which share its loads from the second matrix
_LOADS_IN_FLIGHT = 8  # for each matrix, where a GPU has too few items to hide its waits for memory
_BUSY_ITEMS = 256  # for each of a GPU's compute units
_TILE = (1, 8, 32)  # a GPU's workgroup, whose warps share what they load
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


def in_rows(b: Array) -> Array:
    """As the second factor should lie, since neighbouring items read neighbours in its rows."""
    return b.copy() if b.shape[-1] >= 8 and b.strides[-1] != b.itemsize else b


def multiply(a: Array, b: Array, is_guarded: bool = False) -> Array:
    """If it `is_guarded`, a term is zero wherever a factor is, as in all of the chain rule."""
    work = partial(_launch, a, b, is_guarded)
    return recorder.product(a, b, work) if (recorder := thread.recorder) else work()  # type: ignore[no-any-return]


def _launch(a: Array, b: Array, is_guarded: bool) -> Array:
    backend, (batch, rows, _), columns = a.backend, a.shape, b.shape[2]
    product = backend.empty((batch, rows, columns), np.result_type(a.dtype, b.dtype))
    is_gpu, limits = backend.device.is_gpu, backend.limits
    is_idle = is_gpu and product.size < _ROWS * _BUSY_ITEMS * limits.compute_units
    height = 1 if is_idle else _ROWS
    ndrange = batch, pieces(rows, height), columns
    is_tiled = is_gpu and math.prod(_TILE) <= limits.workgroup_items and all(n >= t for n, t in zip(ndrange, _TILE))
    launch = _multiplier(height, _LOADS_IN_FLIGHT if is_idle else 1, is_guarded)
    to = accumulator(product.dtype, backend, False).type
    launch(to, a, b, product, ndrange=ndrange, workgroup=_TILE if is_tiled else None)
    return product


def share_of_factor(a: Array, b: Array) -> Array:
    """The product of an adjoint and the other factor. A long sum for few results is split, to be exact and parallel."""
    (batch, rows, length), columns, b = a.shape, b.shape[2], in_rows(b)
    if batch > 1 or length <= 2 * _RUN or rows * columns > _RUN * (rows + columns):
        return multiply(a, b, True)
    whole = length - length % _RUN
    runs = a[0, :, :whole].reshape(rows, -1, _RUN).transpose(1, 0, 2), b[0, :whole].reshape(-1, _RUN, columns)
    total: Array = reductions.sum(multiply(*runs, True), axis=0, keepdims=True)
    return total if whole == length else total + multiply(a[:, :, whole:], b[:, whole:], True)

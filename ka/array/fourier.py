"""Fourier transforms of arrays that have the right type and length, and are not empty.

Each is divided by the square root of its length to some `power`. A host's library takes any layout and scales as it
goes, a GPU's takes axes that lie together, and other devices use `stockham`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ka.array import mapping
from ka.array.operands import kernel_of, moved_last
from ka.array.stockham import transform_rows
from ka.dtypes import result_type
from ka.language import global_id
from ka.launch.routines import Routine, call, has_library
from ka.memory.arrays import Array
from ka.memory.geometry import Ints

_MAX_AXES = 3  # of one of cuFFT's plans


@dataclass(frozen=True)
class _ComplexTransform(Routine):
    name = "c2c"
    axes: Ints
    is_forward: bool
    power: int

    def tangents(self, operands: Sequence[Any], tangents: Sequence[Any]) -> list[Array]:
        return [transform(tangents[0], self.axes, self.is_forward, self.power)]

    def adjoints(self, operands: Sequence[Any], adjoints: Sequence[Array], varied: Sequence[int]) -> list[Array]:
        return [transform(adjoints[0], self.axes, self.is_forward, self.power)]


@dataclass(frozen=True)
class _FromReal(Routine):
    name = "r2c"
    axes: Ints
    power: int

    def tangents(self, operands: Sequence[Any], tangents: Sequence[Any]) -> list[Array]:
        return [from_real(tangents[0], self.axes, self.power)]

    def adjoints(self, operands: Sequence[Any], adjoints: Sequence[Array], varied: Sequence[int]) -> list[Array]:
        length = operands[0].shape[self.axes[-1]]
        return [to_real(weighted(adjoints[0], self.axes[-1], 1, (length + 1) // 2, 0.5), self.axes, length, self.power)]


@dataclass(frozen=True)
class _ToReal(Routine):
    name = "c2r"
    axes: Ints
    power: int

    def tangents(self, operands: Sequence[Any], tangents: Sequence[Any]) -> list[Array]:
        return [to_real(tangents[0], self.axes, operands[1].shape[self.axes[-1]], self.power)]

    def adjoints(self, operands: Sequence[Any], adjoints: Sequence[Array], varied: Sequence[int]) -> list[Array]:
        length = operands[1].shape[self.axes[-1]]
        return [weighted(from_real(adjoints[0], self.axes, self.power), self.axes[-1], 1, (length + 1) // 2, 2.0)]


def real_type(x: Array) -> Any:
    return np.finfo(x.dtype).dtype.type


def around(x: Array, axis: int) -> Array:
    """With one axis for those before this one, and one for those after."""
    return x.reshape(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))


def _weigh(target: Any, source: Any, start: Any, stop: Any, factor: Any) -> None:
    at = global_id()
    target[at] = source[at].conjugate() * (factor if (start <= at[1]) & (at[1] < stop) else type(factor)(1))


def weighted(x: Array, axis: int, start: int, stop: int, factor: float) -> Array:
    """The conjugate, in which a stretch of one axis is multiplied by `factor`."""
    result = x.backend.empty(x.shape, x.dtype)
    target, source = [each[:, :, 0] if axis == x.ndim - 1 else each for each in (around(result, axis), around(x, axis))]
    kernel_of(_weigh)(target, source, start, stop, real_type(x)(factor), ndrange=target.shape)
    return result


def _with_length(shape: Ints, axis: int, length: int) -> Ints:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _moved_back(x: Array, axis: int) -> Array:
    return x.transpose(*range(axis), x.ndim - 1, *range(axis, x.ndim - 1))


def _scaled(x: Array, shape: Ints, axes: Ints, power: int) -> Array:
    factor = math.prod(shape[axis] for axis in axes) ** (-power / 2)
    return x * factor if power else mapping.contiguous(x)


def _takes_any_layout(x: Array) -> bool:
    return x.backend.device.is_host


def _are_last(axes: Ints, ndim: int) -> bool:
    return len(axes) <= _MAX_AXES and axes == tuple(range(ndim - len(axes), ndim))


def transform(x: Array, axes: Ints, is_forward: bool, power: int) -> Array:
    if _takes_any_layout(x):
        return call(_ComplexTransform(axes, is_forward, power), [x], (x.shape, x.dtype))[0]
    result = _unscaled(x, tuple(sorted(axes)), is_forward)
    return _scaled(result if power or any(x.shape[axis] > 1 for axis in axes) else x.copy(), x.shape, axes, power)


def _unscaled(x: Array, axes: Ints, is_forward: bool) -> Array:
    """On a device that is no host. The axes are in order, and the result may be a view."""
    if not (axes := tuple([axis for axis in axes if x.shape[axis] > 1])):
        return x
    uses_library = has_library(x.backend, "c2c")
    if uses_library and (_are_last(axes, x.ndim) or _are_last(axes, len(axes))):
        return call(_ComplexTransform(axes, is_forward, 0), [mapping.contiguous(x)], (x.shape, x.dtype))[0]
    moved = moved_last(_unscaled(x, axes[1:], is_forward), axes[0])
    rows = moved.reshape(-1, moved.shape[-1])
    rows = _unscaled(rows, (1,), is_forward) if uses_library else transform_rows(rows, is_forward)
    return _moved_back(rows.reshape(moved.shape), axes[0])


def from_real(x: Array, axes: Ints, power: int) -> Array:
    """The forward transform of real numbers, with only the first half of the last of `axes`."""
    last, others, dtype = axes[-1], tuple(sorted(axes[:-1])), result_type(x.dtype, np.complex64)
    shape = _with_length(x.shape, last, x.shape[last] // 2 + 1)
    if _takes_any_layout(x):
        return call(_FromReal(axes, power), [x], (shape, dtype))[0]
    if x.shape[last] == 1 or not has_library(x.backend, "r2c"):
        half = _moved_back(moved_last(_unscaled(x.astype(dtype), (last,), True), last)[..., : shape[last]], last)
    elif _are_last((*others, last), x.ndim) and all(x.shape[axis] > 1 for axis in others):
        half, others = call(_FromReal((*others, last), 0), [mapping.contiguous(x)], (shape, dtype))[0], ()
    else:
        half = _moved_back(from_real(moved_last(x, last), (x.ndim - 1,), 0), last)
    return _scaled(_unscaled(half, others, True), x.shape, axes, power)


def _mirror(target: Any, source: Any, length: Any, factor: Any) -> None:
    """The spectrum of real numbers, from its first half. It has no imaginary part where it is its own mirror image."""
    row, k = global_id()
    term = source[row, min(k, length - k)]
    imaginary = term.imag if 2 * k < length else -term.imag
    imaginary = type(factor)(0) if (k == 0) | (2 * k == length) else imaginary
    target[row, k] = factor * term.real + 1j * (factor * imaginary)


def _symmetrise(target: Any, source: Any, length: Any, factor: Any) -> None:
    """Where the last axis is its own mirror image, only the Hermitian part counts. A library may assume no other."""
    row, j, k = global_id()
    term = source[row, j, k]
    if (k == 0) | (2 * k == length):
        term = (term + source[row, -j % source.shape[1], k].conjugate()) * type(factor)(0.5)
    target[row, j, k] = factor * term.real + 1j * (factor * term.imag)


def to_real(x: Array, axes: Ints, length: int, power: int) -> Array:
    """The backward transform of such a half, to `length` numbers."""
    last, backend, real = axes[-1], x.backend, real_type(x)
    shape = _with_length(x.shape, last, length)
    if _takes_any_layout(x):
        return call(_ToReal(axes, power), [x], (shape, np.dtype(real)))[0]
    uses_library = length > 1 and has_library(backend, "c2r")
    factor = real(math.prod(shape[axis] for axis in axes) ** (-power / 2))
    if uses_library and len(axes) == 2 and _are_last(axes, x.ndim) and x.shape[-2] > 1:  # with no transposed copies
        planes = x.reshape(-1, *x.shape[-2:])
        spectrum = backend.empty(planes.shape, x.dtype)
        kernel_of(_symmetrise)(spectrum, planes, length, factor, ndrange=planes.shape)
        return call(_ToReal((1, 2), 0), [spectrum], ((*planes.shape[:2], length), np.dtype(real)))[0].reshape(shape)
    moved = moved_last(_unscaled(x, tuple(sorted(axes[:-1])), False), last)
    half = moved.reshape(-1, x.shape[last])
    spectrum = backend.empty(half.shape if uses_library else (half.shape[0], length), x.dtype)
    kernel_of(_mirror)(spectrum, half, length, factor, ndrange=spectrum.shape)
    if uses_library:
        (rows,) = call(_ToReal((1,), 0), [spectrum], ((half.shape[0], length), np.dtype(real)))
    else:
        rows = transform_rows(spectrum, False).real
    return mapping.contiguous(_moved_back(rows.reshape(*moved.shape[:-1], length), last))

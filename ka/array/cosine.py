"""Cosine and sine transforms of types 2 and 3.

Many short ones are a matrix product. Others are SciPy's on a host, and else Makhoul's reordering and an FFT.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ka.array.fourier import around, from_real, real_type, to_real, weighted
from ka.array.operands import kernel_of
from ka.array.stockham import phase
from ka.dtypes import result_type
from ka.language import global_id
from ka.launch.routines import Routine, call, has_library
from ka.memory.arrays import Array

# For a product to be faster: the longest transform, the least array, and the fewest transforms that lie side by side.
_MAX_MATRIX, _MIN_SIZE, _MIN_ROW = 64, 1 << 16, 64


@dataclass(frozen=True)
class CosineTransform(Routine):
    name = "dct"
    type: int
    axis: int
    power: int

    def __call__(self, x: Array) -> Array:
        """Of real numbers."""
        length, real, together = x.shape[self.axis], real_type(x), math.prod(x.shape[self.axis + 1 :])
        is_product = length <= _MAX_MATRIX and x.size >= _MIN_SIZE and not 1 < together < _MIN_ROW
        if has_library(x.backend, self.name) and not is_product:
            return call(self, [x], (x.shape, x.dtype))[0]
        # A sine transform is a cosine transform with alternate signs, and its modes the other way round.
        is_sine, factor = self.name == "dst", (2 * length) ** (-self.power / 2)
        sign, step, edge = real(-1 if is_sine else 1), real(math.pi / (2 * length)), 2**0.5 if self.power == 1 else 1
        if is_product:
            matrix, first = x.backend.empty((length, length), x.dtype), 2 / edge if self.type == 2 else edge
            modes = (matrix.T if (self.type == 2) == (together == 1) else matrix)[:: -1 if is_sine else 1]
            kernel_of(_cosines)(modes, sign, step, real(first * factor), real(2 * factor), ndrange=modes.shape)
            product: Array = x.reshape(-1, length) @ matrix if together == 1 else matrix @ around(x, self.axis)
            return product.reshape(x.shape)
        result = x.backend.empty(x.shape, x.dtype)
        source, target = [around(each, self.axis).transpose(0, 2, 1) for each in (x, result)]
        if self.type == 2:
            folded, modes = x.backend.empty(source.shape, x.dtype), target[..., ::-1] if is_sine else target
            kernel_of(_fold)(folded, source, sign, ndrange=folded.shape)
            numbers = step, real(2 * factor / edge), real(2 * factor)
            kernel_of(_to_cosines)(modes, from_real(folded, (2,), 0), *numbers, ndrange=modes.shape)
        else:
            half = x.backend.empty((*source.shape[:2], length // 2 + 1), result_type(x.dtype, np.complex64))
            modes, numbers = source[..., ::-1] if is_sine else source, (step, real(factor * edge), real(factor))
            kernel_of(_from_cosines)(half, modes, *numbers, ndrange=half.shape)
            kernel_of(_unfold)(target, to_real(half, (2,), length, 0), sign, ndrange=target.shape)
        return result

    def tangents(self, operands: Sequence[Any], tangents: Sequence[Any]) -> list[Array]:
        return [self(tangents[0])]

    def adjoints(self, operands: Sequence[Any], adjoints: Sequence[Array], varied: Sequence[int]) -> list[Array]:
        (adjoint,), other = adjoints, replace(self, type=5 - self.type)
        edge = adjoint.shape[self.axis] - 1 if self.name == "dst" else 0  # the mode that type 3 counts once, not twice
        if self.power == 1:
            return [other(adjoint)]
        if self.type == 2:
            return [other(weighted(adjoint, self.axis, edge, edge + 1, 2.0))]
        return [weighted(other(adjoint), self.axis, edge, edge + 1, 0.5)]


class SineTransform(CosineTransform):
    name = "dst"


def _cosines(modes: Any, sign: Any, step: Any, first: Any, others: Any) -> None:
    k, n = global_id()
    cosine = (others if k else first) * np.cos(step * type(step)(k * (2 * n + 1) % (4 * len(modes))))
    modes[k, n] = sign * cosine if n & 1 else cosine


def _fold(target: Any, source: Any, sign: Any) -> None:
    """The even elements, then the odd ones backwards."""
    i, j, k = global_id()
    is_even = 2 * k < source.shape[2]
    element = source[i, j, 2 * k if is_even else 2 * (source.shape[2] - k) - 1]
    target[i, j, k] = element if is_even else sign * element


def _unfold(target: Any, source: Any, sign: Any) -> None:
    i, j, k = global_id()
    element = source[i, j, source.shape[2] - 1 - k // 2 if k & 1 else k // 2]
    target[i, j, k] = sign * element if k & 1 else element


def _to_cosines(target: Any, half: Any, step: Any, first: Any, others: Any) -> None:
    i, j, k = global_id()
    term, angle = half[i, j, min(k, target.shape[2] - k)], step * type(step)(k)
    imaginary = term.imag if 2 * k <= target.shape[2] else -term.imag
    target[i, j, k] = (others if k else first) * (term.real * np.cos(angle) + imaginary * np.sin(angle))


def _from_cosines(half: Any, source: Any, step: Any, first: Any, others: Any) -> None:
    i, j, k = global_id()
    opposite = source[i, j, source.shape[2] - k] if k else type(step)(0)
    half[i, j, k] = (others if k else first) * phase(step * type(step)(k)) * (source[i, j, k] - 1j * opposite)

"""A Fourier transform in kernels, for devices without a library: Stockham's passes, or Bluestein's convolution."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

from ka.array.operands import kernel_of
from ka.language import global_id, unroll
from ka.launch.dispatch import Kernel
from ka.memory.arrays import Array

_RADICES = (4, 2, 3, 5, 7)


def phase(angle: Any) -> Any:
    return np.cos(angle) + 1j * np.sin(angle)


@cache
def _butterflies(radix: int) -> Kernel:
    roots = tuple([complex(root) for root in np.fft.fft(np.eye(radix)[1])])

    def fourier_pass(target: Any, source: Any, done: Any, step: Any) -> None:
        """Joins transforms of length `done`. The sign of the angle `step` is the direction."""
        row, j = global_id()
        k = j % done
        turn = phase(step * type(step)(k))
        terms, twiddle = [source[row, j]], turn
        for r in unroll(range(1, radix)):
            terms = [*terms, source[row, j + r * (source.shape[1] // radix)] * twiddle]
            twiddle *= turn
        for q in unroll(range(radix)):
            total = terms[0]
            for r in unroll(range(1, radix)):
                total += terms[r] * roots[r * q % radix] if r * q % radix else terms[r]
            target[row, (j - k) * radix + k + done * (q if step < 0 else (radix - q) % radix)] = total

    return kernel_of(fourier_pass)


def _chirp(target: Any, length: Any, step: Any) -> None:
    k = global_id()
    distance = min(k, target.shape[0] - k)
    square = (distance * distance + length) % (2 * length) - length
    target[k] = phase(step * type(step)(square)) * type(step)(distance < length)


def _factors(length: int) -> list[int] | None:
    found = []
    for radix in _RADICES:
        while length % radix == 0:
            found.append(radix)
            length //= radix
    return found if length == 1 else None


def transform_rows(x: Array, is_forward: bool) -> Array:
    """Of each row of a complex matrix, without scaling. It is `x` itself if the rows are one long."""
    (rows, length), backend = x.shape, x.backend
    real, sign, radices = np.finfo(x.dtype).dtype.type, -1 if is_forward else 1, _factors(length)
    if radices is None:
        size = 1 << (2 * length - 2).bit_length()
        chirp, padded = backend.empty(size, x.dtype), backend.zeros((rows, size), x.dtype)
        kernel_of(_chirp)(chirp, length, real(-sign * math.pi / length), ndrange=size)
        weights = chirp[:length].conj()
        padded[:, :length] = x * weights
        spectrum = transform_rows(padded, True) * transform_rows(chirp[None] / size, True)
        result: Array = transform_rows(spectrum, False)[:, :length] * weights
        return result
    done = 1
    for radix in radices:
        source, x = x, backend.empty(x.shape, x.dtype)
        step = real(sign * 2 * math.pi / (done * radix))
        _butterflies(radix)(x, source, done, step, ndrange=(rows, length // radix))
        done *= radix
    return x

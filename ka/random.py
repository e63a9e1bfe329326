"""Counter-based random numbers: Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).

These are plain kernel-language functions, so they give the same bits on every backend, and on the host. The seed
is the key and the counter is the counter, each taken modulo 2**64 with its low word first.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ka.dtypes import BFloat16, NumPyFloat, finfo
from ka.language import unroll

_LOW = 0xFFFFFFFF
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def philox(counter: Any, key: Any) -> Any:
    """Four uint32 words from a counter of four and a key of two."""
    a, b, c, d = counter
    for turn in unroll(range(10)):
        # In 64 bits nothing overflows, so NumPy's scalars give no warning.
        first, second = [np.uint32((np.uint64(word) + turn * step) & _LOW) for word, step in zip(key, _KEY_STEPS)]
        p, q = np.uint64(a) * _MULTIPLIERS[0], np.uint64(c) * _MULTIPLIERS[1]
        a, b, c, d = (
            np.uint32(q >> 32) ^ b ^ first,
            np.uint32(q & _LOW),
            np.uint32(p >> 32) ^ d ^ second,
            np.uint32(p & _LOW),
        )
    return a, b, c, d


def _halves(number: Any) -> Any:
    if not isinstance(number, (int, np.integer)):
        raise TypeError("a random seed and counter must be integers. In 2 or more axes use ka.global_linear_id()")
    if isinstance(number, np.integer):
        number = np.uint64(number)
    return np.uint32(number & _LOW), np.uint32((number >> 32) & _LOW)


def _words(seed: Any, counter: Any) -> Any:
    return philox((*_halves(counter), np.uint32(0), np.uint32(0)), _halves(seed))


def _joined(low: Any, high: Any) -> Any:
    return np.uint64(high) << 32 | np.uint64(low)


def _fraction(low: Any, high: Any, dtype: Any) -> Any:
    """As many of the top bits as `dtype` holds exactly, in [0, 1)."""
    real = np.dtype(dtype).type
    if not issubclass(real, NumPyFloat):
        raise TypeError("the dtype of a random number must be float16, bfloat16, float32 or float64")
    digits = finfo(real).nmant + 1
    top = _joined(low, high) >> (64 - digits) if digits > 32 else high >> (32 - digits)
    return real(top) * 2.0**-digits


def random_bits(seed: Any, counter: Any) -> Any:
    """A random uint64 from Philox4x32-10. The same two integers give the same bits on the host and on every backend.

    Args:
        seed: an integer that chooses the sequence.
        counter: the position in that sequence. Give each draw a counter of its own.
    """
    return _joined(*_words(seed, counter)[:2])


def random_uniform(seed: Any, counter: Any, dtype: Any = np.float32) -> Any:
    """A float in [0, 1), made of the top bits of `random_bits(seed, counter)`.

    Args:
        seed: an integer that chooses the sequence.
        counter: the position in that sequence. Give each draw a counter of its own.
        dtype: the float type of the result.
    """
    a, b, _, _ = _words(seed, counter)
    return _fraction(a, b, dtype)


def random_normal(seed: Any, counter: Any, dtype: Any = np.float32) -> Any:
    """A standard normal float, by the Box-Muller transform. Backends may differ in its last digits.

    Args:
        seed: an integer that chooses the sequence.
        counter: the position in that sequence. Give each draw a counter of its own.
        dtype: the float type of the result.
    """
    a, b, c, d = _words(seed, counter)
    working = np.float32 if issubclass(np.dtype(dtype).type, np.float16 | BFloat16) else dtype
    radius = np.sqrt(-2 * np.log(1 - _fraction(a, b, working)))
    return np.dtype(dtype).type(radius * np.cos(2 * math.pi * _fraction(c, d, working)))

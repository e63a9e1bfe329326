"""Arrays of random numbers. Number `k` of a generator depends on its seed and on the kind asked for, and no more."""

from __future__ import annotations

import math
import operator
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ka.array import creation, mapping
from ka.array.operands import DType, is_direct, kernel_of, output, pieces, planned, stretched
from ka.device import recording
from ka.device.queues import refuse_in_capture
from ka.dtypes import category, finfo
from ka.language import global_id, unroll
from ka.launch.dispatch import Kernel
from ka.locks import Lock
from ka.memory import backends, geometry
from ka.memory.arrays import Array, as_dtype, blank
from ka.memory.backends import Backend
from ka.memory.transfers import check_writable
from ka.memory.views import is_contiguous, view_of
from ka.random import philox
from ka.tracked import example

__all__ = ["Generator", "default_rng"]

_LOW = 0xFFFFFFFF
_LANES = 32  # a tile of the stream is one block of Philox for each of so many lanes
_lock = Lock()
_makers: WeakKeyDictionary[Generator, int] = WeakKeyDictionary()  # the recording that each was made in


def _block(key: Any, stream: Any, retry: Any = 0) -> Any:
    """This item's four words. Each kind of number has its own `stream`, so no word is used twice."""
    first = key[2] + global_id(0) * _LANES
    low = np.uint32(first & _LOW) + np.uint32(global_id(1))
    return philox((low, np.uint32(first >> 32), np.uint32(stream), np.uint32(retry)), key[:2])


def _joined(words: Any) -> Any:
    return [np.uint64(words[k + 1]) << 32 | np.uint64(words[k]) for k in (0, 2)]


def _fractions(words: Any, real: Any) -> Any:
    """In [0, 1), with as many bits as `real` holds."""
    digits = finfo(real).nmant + 1
    if digits > 32:  # from two halves, since not every CPU has a vector conversion of 64-bit integers
        return [np.int32(words[k + 1] >> 5) * 2.0**-27 + np.int32(words[k] >> 6) * 2.0**-53 for k in (0, 2)]
    return [real(np.int32(bits >> (32 - digits))) * 2.0**-digits for bits in words]


def _uniform(key: Any, real: Any) -> Any:
    return _fractions(_block(key, np.dtype(real).itemsize), real)


def _normal(key: Any, real: Any) -> Any:
    """The Box-Muller transform."""
    working = np.float32 if np.dtype(real).itemsize == 2 else real
    fractions = _fractions(_block(key, 16 + np.dtype(working).itemsize), working)
    pairs = [(np.sqrt(-2 * np.log(1 - u)), 2 * math.pi * v) for u, v in zip(fractions[::2], fractions[1::2])]
    return [radius * turn(angle) for radius, angle in pairs for turn in (np.cos, np.sin)]


def _scaled(key: Any, retry: Any, span: Any) -> Any:
    """For each number, the high and low halves of its random bits times `span`. Zero stands for 2**64."""
    if isinstance(span, np.uint32):
        products = [np.uint64(word) * np.uint64(span) for word in _block(key, 32, retry)]
        return [(np.uint32(product >> 32), np.uint32(product & _LOW)) for product in products]
    return [(bits if span == 0 else _high_half(bits, span), bits * span) for bits in _joined(_block(key, 33, retry))]


def _high_half(a: Any, b: Any) -> Any:
    middle = (a >> 32) * (b & _LOW) + ((a & _LOW) * (b & _LOW) >> 32)
    carry = (middle & _LOW) + (a & _LOW) * (b >> 32)
    return (a >> 32) * (b >> 32) + (middle >> 32) + (carry >> 32)


def _integers(key: Any, to: Any, low: Any, span: Any, threshold: Any) -> Any:
    """Lemire's method: scale random bits by `span`, and draw again the few that would favour some results."""
    draws, retry = _scaled(key, 0, span), np.uint32(0)
    while min([rest for _, rest in draws]) < threshold:
        retry += 1
        draws = [new if old[1] < threshold else old for old, new in zip(draws, _scaled(key, retry, span))]
    return [low + offset for offset, _ in draws]


def _integer_at(low: Any, span: Any, threshold: Any, position: Any, *key: Any) -> Any:
    """As `_integers`, for one number that has limits of its own."""

    def draw(retry: Any) -> Any:
        return _joined(philox((np.uint32(position & _LOW), np.uint32(position >> 32), np.uint32(34), retry), key))[0]

    bits, retry = draw(np.uint32(0)), np.uint32(0)
    while bits * span < threshold:
        retry += 1
        bits = draw(retry)
    return low + (bits if span == 0 else _high_half(bits, span))


@planned
def _integer_rule(dtype: DType) -> mapping.Rule:
    return mapping.Formula(_integer_at, dtype)


def _fill(make: Any, target: Any, key: Any, skipped: int, *parameters: Any) -> None:
    """`key` is two words and the first block's number. The first `skipped` numbers of its tile were drawn before."""
    numbers = make(key, target.dtype.type, *parameters)
    begin = global_id(0) * _LANES * len(numbers) - skipped
    is_inside = begin >= 0 and begin + _LANES * len(numbers) <= len(target)
    for k, number in unroll(enumerate(numbers)):
        place = begin + k * _LANES + global_id(1)
        if is_inside:
            target[place] = target.dtype.type(number)
        elif 0 <= place < len(target):
            target[place] = target.dtype.type(number)


@planned
def _launcher(make: Any, backend: Backend, dtype: DType) -> Kernel:
    """Each kind has its own form of the kernel, and so its own launch plans."""
    return kernel_of(_fill).bind(backend)


class Generator:
    """A stream of random numbers on one backend. Make one with `default_rng`."""

    def __init__(self, key: tuple[np.uint32, ...], backend: Backend) -> None:
        self.backend = backend
        self._key = key
        self._drawn = 0
        if compiler := recording.compiler():  # each replay begins it anew
            _makers[self] = compiler.began

    def _take(self, count: int) -> int:
        """The position of the first of the next `count` numbers."""
        remedy = "Each replay would repeat its numbers: use ka.random_uniform with a counter that an array holds."
        refuse_in_capture(self.backend, "drawing from a random generator", remedy)
        if (compiler := recording.compiler()) and _makers.get(self) != compiler.began:
            position: int = compiler.on_host_early(self._advance, (count,))
            return position
        return self._advance(count)

    def _advance(self, count: int) -> int:
        with _lock:
            first, self._drawn = self._drawn, self._drawn + count
        return first

    def _draw(self, function: Any, is_wide: bool, size: Any, dtype: DType, out: Any, *scalars: Any) -> Any:
        shape = () if size is None else geometry.as_shape(size)
        if out is not None:
            given = output(out)
            if (size is not None and given.shape != shape) or given.dtype != dtype:
                problem = TypeError if given.dtype != dtype else ValueError
                raise problem(f"out is {given.dtype} of shape {given.shape}, but {dtype} of size {size} is asked for.")
            shape = given.shape
        count, tile = math.prod(shape), _LANES * (2 if is_wide else 4)
        in_place = type(out) is Array and is_direct(out, self.backend) and is_contiguous(out)
        if in_place:
            check_writable(out)
        target = out if in_place else blank(self.backend, shape, dtype)()
        first = self._take(count)
        flat, key = view_of(target, 0, (count,), (dtype.itemsize,)), (*self._key, first // tile * _LANES)
        launch, skipped = _launcher(function, self.backend, dtype), first % tile
        most = skipped if type(skipped) is int else tile - 1  # a replay may start anywhere in a tile
        launch(function, flat, key, skipped, *scalars, ndrange=(pieces(most + count, tile), _LANES))
        return target if out is None or in_place else mapping.copy(target, out)

    def _floats(self, function: Any, size: Any, dtype: Any, out: Any) -> Any:
        if dtype is None:
            dtype = np.float64 if out is None else output(out).dtype
        dtype = as_dtype(dtype)
        if category(dtype) != "f":
            raise TypeError(f"the dtype of these random numbers must be a real float type, not {dtype}.")
        return self._draw(function, dtype.itemsize == 8, size, dtype, out)

    def random(self, size: Any = None, dtype: Any = None, out: Any = None) -> Any:
        """Floats that are uniform in [0, 1)."""
        return self._floats(_uniform, size, dtype, out)

    def standard_normal(self, size: Any = None, dtype: Any = None, out: Any = None) -> Any:
        """Floats with mean 0 and variance 1. Backends may differ in their last digits."""
        return self._floats(_normal, size, dtype, out)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        """Floats that are uniform in [low, high)."""
        low, high = [np.array(each) if isinstance(each, list | tuple) else each for each in (low, high)]
        return self.random(_size_for(size, low, high)) * (high - low) + low

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        """Floats with mean `loc` and standard deviation `scale`."""
        return self.standard_normal(_size_for(size, loc, scale)) * scale + loc

    def integers(
        self, low: Any, high: Any = None, size: Any = None, dtype: Any = np.int64, endpoint: bool = False
    ) -> Any:
        """Integers that are exactly uniform in [low, high), or in [0, low). `endpoint` includes the upper limit."""
        dtype = as_dtype(dtype)
        if dtype.kind not in "biu":
            raise TypeError(f"the dtype of random integers must be an integer type or bool, not {dtype}.")
        low, high = (0, low) if high is None else (low, high)
        if size is not None and 0 in geometry.as_shape(size):  # NumPy then takes any limits
            return self.backend.empty(size, dtype)
        if not (type(low) is type(high) is int) and (np.ndim(low) or np.ndim(high)):
            return self._integers_each(low, high, size, dtype, endpoint)
        low = operator.index(low)
        span = _span(low, operator.index(high), dtype, endpoint)
        bits, word = (32, np.uint32) if span <= 1 << 28 else (64, np.uint64)  # so that few draws are rejected
        scalars = np.uint64(low % (1 << 64)), word(span % (1 << bits)), word((1 << bits) % span)
        return self._draw(_integers, bits == 64, size, dtype, None, *scalars)

    def _integers_each(self, low: Any, high: Any, size: Any, dtype: DType, endpoint: bool) -> Any:
        """The limits are arrays, which the host checks."""
        lows, highs = [np.frompyfunc(operator.index, 1, 1)(np.array(each, object)) for each in (low, high)]
        spans = np.frompyfunc(lambda a, b: _span(a, b, dtype, endpoint), 2, 1)(lows, highs)
        shape = spans.shape if size is None else geometry.as_shape(size)
        words = lows % (1 << 64), spans % (1 << 64), (1 << 64) % spans
        limits = [stretched(self.backend.asarray(np.array(each, np.uint64)), shape) for each in words]
        first = self._take(math.prod(shape))
        positions = creation.arange(math.prod(shape), device=self.backend).reshape(shape) + first
        return mapping.apply(_integer_rule(dtype), (*limits, positions, *self._key))

    def __repr__(self) -> str:
        return f"<ka.array.random.Generator on {self.backend.name}>"


@planned
def _limits(dtype: DType) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _span(low: int, high: int, dtype: DType, endpoint: bool) -> int:
    """How many integers there are to choose from."""
    span, (least, most) = high + bool(endpoint) - low, _limits(dtype)
    if span <= 0:
        raise ValueError(f"there is no integer from {low} up to {high}.")
    if low < least or low + span - 1 > most:
        raise ValueError(f"the integers from {low} up to {high} do not all fit in {dtype}.")
    return span


def _size_for(size: Any, *parameters: Any) -> Any:
    return np.broadcast_shapes(*[np.shape(example(each)) for each in parameters]) if size is None else size


def default_rng(seed: Any = None, backend: Any = None) -> Generator:
    """A generator of arrays of random numbers. Its numbers are not those of NumPy's generator.

    Args:
        seed: an int, a sequence of ints, or None for a fresh seed.
        backend: where the arrays are made. The default is `ka.backend()`.
    """
    if isinstance(seed, Generator):
        return seed
    sequence = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
    return Generator(tuple(sequence.generate_state(2, np.uint32)), backends.backend(backend))

"""`einsum` and NumPy's other products, in terms of `matmul`, `multiply` and `sum`."""

from __future__ import annotations

import itertools
import math
import string
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ka.array import elementwise, linalg, manipulation, reductions
from ka.array.arranging import diagonal
from ka.array.operands import arrays_of, deliver, output
from ka.dtypes import can_cast, result_type
from ka.memory.arrays import Array

_LETTERS = string.ascii_uppercase + string.ascii_lowercase


class _Factor(NamedTuple):
    array: Array
    labels: list[str]  # one for each axis. Those of an ellipsis are numbers that count from its end

    def summed_to(self, needed: Collection[str]) -> _Factor:
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        if not axes:
            return self
        total = reductions.sum(self.array, axes, self.array.dtype)
        return _Factor(total, [label for label in self.labels if label in needed])

    def along(self, labels: Sequence[str]) -> Array:
        """A view with these axes, of which those that it lacks have length one."""
        view = self.array.transpose([self.labels.index(label) for label in labels if label in self.labels])
        return view[(*[slice(None) if label in self.labels else None for label in labels], ...)]


def _labels(term: str, count: int) -> list[str]:
    before, dots, after = term.partition("...")
    return [*before, *map(str, range(-count * bool(dots), 0)), *after]


def _spelled(operands: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """The subscripts and the arrays, from either of NumPy's forms."""
    if isinstance(operands[0], str):
        return operands[0].replace(" ", ""), operands[1:]
    lists = [*operands[1::2], *operands[len(operands) // 2 * 2 :]]
    terms = ["".join("..." if label is ... else _LETTERS[label] for label in each) for each in lists]
    count = len(operands) // 2
    return "->".join([",".join(terms[:count]), *terms[count:]]), operands[: 2 * count : 2]


def _factor(x: Array, labels: list[str], lengths: dict[str, int]) -> _Factor:
    """With each label once, and without the axes that are broadcast."""
    while repeated := [axis for axis, label in enumerate(labels) if label in labels[:axis]]:
        label = labels[repeated[0]]
        pair = labels.index(label), repeated[0]
        if x.shape[pair[0]] != x.shape[pair[1]]:
            raise ValueError(f"the subscript {label!r} takes a diagonal of the shape {x.shape}, which has none.")
        x, labels = diagonal(x, 0, *pair), [*[own for n, own in enumerate(labels) if n not in pair], label]
    is_full = [length == lengths[label] for label, length in zip(labels, x.shape)]
    return _Factor(x[(*[slice(None) if full else 0 for full in is_full], ...)], [*itertools.compress(labels, is_full)])


def _contracted(a: _Factor, b: _Factor, needed: set[str], lengths: dict[str, int]) -> _Factor:
    a, b = a.summed_to(needed.union(b.labels)), b.summed_to(needed.union(a.labels))
    shared = [label for label in a.labels if label in b.labels]
    left, right = [[label for label in own.labels if label not in shared] for own in (a, b)]
    batch, summed = [label for label in shared if label in needed], [label for label in shared if label not in needed]
    if not summed or (batch and not (left and right)):
        labels = [*dict.fromkeys(a.labels + b.labels if a.array.size >= b.array.size else b.labels + a.labels)]
        return _Factor(elementwise.multiply(a.along(labels), b.along(labels)), labels).summed_to(needed)

    def matrices(factor: _Factor, *groups: list[str]) -> Array:
        shape = [math.prod([lengths[label] for label in group]) for group in groups]
        return factor.along([*itertools.chain(*groups)]).reshape(shape)

    product = linalg.matmul(matrices(a, batch, left, summed), matrices(b, batch, summed, right))
    return _Factor(product.reshape([lengths[label] for label in batch + left + right]), batch + left + right)


def einsum(*operands: Any, out: Any = None, dtype: Any = None, optimize: Any = False) -> Any:
    """NumPy's sums of products. Whatever `optimize` says, the pair with the smallest product is taken first."""
    if not operands:
        raise ValueError("einsum needs subscripts, such as 'ij,j->i', and then the arrays.")
    subscripts, given = _spelled(operands)
    arrays = arrays_of(*given)
    np.einsum(subscripts, *[np.zeros((1,) * x.ndim) for x in arrays])  # NumPy checks the subscripts
    inputs, arrow, wanted = subscripts.partition("->")
    spare = [x.ndim - len(term.replace("...", "")) for x, term in zip(arrays, inputs.split(","))]
    labels = list(map(_labels, inputs.split(","), spare))
    if not arrow:
        wanted = "..." + "".join(letter for letter in _LETTERS if inputs.count(letter) == 1)
    kept, lengths = _labels(wanted, max(spare)), dict[str, int]()
    for label, length in (pair for own, x in zip(labels, arrays) for pair in zip(own, x.shape)):
        if lengths.get(label, 1) == 1:
            lengths[label] = length
        elif length not in (1, lengths[label]):
            shapes = ", ".join(str(x.shape) for x in arrays)
            raise ValueError(f"{subscripts!r} does not suit the shapes {shapes}: {lengths[label]} meets {length}.")
    if dtype is None:  # as in NumPy, a wider `out` widens the computation
        dtype = result_type(*[x.dtype for x in arrays], *([] if out is None else [output(out).dtype]))
    elif lossy := [x.dtype for x in arrays if not can_cast(x.dtype, np.dtype(dtype))]:
        raise TypeError(f"einsum cannot safely convert {lossy[0]} to {np.dtype(dtype)}. Convert it with astype.")
    factors = [_factor(x.astype(dtype, copy=False), own, lengths) for x, own in zip(arrays, labels)]

    def needed(pair: tuple[int, int]) -> set[str]:
        later = set(kept).union(*[factor.labels for n, factor in enumerate(factors) if n not in pair])
        return later.intersection(factors[pair[0]].labels + factors[pair[1]].labels)

    while len(factors) > 1:
        pairs = itertools.combinations(range(len(factors)), 2)
        i, j = min(pairs, key=lambda pair: math.prod([lengths[label] for label in needed(pair)]))
        factors[i] = _contracted(factors[i], factors[j], needed((i, j)), lengths)
        del factors[j]
    return deliver(factors[0].summed_to(kept).along(kept), out)


def outer(a: Any, b: Any, out: Any = None) -> Any:
    """The product of each element of `a` with each of `b`, as a matrix."""
    a, b = arrays_of(a, b)
    return elementwise.multiply(a.reshape(a.size, 1), b.reshape(1, b.size), out=out)


def inner(a: Any, b: Any, /) -> Any:
    """The sum of products along the last axes."""
    a, b = arrays_of(a, b)
    return linalg.tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


def vdot(a: Any, b: Any, /) -> Any:
    """`vecdot` of the flattened arrays."""
    return linalg.vecdot(*[x.reshape(x.size) for x in arrays_of(a, b)])


def kron(a: Any, b: Any) -> Any:
    """The Kronecker product: a block of `b` for each element of `a`."""
    a, b = arrays_of(a, b)
    ndim = max(a.ndim, b.ndim)
    first, second = [(1,) * (ndim - x.ndim) + x.shape for x in (a, b)]
    blocks = a.reshape([m for n in first for m in (n, 1)]) * b.reshape([m for n in second for m in (1, n)])
    return blocks.reshape([m * n for m, n in zip(first, second)])


def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None) -> Any:
    """The sum along a diagonal."""
    return reductions.sum(diagonal(a, offset, axis1, axis2), -1, dtype, out)


def cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Any:
    """The cross product of vectors of three elements."""
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis, axis, axis)
    u, v = [manipulation.moveaxis(x, own, -1) for x, own in zip(arrays_of(a, b), (axisa, axisb))]
    return manipulation.moveaxis(linalg.cross(u, v), -1, axisc)

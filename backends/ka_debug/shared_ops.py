"""The values of atomics and group operations, for both ways of running a kernel."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ka.dtypes import is_half

_COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exchange": lambda old, new: new,
}


def after_atomic(kind: str, old: Any, operands: Sequence[Any]) -> Any:
    """What an atomic leaves in its cell. All values are NumPy scalars of one type."""
    if kind == "cas":
        expected, new = operands
        return new if old.tobytes() == expected.tobytes() else old
    return _COMBINE[kind](old, operands[0])


def reduced(kind: str, values: Sequence[Any]) -> list[Any]:
    return [functools.reduce(_COMBINE[kind], values)] * len(values)


def scanned(values: Sequence[Any]) -> list[Any]:
    return list(itertools.accumulate(values, np.add))


def over_runs(kind: str, is_scan: bool, ranks: Sequence[int], values: Sequence[Any], width: int) -> list[Any]:
    """A reduction or a scan of each run of `width` items, half by half. Only the items at `ranks` are active."""
    held = {rank: np.float32(value) if is_half(value.dtype) else value for rank, value in zip(ranks, values)}
    for level in range(min(int(width), 2 * max(ranks) + 1).bit_length() - 1):
        totals = {rank >> level: held[rank] for rank in sorted(held)}
        for rank, value in held.items():
            other = rank >> level ^ 1
            if other in totals and not (is_scan and other & 1):
                held[rank] = _COMBINE[kind](totals[other], value)
    return [value.dtype.type(held[rank]) for rank, value in zip(ranks, values)]

"""Runs IR on NumPy arrays with no front end or runtime, for testing passes and backends."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ka.abi import reports
from ka.compiler.passes.number_sites import number_sites
from ka.ir import Kernel
from ka_debug import interpreter
from ka_debug.program import flatten
from ka_debug.races import address_of


def interpret(
    kernel: Kernel,
    arrays: Sequence[np.ndarray[Any, Any]],
    scalars: Sequence[Any] = (),
    *,
    ndrange: int | Sequence[int | range],
    workgroup: Sequence[int] | None = None,
    sites: reports.SiteTable | None = None,
) -> None:
    """Run a kernel from any stage, print what it prints and raise its fault. A lowered one needs its `sites`."""
    if sites is None:
        kernel, sites = number_sites(kernel)
    words: list[Any] = [reports.register(sites)]
    widths = kernel.workgroup or workgroup or [1] * len(kernel.axes)
    for axis, width in zip([ndrange] if isinstance(ndrange, int) else ndrange, widths, strict=True):
        span = range(axis) if isinstance(axis, int) else axis
        words += (len(span), span.start, span.step, width, -(-len(span) // width))
    for array, memory in zip(arrays, kernel.arrays, strict=True):
        words += (address_of(array), *array.shape, *(stride // memory.type.size for stride in array.strides))
    block = np.array(words, np.int64).tobytes()
    for scalar, param in zip(scalars, kernel.scalars, strict=True):
        block += param.type.dtype.type(scalar).tobytes().ljust(8, b"\0")
    interpreter.run(flatten(kernel), block).deliver()

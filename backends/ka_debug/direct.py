"""Runs IR on NumPy arrays with no front end or runtime, for testing passes and backends."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ka.abi import reports
from ka.abi.block import BlockFormat
from ka.compiler.passes.number_sites import number_sites
from ka.ir import Kernel, Rewriter
from ka_debug import interpreter
from ka_debug.flat_kernel import flatten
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
        kernel = Rewriter(kernel).run()
        sites = number_sites(kernel)
    axes = [ndrange] if isinstance(ndrange, int) else ndrange
    ranges = [range(axis) if isinstance(axis, int) else axis for axis in axes]
    widths = kernel.workgroup or workgroup or [1] * len(kernel.axes)
    if (len(ranges), len(arrays)) != (len(widths), len(kernel.arrays)):
        raise ValueError(f"{kernel.name} takes {len(widths)} axes and {len(kernel.arrays)} arrays.")
    values = [param.type.dtype.type(scalar).item() for scalar, param in zip(scalars, kernel.scalars, strict=True)]
    tag, addresses = reports.register(sites), map(address_of, arrays)
    block, _ = BlockFormat.of(kernel).pack(tag, ranges, widths, addresses, arrays, values)
    interpreter.run(flatten(kernel), block).deliver()

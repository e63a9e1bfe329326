"""Launches kernels whose one id runs over arrays of any rank and layout."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ka.language import global_id, stop_gradient
from ka.launch.dispatch import kernel
from ka.memory import geometry
from ka.memory.arrays import Array
from ka.memory.views import view_of
from ndrange import MAX_RANK


@kernel(boundscheck=False)
def copy_kernel(target: Any, source: Any) -> None:
    target[global_id()] = target.dtype.type(source[global_id()])


@kernel(boundscheck=False)
def stop_kernel(target: Any, source: Any) -> None:
    target[global_id()] = stop_gradient(source[global_id()])


@kernel(boundscheck=False)
def fill_kernel(target: Any, value: Any) -> None:
    target[global_id()] = value


def launch_elementwise(elementwise: Callable[..., None], arrays: list[Array], *scalars: Any) -> None:
    """Launch over as few axes as can be, with the first array's finest stride last."""
    shape, layouts = geometry.fewest_axes(arrays[0].shape, [array.strides for array in arrays])
    if not shape:
        shape, layouts = (1,), [(array.itemsize,) for array in arrays]
    views = [view_of(array, 0, shape, strides) for array, strides in zip(arrays, layouts)]
    for outer in np.ndindex(shape[:-MAX_RANK]):
        elementwise(*[view[outer] if outer else view for view in views], *scalars, ndrange=shape[-MAX_RANK:])

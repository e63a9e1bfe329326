"""The positions, the layout and the packing agree with the table in docs/backends.md."""

import struct

import numpy as np

from ka.abi import block
from ka.ir import F32, I8, Axis, Kernel, Memory, Param


def test_a_block():
    kernel = Kernel("k", [Axis.make(axis, False, None) for axis in range(2)])
    arrays = np.zeros((3, 4), "f4")[::-1], np.zeros(5, "c16")
    a, z = kernel.arrays = [Memory.argument("a", array.dtype, array.ndim, False) for array in arrays]
    x, _ = kernel.scalars = [Param(F32, "x"), Param(I8, "n")]
    ranges = range(2, 9), range(10, 0, -3)
    packed, groups = block.BlockFormat.of(kernel).pack(99, ranges, (4, 1), (640, 1280), arrays, (1.5, -2))
    words = [99, 7, 2, 1, 4, 2, 4, 10, -3, 1, 4, 640, 3, 4, -4, 1, 1280, 5, 2]
    assert (packed, groups) == (struct.pack("<19qf4xq", *words, 1.5, -2), (2, 4))

    layout = block.layout(kernel)
    assert block.array_words(2, [2, 1]) == [layout.addresses[a], layout.addresses[z], layout.params[x]] == [11, 16, 19]
    for field in Axis._fields:
        assert layout.params[getattr(kernel.axes[1], field)] == block.axis_word(1, getattr(block, field.upper()))
    assert layout.params[a.shape[1]] == block.extent_word(11, 1) == 13
    assert layout.params[a.strides[1]] == block.stride_word(11, 2, 1) == 15

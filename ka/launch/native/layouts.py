"""Where the launcher finds things: in CPython's and NumPy's objects, and in a plan. Positions count words."""

from __future__ import annotations

import ctypes
import sys
from types import CellType
from typing import Any

import numpy as np

from ka.abi.contract import Allocation
from ka.memory.views import array_at

TYPE, LENGTH, ITEMS = 1, 2, 3  # of any object; of a tuple
PAYLOAD = 2  # of a number, or a cell
RANGE_START, RANGE_STOP, RANGE_STEP, RANGE_LENGTH = 2, 3, 4, 5
NUMPY_DATA, NUMPY_NDIM, NUMPY_SHAPE, NUMPY_STRIDES, NUMPY_DTYPE, NUMPY_FLAGS = 2, 3, 4, 5, 7, 8
NUMPY_ALIGNED, NUMPY_WRITABLE = 0x100, 0x400
# CPython lays slots out in the order of their names.
ARRAY_ADDRESS, ARRAY_ALLOCATION, ARRAY_BACKEND, ARRAY_DTYPE, ARRAY_SHAPE, ARRAY_STRIDES, ARRAY_WRITABLE = range(2, 9)
ALLOCATION_SHARED = 6
KERNEL_PLANS = 2

# A node checks one object. It starts with its kind, then the object's exact type, or 0 for any. What follows:
(
    SAME,  # an object that passes at once, or 0; a predicate for others, or 0
    EQUAL,  # an object
    INTEGER,  # its word in the block
    BITS,  # a count, then for each: its word in the block, its word in the object, left and right shifts, a mask
    RANGE,  # its first word in the block; whether the step must be 1
    NUMPY,  # the fields below
    DEVICE,  # the fields below
    TUPLE,  # a count, then a node for each member
    OBJECT,  # its place among the objects; another node for it, or 0
    FIELDS,  # a count, then each attribute's name and node
    ENTRY,  # a dict's key; a node for its value, or 0 if it must be absent
    CELL,  # a node for its contents
    IN_CLASS,  # a name; what the class has under it, or 0 if nothing
) = range(13)
DTYPE, NDIM, ITEMSIZE, STRIDE_SHIFT, UNIT_STRIDE, WRITTEN, DESTINATION, SPAN, BACKEND = range(2, 11)  # of an array
MAY_SHARE = 11  # a predicate for an allocation that another library can reach, or 0 on the host

# A list is a count, then that many rows.
(
    POSITIONAL,  # the number of positional arguments
    KEYWORDS,  # a node for the tuple of keyword names, or 0 for none
    ARGUMENTS,  # a list: a node for each argument
    OBJECTS,  # the number of objects
    READS,  # a list, of the rows below
    CONSTANTS,  # a list: a node and its object, for each guard, default and fixed option
    TEMPLATE,  # a list: the block's words before any are filled in
    ARRAYS,  # the number of arrays
    HELD,  # the most objects that checking takes references to
    DISJOINT,  # a list: two arrays whose spans must not meet
    DISTANCES,  # a list: two words of the block, and their difference
    RANK,
    CHOOSE,  # the function from a shape to its workgroup, or 0 if the template has the workgroup
    WHOLE_GROUPS,
    ENTRY_ADDRESS,
    ENTRY_CONTEXT,
    DELIVER,  # the function that raises faults and writes prints
    WATCHED,  # a list: the words of the block that `APPROVE` takes
    APPROVE,  # a predicate on a tuple of those words, or 0
) = range(19)

# A read takes a member from an object, and checks it.
(
    HOW,  # one of the three below, or the function to call
    HOLDER,  # a place among the objects
    ANSWER,  # its node, or 0 if a `STORED` or `ITEM` must be absent
    OTHER,  # the place of an object that is the first argument, or -1
    COUNT,  # of the arguments that follow
    FIRST,
    SECOND,
    READ_WORDS,
) = range(8)
ATTRIBUTE, STORED, ITEM = range(3)  # by Python's lookup; in the instance's dict; in a dict

# The launcher's `shared` words: three objects, and the C string that names the Python path.
NONE, TRUE, EXCEPTION, FALLBACK_NAME = range(4)


def _word(address: int, position: int) -> int:
    return ctypes.c_int64.from_address(address + 8 * position).value


def _holds(holder: Any, contents: dict[int, Any]) -> bool:
    fits = holder.__sizeof__() if type(holder) is tuple else type(holder).__basicsize__
    return all(8 * n < fits and _word(id(holder), n) == id(value) for n, value in contents.items())


def hold_here(kernel: Any) -> bool:
    """Whether this interpreter and NumPy lay their objects out as said above."""
    if sys.implementation.name != "cpython" or object.__basicsize__ != 16 or sys.byteorder != "little":
        return False
    pair, span, host = (kernel, None), range(1000, 5000, 2000), np.zeros((3, 5), np.float32)[1:, ::2]
    array = array_at(kernel, kernel, 1 << 40, (1,), (2,), host.dtype)
    slots = {ARRAY_ADDRESS: "_address", ARRAY_BACKEND: "_backend", ARRAY_DTYPE: "_dtype", ARRAY_SHAPE: "_shape"}
    slots |= {ARRAY_STRIDES: "_strides", ARRAY_WRITABLE: "_writable", ARRAY_ALLOCATION: "_allocation"}
    numbers: list[Any] = [1.5, 1.5 + 2j, np.float16(3), np.float32(1.5), np.complex64(1 + 2j), np.int8(-3), np.True_]
    return (
        _holds(pair, {TYPE: tuple, ITEMS: kernel, ITEMS + 1: None})
        and _word(id(pair), LENGTH) == 2
        and _holds(span, {RANGE_START: span.start, RANGE_STOP: span.stop, RANGE_STEP: span.step, RANGE_LENGTH: 2})
        and _holds(CellType(kernel), {PAYLOAD: kernel})
        and _holds(kernel, {KERNEL_PLANS: kernel._plans})
        and _holds(array, {position: getattr(array, name) for position, name in slots.items()})
        and _holds(Allocation(0, 0, None, True), {ALLOCATION_SHARED: True})
        and _holds(host, {NUMPY_DTYPE: host.dtype})
        and _word(id(host), NUMPY_DATA) == host.__array_interface__["data"][0]
        and _word(id(host), NUMPY_NDIM) & 0xFFFFFFFF == 2
        and _word(id(host), NUMPY_FLAGS) & 0xFFFFFFFF == host.flags.num == NUMPY_ALIGNED | NUMPY_WRITABLE
        and tuple(_word(_word(id(host), NUMPY_SHAPE), axis) for axis in range(2)) == host.shape
        and tuple(_word(_word(id(host), NUMPY_STRIDES), axis) for axis in range(2)) == host.strides
        and all(_has_payload(number) for number in numbers)
    )


def _has_payload(number: Any) -> bool:
    payload = np.asarray(number).tobytes()
    start = 8 * PAYLOAD
    return type(number).__basicsize__ >= start + 8 and ctypes.string_at(id(number) + start, len(payload)) == payload

"""Machine code that checks a call against a plan, and fills the argument block. Python never runs it.

A check gives 0 for "does not fit", and may leave a Python error set. `work` holds the state of one attempt.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ka.abi.block import AXIS_WORDS, SIZE, START, STEP, WORD_BYTES, WORKGROUP, axis_word, extent_word
from ka.launch.native import tables as at

if TYPE_CHECKING:
    from ka.machine.words import c, c_int, int32, set_word, stack, symbols, word

FIRST_AXIS = WORD_BYTES * axis_word(0)
FIRST_EXTENT = extent_word(0)
INT64_MAX = (1 << 63) - 1
PY_EQ = 2


def field(holder: int, name: int) -> int:
    return word(holder + word(symbols.offsets, name), 0)


def items(sequence: int) -> int:
    return sequence + word(symbols.offsets, at.ITEMS)


def plan_fits(plan: int, args: int, names: int, work: int) -> int:
    return (
        call_fits(plan, args, names, work)
        and overlap_fits(plan, work)
        and sizes_fit(plan, word(work, at.BLOCK) + FIRST_AXIS)
        and (not word(plan, at.APPROVE) or is_approved(plan, word(work, at.BLOCK)))
        and not c.PyErr_Occurred()
    )


def call_fits(plan: int, args: int, names: int, work: int) -> int:
    if names and not fits(word(plan, at.KEYWORDS), names, work):
        return 0
    rows = word(plan, at.ARGUMENTS)
    for n in range(word(rows, 0)):
        if not fits(word(rows, 1 + n), word(args, n), work):
            return 0
    rows = word(plan, at.CONSTANTS)
    for n in range(word(rows, 0)):
        if not fits(word(rows, 1 + 2 * n), word(rows, 2 + 2 * n), work):
            return 0
    rows = word(plan, at.READS)
    for n in range(word(rows, 0)):
        if not read_fits(rows + 8 * (1 + at.READ_WORDS * n), work):
            return 0
    return 1


def read_fits(row: int, work: int) -> int:
    how = word(row, at.HOW)
    holder = word(word(work, at.PLACES), word(row, at.HOLDER))
    if how == at.ATTRIBUTE:
        answer = c.PyObject_GetAttr(holder, word(row, at.FIRST))
    elif how == at.STORED or how == at.ITEM:
        if how == at.STORED:
            holder = hold(c.PyObject_GenericGetDict(holder, 0), work)
            if not holder:
                return 0
        answer = c.PyDict_GetItemWithError(holder, word(row, at.FIRST))
        if not word(row, at.ANSWER):
            return not answer and not c.PyErr_Occurred()
        c.Py_IncRef(answer)
    else:
        args = stack(3)
        set_word(args, 0, holder)
        set_word(args, 1, word(row, at.FIRST))
        set_word(args, 2, word(row, at.SECOND))
        if word(row, at.OTHER) >= 0:
            set_word(args, 1, word(word(work, at.PLACES), word(row, at.OTHER)))
        answer = c.PyObject_Vectorcall(how, args, 1 + word(row, at.COUNT), 0)
    return fits(word(row, at.ANSWER), hold(answer, work), work)


def fits(node: int, value: int, work: int) -> int:
    """The commonest kinds are checked here, which is small enough to be inlined."""
    while value and (not word(node, 1) or word(node, 1) == field(value, at.TYPE)):
        kind = word(node, 0)
        if kind != at.OBJECT:
            return (kind <= at.EQUAL and value == word(node, 2)) or contents_fit(node, value, work)
        set_word(word(work, at.PLACES), word(node, 2), value)
        node = word(node, 3)
        if not node:
            return 1
    return 0


def contents_fit(node: int, value: int, work: int) -> int:
    kind = word(node, 0)
    if kind == at.SAME:
        return word(node, 3) and satisfies(word(node, 3), value)
    if kind == at.EQUAL:
        verdict: int = c_int.PyObject_RichCompareBool(value, word(node, 2), PY_EQ)
        return verdict == 1
    if kind == at.NUMPY:
        return numpy_fits(node, value, work)
    if kind == at.DEVICE:
        return device_array_fits(node, value, work)
    if kind == at.TENSOR:
        return tensor_fits(node, value, work)
    if kind == at.INTEGER:
        return read_integer(value, word(work, at.BLOCK), word(node, 2))
    if kind == at.BITS:
        for n in range(word(node, 2)):
            part = node + 8 * (3 + 5 * n)
            bits = word(value + word(part, 1), 0) << word(part, 2) >> word(part, 3)
            set_word(word(work, at.BLOCK), word(part, 0), bits & word(part, 4))
        return 1
    if kind == at.RANGE:
        return range_fits(value, word(work, at.BLOCK) + 8 * word(node, 2), word(node, 3))
    if kind == at.ENTRY:
        found = c.PyDict_GetItemWithError(value, word(node, 2))
        if not found:
            return word(node, 4) and not c.PyErr_Occurred()
        return word(node, 3) and fits(word(node, 3), found, work)
    if kind == at.IN_CLASS:
        inherited: int = c._PyType_Lookup(value, word(node, 2))
        return inherited == word(node, 3)
    if kind == at.CELL:
        return fits(word(node, 2), field(value, at.CELL_CONTENTS), work)
    if kind == at.DIRECT_IF:
        return direct_if(fits(word(node, 2), value, work), work)
    if kind == at.RECORDS:
        return records_fit(node, value, work)
    return members_fit(node, value, work)


def satisfies(predicate: int, value: int) -> int:
    c.Py_IncRef(value)
    answer: int = c.PyObject_CallOneArg(predicate, value)
    c.Py_DecRef(answer)
    c.Py_DecRef(value)
    return answer == word(symbols.shared, at.TRUE)


def members_fit(node: int, value: int, work: int) -> int:
    count = word(node, 2)
    if word(node, 0) == at.TUPLE:
        if field(value, at.LENGTH) != count:
            return 0
        for n in range(count):
            if not fits(word(node, 3 + n), word(items(value), n), work):
                return 0
    else:
        for n in range(count):
            member = c.PyObject_GetAttr(value, word(node, 3 + 2 * n))
            if not fits(word(node, 4 + 2 * n), hold(member, work), work):
                return 0
    return 1


def hold(reference: int, work: int) -> int:
    """Own a reference until the launch ends, as another thread may take the member out of its record."""
    set_word(word(work, at.REFERENCES), word(work, at.REFERENCE_COUNT), reference)
    set_word(work, at.REFERENCE_COUNT, word(work, at.REFERENCE_COUNT) + 1)
    return reference


def read_integer(value: int, target: int, position: int) -> int:
    overflow = stack(1)
    set_word(target, position, c.PyLong_AsLongLongAndOverflow(value, overflow))
    return not int32(overflow)


def range_fits(value: int, axis: int, unit_step: int) -> int:
    return (
        read_integer(field(value, at.RANGE_STOP), axis, SIZE)  # only to see that it fits a word
        and read_integer(field(value, at.RANGE_LENGTH), axis, SIZE)
        and read_integer(field(value, at.RANGE_START), axis, START)
        and read_integer(field(value, at.RANGE_STEP), axis, STEP)
        and (unit_step == at.EITHER or (word(axis, STEP) == 1) == unit_step)
    )


def numpy_fits(node: int, array: int, work: int) -> int:
    flags = int32(array + word(symbols.offsets, at.NUMPY_FLAGS))
    return (
        field(array, at.NUMPY_DTYPE) == word(node, at.DTYPE)
        and int32(array + word(symbols.offsets, at.NUMPY_NDIM)) == word(node, at.NDIM)
        and flags & at.NUMPY_ALIGNED
        and (flags & at.NUMPY_WRITABLE or not word(node, at.WRITTEN))
        and layout_fits(
            node, field(array, at.NUMPY_DATA), field(array, at.NUMPY_SHAPE), field(array, at.NUMPY_STRIDES), work
        )
    )


def device_array_fits(node: int, array: int, work: int) -> int:
    allocation = field(array, at.ARRAY_ALLOCATION)
    if word(node, at.DTYPE):
        if (
            field(array, at.ARRAY_BACKEND) != word(node, at.BACKEND)
            or field(array, at.ARRAY_DTYPE) != word(node, at.DTYPE)
            or (word(node, at.WRITTEN) and field(array, at.ARRAY_WRITABLE) != word(symbols.shared, at.TRUE))
        ):
            return 0
        if field(allocation, at.ALLOCATION_WATCHERS) != word(symbols.shared, at.ZERO):
            set_word(work, at.IS_INDIRECT, 1)
    if word(node, at.MAY_SHARE) and field(allocation, at.ALLOCATION_SHARED) == word(symbols.shared, at.TRUE):
        if not direct_if(satisfies(word(node, at.MAY_SHARE), allocation), work):
            return 0
    shape, strides = field(array, at.ARRAY_SHAPE), field(array, at.ARRAY_STRIDES)
    return tuples_fit(node, field(array, at.ARRAY_ADDRESS), shape, strides, 1, work)


def records_fit(node: int, array: int, work: int) -> int:
    """The whole array leaves its layout in the block, and each field's follows from that."""
    whole = word(node, 2)
    if not fits(whole, array, work):
        return 0
    rank = word(whole, at.NDIM)
    found = word(work, at.BLOCK) + 8 * word(whole, at.DESTINATION)
    extents, steps = found + 8 * FIRST_EXTENT, found + 8 * (FIRST_EXTENT + rank)
    if word(whole, at.WRITTEN) and not is_nested(rank, extents, steps, word(whole, at.ITEMSIZE)):
        return 0
    shape, strides = stack(at.MAX_FIELD_AXES), stack(at.MAX_FIELD_AXES)
    for axis in range(rank):
        set_word(shape, axis, word(extents, axis))
        set_word(strides, axis, word(steps, axis))
    for n in range(word(node, 3)):
        part, own = word(node, 4 + 3 * n), word(node, 6 + 3 * n)
        for axis in range(word(part, at.NDIM) - rank):
            set_word(shape, rank + axis, word(own, 2 * axis))
            set_word(strides, rank + axis, word(own, 2 * axis + 1))
        if not layout_fits(part, word(found, 0) + word(node, 5 + 3 * n), shape, strides, work):
            return 0
    return 1


def tensor_fits(node: int, tensor: int, work: int) -> int:
    description = hold(c.PyObject_CallOneArg(word(node, at.DESCRIBE), tensor), work)
    if not description or description == word(symbols.shared, at.NONE):
        return 0
    set_word(word(work, at.PLACES), word(node, at.DESCRIPTION), description)
    parts = items(description)
    return tuples_fit(node, word(parts, 0), word(parts, 1), word(parts, 2), word(node, at.ITEMSIZE), work)


def direct_if(condition: int, work: int) -> int:
    if condition:
        return 1
    set_word(work, at.IS_INDIRECT, 1)
    return not c.PyErr_Occurred()


def tuples_fit(node: int, address: int, extents: int, steps: int, step_bytes: int, work: int) -> int:
    """As `layout_fits`, for Python's numbers."""
    ndim = word(node, at.NDIM)
    if field(extents, at.LENGTH) != ndim:
        return 0
    shape, strides = stack(ndim), stack(ndim)
    for axis in range(ndim):
        set_word(shape, axis, c.PyLong_AsLongLong(word(items(extents), axis)))
        set_word(strides, axis, c.PyLong_AsLongLong(word(items(steps), axis)) * step_bytes)
    return layout_fits(node, c.PyLong_AsLongLong(address), shape, strides, work)


def layout_fits(node: int, address: int, shape: int, strides: int, work: int) -> int:
    """Also writes the array's words in the block, and its bounds."""
    ndim = word(node, at.NDIM)
    itemsize = word(node, at.ITEMSIZE)
    target = word(work, at.BLOCK) + 8 * word(node, at.DESTINATION)
    set_word(target, 0, address)
    low = address
    high = address + itemsize
    is_empty = 0
    bits = address
    for axis in range(ndim):
        bits |= word(strides, axis)
        set_word(target, FIRST_EXTENT + axis, word(shape, axis))
        set_word(target, FIRST_EXTENT + ndim + axis, word(strides, axis) >> word(node, at.STRIDE_SHIFT))
        is_empty |= word(shape, axis) == 0
        if word(strides, axis) < 0:
            low += (word(shape, axis) - 1) * word(strides, axis)
        else:
            high += (word(shape, axis) - 1) * word(strides, axis)
    if bits & word(node, at.ALIGNMENT):
        return 0
    bounds = word(work, at.BOUNDS) + 16 * word(node, at.NUMBER)
    set_word(bounds, 0, low * (not is_empty))
    set_word(bounds, 1, high * (not is_empty))
    if is_empty or not ndim or word(node, at.UNIT_STRIDE) == at.EITHER:
        return 1
    if word(shape, ndim - 1) > 1 and (word(strides, ndim - 1) == itemsize) != word(node, at.UNIT_STRIDE):
        return 0
    return not word(node, at.WRITTEN) or is_nested(ndim, shape, strides, itemsize)


def is_nested(ndim: int, shape: int, strides: int, itemsize: int) -> int:
    """As `geometry.is_nested`."""
    for axis in range(ndim):
        stride = magnitude(word(strides, axis))
        covered = itemsize
        for other in range(ndim):
            if other != axis and magnitude(word(strides, other)) <= stride:
                covered += (word(shape, other) - 1) * magnitude(word(strides, other))
        if word(shape, axis) > 1 and stride < covered:
            return 0
    return 1


def magnitude(number: int) -> int:
    return number * (1 | number >> 63)


def overlap_fits(plan: int, work: int) -> int:
    rows = word(plan, at.DISJOINT)
    for n in range(word(rows, 0)):
        a = word(work, at.BOUNDS) + 16 * word(rows, 1 + 2 * n)
        b = word(work, at.BOUNDS) + 16 * word(rows, 2 + 2 * n)
        if word(a, 0) < word(b, 1) and word(b, 0) < word(a, 1):
            return 0
    block = word(work, at.BLOCK)
    rows = word(plan, at.DISTANCES)
    for n in range(word(rows, 0)):
        if word(block, word(rows, 1 + 3 * n)) - word(block, word(rows, 2 + 3 * n)) != word(rows, 3 + 3 * n):
            return 0
    return 1


def sizes_fit(plan: int, axes: int) -> int:
    total = 1
    for n in range(word(plan, at.RANK)):
        size = word(axes, AXIS_WORDS * n + SIZE)
        if size < 1 or (n and size > INT64_MAX // total):
            return 0
        if word(plan, at.WHOLE_GROUPS) and size % word(axes, AXIS_WORDS * n + WORKGROUP):
            return 0
        total *= size
    return 1


def is_approved(plan: int, block: int) -> int:
    numbers = numbers_of(word(plan, at.TESTED), block)
    approved = numbers and satisfies(word(plan, at.APPROVE), numbers)
    c.Py_DecRef(numbers)
    return approved


def numbers_of(rows: int, words: int) -> int:
    """A new tuple of the words that `rows` lists, or 0."""
    numbers: int = c.PyTuple_New(word(rows, 0))
    if numbers:
        for n in range(word(rows, 0)):
            number = c.PyLong_FromLongLong(word(words, word(rows, 1 + n)))
            if not number:
                c.Py_DecRef(numbers)
                return 0
            set_word(items(numbers), n, number)
    return numbers

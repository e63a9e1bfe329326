"""The native launcher's source. Python never runs it: `translate` turns it into machine code.

A check gives 0 for "does not fit", and may leave a Python error set. `work` holds the state of one attempt.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ka.abi import contract
from ka.launch.native import layouts as at

if TYPE_CHECKING:
    from ka.machine.words import api, call_entry, int32, set_word, shared, stack, word

BLOCK, SPANS, HELD, HELD_COUNT, OBJECTS = range(5)  # of `work`
SIZE, START, STEP, WIDTH, GROUPS, AXIS_WORDS = range(6)  # of an axis in the block, after the tag
INT64_MAX = (1 << 63) - 1
PY_EQ = 2


def launch(kernel: int, args: int, count: int, names: int) -> int:
    """`Kernel.__call__`, as a `METH_FASTCALL | METH_KEYWORDS` function."""
    plans = word(kernel, at.KERNEL_PLANS)
    if plans:
        api.Py_IncRef(plans)  # another thread may replace them while this one runs without the GIL
        for n in range(word(plans, at.LENGTH)):
            plan = api.PyLong_AsLongLong(word(word(plans, at.ITEMS + n), at.ITEMS))
            outcome = attempt(plan, args, count, names)
            if outcome != contract.DECLINED or is_interrupted():
                result = finish(plan, outcome)
                api.Py_DecRef(plans)
                return result
        api.Py_DecRef(plans)
    fallback = api.PyObject_GetAttrString(kernel, word(shared, at.FALLBACK_NAME))
    if not fallback:
        return 0
    result = api.PyObject_Vectorcall(fallback, args, count, names)
    api.Py_DecRef(fallback)
    return result


def is_interrupted() -> int:
    """Ordinary errors are dropped, as the Python path meets them again. Ctrl-C is kept."""
    if api.PyErr_Occurred():
        if not api.PyErr_ExceptionMatches(word(shared, at.EXCEPTION)):
            return 1
        api.PyErr_Clear()
    return 0


def finish(plan: int, outcome: int) -> int:
    if outcome == contract.LAUNCHED:
        api.Py_IncRef(word(shared, at.NONE))
        return word(shared, at.NONE)
    if outcome == contract.DECLINED:
        return 0
    return api.PyObject_CallNoArgs(word(plan, at.DELIVER))


def attempt(plan: int, args: int, count: int, names: int) -> int:
    if count != word(plan, at.POSITIONAL) or (names == 0) != (word(plan, at.KEYWORDS) == 0):
        return contract.DECLINED
    template = word(plan, at.TEMPLATE)
    block = stack(word(template, 0))
    for n in range(word(template, 0)):
        set_word(block, n, word(template, 1 + n))
    work = stack(5)
    set_word(work, BLOCK, block)
    set_word(work, SPANS, stack(2 * word(plan, at.ARRAYS)))
    set_word(work, HELD, stack(word(plan, at.HELD)))
    set_word(work, HELD_COUNT, 0)
    set_word(work, OBJECTS, stack(word(plan, at.OBJECTS)))
    outcome = contract.DECLINED
    fitting = call_fits(plan, args, names, work) and overlap_fits(plan, work) and fill_groups(plan, block + 8)
    if fitting and (not word(plan, at.APPROVE) or is_approved(plan, block)):
        thread = api.PyEval_SaveThread()
        outcome = call_entry(word(plan, at.ENTRY_ADDRESS), word(plan, at.ENTRY_CONTEXT), block)
        api.PyEval_RestoreThread(thread)
    for n in range(word(work, HELD_COUNT)):
        api.Py_DecRef(word(word(work, HELD), n))
    return outcome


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
    holder = word(word(work, OBJECTS), word(row, at.HOLDER))
    if how == at.ATTRIBUTE:
        answer = api.PyObject_GetAttr(holder, word(row, at.FIRST))
    elif how == at.STORED or how == at.ITEM:
        if how == at.STORED:
            holder = hold(api.PyObject_GenericGetDict(holder, 0), work)
            if not holder:
                return 0
        answer = api.PyDict_GetItem(holder, word(row, at.FIRST))
        if not word(row, at.ANSWER):
            return not answer
        api.Py_IncRef(answer)
    else:
        args = stack(3)
        set_word(args, 0, holder)
        set_word(args, 1, word(row, at.FIRST))
        set_word(args, 2, word(row, at.SECOND))
        if word(row, at.OTHER) >= 0:
            set_word(args, 1, word(word(work, OBJECTS), word(row, at.OTHER)))
        answer = api.PyObject_Vectorcall(how, args, 1 + word(row, at.COUNT), 0)
    return fits(word(row, at.ANSWER), hold(answer, work), work)


def fits(node: int, value: int, work: int) -> int:
    kind = word(node, 0)
    if not value or (word(node, 1) and word(node, 1) != word(value, at.TYPE)):
        return 0
    if kind == at.SAME:
        return value == word(node, 2) or (word(node, 3) and satisfies(word(node, 3), value))
    if kind == at.EQUAL:
        return value == word(node, 2) or api.PyObject_RichCompareBool(value, word(node, 2), PY_EQ) == 1
    if kind == at.NUMPY:
        return numpy_fits(node, value, work)
    if kind == at.DEVICE:
        return device_array_fits(node, value, work)
    if kind == at.INTEGER:
        return read_integer(value, word(work, BLOCK), word(node, 2))
    if kind == at.BITS:
        for n in range(word(node, 2)):
            part = node + 8 * (3 + 5 * n)
            bits = word(value, word(part, 1)) << word(part, 2) >> word(part, 3)
            set_word(word(work, BLOCK), word(part, 0), bits & word(part, 4))
        return 1
    if kind == at.RANGE:
        return range_fits(value, word(work, BLOCK) + 8 * word(node, 2), word(node, 3))
    if kind == at.ENTRY:
        found = api.PyDict_GetItem(value, word(node, 2))
        if not word(node, 3):
            return not found
        return fits(word(node, 3), found, work)
    if kind == at.OBJECT:
        set_word(word(work, OBJECTS), word(node, 2), value)
        return not word(node, 3) or fits(word(node, 3), value, work)
    if kind == at.IN_CLASS:
        return api._PyType_Lookup(value, word(node, 2)) == word(node, 3)
    if kind == at.CELL:
        return fits(word(node, 2), word(value, at.PAYLOAD), work)
    return members_fit(node, value, work)


def satisfies(predicate: int, value: int) -> int:
    api.Py_IncRef(value)
    answer = api.PyObject_CallOneArg(predicate, value)
    api.Py_DecRef(answer)
    api.Py_DecRef(value)
    return answer == word(shared, at.TRUE)


def members_fit(node: int, value: int, work: int) -> int:
    count = word(node, 2)
    if word(node, 0) == at.TUPLE:
        if word(value, at.LENGTH) != count:
            return 0
        for n in range(count):
            if not fits(word(node, 3 + n), word(value, at.ITEMS + n), work):
                return 0
    else:
        for n in range(count):
            member = api.PyObject_GetAttr(value, word(node, 3 + 2 * n))
            if not fits(word(node, 4 + 2 * n), hold(member, work), work):
                return 0
    return 1


def hold(reference: int, work: int) -> int:
    """Own a reference until the launch ends, as another thread may take the member out of its record."""
    set_word(word(work, HELD), word(work, HELD_COUNT), reference)
    set_word(work, HELD_COUNT, word(work, HELD_COUNT) + 1)
    return reference


def read_integer(value: int, target: int, position: int) -> int:
    overflow = stack(1)
    set_word(target, position, api.PyLong_AsLongLongAndOverflow(value, overflow))
    return not int32(overflow)


def range_fits(value: int, axis: int, unit_step: int) -> int:
    return (
        read_integer(word(value, at.RANGE_STOP), axis, SIZE)  # only to see that it fits a word
        and read_integer(word(value, at.RANGE_LENGTH), axis, SIZE)
        and read_integer(word(value, at.RANGE_START), axis, START)
        and read_integer(word(value, at.RANGE_STEP), axis, STEP)
        and (word(axis, STEP) == 1) == unit_step
    )


def numpy_fits(node: int, array: int, work: int) -> int:
    flags = int32(array + 8 * at.NUMPY_FLAGS)
    return (
        word(array, at.NUMPY_DTYPE) == word(node, at.DTYPE)
        and int32(array + 8 * at.NUMPY_NDIM) == word(node, at.NDIM)
        and flags & at.NUMPY_ALIGNED
        and (flags & at.NUMPY_WRITABLE or not word(node, at.WRITTEN))
        and layout_fits(
            node, word(array, at.NUMPY_DATA), word(array, at.NUMPY_SHAPE), word(array, at.NUMPY_STRIDES), work
        )
    )


def device_array_fits(node: int, array: int, work: int) -> int:
    ndim = word(node, at.NDIM)
    if (
        word(array, at.ARRAY_BACKEND) != word(node, at.BACKEND)
        or word(array, at.ARRAY_DTYPE) != word(node, at.DTYPE)
        or word(word(array, at.ARRAY_SHAPE), at.LENGTH) != ndim
        or (word(node, at.WRITTEN) and word(array, at.ARRAY_WRITABLE) != word(shared, at.TRUE))
    ):
        return 0
    allocation = word(array, at.ARRAY_ALLOCATION)
    if word(node, at.MAY_SHARE) and word(allocation, at.ALLOCATION_SHARED) == word(shared, at.TRUE):
        if not satisfies(word(node, at.MAY_SHARE), allocation):
            return 0
    shape = stack(ndim)
    strides = stack(ndim)
    for axis in range(ndim):
        set_word(shape, axis, api.PyLong_AsLongLong(word(word(array, at.ARRAY_SHAPE), at.ITEMS + axis)))
        set_word(strides, axis, api.PyLong_AsLongLong(word(word(array, at.ARRAY_STRIDES), at.ITEMS + axis)))
    return layout_fits(node, api.PyLong_AsLongLong(word(array, at.ARRAY_ADDRESS)), shape, strides, work)


def layout_fits(node: int, address: int, shape: int, strides: int, work: int) -> int:
    """Also writes the array's words in the block, and its span."""
    ndim = word(node, at.NDIM)
    itemsize = word(node, at.ITEMSIZE)
    target = word(work, BLOCK) + 8 * word(node, at.DESTINATION)
    set_word(target, 0, address)
    low = address
    high = address + itemsize
    is_empty = 0
    for axis in range(ndim):
        set_word(target, 1 + axis, word(shape, axis))
        set_word(target, 1 + ndim + axis, word(strides, axis) >> word(node, at.STRIDE_SHIFT))
        is_empty |= word(shape, axis) == 0
        if word(strides, axis) < 0:
            low += (word(shape, axis) - 1) * word(strides, axis)
        else:
            high += (word(shape, axis) - 1) * word(strides, axis)
    span = word(work, SPANS) + 16 * word(node, at.SPAN)
    set_word(span, 0, low * (not is_empty))
    set_word(span, 1, high * (not is_empty))
    if is_empty or not ndim:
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
        a = word(work, SPANS) + 16 * word(rows, 1 + 2 * n)
        b = word(work, SPANS) + 16 * word(rows, 2 + 2 * n)
        if word(a, 0) < word(b, 1) and word(b, 0) < word(a, 1):
            return 0
    block = word(work, BLOCK)
    rows = word(plan, at.DISTANCES)
    for n in range(word(rows, 0)):
        if word(block, word(rows, 1 + 3 * n)) - word(block, word(rows, 2 + 3 * n)) != word(rows, 3 + 3 * n):
            return 0
    return 1


def is_approved(plan: int, block: int) -> int:
    rows = word(plan, at.WATCHED)
    numbers = api.PyTuple_New(word(rows, 0))
    if not numbers:
        return 0
    complete = 1
    for n in range(word(rows, 0)):
        number = api.PyLong_FromLongLong(word(block, word(rows, 1 + n)))
        set_word(numbers, at.ITEMS + n, number)
        complete &= number != 0
    approved = complete and satisfies(word(plan, at.APPROVE), numbers)
    api.Py_DecRef(numbers)
    return approved


def fill_groups(plan: int, axes: int) -> int:
    rank = word(plan, at.RANK)
    total = 1
    for n in range(rank):
        size = word(axes, AXIS_WORDS * n + SIZE)
        if size < 1 or (n and size > INT64_MAX // total):
            return 0
        total *= size
    if word(plan, at.CHOOSE) and not choose_workgroup(word(plan, at.CHOOSE), rank, axes):
        return 0
    for n in range(rank):
        axis = axes + 8 * AXIS_WORDS * n
        if word(plan, at.WHOLE_GROUPS) and word(axis, SIZE) % word(axis, WIDTH):
            return 0
        set_word(axis, GROUPS, (word(axis, SIZE) - 1) // word(axis, WIDTH) + 1)
    return 1


def choose_workgroup(choose: int, rank: int, axes: int) -> int:
    shape = api.PyTuple_New(rank)
    if not shape:
        return 0
    for n in range(rank):
        size = api.PyLong_FromLongLong(word(axes, AXIS_WORDS * n + SIZE))
        if not size:
            api.Py_DecRef(shape)
            return 0
        set_word(shape, at.ITEMS + n, size)
    workgroup = api.PyObject_CallOneArg(choose, shape)
    api.Py_DecRef(shape)
    if not workgroup:
        return 0
    for n in range(rank):
        set_word(axes, AXIS_WORDS * n + WIDTH, api.PyLong_AsLongLong(word(workgroup, at.ITEMS + n)))
    api.Py_DecRef(workgroup)
    return 1

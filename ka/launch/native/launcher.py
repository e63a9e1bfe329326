"""Machine code that makes a call which `matching` has found to fit a plan. Python never runs it.

Most functions give what the call is to give: a new reference, 0 with an error set, or else `MISSED`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ka.abi import contract
from ka.abi.block import AXIS_WORDS, GROUPS, SIZE, WORD_BYTES, WORKGROUP, axis_word
from ka.launch.native import tables as at

if TYPE_CHECKING:
    from ka.machine.words import array, c, c_int, call_int, set_word, stack, symbols, word

FIRST_AXIS = WORD_BYTES * axis_word(0)
MISSED = 1  # nothing was done


def length(sequence: int) -> int:
    return word(sequence + word(symbols.offsets, at.LENGTH), 0)


def item(sequence: int, n: int) -> int:
    return word(sequence + word(symbols.offsets, at.ITEMS), n)


def launch(site: int, args: int, count: int, names: int) -> int:
    """`CallSite.__call__`, as a `METH_FASTCALL | METH_KEYWORDS` function."""
    plans, result = word(site + word(symbols.offsets, at.SITE_PLANS), 0), MISSED
    if plans:
        c.Py_IncRef(plans)  # another thread may replace them while this one runs without the GIL
        for n in range(length(plans)):
            result = attempt(c.PyLong_AsLongLong(item(item(plans, n), 0)), args, count, names)
            if result != MISSED:
                break
        c.Py_DecRef(plans)
    if result != MISSED:
        return result
    fallback = c.PyObject_GetAttr(site, word(symbols.shared, at.FALLBACK_NAME))
    result = c.PyObject_Vectorcall(fallback, args, count, names) if fallback else 0
    c.Py_DecRef(fallback)
    return result


def missed() -> int:
    """Ordinary errors are dropped, as the Python path meets them again. Ctrl-C is kept."""
    if c.PyErr_Occurred():
        if not c_int.PyErr_ExceptionMatches(word(symbols.shared, at.EXCEPTION)):
            return 0
        c.PyErr_Clear()
    return MISSED


def frames_are_intercepted() -> int:
    """As by torch.compile, which would trace any Python that handles arrays. The Python path can keep it out."""
    evaluator: int = c._PyInterpreterState_GetEvalFrameFunc(c.PyInterpreterState_Get())
    return evaluator != word(symbols.shared, at.DEFAULT_EVALUATOR)


def attempt(plan: int, args: int, count: int, names: int) -> int:
    if count != word(plan, at.POSITIONAL) or (names == 0) != (word(plan, at.KEYWORDS) == 0):
        return MISSED
    if word(plan, at.AFTER) and frames_are_intercepted():
        return MISSED
    template = word(plan, at.TEMPLATE)
    block = stack(word(template, 0))
    for n in range(word(template, 0)):
        set_word(block, n, word(template, 1 + n))
    work = stack(at.WORK_WORDS)
    set_word(work, at.BLOCK, block)
    set_word(work, at.BOUNDS, stack(2 * word(plan, at.ARRAYS)))
    set_word(work, at.REFERENCES, stack(word(plan, at.HELD)))
    set_word(work, at.REFERENCE_COUNT, 0)
    set_word(work, at.PLACES, stack(word(plan, at.OBJECTS)))
    set_word(word(work, at.PLACES), word(plan, at.QUEUE_PLACE), word(plan, at.DEFAULT_QUEUE))
    set_word(work, at.IS_INDIRECT, not word(plan, at.ENTRY_ADDRESS))
    if c.plan_fits(plan, args, names, work):
        result = launch_directly(plan, work) if may_be_direct(plan, work) else MISSED
        if result == MISSED and word(plan, at.HANDOVER) and not frames_are_intercepted():
            result = hand_over(plan, work)
    else:
        result = missed()
    for n in range(word(work, at.REFERENCE_COUNT)):
        c.Py_DecRef(word(word(work, at.REFERENCES), n))
    return result


def queue_of(plan: int, work: int) -> int:
    return word(word(work, at.PLACES), word(plan, at.QUEUE_PLACE))


def entry_word(plan: int, work: int) -> int:
    return word(word(work, at.BLOCK), word(word(plan, at.TEMPLATE), 0) - 1)


def may_be_direct(plan: int, work: int) -> int:
    """See Note [Watched memory]. A plan without a handover is for launch records, which `submit` has checked."""
    if word(work, at.IS_INDIRECT) or length(word(symbols.shared, at.OPEN_PROFILES)):
        return 0
    if word(plan, at.HANDOVER) and length(word(symbols.shared, at.WATCHING_SHARED)):
        return 0
    if queue_of(plan, work) != word(plan, at.DEFAULT_QUEUE):
        if not word(plan, at.KEEP) or not entry_word(plan, work) or frames_are_intercepted():
            return 0
        if length(word(symbols.shared, at.WATCHING)):  # `Queue.submit` then orders it with the other queues
            return 0
    return has_no_recorder()


def has_no_recorder() -> int:
    """Finding a thread's own attributes takes a twentieth of a launch, so those of the last thread are kept."""
    thread, earlier = c.PyThreadState_GetID(c.PyThreadState_Get()), 0
    if thread != word(symbols.shared, at.LAST_THREAD):
        own = c.PyObject_GetAttr(word(symbols.shared, at.THREAD), word(symbols.shared, at.DICT_NAME))
        if not own:
            c.PyErr_Clear()
            return 0
        earlier = word(symbols.shared, at.LAST_ATTRIBUTES)
        set_word(symbols.shared, at.LAST_ATTRIBUTES, own)
        set_word(symbols.shared, at.LAST_THREAD, thread if word(symbols.shared, at.HAS_REAL_THREADS) else -1)
    attributes = word(symbols.shared, at.LAST_ATTRIBUTES)
    recorder: int = c.PyDict_GetItemWithError(attributes, word(symbols.shared, at.RECORDER_NAME))
    if earlier:
        c.Py_DecRef(earlier)  # last, as it may let another thread run
    return not recorder or recorder == word(symbols.shared, at.NONE)


def launch_directly(plan: int, work: int) -> int:
    block = word(work, at.BLOCK)
    if word(plan, at.CHOOSE) and not choose_workgroup(plan, block + FIRST_AXIS):
        return missed()
    for n in range(word(plan, at.RANK)):
        axis = block + FIRST_AXIS + WORD_BYTES * AXIS_WORDS * n
        set_word(axis, GROUPS, (word(axis, SIZE) - 1) // word(axis, WORKGROUP) + 1)
    thread = c.PyEval_SaveThread()
    outcome = call_int(word(plan, at.ENTRY_ADDRESS), word(plan, at.ENTRY_CONTEXT), block, entry_word(plan, work))
    c.PyEval_RestoreThread(thread)
    if outcome == contract.DECLINED:
        return MISSED
    queue = queue_of(plan, work)
    if queue != word(plan, at.DEFAULT_QUEUE) and not tell(
        word(plan, at.KEEP), queue, word(plan, at.ARRAY_PLACES), work
    ):
        return 0
    if word(plan, at.AFTER) and not tell(word(plan, at.AFTER), queue, word(plan, at.DESCRIPTIONS), work):
        return 0
    if outcome == contract.REPORTED and word(plan, at.DELIVER):
        delivered: int = c.PyObject_CallNoArgs(word(plan, at.DELIVER))
        return delivered
    c.Py_IncRef(word(symbols.shared, at.NONE))
    return word(symbols.shared, at.NONE)


def tell(function: int, queue: int, places: int, work: int) -> int:
    """Call it with the queue and a list of objects. Gives 0 if it raises."""
    objects = objects_at(places, work)
    result: int = c.PyObject_Vectorcall(function, array(queue, objects), 2, 0) if objects else 0
    c.Py_DecRef(objects)
    c.Py_DecRef(result)
    return result != 0


def choose_workgroup(plan: int, axes: int) -> int:
    rank, last, is_known = word(plan, at.RANK), word(plan, at.LAST_CHOICE), 1
    rows = stack(1 + rank)
    set_word(rows, 0, rank)
    for n in range(rank):
        set_word(rows, 1 + n, AXIS_WORDS * n + SIZE)
        is_known &= word(last, n) == word(axes, AXIS_WORDS * n + SIZE)
    if not is_known:
        shape = c.numbers_of(rows, axes)
        workgroup = c.PyObject_CallOneArg(word(plan, at.CHOOSE), shape) if shape else 0
        c.Py_DecRef(shape)
        if not workgroup:
            return 0
        for n in range(rank):
            set_word(last, n, word(axes, AXIS_WORDS * n + SIZE))
            set_word(last, rank + n, c.PyLong_AsLongLong(item(workgroup, n)))
        c.Py_DecRef(workgroup)
    for n in range(rank):
        set_word(axes, AXIS_WORDS * n + WORKGROUP, word(last, rank + n))
    return 1


def hand_over(plan: int, work: int) -> int:
    """The handover gives `NotImplemented` for a call that it leaves to the Python path."""
    key = c.numbers_of(word(plan, at.KEY), word(work, at.BLOCK))
    arrays = objects_at(word(plan, at.ARRAY_PLACES), work) if key else 0
    scalars = objects_at(word(plan, at.SCALAR_PLACES), work) if arrays else 0
    args = array(key, queue_of(plan, work), arrays, scalars)
    result: int = c.PyObject_Vectorcall(word(plan, at.HANDOVER), args, 4, 0) if scalars else 0
    c.Py_DecRef(key)
    c.Py_DecRef(arrays)
    c.Py_DecRef(scalars)
    if result == word(symbols.shared, at.NOT_IMPLEMENTED):
        c.Py_DecRef(result)
        return MISSED
    return result


def objects_at(places: int, work: int) -> int:
    """A new list, or 0."""
    found: int = c.PyList_New(word(places, 0))
    if found:
        for n in range(word(places, 0)):
            member = word(word(work, at.PLACES), word(places, 1 + n))
            c.Py_IncRef(member)
            c.PyList_SetItem(found, n, member)
    return found

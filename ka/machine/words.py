"""What `launcher` is written with. Every value there is a 64-bit word; `translate` gives these their meaning."""

from __future__ import annotations

from collections.abc import Callable

# These have no values in Python, so `launcher` imports them for type checkers alone.
word: Callable[[int, int], int]  # (address, n): the nth word from there
set_word: Callable[[int, int, int], None]
int32: Callable[[int], int]  # at an address
stack: Callable[[int], int]  # the address of that many words, which last until the function returns
shared: int  # the address of the words that `switch` fills in
call_entry: Callable[[int, int, int], int]  # an `Executable.native_entry`, its context and a block


class _Api:
    def __getattr__(self, name: str) -> Callable[..., int]:
        raise AttributeError(f"{name} can be called only from translated code")


api = _Api()

# The functions of CPython that are used: the LLVM type of the result, and the number of parameters.
API = {
    "Py_DecRef": ("void", 1),
    "Py_IncRef": ("void", 1),
    "PyDict_GetItem": ("i64", 2),
    "PyErr_Clear": ("void", 0),
    "PyErr_ExceptionMatches": ("i32", 1),
    "PyErr_Occurred": ("i64", 0),
    "PyEval_RestoreThread": ("void", 1),
    "PyEval_SaveThread": ("i64", 0),
    "PyLong_AsLongLong": ("i64", 1),
    "PyLong_AsLongLongAndOverflow": ("i64", 2),
    "PyLong_FromLongLong": ("i64", 1),
    "PyObject_CallNoArgs": ("i64", 1),
    "PyObject_CallOneArg": ("i64", 2),
    "PyObject_GenericGetDict": ("i64", 2),
    "PyObject_GetAttr": ("i64", 2),
    "PyObject_GetAttrString": ("i64", 2),
    "PyObject_RichCompareBool": ("i32", 3),
    "PyObject_Vectorcall": ("i64", 4),
    "PyTuple_New": ("i64", 1),
    "_PyType_Lookup": ("i64", 2),
}

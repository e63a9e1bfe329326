"""Finds the syntax tree of a live function.

Text is trusted only if it compiles to the function's own code, so an edited file never changes what runs.
"""

from __future__ import annotations

import ast
import linecache
import os
import sys
import tokenize
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple
from weakref import finalize

from ka import language, random
from ka.compiler.frontend.definitions import find_definition, nested_codes, owner_of, parse
from ka.locks import Lock

_KEPT_VERSIONS = 8
_MEMBERS_SEARCHED = 32
_TREE_FRAMES = 20_000
_FILES_KEPT_UNASKED = 100  # at one decoration, so that a large program still starts quickly
_OWN_PACKAGES = ("ka", "ka_cpu", "ka_cuda", "ka_debug", "ka_opencl", "ndrange")
_OWN_LIBRARY = (__package__, language.__name__, random.__name__)
_WRAPPERS = {
    property: "fget",
    staticmethod: "__func__",
    classmethod: "__func__",
    MethodType: "__func__",
    partial: "func",
}
_CLOUDPICKLED = "<dynamic-code>"  # the file name that cloudpickle gives to all code
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.alias)
_settings_lock = Lock(delays_forks=True)
_STANDARD = os.path.dirname(os.__file__)
_snapshots: dict[str, dict[tuple[int, int, int], list[str]]] = {}
_received: dict[tuple[str, str], None] = {}  # the file names and texts that came with pickles
_imported: dict[str, int] = {}  # the address of each module that has been looked at
_found: dict[int, Source] = {}  # by the address of a code object, while that lives


class Source(NamedTuple):
    node: ast.FunctionDef | ast.Lambda
    file: str
    lines: list[str]
    line_offset: int  # added to the tree's line numbers
    owner: str  # the enclosing class, whose name is part of `__private` names


class NoSource(Exception):
    """The message says why, and what to do."""


def remember(function: Any) -> None:
    """Keep the present text of the files that `function` is likely to need."""
    files = {each.__code__.co_filename for each in functions_reached([function]) if _is_editable(each.__globals__)}
    for file in files.union(islice(_newly_imported(), _FILES_KEPT_UNASKED)):
        _snapshot(file)


def functions_reached(roots: list[Any]) -> list[FunctionType]:
    """The functions among `roots`, and those that the user's own code leads to from there."""
    pending, seen = roots.copy(), {}
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        cls = type(value)
        if cls is FunctionType:
            if _is_editable(value.__globals__):
                pending += _mentioned(value)
            pending += vars(value).values()  # its custom rule, or what it wraps
        elif issubclass(cls, type):
            if _is_editable(getattr(sys.modules.get(value.__module__), "__dict__", {})):
                pending += [*vars(value).values(), *value.__bases__]
        elif cls in _WRAPPERS:
            pending.append(getattr(value, _WRAPPERS[cls]))
        elif cls in (tuple, list, dict):
            pending += islice(value.values() if cls is dict else value, _MEMBERS_SEARCHED)
        elif cls is not ModuleType:
            pending.append(cls)
            if callable(value):  # perhaps a kernel, or a function under numba.njit
                pending.append(getattr(value, "__dict__", {}).get("__wrapped__"))
    return [value for value in seen.values() if type(value) is FunctionType]


def definitions_of(functions: Iterable[FunctionType]) -> list[tuple[str, str]]:
    """File names and texts that let another process `find` copies of these functions."""
    texts: dict[tuple[str, str], None] = {}
    for function in functions:
        with suppress(NoSource):  # an error only if a kernel calls it
            found = find(function)
            texts[found.file, "".join(found.lines)] = None
    return [(file, _only_definitions(text)) for file, text in texts]


@lru_cache(maxsize=256)
def _only_definitions(text: str) -> str:
    """The same lines, but blank for a statement that neither defines nor imports anything."""
    lines = text.split("\n")
    with room_for_deep_trees(), without_warnings():
        statements = parse(text).body
    blank: set[int] = set()
    kept: set[int] = set()  # two statements may share a line
    for statement in statements:
        is_needed = any(isinstance(node, _DEFINITIONS) for node in ast.walk(statement))
        (kept if is_needed else blank).update(range(statement.lineno - 1, statement.end_lineno or 0))
    for number in blank - kept:
        lines[number] = ""
    return "\n".join(lines)


def receive(texts: Iterable[tuple[str, str]]) -> None:
    """Take what `definitions_of` gave in another process."""
    _received.update(dict.fromkeys(texts))


def _newly_imported() -> Iterator[str]:
    """The user's own files, newest first: a helper may yet come from any of them, as an argument or a method."""
    for name, module in reversed(list(sys.modules.items())):
        if _imported.get(name) != id(module) and type(module) is ModuleType:
            _imported[name] = id(module)
            file = vars(module).get("__file__")
            if not isinstance(file, str) or file.startswith(_STANDARD) or not file.endswith(".py"):
                continue
            if "-packages" not in file and name.partition(".")[0] not in _OWN_PACKAGES:
                yield file


def _is_editable(scope: dict[str, Any]) -> bool:
    return not is_library(scope.get("__name__")) and "-packages" not in str(scope.get("__file__"))


@contextmanager
def without_warnings() -> Iterator[None]:
    with _settings_lock, warnings.catch_warnings():  # two threads in there could leave the filter on for good
        warnings.simplefilter("ignore")
        yield


@contextmanager
def room_for_deep_trees() -> Iterator[None]:
    """Each `elif` is a level of the tree, and Python compiles more levels from text than it lets a function recurse."""
    with _settings_lock:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit + _TREE_FRAMES)
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)


def is_library(module: Any) -> bool:
    """Whether the module of that name is Python's, NumPy's, Numba's or ka's own, and so never changes."""
    package = module.partition(".")[0] if isinstance(module, str) else ""
    if package in sys.stdlib_module_names:  # unless it is the user's own wave.py
        return (getattr(sys.modules.get(package), "__file__", None) or _STANDARD).startswith(_STANDARD)
    if package == "ka":
        return module == "ka" or bool(module.startswith(_OWN_LIBRARY))
    return package in ("numpy", "ml_dtypes", "numba")


def is_single_dispatch(function: Any) -> bool:
    """Whether `functools.singledispatch` made it."""
    is_wrapper = type(function) is FunctionType and function.__globals__.get("__name__") == "functools"
    return is_wrapper and hasattr(function, "registry")


def _mentioned(function: FunctionType) -> list[Any]:
    names = {name for code in nested_codes(function.__code__) for name in code.co_names}
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    values += function.__defaults__ or ()
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # not assigned yet
            pass
    modules = set()
    for value in values:  # grows on the way
        if isinstance(value, ModuleType) and value not in modules and _is_editable(vars(value)):
            modules.add(value)
            values += [vars(value)[name] for name in names if name in vars(value)]
    return values


def _snapshot(file: str) -> None:
    try:
        status = os.stat(file)
        versions = _snapshots.setdefault(file, {})
        stamp = (status.st_mtime_ns, status.st_ctime_ns, status.st_size)
        if stamp not in versions:
            with tokenize.open(file) as stream:
                versions[stamp] = stream.readlines()
            if len(versions) > _KEPT_VERSIONS:
                del versions[next(iter(versions))]
    except (OSError, SyntaxError, ValueError):  # `find` has other places to look
        pass


def find(function: FunctionType) -> Source:
    code = function.__code__
    if id(code) not in _found:
        _found[id(code)] = _search(function)
        finalize(code, _found.pop, id(code), None).atexit = False
    return _found[id(code)]


def _search(function: FunctionType) -> Source:
    code, any_text = function.__code__, False
    with room_for_deep_trees(), without_warnings():  # Python gave the text's warnings when it first compiled it
        for file, lines in _files(function):
            any_text = any_text or bool(lines)
            if found := find_definition(function, lines):
                return Source(found[0], file, lines, found[1], owner_of(code))
    if code.co_filename == _CLOUDPICKLED:
        raise NoSource(
            f"{code.co_name} came from another process without its source. Define it in a module, or use it in a "
            "kernel that is made before the work is sent: a pickled kernel takes its script's definitions along."
        )
    if any_text and not code.co_filename.startswith("<"):
        raise NoSource(
            f"the source of {code.co_name} in {code.co_filename} has changed since it was imported, unless a decorator "
            "or an import hook rewrote its code. Reload the module or restart Python, or leave out the rewriting."
        )
    raise NoSource(
        f"Python kept no source for {code.co_name}, which was defined in {code.co_filename}. "
        "Define it in a file, a notebook, IPython or `python -c`; for exec(), put the text in `linecache.cache` "
        "under the file name given to compile()."
    )


def _files(function: FunctionType) -> Iterator[tuple[str, list[str]]]:
    """The names and texts of the files that may define it."""
    code = function.__code__
    is_nameless = code.co_filename == _CLOUDPICKLED
    for file, text in reversed(list(_received)):
        if (is_nameless or file == code.co_filename) and code.co_name.strip("<>") in text:
            yield file, [line + "\n" for line in text.split("\n")]
    file = str(function.__globals__.get("__file__", _CLOUDPICKLED)) if is_nameless else code.co_filename
    for lines in _texts(function, file):
        yield file, lines


def _texts(function: FunctionType, file: str) -> Iterator[list[str]]:
    known = list(_snapshots.get(file, {}).values())
    yield from reversed(known)
    _snapshot(file)
    yield from [lines for lines in _snapshots.get(file, {}).values() if lines not in known]
    yield linecache.getlines(file, function.__globals__)
    if interactive := getattr(linecache, "_getlines_from_code", None):  # the prompt of Python 3.13
        yield interactive(function.__code__)
    if file.startswith("<timed") and (ipython := sys.modules.get("IPython")) and (shell := ipython.get_ipython()):
        for cell in reversed(shell.history_manager.input_hist_raw):  # %%time keeps no text of its own
            yield cell.splitlines(keepends=True)[1:]
    if file == "<string>":
        for flag, argument in zip(sys.orig_argv, [*sys.orig_argv[1:], ""]):
            if flag.startswith("-") and not flag.startswith("--") and "c" in flag:
                command = flag.partition("c")[2] or argument
                yield [line + "\n" for line in command.replace("\r\n", "\n").split("\n")]

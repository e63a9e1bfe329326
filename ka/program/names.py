"""The names that Python code uses, read from its bytecode."""

from __future__ import annotations

import dis
import sys
from functools import lru_cache
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from ka.tracebacks import is_own
from ka.trees import is_standard_module

_GLOBAL = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"})
_LOADS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_ATTR", "LOAD_METHOD"})
_LOADS |= {"LOAD_SUPER_ATTR", "LOAD_FROM_DICT_OR_DEREF", "IMPORT_FROM"}
_STORES = frozenset(f"{verb}_{noun}" for verb in ("STORE", "DELETE") for noun in ("GLOBAL", "DEREF", "ATTR"))
_IDLE = frozenset({"EXTENDED_ARG", "PUSH_NULL", "PRECALL", "NOP", "NOT_TAKEN"})


class UsedNames(NamedTuple):
    """Of variables and attributes alike, as nothing tells which object an attribute is taken from."""

    loaded: set[str]  # for any purpose but the next two
    appended: set[str]  # as in `name.append(...)`
    marked: set[str]  # as in `ka.eager(name)`
    stored: set[str]
    keys: set[str]  # as in `table["name"] = ...`
    globals: set[str]
    imports: set[tuple[str, int]]  # modules, each with the dots before it

    @classmethod
    def empty(cls) -> UsedNames:
        return cls(set(), set(), set(), set(), set(), set(), set())

    def include(self, other: UsedNames) -> None:
        for own, more in zip(self, other):
            own.update(more)  # type: ignore[attr-defined]

    def used(self) -> set[str]:
        return self.loaded | self.appended | self.marked | self.stored


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> UsedNames:
    """With those of the functions that it defines. A string counts as a name, since `getattr` may be given it."""
    names = UsedNames.empty()
    steps = [step for step in dis.get_instructions(code) if step.opname not in _IDLE]
    is_marking = False
    for n, (step, following) in enumerate(zip(steps, steps[1:])):
        name, is_load = step.argval, step.opname in _LOADS
        if step.opname in _GLOBAL:
            names.globals.add(name)
        if step.opname in _STORES:
            names.stored.add(name)
        elif step.opname == "LOAD_CONST" and type(name) is str and following.opname in ("STORE_SUBSCR", "COPY"):
            names.keys.add(name)
        elif step.opname == "IMPORT_NAME":
            names.imports.add((name, steps[n - 2].argval))
        elif is_load and following.opname in ("LOAD_ATTR", "LOAD_METHOD") and following.argval == "append":
            names.appended.add(name)
        elif is_load:
            (names.marked if is_marking and following.opname == "CALL" else names.loaded).add(name)
        is_marking = (is_load and name == "eager") or (is_marking and step.opname.startswith("LOAD_"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names.include(names_in(constant))
        for text in constant if isinstance(constant, tuple | frozenset) else (constant,):
            if isinstance(text, str):
                names.loaded.update([text] if "{" not in text else text.translate(_FIELD_MARKS).split())
    return names


_FIELD_MARKS = str.maketrans("{}.[]:!", " " * 7)  # as in "{0.time:.2f}"


def is_users(scope: Any) -> bool:
    """Whether the code of the module with these globals is watched. An installed package's is if that imports ka."""
    name = str(scope.get("__name__"))
    if is_own(name):
        return name.startswith("ka.testing.suite")
    if is_standard_module(name):
        return False
    return "-packages" not in str(scope.get("__file__")) or _imports_ka(name.partition(".")[0])


@lru_cache(maxsize=256)
def _imports_ka(package: str) -> bool:
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package]
    values = (value for module in modules for value in list(getattr(module, "__dict__", {}).values()))
    return any(is_own(_module_name(value)) for value in values)


def _module_name(value: Any) -> str:
    """NumPy's module has a class of ka's while a function is recorded, and is still NumPy's."""
    if issubclass(type(value), ModuleType):
        return str(object.__getattribute__(value, "__dict__").get("__name__"))  # which loads no lazy module
    return str(type(value).__module__)


def is_users_class(cls: type) -> bool:
    return is_users(getattr(sys.modules.get(cls.__module__), "__dict__", {"__name__": cls.__module__}))

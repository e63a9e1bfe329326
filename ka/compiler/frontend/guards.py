"""What a trace read from outside the kernel, so that a launch can tell when it is out of date."""

from __future__ import annotations

from enum import Enum
from types import BuiltinMethodType, CellType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ka.reads import MISSING as MISSING
from ka.reads import in_class
from ka.tracked import tied, tied_within
from ka.trees import IMMUTABLE_TYPE

if TYPE_CHECKING:
    from ka.compiler.frontend.pins import Pin

_COMPARED_BY_VALUE = (int, str, bytes, range, MethodType, BuiltinMethodType, np.dtype)  # methods are new at each read


class Watch(NamedTuple):
    """`kind` says how the value is read.

    "item"       `holder.get(key, MISSING)`, of a dict
    "cell"       `holder.cell_contents`
    "attribute"  `getattr(holder, key, MISSING)`
    "class"      `in_class(holder, key)`
    "contents"   a snapshot of a list, dict, set or array: a new object each time
    "stored"     the same of what a subclass of list or dict stores, whatever it overrides
    """

    holder: Any
    key: Any
    value: Any
    kind: str


class Guards:
    def __init__(self) -> None:
        self.watched: list[Watch] = []
        self.pins: dict[Any, Pin] = {}  # by their formulas. `hold` leaves them to the launch, which has the numbers.
        self._values: dict[tuple[int, Any, str], Any] = {}

    def hold(self) -> bool:
        """Whether everything that was read is unchanged."""
        for holder, key, value, kind in self.watched:
            now = holder.get(key, MISSING) if kind == "item" else _read(holder, key, kind)
            if now is not value and not same_constant(now, value):
                return False
        return True

    def item(self, holder: dict[Any, Any], key: Any) -> Any:
        return self._watch(holder, key, "item")

    def cell(self, holder: CellType) -> Any:
        return self._watch(holder, None, "cell")

    def attribute(self, holder: Any, name: str) -> Any:
        return self._watch(holder, name, "attribute")

    def in_class(self, cls: type, name: str) -> Any:
        return in_class(cls, name) if cls.__flags__ & IMMUTABLE_TYPE else self._watch(cls, name, "class")

    def contents(self, holder: Any) -> Any:
        return self._watch(holder, None, "contents")

    def stored_contents(self, holder: Any) -> Any:
        return self._watch(holder, None, "stored")

    def whole(self, value: Any, depth: int = 4) -> Any:
        """Watch what is inside a value that Python itself is about to work on."""
        members: Any = ()
        if isinstance(value, tuple | list | set | dict):
            members = value if isinstance(value, tuple) else self.contents(value)
        elif type(getattr(value, "__dict__", None)) is dict and not callable(value):
            members = () if isinstance(value, ModuleType | Enum) else self.contents(vars(value))
        for member in members if depth else ():
            self.whole(member, depth - 1)
        return value

    def _watch(self, holder: Any, key: Any, kind: str) -> Any:
        place = (id(holder), key, kind)
        if place not in self._values:
            self._values[place] = value = tied_within(_read(holder, key, kind))
            self.watched.append(Watch(holder, key, value, kind))
        return self._values[place]


def _read(holder: Any, key: Any, kind: str) -> Any:
    if kind == "attribute":
        return getattr(holder, key, MISSING)
    if kind == "item":
        return holder.get(key, MISSING)
    if kind == "class":
        return in_class(holder, key)
    if kind == "cell":
        try:
            return holder.cell_contents
        except ValueError:
            return MISSING
    if kind == "stored":
        return tuple(dict.items(holder) if isinstance(holder, dict) else list.__iter__(holder))
    if isinstance(holder, np.ndarray):
        return holder.flags.writeable, holder.shape, holder.dtype, holder.tobytes()
    return tuple(holder.items() if hasattr(holder, "items") else holder)


def same_constant(a: Any, b: Any) -> bool:
    """Whether two values compile alike: NaN is like itself, but 1 is not like 1.0, nor 0.0 like -0.0."""
    if a is b:
        return True
    a, b = tied(a), tied(b)
    if type(a) is not type(b):
        return False
    if isinstance(a, np.generic):
        return bool(a.tobytes() == b.tobytes())
    if isinstance(a, float | complex):
        return repr(a) == repr(b)
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same_constant, a, b))
    if isinstance(a, slice):
        return same_constant((a.start, a.stop, a.step), (b.start, b.stop, b.step))
    return isinstance(a, _COMPARED_BY_VALUE) and bool(a == b)

"""What expressions evaluate to, beside plain Python objects, which stand for themselves.

Tuples and named tuples are real ones whose members are any of these. A plain list or dict always belongs to the
user's program, and is read through guards.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from itertools import count
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ka.compiler.frontend import kinds
from ka.compiler.frontend.kinds import Kind
from ka.errors import LaunchError
from ka.ir import Block, Const, Memory, Value
from ka.location import Location

if TYPE_CHECKING:
    from ka.compiler.frontend.context import Frame


class Abstract:
    """A value that exists only in a trace."""

    __slots__ = ()
    description = "a value"


class Number(Abstract):
    """A number known only at run time. Made by `number`."""

    __slots__ = ("classes", "instance", "kind", "parts")

    def __init__(
        self,
        kind: Kind,
        parts: tuple[Value, ...],
        classes: frozenset[type] = frozenset(),
        instance: Argument | None = None,
    ) -> None:
        self.kind = kind
        self.parts = parts  # two if complex
        self.classes = classes  # those that it may have, if any is a subclass such as an IntEnum
        self.instance = instance  # where such a number's attributes are, if that is known


def number(kind: Kind, *parts: Value) -> Any:
    """A plain Python or NumPy number if the parts are constants."""
    if type(parts[0]) is Const and type(parts[-1]) is Const:
        plain = complex(parts[0].value, parts[-1].value) if kind.is_complex else parts[0].value
        return plain if kind.weak else kind.dtype.type(plain)
    return Number(kind, parts)


def integer(value: Value) -> Any:
    return number(kinds.WEAK_INT, value)


def boolean(value: Value) -> Any:
    return number(kinds.WEAK_BOOL, value)


def kind_of(value: Any) -> Kind | None:
    return value.kind if type(value) is Number else kinds.of_constant(value)


def subclasses_of(value: Any) -> frozenset[type]:
    """`Number.classes`, of any number."""
    cls = type(value)
    if cls is Number:
        return value.classes  # type: ignore[no-any-return]
    return frozenset() if cls in kinds.WEAK or cls.__module__ == "numpy" else frozenset({cls})


class View(Abstract):
    """An array or a part of one. Its axis `n` runs along the root's axis `axes[n]`, from that axis's start."""

    description = "an array"

    def __init__(
        self,
        root: Memory | np.ndarray[Any, Any],
        name: str,
        kind: Kind,
        axes: tuple[int, ...],
        starts: tuple[Value, ...],
        steps: tuple[Value, ...],
        shape: tuple[Value, ...],
        origin: tuple[Value | None, ...],
    ) -> None:
        self.root = root  # a NumPy array is a constant table
        self.name = name
        self.kind = kind
        self.axes = axes
        self.starts = starts
        self.steps = steps
        self.shape = shape
        self.origin = origin  # of each axis, from `ka.offset`


ages = count()  # tells whether a value was made before a branch or loop began


class Mutable(Abstract):
    """Only code that runs exactly when `owner` does may add or remove members. With no owner it is read-only."""

    def __init__(self, owner: Block | None) -> None:
        self.owner = owner
        self.age = next(ages)
        self.copies = 0  # made by joins of paths


class Record(Mutable):
    """An instance of a dataclass or another class, or a dict."""

    is_copy = False  # made by a join of paths

    def __init__(self, cls: type, fields: dict[Any, Any], owner: Block | None = None) -> None:
        super().__init__(owner)
        self.cls = cls
        self.fields = fields


class List(Mutable):
    description = "a list"

    def __init__(self, members: list[Any], owner: Block | None = None) -> None:
        super().__init__(owner)
        self.members = members


class Argument(Mutable):
    """An object of the launch, which is also a `Record` or a `List`. Each member is read when it is first needed."""

    def __init__(self, position: int, name: str, cls: type) -> None:
        Mutable.__init__(self, None)
        self.position = position
        self.name = name
        self.cls = cls

    def is_plain(self) -> bool:
        """Whether it is small and holds no cycle, so that it may be copied member by member."""
        raise NotImplementedError


class Refused(Abstract):
    """A member of an argument that a kernel cannot take. An error only if it is used."""

    description = "a member that a kernel cannot take"

    def __init__(self, message: str) -> None:
        self.message = message

    def report(self, location: Location | None) -> NoReturn:
        raise LaunchError(self.message, location)


class DictView(Abstract):
    """The values or items of a dict that the kernel made, which follow later stores."""

    description = "a view of a dict"

    def __init__(self, holder: Record, with_keys: bool) -> None:
        self.holder = holder
        self.with_keys = with_keys

    @property
    def members(self) -> list[Any]:
        return list(self.holder.fields.items() if self.with_keys else self.holder.fields.values())


class Choice(Abstract):
    """One of several values that have no common type, picked at run time by the int64 `selector`."""

    def __init__(self, selector: Value, options: tuple[Any, ...]) -> None:
        self.selector = selector
        self.options = options


class Unusable(Abstract):
    """What a variable holds after paths that left it with no one meaning. An error only if it is read."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


class Closure(Abstract):
    """A function defined inside a kernel."""

    description = "a function"

    def __init__(self, node: ast.FunctionDef | ast.Lambda, frame: Frame, defaults: dict[str, Any]) -> None:
        self.node = node
        self.frame = frame
        self.defaults = defaults


class Partial(Abstract):
    """A bound method, or the result of `functools.partial`."""

    description = "a function"

    def __init__(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any] | None = None) -> None:
        self.function = function
        self.args = args
        self.keywords = keywords or {}


class Builtin(Abstract):
    """A function of the compiler's own, called as `handler(trace, *args)`."""

    description = "a function"

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler


class Range(Abstract):
    description = "a range of run-time length"

    def __init__(self, start: Any, step: Any, count: Any) -> None:
        self.start = start
        self.step = step
        self.count = count


class Series(Abstract):
    """An iterator of `count` members, of which `member(n)` makes one. Loops unroll it if `unrolled`."""

    description = "an iterator"

    def __init__(self, count: Any, member: Callable[[Any], Any], unrolled: bool, filtered: bool = False) -> None:
        self.count = count
        self.member = member  # if `filtered`, gives whether the member is kept and a function that makes it
        self.unrolled = unrolled
        self.filtered = filtered
        self.consumed = False


class Text(Abstract):
    """A string with run-time numbers in it: each piece is a string, or (number, format, as_repr)."""

    description = "a string with run-time values"

    def __init__(self, pieces: list[Any]) -> None:
        self.pieces = pieces


def is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(is_constant, tuple.__iter__(value)))
    if isinstance(value, slice):
        return is_constant((value.start, value.stop, value.step))
    return not isinstance(value, Abstract)


def class_of(value: Any) -> type:
    """The class that the value would have in Python."""
    if isinstance(value, Number):
        return next(iter(value.classes)) if len(value.classes) == 1 else value.kind.python_type
    if isinstance(value, Record | Argument):
        return value.cls
    return _CLASSES.get(type(value), type(value))


_CLASSES: dict[type, type] = {View: np.ndarray, List: list, Range: range, Text: str, Closure: type(class_of)}

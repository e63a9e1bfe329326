"""What expressions evaluate to, beside plain Python objects, which stand for themselves.

More are beside their operations: `arrays.View`, `ranges.Range`, `text.Text`, `inlining.Closure`.

Tuples and named tuples are real ones whose members are any of these. A plain list or dict always belongs to the
user's program, and is read through guards.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count
from types import GeneratorType
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from ka.compiler.frontend import kinds
from ka.compiler.frontend.kinds import Kind
from ka.compiler.frontend.registry import Handler, run_handler
from ka.errors import LaunchError
from ka.ir import Block, Const, Value
from ka.location import Location

if TYPE_CHECKING:
    from ka.compiler.frontend.context import CallFrame, Ending, Keywords, Trace

Parts: TypeAlias = tuple[Any, Sequence[Any]]  # a key, and the members. Values with equal keys join member by member.


class Abstract:
    """A value that exists only in a trace. A subclass overrides the operations that it has.

    NotImplemented leaves an operation to the general rules of `operators`, `subscripts` and `sequences`, which know
    the user's special methods and Python's containers, and refuse the rest. Attributes are in `registry`.
    """

    __slots__ = ()
    description = "a value"
    cls: Any = None  # the class that it has in Python, if a kernel can tell
    can_join = True  # it may leave a run-time branch or loop

    def as_number(self, t: Trace) -> Any:
        """The number that it stands for, or else itself."""
        return self

    def truth(self, t: Trace) -> Any:
        """A number that is true when this is."""
        return NotImplemented

    def length(self, t: Trace) -> Any:
        return NotImplemented

    def iterate(self, t: Trace) -> IndexedIterator | None:
        return None

    def contains(self, t: Trace, member: Any) -> Any:
        return NotImplemented

    def get_item(self, t: Trace, key: Any) -> Any:
        return NotImplemented

    def set_item(self, t: Trace, key: Any, value: Any) -> Any:
        return NotImplemented

    def get_attribute(self, t: Trace, name: str) -> Any:
        """For names that depend on the value."""
        return NotImplemented

    def set_attribute(self, t: Trace, name: str, value: Any) -> Any:
        return NotImplemented

    def operate(self, t: Trace, name: str, *operands: Any) -> Any:
        """An operator or comparison, named as in Python's `operator` module. This is among the operands."""
        return NotImplemented

    def update(self, t: Trace, name: str, operand: Any, apply: Callable[[Any, Any], Any]) -> Any:
        """An operator in place. `apply` is its plain form."""
        return NotImplemented

    def take_apart(self) -> Parts | None:
        """None if it crosses a join of paths only as itself."""
        return None

    def put_together(self, members: list[Any]) -> Any:
        """A value like this one, of other members."""
        raise NotImplementedError


class Number(Abstract):
    """A number known only at run time. Made by `number`."""

    __slots__ = ("classes", "instance", "kind", "parts")

    def __init__(
        self,
        kind: Kind,
        parts: tuple[Value, ...],
        classes: frozenset[type] = frozenset(),
        instance: LazyObject | None = None,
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
    return frozenset() if cls in kinds.WEAK or cls.__module__ in ("numpy", "ml_dtypes") else frozenset({cls})


ages = count()  # tells whether a value was made before a branch or loop began


class Mutable(Abstract):
    """Only code that runs exactly when `owner` does may add or remove members. With no owner it is read-only."""

    def __init__(self, owner: Block | None) -> None:
        self.owner = owner
        self.age = next(ages)
        self.copies = 0  # made by joins of paths


class Instance(Mutable):
    """An instance of a dataclass or another class, or a dict."""

    is_copy = False  # made by a join of paths

    def __init__(self, cls: type, fields: dict[Any, Any], owner: Block | None = None) -> None:
        super().__init__(owner)
        self.cls = cls
        self.fields = fields

    def take_apart(self) -> Parts:
        fields = self.fields
        return (self.cls, *fields), list(fields.values())

    def put_together(self, members: list[Any]) -> Instance:
        record = Instance(self.cls, dict(zip(self.fields, members)))
        record.is_copy = True
        return record


class List(Mutable):
    description = "a list"
    cls: Any = list

    def __init__(self, members: list[Any], owner: Block | None = None) -> None:
        super().__init__(owner)
        self.members = members

    def take_apart(self) -> Parts:
        members = self.members
        return (List, len(members)), members

    def put_together(self, members: list[Any]) -> List:
        return List(members)


class LazyObject(Mutable):
    """An object of the launch, which is also an `Instance` or a `List`. Each member is read when it is first needed."""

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
    can_join = False

    def __init__(self, holder: Instance, with_keys: bool) -> None:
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


class Poison(Abstract):
    """What a variable holds after paths that left it with no one meaning. An error only if it is read."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


class Function(Abstract):
    description = "a function"

    def call(self, t: Trace, args: list[Any], keywords: Keywords, ending: Ending | None) -> Any:
        raise NotImplementedError


class Builtin(Function):
    """A function of the compiler's own."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def call(self, t: Trace, args: list[Any], keywords: Keywords, ending: Ending | None) -> Any:
        return run_handler(t, self.handler, "this method", args, keywords)


class Partial(Function):
    """A bound method, or the result of `functools.partial`."""

    def __init__(self, function: Any, args: tuple[Any, ...], keywords: Keywords | None = None) -> None:
        self.function = function
        self.args = args
        self.keywords = keywords or {}

    def call(self, t: Trace, args: list[Any], keywords: Keywords, ending: Ending | None) -> Any:
        return t.call(self.function, [*self.args, *args], self.keywords | keywords, ending)

    def take_apart(self) -> Parts:
        # Methods of different classes stay apart, so that none is traced with another's `self`.
        joins = isinstance(self.function, Function | Choice) and not isinstance(self.function, Builtin)
        key = (Partial, None if joins else id(self.function), len(self.args), *self.keywords)
        return key, (self.function, *self.args, *self.keywords.values())

    def put_together(self, members: list[Any]) -> Partial:
        rest = iter(members)
        return Partial(next(rest), tuple([next(rest) for _ in self.args]), dict(zip(self.keywords, rest)))


class IndexedIterator(Abstract):
    """An iterator of `count` members, of which `member(n)` makes one. Loops unroll it if `unrolled`."""

    description = "an iterator"
    can_join = False

    def __init__(self, count: Any, member: Callable[[Any], Any], unrolled: bool, filtered: bool = False) -> None:
        self.count = count
        self.member = member  # if `filtered`, gives whether the member is kept and a function that makes it
        self.unrolled = unrolled
        self.filtered = filtered
        self.consumed = False

    def iterate(self, t: Trace) -> IndexedIterator:
        if self.consumed:
            t.refuse("this iterator has been used already, and is empty. Make it again, or make a tuple of it.")
        self.consumed = True
        return self


class GeneratorObject(Abstract):
    """An iterator that hands over its members itself, so that they have no positions. See `generators`."""

    description = "a generator"
    cls = GeneratorType
    can_join = False


class Lent(Abstract):
    """What a variable holds while a generator's `frame` keeps its value, as `name`."""

    def __init__(self, frame: CallFrame, name: str) -> None:
        self.frame = frame
        self.name = name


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
    return value.cls if isinstance(value, Abstract) and value.cls is not None else type(value)


def as_number(t: Trace, value: Any) -> Any:
    return value.as_number(t) if isinstance(value, Abstract) else value

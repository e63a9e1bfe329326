"""What a kernel asks of an object among its arguments. Each answer is an argument in its turn.

A trace makes its reads as it meets them. A later launch makes the same reads, and may use that trace if the answers
have the same types. So nothing is known of an object but what Python itself said at this launch.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ka.trees import instance_dict

if TYPE_CHECKING:
    from ka.signature import Spec


class _Missing:
    __slots__ = ()

    def __reduce__(self) -> str:
        return "MISSING"

    def __repr__(self) -> str:
        return "<absent>"


MISSING: Any = _Missing()  # the value of what is absent


class Read(NamedTuple):
    """`function(holder, *args)`, where `holder` is a position among the launch's objects."""

    name: str  # as the user would write it
    holder: int
    cls: type  # the holder's
    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    is_constant: bool = False  # a number or tuple that is part of the signature, such as a length
    other: int | None = None  # another object, which goes before `args`


class Reading:
    """The reads of a trace, in order. Traces that read alike share one, which is cheap to hash."""

    __slots__ = ("reads",)

    def __init__(self, reads: tuple[Read, ...]) -> None:
        self.reads = reads


class Reader(Protocol):
    """The objects among a launch's arguments, as the front end reads them."""

    objects: list[Any]  # by `ObjectSpec.position`
    arrays: list[Any]  # as `Kernel.arrays`
    scalars: list[Any]  # as `Kernel.scalars`

    def answer(self, read: Read) -> Any:
        """Make the read. This may run the user's code, and raise anything."""

    def add_answer(self, read: Read, value: Any) -> Spec:
        """Take `value` as a further argument of the launch."""

    def mark(self) -> tuple[int, ...]:
        """What `rewind` needs to come back to this point."""

    def rewind(self, mark: tuple[int, ...]) -> None:
        """Forget what has been added since `mark`."""


def in_class(cls: type, name: str) -> Any:
    """What a class gives its instances under `name`, before it is bound."""
    for base in cls.__mro__:
        if (found := base.__dict__.get(name, MISSING)) is not MISSING:
            return found
    return MISSING


def stored(holder: Any, name: str) -> Any:
    """The entry in an instance's own dict."""
    own = instance_dict(holder)
    return MISSING if own is None else dict.get(own, name, MISSING)


def keys(holder: dict[Any, Any]) -> tuple[Any, ...]:
    """Those that a subclass of dict stores, whatever it overrides."""
    return tuple((OrderedDict if isinstance(holder, OrderedDict) else dict).keys(holder))


def first(holder: Any, count: int) -> list[Any]:
    return list(islice(holder, count))


def itself(holder: Any) -> Any:
    """Read as a constant, this makes the whole object one, as `ka.Static` does."""
    return holder


class Pinned:
    """Equal only for one object, which it keeps alive so that no other can take its address."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pinned) and other.value is self.value


def compared(holder: Any, relation: Callable[[Any, Any], Any], constant: Pinned) -> bool:
    return bool(relation(holder, constant.value))

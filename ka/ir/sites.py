"""What a `check` or `print` says. The device sends back only numbers, and the host writes the text."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from ka.ir.builder import Builder
from ka.ir.nodes import Const, Op, Value
from ka.location import Location


class Term(NamedTuple):
    """The number `payload[slot] + offset`, or `offset` alone if there is no slot."""

    slot: int | None
    offset: int = 0


class Subscript(NamedTuple):
    """One axis of an access: it is good if `0 <= position < extent`."""

    position: Term
    extent: Term
    origin: Term = Term(None)  # the user wrote `position + origin`: from `ka.offset`
    from_end: bool = False  # the user wrote the negative literal `position - extent`


class Access(NamedTuple):
    array: str
    subscripts: tuple[Subscript, ...]
    item: tuple[Term, ...]  # the global id of the item that it is made for; empty unless that is another
    location: Location | None


class IndexSite(NamedTuple):
    """Accesses that one check covers, in program order. The first bad one is reported."""

    accesses: tuple[Access, ...]


class Field(NamedTuple):
    """A run-time number in a text. A complex one takes this slot and the next."""

    slot: int
    dtype: str  # NumPy's name
    weak: bool = False  # shown as a Python number
    format: str = ""  # as after the colon in an f-string
    as_repr: bool = False
    shape: tuple[int, ...] = ()  # of an array, whose elements take the slots from `slot` on


class TextSite(NamedTuple):
    """A line to print, or the message of a fault."""

    kind: str  # "print", or the name of the exception in `ka.errors`
    pieces: tuple[str | Field, ...]  # a print's own end of line is among them
    location: Location | None


Site: TypeAlias = IndexSite | TextSite


def check_index(
    builder: Builder,
    array: str,
    indices: list[Value],
    shape: list[Value],
    origin: list[Value] | None = None,
    from_end: list[bool] | None = None,
) -> None:
    """Emit the check that goes before an access. `indices` count from 0, whatever the origin."""
    ok = builder.bounds(indices, shape)
    if isinstance(ok, Const) and ok.value:
        return
    payload: dict[Value, int] = {}

    def term(value: Value) -> Term:
        return Term(None, value.value) if isinstance(value, Const) else Term(payload.setdefault(value, len(payload)))

    subscripts = tuple(
        Subscript(term(index), term(extent), term(origin[n]) if origin else Term(None), bool(from_end and from_end[n]))
        for n, (index, extent) in enumerate(zip(indices, shape))
    )
    builder.emit("check", (ok, *payload), attr=IndexSite((Access(array, subscripts, (), builder.location),)))


def checked_pairs(op: Op) -> list[tuple[Value, Value]]:
    """The indices and extents that an index check tests. Nothing for any other op."""
    test = op.args[0].op if isinstance(op.attr, IndexSite) else None
    return list(zip(test.args[::2], test.args[1::2])) if test and test.name == "bounds" else []

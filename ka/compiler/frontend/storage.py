"""Where the arrays that a kernel makes keep their elements, and the log of how it uses them.

Note [Small arrays]
A small array is an `arrays.View` of flat private memory, so views alias because they share that memory.
`promote_private` later turns the elements into values. An array of constants stays a table until the kernel is seen
to write it. One thing breaks the likeness to NumPy: a join of paths copies the elements of the array that it chose.
`aliasing` reads the log to prove that no program could tell.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ka.compiler.frontend.values import ages
from ka.ir import Block, Memory, Scope, const

if TYPE_CHECKING:
    from ka.compiler.frontend.context import Trace
    from ka.compiler.frontend.kinds import Kind
    from ka.location import Location

MAX_ELEMENTS = 1024
MAX_UNROLLED = 64  # elements that are written out one by one; more become loops


class Made:
    """The root of an array that the kernel made."""

    site: Location | None
    age: int
    made_in: Trace  # for joins, which are given only values
    keeps_identity: bool  # a join must not copy it, if it can do anything else
    # NumPy lays a result out as its operands are. This is in C order if these views are; None if that is unknown.
    follows: tuple[Any, ...] | None

    def register(self, t: Trace, follows: tuple[Any, ...] | None) -> None:
        self.site, self.age, self.follows = t.location, next(ages), follows
        self.keeps_identity = t.location in t.hints.by_reference
        self.made_in = t


class SmallMemory(Memory, Made):
    def __init__(self, t: Trace, kind: Kind, size: int, follows: tuple[Any, ...] | None) -> None:
        shape, strides = ((size, 2), (2, 1)) if kind.is_complex else ((size,), (1,))
        layout = [const(n) for n in shape], [const(n) for n in strides]
        super().__init__("an array", Scope.PRIVATE, kind.type, *layout, is_complex=kind.is_complex, location=t.location)
        self.register(t, follows)
        self._block: Block | None = None
        self._contents: dict[Any, Any] = {}
        t.small_memories.append(self)
        t.uses.append(AliasEvent("new", self))

    def contents(self, block: Block) -> dict[Any, Any]:
        """The numbers that are known to be at constant positions, for code at the end of `block`."""
        return self._contents if block is self._block else {}

    def note_store(self, block: Block, position: Any, value: Any) -> None:
        """`position` is None if only run time knows it."""
        if block is not self._block or position is None:
            self._block, self._contents = block, {}
        if position is not None:
            self._contents[position] = value

    def release(self) -> None:
        del self._block, self._contents, self.follows, self.made_in


class MadeTable(np.ndarray[Any, Any], Made):
    """Constants that the kernel worked out, flattened."""


class Copying:
    """A place where ka copies elements though NumPy may not. `problem` is the error if that shows."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.loop: Any = None  # the syntax of the loop that needs it


class AliasEvent(NamedTuple):
    """An entry of `Trace.uses`. That of a run-time loop is a list of them."""

    kind: str  # "new", "read", "write", "wait", "take" (into `copying`) or "give" (out of it)
    root: Any = None
    copying: Copying | None = None
    location: Location | None = None


def drop_unread(t: Trace) -> None:
    """Most temporaries are read only through `SmallMemory.contents`, so no pass need see their stores."""
    if not t.small_memories:
        return
    ops = list(t.kernel.body.walk())
    unread = set[Memory | None](t.small_memories) - {op.memory for op in ops if op.name != "store"}
    for block in t.kernel.body.all_blocks():
        block.ops = [op for op in block.ops if op.memory not in unread]
    for memory in t.small_memories:
        memory.release()

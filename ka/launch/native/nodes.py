"""Writes a plan's words, and those of its nodes that know nothing of kernels. `tables` has the format."""

from __future__ import annotations

import functools
import itertools
from array import array as packed
from collections.abc import Iterable, Sequence
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ka.abi import block
from ka.compiler.frontend.guards import MISSING, Guards, Watch, same_constant
from ka.launch.native import tables as at
from ka.memory.arrays import Array

if TYPE_CHECKING:
    from ka.launch.loading import LoadedKernel

_MAX_WORDS = 4096  # the block goes on the stack
_LISTS = (at.ARGUMENTS, at.READS, at.CONSTANTS, at.DISJOINT, at.DISTANCES)


class CallPlan(NamedTuple):
    address: int
    kept: list[Any]  # all that the words point at; never an argument's array


class Unplannable(Exception):
    """The launcher cannot check such a call, or another thread has changed its arguments since it was made."""


class PlanWriter:
    def __init__(self, rank: int, block_words: int, objects: int = 0) -> None:
        """The first places are for that many `objects`."""
        self.kept: list[Any] = []
        self.template = [0] * (block_words + 1)
        self.header = [0] * at.PLAN_WORDS
        self.header[at.RANK] = rank
        self.header[at.QUEUE_PLACE], self.header[at.OBJECTS] = objects, objects + 1
        self.lists: dict[int, list[int]] = {field: [] for field in _LISTS}

    def finish(self) -> CallPlan:
        if len(self.template) > _MAX_WORDS:
            raise Unplannable
        widths = {at.READS: at.READ_WORDS, at.CONSTANTS: 2, at.DISJOINT: 2, at.DISTANCES: 3}
        for field, words in (self.lists | {at.TEMPLATE: self.template}).items():
            self.header[field] = self.words(len(words) // widths.get(field, 1), *words)
        return CallPlan(self.words(*self.header), self.kept)

    def launch_by(self, loaded: LoadedKernel, entry: tuple[int, int], chooses_workgroup: bool) -> None:
        """Let calls that fit go straight to a native entry."""
        self.pin(loaded)
        self.header[at.ENTRY_ADDRESS], self.header[at.ENTRY_CONTEXT] = entry
        self.template[block.TAG_WORD] = loaded.tag
        for axis, width in enumerate(loaded.compiled.workgroup or ()):
            self.template[block.axis_word(axis, block.WORKGROUP)] = width
        if chooses_workgroup and not loaded.compiled.workgroup:
            self.header[at.CHOOSE] = self.pin(loaded.choose_workgroup)
            self.header[at.LAST_CHOICE] = self.words(*[0] * 2 * self.header[at.RANK])

    def pin(self, value: Any) -> int:
        self.kept.append(value)
        return id(value)

    def words(self, *words: int) -> int:
        self.kept.append(packed("q", words))
        return int(self.kept[-1].buffer_info()[0])

    def new_place(self) -> int:
        self.header[at.OBJECTS] += 1
        return self.header[at.OBJECTS] - 1

    def require(self, node: int, value: Any) -> None:
        """A check of an object that is no argument."""
        self.lists[at.CONSTANTS] += [node, self.pin(value)]

    def node(self, kind: int, cls: type | None, *words: int) -> int:
        return self.words(kind, self.pin(cls) if cls else 0, *words)

    def attributes(self, cls: type | None, nodes: dict[str, int]) -> int:
        self.header[at.HELD] += len(nodes)
        rows = [(self.pin(name), node) for name, node in nodes.items()]
        return self.node(at.FIELDS, cls, len(nodes), *itertools.chain(*rows))

    def members(self, nodes: Sequence[int], cls: type = tuple) -> int:
        return self.node(at.TUPLE, cls, len(nodes), *nodes)

    def entry(self, key: Any, node: int, may_be_absent: bool = False, cls: type | None = None) -> int:
        return self.node(at.ENTRY, cls, self.pin(key), node, may_be_absent or not node)

    def bits(self, cls: type, parts: Sequence[tuple[int, int, int, int, int]]) -> int:
        return self.node(at.BITS, cls, len(parts), *itertools.chain(*parts))

    def array_node(self, kind: int, cls: type | None, fields: dict[int, int]) -> int:
        self.header[at.ARRAYS] += 1
        return self.node(kind, cls, *[fields.get(field, 0) for field in range(at.NDIM, at.DESCRIPTION + 1)])

    def same(self, value: Any) -> int:
        return self.node(at.SAME, None, self.pin(value), 0)

    def equal(self, value: Any) -> int:
        """For options and names."""
        if type(value) is tuple:
            return self.members(list(map(self.equal, value)))
        if isinstance(value, list | np.ndarray | Array):  # these can change in place
            raise Unplannable
        return self.node(at.EQUAL, type(value), self.pin(value))

    def guards(self, watched: Iterable[Watch]) -> None:
        others = Guards()  # those that only Python can check
        for watch in watched:
            holder, key, value, kind = watch
            if kind == "attribute" and type(holder) in (ModuleType, FunctionType) and not hasattr(type(holder), key):
                if key in vars(holder) or type(holder) is FunctionType:
                    holder, kind = vars(holder), "item"  # the same answer, several times as fast
            unchanged = self.node(at.SAME, None, self.pin(value), self.pin(functools.partial(same_constant, value)))
            if kind == "item" and type(holder) is dict:
                node = self.entry(key, 0 if value is MISSING else unchanged)
            elif kind == "class":
                node = self.node(at.IN_CLASS, None, self.pin(key), 0 if value is MISSING else self.pin(value))
            elif kind == "cell" and value is not MISSING:
                node = self.node(at.CELL, None, unchanged)
            elif kind == "attribute" and value is not MISSING:
                node = self.attributes(None, {key: unchanged})
            else:
                others.watched.append(watch)
                continue
            self.require(node, holder)
        if others.watched:
            self.require(self.node(at.SAME, None, 0, self.pin(Guards.hold)), others)

"""Generates the function that tells whether a call is like a snapshot, and takes it apart."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from types import CellType, FunctionType
from typing import Any, TypeAlias

from ka import trees
from ka.custom_rules import detour_of
from ka.errors import LaunchError
from ka.fields import alignment
from ka.memory.arrays import Array
from ka.memory.interop.foreign import as_array
from ka.memory.views import address_of, is_writable, layout_of
from ka.program import inputs
from ka.program.jit import holders
from ka.program.jit.constants import are_alike, constant_key, contents_key
from ka.program.jit.holders import ATTRIBUTE, ITEM, OWN_DICT, TARGET, Variable
from ka.program.jit.snapshot import LINK, CallSnapshot, NodeKind, ValueNode, array_key
from ka.program.jit.source import FunctionText
from ka.reads import MISSING, Pinned
from ka.tracked import example

_MAX_PASSED = 256
_MAX_LISTED = 16  # constants in a container that each get a line
_SIMPLE = (int, float, str, bool)
# From the function, args and kwargs to the values of `known_nodes`, the arrays and the numbers.
Matcher: TypeAlias = Callable[[Any, Any, Any], tuple[list[Any], list[Array], list[Any]] | None]


def known_nodes(snapshot: CallSnapshot) -> list[ValueNode]:
    """Those that effects and results may refer to."""
    return [node for node in snapshot.nodes[1:] if type(node.value) is Variable or _has_identity(node)]


def _has_identity(node: ValueNode) -> bool:
    return node.kind not in (NodeKind.CONSTANT, NodeKind.NUMBER) and not holders.is_immutable(node.value)


def matcher(snapshot: CallSnapshot) -> Matcher:
    return _MatcherWriter(snapshot).matcher


class _Overlap:
    """Whether arrays overlap as a snapshot's did. Their layouts are known, so that follows from their addresses."""

    def __init__(self, groups: Hashable) -> None:
        self._groups = groups
        self.passed: set[tuple[int, ...]] = set()

    def __call__(self, arrays: list[Array], addresses: tuple[int, ...]) -> bool:
        if inputs.groups(arrays) != self._groups:
            return False
        if len(self.passed) >= _MAX_PASSED:
            self.passed.clear()
        self.passed.add(addresses)
        return True


class _MatcherWriter:
    def __init__(self, snapshot: CallSnapshot) -> None:
        self._source = source = FunctionText()
        linked = {node: source.constant(node.value) for node in snapshot.nodes[1:] if node.key[0] == LINK}
        self._names = {node: f"v{node.position}" for node in snapshot.nodes} | linked
        self._bound = {*snapshot.nodes[0].members.values(), *linked}
        self._checked = set(linked)
        for node in snapshot.nodes[1:]:
            if node not in self._checked:
                self._check(node, self._names[node])
            self._take_members(node, self._names[node])
        for node in snapshot.nodes:
            for key, member in node.members.items():
                if key[0] == LINK and member.kind is NodeKind.HOLDER and member.key[0] != LINK:  # the key of a dict
                    self._require(f"{self._names[member]} is {source.constant(member.value)}")
        self._check_distinct(snapshot)
        arrays = [self._names[n] if type(n.value) is Array else f"a{n.position}" for n in snapshot.array_nodes]
        source.add(f"arrays = [{', '.join(arrays)}]")
        if len(arrays) > 1:
            overlap = _Overlap(snapshot.overlap)
            source.add(f"addresses = (*map({source.constant(address_of)}, arrays),)")
            self._require(
                f"addresses in {source.constant(overlap.passed)} or {source.constant(overlap)}(arrays, addresses)"
            )
        known, numbers = (
            ", ".join(map(self._names.__getitem__, n)) for n in (known_nodes(snapshot), snapshot.number_nodes)
        )
        source.add(f"return [{known}], arrays, [{numbers}]")
        source.catch((AttributeError, KeyError, ValueError, LaunchError))  # a member is missing, or one too many
        self.matcher: Matcher = source.function(", ".join(self._names[n] for n in snapshot.nodes[0].members.values()))

    def _require(self, condition: str) -> None:
        self._source.add(f"if not ({condition}): return None")

    def _check(self, node: ValueNode, name: str) -> None:
        value, cls, constant = node.value, type(node.value), self._source.constant
        same_class = f"type({name}) is {constant(cls)}"
        if node.kind is NodeKind.CONSTANT:
            key = constant_key(value)
            is_unique = type(key) is Pinned or cls is bool
            alike = f" or {same_class} and {constant(constant_key)}({name}) == {constant(key)}"
            return self._require(f"{name} is {constant(value)}{'' if is_unique else alike}")
        if node.kind is NodeKind.NUMBER:  # which may be differentiated
            kind = constant(type(example(value)))
            return self._require(f"type({name}) is {kind} or type({constant(example)}({name})) is {kind}")
        self._require(same_class)
        if node.kind is NodeKind.TABLE:
            self._require(f"{constant(contents_key)}({name}) == {constant(contents_key(value))}")
        if cls is FunctionType:
            code = f"{constant(holders.code_of)}({name})" if detour_of(value) else f"{name}.__code__"
            self._require(
                f"{code} is {constant(holders.code_of(value))} and {name}.__globals__ is {constant(value.__globals__)}"
            )
        elif cls is Array:
            self._require(f"{constant(layout_of)}({name}) == {constant(layout_of(value))}")
            self._require(f"{'not ' * (not is_writable(value))}{constant(is_writable)}({name})")
            unit = alignment(value.dtype)
            self._require(f"{constant(address_of)}({name}) % {unit} == {address_of(value) % unit}")
        elif node.array is not None:
            self._source.add(f"a{node.position} = {constant(as_array)}({name})")
            self._require(f"{constant(array_key)}(a{node.position}) == {constant(array_key(node.array))}")

    def _take_members(self, node: ValueNode, name: str) -> None:
        cls: Any = type(node.value)
        constant = self._source.constant
        items = {key: member for (kind, key), member in node.members.items() if kind == ITEM}
        if node.watched is not None:
            self._require(f"{name}.keys() & {constant(node.watched)} == {constant(set(items))}")
            self._take(list(items.values()), f"({''.join(f'{name}[{key!r}], ' for key in items)})")
        elif node.kind is NodeKind.HOLDER and (base := holders.container_base(cls)):
            if base not in (dict, OrderedDict):
                self._take(list(items.values()), name if cls is base else f"{constant(base)}.__iter__({name})")
            elif cls is dict and not items:
                self._require(f"not {name}")
            else:
                keys = name if cls is dict else f"{constant(base)}.keys({name})"
                self._require(f"[*{keys}] == {constant(list(items))}")
                self._take(list(items.values()), f"{constant(base)}.values({name})")
        is_plain = cls.__flags__ & trees.IMMUTABLE_TYPE or cls.__getattribute__ is object.__getattribute__
        for (kind, key), member in node.members.items():
            if kind != ATTRIBUTE:
                continue
            if cls is Variable:
                read = f"{constant(node.value.scope)}.get({node.value.name!r}, {constant(MISSING)})"
            elif (kind, key) == TARGET:
                read = f"{constant(holders.target_of)}({name})"
            elif is_plain and member.value is not MISSING and (key == "__dict__" or not hasattr(cls, "__getattr__")):
                read = f"{name}.{key}"
            else:
                read = f"{constant(holders.attribute)}({name}, {key!r})"
            self._take([member], read, is_one=True)

    def _take(self, members: list[ValueNode], expression: str, is_one: bool = False) -> None:
        """A node that has been met already must be the same object again."""
        if len(members) > _MAX_LISTED and all(
            n.kind is NodeKind.CONSTANT and type(n.value) in _SIMPLE for n in members
        ):
            self._checked.update(members)
            values = self._source.constant([member.value for member in members])
            return self._require(f"{self._source.constant(are_alike)}([*{expression}], {values})")
        targets, repeats = [], []
        for n, member in enumerate(members):
            if member in self._bound:
                targets.append(f"again{n}")
                repeats.append(f"again{n} is {self._names[member]}")
            else:
                targets.append(self._names[member])
                self._bound.add(member)
        self._source.add(f"{targets[0] if is_one else '[' + ', '.join(targets) + ']'} = {expression}")
        if repeats:
            self._require(" and ".join(repeats))

    def _check_distinct(self, snapshot: CallSnapshot) -> None:
        """Objects that were two must not be one. An instance's dict is as distinct as the instance."""
        by_class = defaultdict(list)
        for node in filter(_has_identity, snapshot.nodes[1:]):
            cls = type(node.value)
            is_idle = cls is FunctionType or (cls is CellType and node.name not in snapshot.names.stored)
            if node.parent and node.key != OWN_DICT and cls is not Array and not is_idle:
                by_class[cls].append(f"id({self._names[node]})")
        for addresses in by_class.values():
            if len(addresses) > 1:
                self._require(f"len({{{', '.join(addresses)}}}) == {len(addresses)}")

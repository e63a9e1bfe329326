"""The structures that arguments nest in: tuples, lists, deques, dicts, ordinary objects and their bound methods.

A structure's members are what it stores. None of the user's code runs here: no property, operator or constructor.
Tuples, lists, dicts and dataclasses are values, as in JAX: one that is met twice counts twice. Any other object has
an identity, as has a cycle. What can be reached from those counts once, and stays shared in a copy.
"""

from __future__ import annotations

import functools
import os
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from types import BuiltinFunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar

from ka import references
from ka.wrappers import Offset

_T = TypeVar("_T")

IMMUTABLE_TYPE = 1 << 8  # of a class's flags: it is built in
_STANDARD = os.path.dirname(functools.__file__)
_OPAQUE_PACKAGES = frozenset("astropy jax jaxlib mpi4py numba numpy pandas pint pyopencl torch unyt xarray".split())
_OWN_PACKAGES = frozenset("ka ka_cpu ka_cuda ka_debug ka_opencl ndrange".split())
_OPEN_CLASSES = frozenset("ChainMap Namespace SimpleNamespace UserDict UserList".split())  # of the standard library
_ARRAY_PROTOCOLS = ("__dlpack__", "__array_interface__", "__cuda_array_interface__")


class Attribute(NamedTuple):
    """The name of an attribute that a subclass of tuple, list or dict holds beside its items."""

    name: str


def _by_class(function: Callable[[type], _T]) -> Callable[[type], _T]:
    return functools.lru_cache(maxsize=1024)(function)


def native_base(cls: type) -> type:
    """The built-in class that makes its instances."""
    return next(
        base
        for base in cls.__mro__
        if base.__flags__ & IMMUTABLE_TYPE or isinstance(vars(base).get("__new__"), BuiltinFunctionType)
    )


def _package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def is_standard_module(name: str) -> bool:
    """Not for the user's own wave.py."""
    file = getattr(sys.modules.get(name), "__file__", None) or _STANDARD
    return name.partition(".")[0] in sys.stdlib_module_names and file.startswith(_STANDARD)


def _is_standard(cls: type) -> bool:
    """Not for one that `types.new_class` made for the user."""
    name = str(cls.__module__)
    return is_standard_module(name) and getattr(sys.modules.get(name), cls.__name__, None) is cls


@_by_class
def is_structure(cls: type) -> bool:
    """Whether instances have members. Arrays, numbers, functions, files, locks and the like are leaves."""
    if issubclass(cls, Enum):
        return False
    if cls is deque or issubclass(cls, tuple | list | dict | MethodType):
        return True
    if native_base(cls) not in (object, SimpleNamespace):
        return False
    if hasattr(cls, "__dataclass_fields__"):
        return True
    if any(hasattr(cls, name) for name in _ARRAY_PROTOCOLS) or _OPAQUE_PACKAGES & set(map(_package, cls.__mro__)):
        return False
    return cls.__name__ in _OPEN_CLASSES if _is_standard(cls) else _package(cls) not in _OWN_PACKAGES


@_by_class
def slots(cls: type) -> dict[str, Any]:
    """The descriptor of each name in `__slots__`, its bases' too."""
    return {
        name: slot
        for base in cls.__mro__[::-1]
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if isinstance(slot, MemberDescriptorType)
    }


def instance_dict(value: Any) -> dict[str, Any] | None:
    """`vars(value)`, whatever its class does to attribute access."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return found if isinstance(found, dict) else None


def _attributes(value: Any) -> dict[str, Any]:
    cls, found = type(value), {}
    for name, slot in slots(cls).items():
        with suppress(AttributeError):
            found[name] = slot.__get__(value)
    if (own := instance_dict(value)) and own is not value:
        found.update(dict.items(own))
    if hasattr(cls, "__dataclass_fields__"):
        from dataclasses import fields

        def has_default(name: str) -> bool:
            return hasattr(cls, name) and not hasattr(type(getattr(cls, name)), "__get__")

        names = [field.name for field in fields(cls) if field.name in found or has_default(field.name)]
        return {name: getattr(cls, name, None) for name in names} | found
    return found


def members(value: Any) -> tuple[tuple[Any, ...] | None, Sequence[Any]] | None:
    """A structure's names (None for a plain sequence) and values, or None if `value` is a leaf."""
    cls = type(value)
    if cls is tuple or cls is list:
        return None, value
    if cls is deque:
        return None, tuple(value)
    if cls is dict:
        return tuple(value), tuple(value.values())
    if not is_structure(cls):
        return None
    if cls is MethodType:
        return (("__self__",), (value.__self__,)) if members(value.__self__) else None
    attributes = _attributes(value)
    names: tuple[Any, ...] | None
    if issubclass(cls, dict):
        items = dict((OrderedDict if issubclass(cls, OrderedDict) else dict).items(value))
        names, values = tuple(items), tuple(items.values())
    elif issubclass(cls, tuple | list):
        base: Any = tuple if issubclass(cls, tuple) else list
        names, values = getattr(cls, "_fields", None), tuple(base.__iter__(value))
    elif any(name in attributes for name in _ARRAY_PROTOCOLS):
        return None
    else:
        return tuple(attributes), tuple(attributes.values())
    if attributes:
        return (*(names or range(len(values))), *map(Attribute, attributes)), (*values, *attributes.values())
    return names, values


def path(parent: str, cls: type, names: Sequence[Any] | None, position: int) -> str:
    """How the user writes a member of the structure `parent`."""
    name = position if names is None else names[position]
    if isinstance(name, Attribute):
        return f"{parent}.{name.name}"
    return f"{parent}.{name}" if isinstance(name, str) and not issubclass(cls, dict) else f"{parent}[{name!r}]"


def _is_immutable(value: Any) -> bool:
    return issubclass(type(value), tuple | MethodType | Offset)


def _empty_like(value: Any) -> Any:
    cls = type(value)
    if cls is deque:
        return deque(maxlen=value.maxlen)
    other: Any = native_base(cls).__new__(cls)  # type: ignore[call-overload]
    if issubclass(cls, defaultdict):
        object.__setattr__(other, "default_factory", value.default_factory)
    if cls is not dict and issubclass(cls, dict) and instance_dict(value) is value:
        object.__setattr__(other, "__dict__", other)
    return other


def _fill(other: Any, names: Sequence[Any] | None, values: Sequence[Any]) -> Any:
    cls = type(other)
    if names is None:
        (deque if cls is deque else list).extend(other, values)
        return other
    for name, value in zip(names, values):
        if isinstance(name, Attribute) or not issubclass(cls, tuple | list | dict):
            name = name.name if isinstance(name, Attribute) else name
            if slot := slots(cls).get(name):
                slot.__set__(other, value)
            else:
                object.__getattribute__(other, "__dict__")[name] = value
        elif issubclass(cls, dict):
            (OrderedDict if issubclass(cls, OrderedDict) else dict).__setitem__(other, name, value)
        elif issubclass(cls, list):
            list.append(other, value)
    return other


def _rebuilt(record: Any, names: Sequence[Any] | None, values: Sequence[Any]) -> Any:
    cls = type(record)
    if cls is Offset:
        return Offset(values[0], record.origin)
    if cls is MethodType:
        return MethodType(record.__func__, values[0])
    if not issubclass(cls, tuple):
        return _fill(_empty_like(record), names, values)
    items = values[: tuple.__len__(record)]
    other = tuple.__new__(cls, items) if native_base(cls) is tuple else cls(items)
    return _fill(other, names, values) if len(values) > len(items) else other


def rebuild(record: Any, values: Sequence[Any]) -> Any:
    """A structure like `record` with other members."""
    return _rebuilt(record, (members(record) or (None,))[0], values)


def _opened(value: Any) -> tuple[tuple[Any, ...] | None, Sequence[Any]] | None:
    return (("array",), (value.array,)) if type(value) is Offset else members(value)


def _has_identity(value: Any) -> bool:
    cls = type(value)
    return not (issubclass(cls, tuple | list | dict | MethodType | Offset) or hasattr(cls, "__dataclass_fields__"))


def _shared(tree: Any, opened: Callable[[Any], Any]) -> set[int]:
    """The addresses of the structures that can be reached from an object with an identity, or from a cycle."""
    inner: dict[int, Sequence[Any]] = {}
    entered: set[int] = set()
    roots: list[int] = []
    pending = [(tree, False)]
    while pending:
        value, is_leaving = pending.pop()
        address = id(value)
        if is_leaving:
            entered.remove(address)
        elif address in entered:
            roots.append(address)
        elif address not in inner and (record := opened(value)):
            inner[address] = [member for member in record[1] if is_structure(type(member))]
            entered.add(address)
            roots += [address] * _has_identity(value)
            pending += [(value, True), *[(member, False) for member in inner[address]]]
    found: set[int] = set()
    while roots:
        if (address := roots.pop()) not in found and address in inner:
            found.add(address)
            roots += map(id, inner[address])
    return found


class _Node:
    """Nodes form no cycle, so that they let go of the arrays at once."""

    __slots__ = ("children", "is_shared", "names", "parent", "position", "value")

    def __init__(self, value: Any, parent: _Node | None, position: int) -> None:
        self.value = value
        self.parent = parent  # the structure that it was first found in
        self.position = position  # in that
        self.names: tuple[Any, ...] | None = None
        self.children: list[int] | None = None  # positions among the nodes, or None for a leaf
        self.is_shared = False

    def lineage(self) -> Iterator[tuple[_Node, int]]:
        """The structures that it is in, innermost first, each with the position that leads to it."""
        node = self
        while node.parent:
            yield node.parent, node.position
            node = node.parent


def _nodes(tree: Any, opened: Callable[[Any], Any] = _opened) -> list[_Node]:
    """Depth first. It does not recurse, as objects may be linked to any depth."""
    shared = _shared(tree, opened)
    nodes: list[_Node] = []
    seen: dict[int, int] = {}
    pending: list[tuple[Any, _Node | None, int]] = [(tree, None, 0)]
    while pending:
        value, parent, position = pending.pop()
        index = seen.get(id(value), len(nodes))
        if parent and parent.children is not None:
            parent.children.append(index)
        if index == len(nodes):
            nodes.append(node := _Node(value, parent, position))
            if record := opened(value):
                node.names, node.children = record[0], []
                node.is_shared = id(value) in shared or type(value) is Offset
                if node.is_shared and not _is_immutable(value):
                    seen[id(value)] = index
                pending += [(member, node, n) for n, member in enumerate(record[1])][::-1]
    return nodes


def leaves(tree: Any) -> list[Any]:
    """In the order that `map_leaves` takes them."""
    if _opened(tree) is None:
        return [tree]
    return [node.value for node in _nodes(tree) if node.children is None]


def named_leaves(name: str, tree: Any) -> Iterator[tuple[str, Any]]:
    """Each leaf, with how the user writes it."""
    return ((found, leaf) for found, leaf, _ in routed_leaves(name, tree))


def routed_leaves(name: str, tree: Any) -> Iterator[tuple[str, Any, list[tuple[Any, Any]]]]:
    """As `named_leaves`, and the way to each: the structures that it is in, outermost first, with a key for each."""
    for node in _nodes(tree):
        if node.children is None:
            way = [(parent, n) for parent, n in node.lineage() if type(parent.value) is not Offset][::-1]
            steps = [path("", type(parent.value), parent.names, n) for parent, n in way]
            yield name + "".join(steps), node.value, [(p.value, n if p.names is None else p.names[n]) for p, n in way]


def loose_leaves(tree: Any) -> list[Any]:
    """The leaves that are in no object, and so were given on purpose. An object may hold anything."""
    found, pending, seen = [], [tree], set()
    while pending:
        value = pending.pop()
        if not (record := _opened(value)):
            found.append(value)
        elif issubclass(type(value), tuple | list | dict | Offset) and id(value) not in seen:
            seen.add(id(value))
            pending += record[1]
    return found


def map_leaves(
    function: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool] | None = None, *, rekey: bool = False
) -> Any:
    """The same structure with `function` applied to each leaf, depth first.

    It goes into `ka.offset` too. What has an identity is copied only if a leaf that it leads to is replaced.
    A closure or weak reference that `function` keeps, and that refers to such a structure, gets its copy.
    With `rekey`, so does a dict that has one as a key. A shadow must keep the keys of its original.
    """
    if is_leaf is None and _opened(tree) is None:
        return function(tree)
    nodes = _nodes(tree, (lambda value: None if is_leaf(value) else _opened(value)) if is_leaf else _opened)
    results = [function(node.value) if node.children is None else node.value for node in nodes]
    structures = {n: node.children for n, node in enumerate(nodes) if node.children is not None}
    parents: defaultdict[int, list[int]] = defaultdict(list)
    for n, children in structures.items():
        for child in children:
            parents[child].append(n)
    referring = [n for n, node in enumerate(nodes) if references.may_refer(node.value)]
    referring = [n for n in referring if results[n] is nodes[n].value]
    dicts = [n for n in structures if rekey and issubclass(type(nodes[n].value), dict)]
    keyed = {n: keys for n in dicts if (keys := references.by_identity(nodes[n].names or ()))}
    places = {id(nodes[n].value): n for n in reversed(structures)} if referring or keyed else {}
    for n in (*referring, *keyed):
        for target in keyed.get(n) or references.referents(nodes[n].value):
            if id(target) in places:
                parents[places[id(target)]].append(n)
    pending, changed = [n for n, node in enumerate(nodes) if results[n] is not node.value], set()
    while pending:
        if (n := pending.pop()) not in changed:
            changed.add(n)
            pending += parents[n]
    copied = [n for n in structures if n in changed or not nodes[n].is_shared]
    mutable = [n for n in copied if not _is_immutable(nodes[n].value)]
    for n in mutable:
        results[n] = _empty_like(nodes[n].value)
    copies = {address: results[n] for address, n in places.items() if n in changed}
    for n in changed.intersection(referring):
        results[n] = references.redirected(results[n], lambda target: copies.get(id(target), target))
    for n, keys in keyed.items():
        others = {id(key): copies.get(id(key), key) for key in keys}
        nodes[n].names = tuple([others.get(id(key), key) for key in nodes[n].names or ()])
    for n in reversed(copied):
        if _is_immutable(nodes[n].value):
            results[n] = _rebuilt(nodes[n].value, nodes[n].names, [results[child] for child in structures[n]])
    for n in mutable:
        _fill(results[n], nodes[n].names, [results[child] for child in structures[n]])
    return results[0]

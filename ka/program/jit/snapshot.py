"""All that a call depends on: its arguments, and the globals and closure values that its code names.

Note [Watching by name]
The walk follows every function that it meets, and looks each name in their code up in every module and class that it
meets. So it finds more than the call uses, which is safe. A name that no code loads lets two things be left out: the
items of a list that is only appended to, and the attributes that only `ka.eager` functions use.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import suppress
from enum import Enum, auto
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from ka import trees
from ka.errors import LaunchError
from ka.fields import alignment
from ka.launch.dispatch import Kernel
from ka.memory.arrays import Array
from ka.memory.interop.foreign import as_array
from ka.memory.views import address_of, is_writable, layout_of
from ka.program import inputs
from ka.program.jit import holders
from ka.program.jit.constants import constant_key, contents_key, has_contents
from ka.program.jit.eager import Eager
from ka.program.jit.holders import ATTRIBUTE, ITEM, OWN_DICT, TARGET, Key, Variable
from ka.program.names import UsedNames, is_users, is_users_class, names_in
from ka.program.numbers import is_traceable
from ka.reads import MISSING, Pinned
from ka.tracebacks import is_own
from ka.tracked import Tracked, example
from ka.wrappers import Static

LINK = "link"  # the kind of key for what follows from a holder's class or code, such as a variable
_MAX_TABLE_BYTES = 1 << 14  # of a global NumPy array that is compared at each call though no kernel names it
_MAXLEN = ATTRIBUTE, "maxlen"
_CONSTRUCTORS = frozenset({"__init__", "__new__", "__post_init__"})
_TEXTS = frozenset({"__repr__", "__str__", "__eq__"})  # a dataclass's name every field
_REFLECTION = frozenset(
    """getattr setattr delattr vars __dict__ attrgetter methodcaller asdict astuple replace deepcopy
    dump dumps grad value_and_grad vjp jvp make_zero adapt""".split()
)


class NodeKind(Enum):
    CONSTANT = auto()  # compared by `constant_key`. It may have members, as a class or a kernel does.
    NUMBER = auto()  # traced
    ARRAY = auto()
    TABLE = auto()  # compared by its contents, so that Python and kernels may read those
    HOLDER = auto()
    LOG = auto()  # a list that is only appended to


class ValueNode:
    """A value, and the first way to it. Only what has an identity is one node for all the ways."""

    __slots__ = ("array", "is_argument", "key", "kind", "members", "name", "parent", "position", "value", "watched")

    def __init__(self, value: Any, name: str | None) -> None:
        self.value = value
        self.name = name  # of the variable or attribute that it is
        self.kind = NodeKind.CONSTANT
        self.members: dict[Key, ValueNode] = {}
        self.array: Array | None = None
        self.watched: frozenset[str] | None = None  # of an instance's dict, if its other keys are left out
        self.is_argument = False
        self.position, self.parent = -1, -1
        self.key: Key = (LINK, "")


class _CallWalk:
    def __init__(self, root: list[Any]) -> None:
        self.names = UsedNames.empty()
        self.has_eager = self.is_reflective = False
        self.kernels: list[ValueNode] = []
        self._seen: dict[Hashable, ValueNode] = {}
        self._pending: list[ValueNode] = []
        self._marked: list[ValueNode] = []  # functions that may be only for `ka.eager`
        self._scopes: list[ValueNode] = []  # the user's modules and classes
        self._called: set[int] = set()  # the classes that code may call
        self.root = self._node(root, None)
        while self._pending:
            while self._pending:
                self._open(self._pending.pop())
            used = self.names.used()
            for scope in self._scopes[:]:
                self._look_up(scope, used)
            self._pending += [node for node in self._marked if node.name in self.names.loaded]
            self._marked = [node for node in self._marked if node.name not in self.names.loaded]
        self.has_eager |= "eager" in self.names.loaded
        self.is_reflective |= "copy" in self.names.globals or not _REFLECTION.isdisjoint(self.names.loaded)

    def _node(self, value: Any, name: str | None, is_link: bool = False) -> ValueNode:
        if not is_link and issubclass(type(value), type):
            self._called.add(id(value))
        if node := self._seen.get(id(value)):
            if node in self._marked and node.name != name:
                self._marked.remove(node)
                self._pending.append(node)
            return node
        node, cls = ValueNode(value, name), type(value)
        if cls is str:
            self.names.loaded.add(value)
        elif not (is_traceable(value) or issubclass(cls, Tracked) or value is None or value is MISSING or cls is bool):
            if not holders.is_immutable(value):
                self._seen[id(value)] = node
            is_marked = cls is FunctionType and name in self.names.marked
            (self._marked if is_marked else self._pending).append(node)
        return node

    def _variable(self, holder: ValueNode, owner: Any, name: str) -> None:
        if not (node := self._seen.get((id(owner), name))):
            node = self._seen[id(owner), name] = ValueNode(Variable(owner, name), name)
            node.members[ATTRIBUTE, "value"] = self._node(node.value.value, name)
        holder.members[LINK, name] = node

    def _open(self, node: ValueNode) -> None:
        value, cls = node.value, type(node.value)
        if (target := holders.target_of(value)) is not None:
            node.members[TARGET] = self._node(target, None)
        if holders.is_holder(value):
            node.kind = NodeKind.HOLDER
            self._open_holder(node)
        elif issubclass(cls, type):
            if is_users_class(value):
                self._scopes.append(node)
                for n, base in enumerate(value.__bases__):
                    node.members[LINK, n] = self._node(base, None, is_link=True)
        elif issubclass(cls, ModuleType):
            self._scopes += [node] * is_users(vars(value))
        elif cls is Eager:
            self.has_eager = True
        elif issubclass(cls, Kernel):
            node.members[ATTRIBUTE, "function"] = self._node(value.function, None)
            self.kernels.append(node)
        elif (array := _array_or_none(value)) is not None:
            node.kind, node.array = NodeKind.ARRAY, array
        elif has_contents(value):
            node.kind = NodeKind.TABLE
        elif cls is BuiltinMethodType and holders.is_holder(value.__self__):  # such as `log.append`
            node.members[ATTRIBUTE, "__self__"] = self._node(value.__self__, None)
        elif callable(value) or hasattr(cls, "__get__"):  # a wrapper, such as a jitted function or a cached property
            for name, member in list((trees.instance_dict(value) or {}).items()):
                if name == "__wrapped__" or (type(member) is FunctionType and is_users(member.__globals__)):
                    node.members[ATTRIBUTE, name] = self._node(member, None)

    def _open_holder(self, node: ValueNode) -> None:
        value, cls = node.value, type(node.value)
        if cls is FunctionType:
            self._open_function(node)
        elif cls is Static:
            self.kernels.append(node)
        for key, member in holders.members(value).items():
            name = key[1] if type(key[1]) is str else None
            if key[0] == ITEM and name and node.name != "__dict__":
                self.names.loaded.add(name)
            if key[1] == "cell_contents":
                name = node.name
            node.members[key] = self._node(member, name)
            is_object = not name and (trees.is_structure(type(key[1])) or holders.target_of(key[1]) is not None)
            if is_object and not holders.is_immutable(key[1]):
                node.members[LINK, key[1]] = self._node(key[1], None)  # an object that is a key has members too
        if cls is FunctionType and value.__closure__:
            for cell, name in zip(value.__closure__, value.__code__.co_freevars):
                self._node(cell, name)
        if not cls.__flags__ & trees.IMMUTABLE_TYPE:
            node.members[LINK, "__class__"] = self._node(cls, None, is_link=True)

    def _open_function(self, node: ValueNode) -> None:
        scope = node.value.__globals__
        if not is_users(scope):
            self.is_reflective |= is_own(str(scope.get("__name__")))  # `ad.grad` copies its arguments
            return
        names = names_in(holders.code_of(node.value))
        self.names.include(names)
        for name in sorted(names.globals):
            self._variable(node, scope, name)
        for name, dots in sorted(names.imports):
            parts = (str(scope.get("__package__")).rsplit(".", dots - 1)[:1] if dots else []) + [name] * bool(name)
            for path in (".".join(parts), ".".join(parts).partition(".")[0]):
                if module := sys.modules.get(path):
                    node.members[LINK, f"import {path}"] = self._node(module, None)

    def _look_up(self, node: ValueNode, used: set[str]) -> None:
        value = node.value
        if issubclass(type(value), ModuleType):
            owner, found = vars(value), (used & vars(value).keys()) | self.names.stored
        else:
            owner, is_called = value, id(value) in self._called
            self._called.update(map(id, value.__bases__ if is_called else ()))
            special = {name for name, member in vars(value).items() if name[:2] == "__" and _is_method(member)}
            special -= _TEXTS if hasattr(value, "__dataclass_fields__") else set()
            if "getattr" in used:  # a method's name may be computed
                used = used | {name for name, member in vars(value).items() if _is_method(member)}
            found = {name for base in value.__mro__[:-1] for name in used & vars(base).keys() if name[:2] != "__"}
            found |= special | self.names.stored if is_called else special - _CONSTRUCTORS
        for name in sorted(found):
            if (LINK, name) not in node.members:
                self._variable(node, owner, name)


def _is_method(member: Any) -> bool:
    return type(member) in (staticmethod, classmethod, property) or callable(member)


def _array_or_none(value: Any) -> Array | None:
    """A launch explains why it cannot take one, if it is ever given it."""
    if not callable(value):
        with suppress(LaunchError):
            return as_array(value)
    return None


def _reached(roots: Iterable[ValueNode], follows: Callable[[ValueNode, Key], bool]) -> Iterator[ValueNode]:
    pending, seen = list(roots), set()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += [member for key, member in node.members.items() if follows(node, key)]


def _holds_data(node: ValueNode, key: Key) -> bool:
    """Not for the closure of a function, for instance, which a kernel would take as constants."""
    return (
        node.kind is NodeKind.HOLDER
        and key[0] != LINK
        and not _has_constants(node)
        and type(node.value) is not FunctionType
    )


def _has_constants(node: ValueNode) -> bool:
    return issubclass(type(node.value), Static | set | frozenset)


class CallSnapshot:
    """`nodes` has parents first. `varying` has the paths of watched numbers and tables that the function changes."""

    def __init__(self, function: Any, args: Any, kwargs: Any, varying: Collection[str] = ()) -> None:
        walk = _CallWalk([function, args, kwargs])
        self.names = walk.names
        self.nodes = [walk.root]
        walk.root.position = 0
        self._leave_out(walk)
        for node in self.nodes:  # grows on the way
            for key, member in node.members.items():
                if member.position < 0:
                    member.position, member.parent, member.key = len(self.nodes), node.position, key
                    self.nodes.append(member)
        for node in _reached([walk.root], _holds_data):
            node.is_argument = True
        self._choose_kinds(walk, varying)
        self.array_nodes = [node for node in self.nodes if node.array is not None]
        self.arrays = [node.array for node in self.nodes if node.array is not None]
        self.number_nodes = [node for node in self.nodes if node.kind is NodeKind.NUMBER]
        self.overlap = inputs.groups(self.arrays)
        self.signature = tuple(map(_signature, self.nodes))

    def _leave_out(self, walk: _CallWalk) -> None:
        """See Note [Watching by name]."""
        nodes, used = list(_reached([walk.root], lambda *_: True)), frozenset(self.names.used())
        by_name = {node for node in nodes if type(node.value) is Variable or type(node.value) is CellType}
        for node in nodes if not walk.is_reflective else ():
            if (own := node.members.get(OWN_DICT)) and own is not node and _is_all_users(type(node.value)):
                by_name.add(own)
                if walk.has_eager:
                    own.watched, own.members = used, {key: each for key, each in own.members.items() if key[1] in used}
        logs = {node for node in nodes if type(node.value) is list and node.name in self.names.appended}
        for node in nodes if logs else ():
            for key, member in node.members.items():
                name = key[1] if key[0] == ITEM else node.name
                if node not in by_name or name is None or name in self.names.loaded:
                    logs.discard(member)
        for node in logs:
            node.kind, node.members = NodeKind.LOG, {}

    def _choose_kinds(self, walk: _CallWalk, varying: Collection[str]) -> None:
        of_kernels = set(_reached(walk.kernels, lambda *_: True))
        for node in self.nodes[1:]:
            if issubclass(type(node.value), Tracked):
                node.kind = NodeKind.NUMBER
            elif is_traceable(node.value) and not _has_constants(self.nodes[node.parent]) and node.key != _MAXLEN:
                is_stored = node.name in self.names.stored and node not in of_kernels
                if node.is_argument or is_stored or (varying and self.path(node) in varying):
                    node.kind = NodeKind.NUMBER
            elif type(node.value) is np.ndarray and not node.is_argument and self.path(node) not in varying:
                if node.value.nbytes <= _MAX_TABLE_BYTES or node in of_kernels:
                    node.kind = NodeKind.TABLE

    def path(self, node: ValueNode) -> str:
        """Much as the user would write it."""
        steps = []
        while node.parent > 0 and type(node.value) not in (Variable, CellType):
            parent, (kind, name) = self.nodes[node.parent], node.key
            if type(parent.value) not in (Variable, CellType) and node.key != OWN_DICT:
                steps.append(f"[{name!r}]" if kind == ITEM and parent.key != OWN_DICT else f".{name}")
            node = parent
        start = node.name if node.parent else ("function", "args", "kwargs")[node.key[1]]
        return f"{start}{''.join(reversed(steps))}"


def _is_all_users(cls: type) -> bool:
    """Whether the walk has seen all the code of its methods."""
    if cls in (FunctionType, MethodType):
        return False
    return all(
        base in (object, SimpleNamespace) or base.__module__ in ("abc", "typing") or is_users_class(base)
        for base in cls.__mro__
    )


def array_key(array: Array) -> Hashable:
    return holders.class_of(array), layout_of(array), is_writable(array), address_of(array) % alignment(array.dtype)


def _signature(node: ValueNode) -> Hashable:
    value, kind = node.value, node.kind
    own: Hashable = holders.class_of(value)
    if type(value) is Variable:
        own = id(value.owner), value.name
    elif kind is NodeKind.CONSTANT:
        own = constant_key(value)
    elif kind is NodeKind.NUMBER:
        own = holders.class_of(example(value))
    elif kind is NodeKind.TABLE:
        own = contents_key(value)
    elif type(value) is FunctionType:
        own = Pinned(holders.code_of(value)), Pinned(value.__globals__)
    members = tuple([(key, member.position) for key, member in node.members.items()])
    return kind, own, None if node.array is None else array_key(node.array), members


Kind, Snapshot = NodeKind, CallSnapshot

"""Notices what a function draws from random generators and iterators, which may be alike in two calls by chance."""

from __future__ import annotations

import pickle
import random
import sys
from types import BuiltinMethodType
from typing import Any

from ka.program.jit.snapshot import CallSnapshot


class HostDraws:
    def __init__(self, snapshot: CallSnapshot) -> None:
        numpy = sys.modules.get("numpy.random")
        kinds = (random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ()))
        values = [node.value for node in snapshot.nodes]
        values += [value.__self__ for value in values if type(value) is BuiltinMethodType]
        if "random" in snapshot.names.loaded:
            values += [vars(random)["_inst"], *([numpy.rand.__self__] if numpy else [])]
        self._generators = [
            each for each in values if issubclass(type(each), kinds) and type(each) is not random.SystemRandom
        ]
        self._states = list(map(_state, self._generators))
        self.ends: list[bytes] = []  # the states in which the function left those that it drew from

    def note(self, is_own: bool = True) -> None:
        """`is_own` says that the draws since the last note were the function's, and not a `ka.eager` one's."""
        before, self._states = self._states, list(map(_state, self._generators))
        self.ends += [new for old, new in zip(before, self._states) if is_own and new != old]


def is_iterator(value: Any) -> bool:
    """A generator, or what `iter`, `zip` or `itertools` gives. Nothing shows how far one has got."""
    return type(value).__module__ in ("builtins", "itertools") and hasattr(type(value), "__next__")


class IteratorStandIn:
    def __init__(self, source: Any) -> None:
        self.source = source
        self.is_advanced = False

    __class__ = property(lambda self: type(self.source))

    def __iter__(self) -> IteratorStandIn:
        return self

    def __next__(self) -> Any:
        item = next(self.source)
        self.is_advanced = True
        return item

    def __getattr__(self, name: str) -> Any:
        found = getattr(object.__getattribute__(self, "source"), name)
        self.is_advanced |= name in ("send", "throw")
        return found


def _state(generator: Any) -> bytes:
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    is_legacy = hasattr(generator, "get_state")
    return pickle.dumps(generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state)

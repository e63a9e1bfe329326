"""Notices random numbers that a function draws on the host, which may steer it alike in two calls by chance."""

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


def _state(generator: Any) -> bytes:
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    is_legacy = hasattr(generator, "get_state")
    return pickle.dumps(generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state)

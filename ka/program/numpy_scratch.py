"""NumPy arrays that a jitted function makes for its launches to write.

Note [Scratch from NumPy]
What NumPy does with its own array goes unseen, so one that ka writes must be a stand-in. Most that a function makes are
tables, which must stay NumPy's own. So a recording notes the call that made each. If ka writes one, that recording is
only a trial, and from then on the call gives stand-ins. To see those calls, the `numpy` module has another class while
any thread records. Its functions are left as they are, and only the user's code in such a thread gets others.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from ka.memory.arrays import can_hold
from ka.program.names import is_users
from ka.program.stand_ins import NumPyStandIn, converted_like_numpy, stand_in

_CONVERTERS = frozenset("array asarray asanyarray ascontiguousarray".split())
_MAKERS = _CONVERTERS.union(
    "empty zeros ones full empty_like zeros_like ones_like full_like arange linspace eye copy".split()
)
_followed = weakref.WeakKeyDictionary[CodeType, set[int]]()  # the instructions that give stand-ins
_open: list[NumPyScratch] = []


class _Thread(threading.local):
    scratch: NumPyScratch | None = None


_thread = _Thread()


class _WatchedModule(ModuleType):
    def __getattribute__(self, name: str) -> Any:
        found = ModuleType.__getattribute__(self, name)
        if name in _MAKERS and _thread.scratch and is_users(sys._getframe(1).f_globals):
            return _Maker(_make, found, name)
        return found


class _Maker(partial):  # type: ignore[type-arg]
    def __getattr__(self, name: str) -> Any:
        return getattr(self.args[0], name)


def _make(function: Callable[..., Any], name: str, /, *args: Any, **options: Any) -> Any:
    scratch, frame = _thread.scratch, sys._getframe(1)
    if scratch is None or not scratch.is_recording():
        return function(*args, **options)
    if name in _CONVERTERS and args and isinstance(args[0], NumPyStandIn):
        if (converted := converted_like_numpy(name, *args, **options)) is not None:
            return converted
    made = function(*args, **options)
    if type(made) is not np.ndarray or made.base is not None or not can_hold(made.dtype):
        return made
    if args and made is args[0]:
        return made
    if name.startswith("empty"):  # or the recordings would differ
        made.fill(0)
    scratch.made[id(made)] = made
    if frame.f_lasti in _followed.get(frame.f_code, ()):
        scratch.sites.pop(id(made), None)
        return stand_in(made)
    scratch.sites[id(made)] = frame.f_code, frame.f_lasti
    return made


class NumPyScratch:
    """The arrays that one recording's Python has made, by their `id`."""

    def __init__(self, is_recording: Callable[[], bool]) -> None:
        self.is_recording = is_recording
        self.made = weakref.WeakValueDictionary[int, Any]()
        self.sites: dict[int, tuple[CodeType, int]] = {}  # of those without a stand-in
        self.is_trial = False
        self._suspects: list[tuple[Any, bytes]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        outer = _thread.scratch
        try:
            _thread.scratch = self
            _open.append(self)
            if type(np) is ModuleType:
                np.__class__ = _WatchedModule
            yield
            self._follow_suspects()
        finally:
            _thread.scratch = outer
            if self in _open:
                _open.remove(self)
            if not _open and type(np) is _WatchedModule:
                np.__class__ = ModuleType  # type: ignore[assignment]

    def follow(self, owner: Any) -> bool:
        """Whether the function made this array, which ka is about to write."""
        if self.made.get(id(owner)) is not owner or owner is None:
            return False
        if site := self.sites.pop(id(owner), None):
            _followed.setdefault(site[0], set()).add(site[1])
            self.is_trial = True
        return True

    def suspect_all(self) -> bool:
        """NumPy is about to copy a stand-in into some array. False if that is none of these."""
        self._suspects = [(owner, owner.tobytes()) for key, owner in self.made.items() if key in self.sites]
        self.is_trial |= bool(self._suspects)
        return bool(self._suspects)

    def _follow_suspects(self) -> None:
        changed = [owner for owner, before in self._suspects if owner.tobytes() != before]
        for owner in changed or [owner for owner, _ in self._suspects]:
            self.follow(owner)

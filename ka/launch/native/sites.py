"""Callables that come to have plans, and when they get them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

from ka.launch.native import switch
from ka.locks import Lock, after_fork

if TYPE_CHECKING:
    from ka.launch.native.nodes import CallPlan

_BRIEF_SECONDS = 0.02  # a longer launch has little to gain, though it leaves Python's path cold and slow
_PATIENCE = 3  # brief launches on the Python path before a plan
_MAX_DOUBLINGS = 8
_MAX_PLANS = 8

_lock = Lock()
_planned: weakref.WeakSet[CallSite] = weakref.WeakSet()


class CallSite:
    """A call that fits one of its plans is made by machine code. Any other goes to `_launch`."""

    __slots__ = ("__weakref__", "_attempts", "_countdown", "_plans")

    def __init__(self, patience: int = _PATIENCE) -> None:
        self._plans: tuple[CallPlan, ...] = ()
        self._countdown = patience
        self._attempts = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:  # until the launcher takes its place
        return self._launch(*args, **kwargs)

    def _launch(self, /, *args: Any, **kwargs: Any) -> Any:
        """This one leaves the work to the caller."""
        return NotImplemented


def has_plans(site: CallSite) -> bool:
    return bool(site._plans)


def is_due(site: CallSite, began: float) -> bool:
    """Count a launch on the Python path, which began at that `perf_counter`. True if it is time to plan."""
    site._countdown -= perf_counter() - began < _BRIEF_SECONDS
    return site._countdown <= 0


def add_plans(site: CallSite, make: Callable[[], Sequence[CallPlan]]) -> None:
    """A site whose calls keep missing is due ever less often."""
    site._attempts += 1
    site._countdown = _PATIENCE << min(site._attempts // _MAX_PLANS, _MAX_DOUBLINGS)
    if why_off() is None:
        from ka.launch.native.nodes import Unplannable
        from ka.launch.native.offsets import UnknownLayout

        try:
            plans = make()
        except (Unplannable, UnknownLayout):
            return
        with _lock:
            site._plans = (*plans, *site._plans)[:_MAX_PLANS]
            _planned.add(site)


def why_off() -> str | None:
    """Why no launch can be warm, or None once the launcher is in place."""
    return switch.install(CallSite) if switch.is_allowed() else "KA_NATIVE_LAUNCH is 0"


def forget_plans() -> None:
    for site in list(_planned):
        site._plans = ()


after_fork(forget_plans)  # a native entry may rely on threads or a device that the child does not have

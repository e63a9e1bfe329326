"""Gives plans to kernels that are launched often, and puts the launcher in and out of `Kernel.__call__`."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ka.errors import BackendError
from ka.locks import Lock, after_fork

if TYPE_CHECKING:
    from ka.launch.calls import Call
    from ka.launch.dispatch import Kernel

PATIENCE = 3  # brief launches on the Python path before a kernel's first plan
BRIEF_SECONDS = 2e-3  # a longer launch has nothing to gain
_MAX_DOUBLINGS = 8
_MAX_PLANS = 8
_FASTCALL_WITH_KEYWORDS = 0x80 | 0x02

_lock = Lock()
_planned: weakref.WeakSet[Kernel] = weakref.WeakSet()
_method: Any = None  # the launcher, once it is loaded
_bypassed: set[Hashable] = set()  # the reasons


def is_allowed() -> bool:
    return os.environ.get("KA_NATIVE_LAUNCH") != "0"


def consider(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any], call: Call) -> None:
    """Plan for calls like this one, which has just run. A kernel whose calls keep missing is asked ever less often."""
    global _method
    if _bypassed:
        return
    kernel._attempts += 1
    kernel._countdown = PATIENCE << min(kernel._attempts // _MAX_PLANS, _MAX_DOUBLINGS)
    device = call.backend.device
    if hasattr(device, "run_function") or call.stream is not call.backend._default:
        return
    if not is_allowed() or not call.overload.loaded().executable.native_entry:
        return
    with _lock:
        if _method is None:
            _method = _load(kernel)
            _install()
        if _method:
            from ka.launch.native.plans import make_plan

            if plan := make_plan(kernel, args, kwargs, call):
                kernel._plans = (plan, *kernel._plans[: _MAX_PLANS - 1])
                _planned.add(kernel)


def bypass(reason: Hashable, on: bool) -> None:
    """While there is any reason, every launch of every thread goes through `Kernel._launch`."""
    with _lock:
        (_bypassed.add if on else _bypassed.discard)(reason)
        _install()


@contextmanager
def bypassed() -> Iterator[None]:
    reason = object()
    bypass(reason, True)
    try:
        yield
    finally:
        bypass(reason, False)


def _install() -> None:
    from ka.launch.dispatch import Kernel

    wanted = Kernel._launch if _bypassed else _method
    if _method and vars(Kernel)["__call__"] is not wanted:
        Kernel.__call__ = wanted  # type: ignore[method-assign]


def _load(kernel: Kernel) -> Any:
    """The launcher as a method of `Kernel`, or False where it cannot work."""
    from ka.launch.dispatch import Kernel
    from ka.launch.native import layouts
    from ka.machine import helpers as machine_code
    from ka.machine import words

    def text() -> str:
        from ka.launch.native import launcher
        from ka.machine import translate

        return translate.translate(launcher, "launch")

    if not layouts.hold_here(kernel):
        return False
    own_name, fallback_name = ctypes.create_string_buffer(b"__call__"), ctypes.create_string_buffer(b"_launch")
    shared = (ctypes.c_int64 * 4)()
    shared[layouts.NONE], shared[layouts.TRUE], shared[layouts.EXCEPTION] = id(None), id(True), id(Exception)
    shared[layouts.FALLBACK_NAME] = ctypes.addressof(fallback_name)
    try:
        symbols = {name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0 for name in words.API}
        address = machine_code.load(text, "launch", symbols | {"ka_launcher_shared": ctypes.addressof(shared)})
    except (AttributeError, BackendError, ImportError, OSError):  # no C API, JIT or source, as in a frozen program
        return False
    definition = (ctypes.c_int64 * 4)(ctypes.addressof(own_name), address, _FASTCALL_WITH_KEYWORDS, 0)  # a PyMethodDef
    machine_code.keep_for_good((own_name, fallback_name, shared, definition))
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
        ("PyDescr_NewMethod", ctypes.pythonapi)
    )
    return make(Kernel, ctypes.addressof(definition))


def forget_plans() -> None:
    for kernel in list(_planned):
        kernel._plans = ()


after_fork(forget_plans)  # a native entry may rely on threads or a device that the child does not have

"""Loads the launcher, and makes it the `__call__` of call sites."""

from __future__ import annotations

import _thread
import ctypes
import os
import sys
from typing import Any

from ka.device import queues, recording
from ka.errors import BackendError
from ka.locks import Lock

_FASTCALL_WITH_KEYWORDS = 0x80 | 0x02

_lock = Lock()
_outcomes: dict[type, str | None] = {}


def is_allowed() -> bool:
    return os.environ.get("KA_NATIVE_LAUNCH") != "0"


def install(cls: Any) -> str | None:
    """Tries once. Gives the reason if the launcher cannot work here."""
    with _lock:
        if cls not in _outcomes:
            from ka.launch.native.offsets import UnknownLayout

            try:
                cls.__call__, _outcomes[cls] = _load(cls), None
            except UnknownLayout as problem:
                _outcomes[cls] = str(problem)
            except (AttributeError, BackendError, ImportError, OSError) as error:  # no C API, JIT or source
                _outcomes[cls] = f"its machine code could not be loaded: {getattr(error, 'message', error)}"
        return _outcomes[cls]


def _words(*words: int) -> int:
    from ka.machine.image import keep_for_good

    return ctypes.addressof(keep_for_good((ctypes.c_int64 * len(words))(*words)))


def _load(cls: Any) -> Any:
    from ka.launch.native import launcher, matching, offsets
    from ka.launch.native import tables as at
    from ka.machine.helpers import load_helper
    from ka.machine.image import c_function, keep_for_good

    sample = cls()
    sample._plans = (None,)
    found = offsets.probe(sample, sample._plans)
    objects = {
        at.NONE: None,
        at.TRUE: True,
        at.ZERO: 0,
        at.NOT_IMPLEMENTED: NotImplemented,
        at.EXCEPTION: Exception,
        at.FALLBACK_NAME: sys.intern("_launch"),
        at.THREAD: recording.thread,
        at.RECORDER_NAME: sys.intern("recorder"),
        at.DICT_NAME: sys.intern("__dict__"),
        at.WATCHING: recording.watching,
        at.WATCHING_SHARED: recording.watching_shared,
        at.OPEN_PROFILES: queues.open_profiles,
    }
    shared = {n: id(keep_for_good(value)) for n, value in objects.items()}
    shared[at.DEFAULT_EVALUATOR] = c_function("_PyEval_EvalFrameDefault")
    shared[at.LAST_THREAD], shared[at.LAST_ATTRIBUTES] = -1, 0
    shared[at.HAS_REAL_THREADS] = isinstance(recording.thread, _thread._local)
    symbols = {"offsets": _words(*found), "shared": _words(*[shared[n] for n in range(len(shared))])}
    checks = load_helper(matching, "plan_fits", "numbers_of", **symbols)
    address = load_helper(launcher, "launch", **symbols, **checks)["launch"]
    name = keep_for_good(ctypes.create_string_buffer(b"__call__"))
    definition = _words(ctypes.addressof(name), address, _FASTCALL_WITH_KEYWORDS, 0)  # a PyMethodDef
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)
    return prototype(("PyDescr_NewMethod", ctypes.pythonapi))(cls, definition)

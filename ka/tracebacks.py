"""Makes ka's errors point at the user's code and not at ka's."""

from __future__ import annotations

import os
import sys
from types import FrameType

from ka.errors import Error, InternalError
from ka.location import Location

_OWN_PACKAGES = frozenset({"ka", "ndrange", "ka_cpu", "ka_cuda", "ka_debug", "ka_opencl"})
# What lies between a user's line and the derivative of a ka.torch.function.
_AUTOGRAD = ("torch.autograd", "torch._functorch", "torch._library", "torch._ops", "torch._tensor")
_BETWEEN = (*_AUTOGRAD, "numpy.")


def line_of(file: str, line: int, function: str) -> Location:
    import linecache

    return Location(file, line, function, linecache.getline(file, line).rstrip("\r\n"))


def is_own(module: str) -> bool:
    """The wrapper that hides ka from torch.compile counts too."""
    return module.partition(".")[0] in _OWN_PACKAGES or module == "torch._dynamo.eval_frame"


def is_own_file(file: str) -> bool:
    return file.startswith(os.path.dirname(__file__) + os.sep)


def calling_line() -> Location | None:
    """The innermost running line outside ka, NumPy and PyTorch's autograd."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (is_own(module := str(frame.f_globals.get("__name__"))) or module.startswith(_BETWEEN)):
        frame = frame.f_back
    return line_of(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) if frame else None


def for_user(error: Error) -> Error:
    """`error` without ka's frames, and with the calling line if it has no line yet. Raise it from its `__cause__`."""
    if isinstance(error, InternalError):
        return error
    if error.location is None:
        error.location = calling_line()
        error.args = (error.message, error.location)
    return error.with_traceback(None)

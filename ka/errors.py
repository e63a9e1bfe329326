"""The exceptions that users see."""

from __future__ import annotations

from ka.location import Location


class Error(Exception):
    """The base class of ka's own errors.

    Args:
        message: what went wrong, and the remedy.
        location: the user's line, if one is at fault.
    """

    __module__ = "ka"

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message, location)
        self.message = message
        self.location = location

    def __str__(self) -> str:
        return f"{self.message}\n{self.location.describe()}" if self.location else self.message


class CompileError(Error):
    """The kernel's source is outside the kernel language."""

    __module__ = "ka"


class LaunchError(Error):
    """The arguments or launch options do not suit the kernel or the device."""

    __module__ = "ka"


class BackendError(Error):
    """A backend is missing, or its driver refused a request."""

    __module__ = "ka"


class DifferentiationError(Error):
    """The derivative that was asked for would be wrong or lost."""

    __module__ = "ka"


class RaceError(Error):
    """Work-items conflict without synchronisation: a launch would make them, or the debug backend saw them."""

    __module__ = "ka"


class KernelIndexError(Error, IndexError):
    """A work-item indexed outside an array."""

    __module__ = "ka"


class KernelZeroDivisionError(Error, ZeroDivisionError):
    """A work-item divided an integer by zero."""

    __module__ = "ka"


class KernelAssertionError(Error, AssertionError):
    """A work-item failed an `assert`."""

    __module__ = "ka"


class InternalError(Error):
    """A fault in ka itself, never in the user's program."""

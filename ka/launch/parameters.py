"""Matches a call's arguments to a kernel function's parameters, as Python would."""

from __future__ import annotations

from types import FunctionType
from typing import Any

from ka.errors import CompileError, LaunchError
from ka.tracebacks import line_of

LAUNCH_OPTIONS = ("ndrange", "workgroup", "backend", "stream")
_RESERVED = (*LAUNCH_OPTIONS, "stage", "overwritten")
_HAS_ARGS, _HAS_KEYWORDS = 0x04, 0x08  # code flags


class Keywords(dict[str, Any]):
    """What `**kwargs` takes: arguments, rather than an object that the user passed."""


class Parameters:
    def __init__(self, function: FunctionType) -> None:
        self.function = function
        self.code = code = function.__code__
        names = code.co_varnames
        end = code.co_argcount + code.co_kwonlyargcount
        self.kernel = function.__name__
        self.positional = names[: code.co_argcount]
        self.by_keyword = names[code.co_posonlyargcount : end]
        self.rest = names[end] if code.co_flags & _HAS_ARGS else None
        self.keywords = names[end + bool(self.rest)] if code.co_flags & _HAS_KEYWORDS else None
        in_order = (*self.positional, self.rest, *names[code.co_argcount : end], self.keywords)
        self.names = tuple([name for name in in_order if name])
        self.variadic = (self.rest, self.keywords)
        self._all_positional = self.names == self.positional
        for name in self.by_keyword:
            if name in _RESERVED:
                raise CompileError(
                    f"the parameter {name!r} of kernel {self.kernel} is named like a launch option. Rename it, or "
                    f"make it positional-only: def {self.kernel}(..., {name}, /).",
                    line_of(code.co_filename, code.co_firstlineno, self.kernel),
                )

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """One value for each parameter, in order."""
        given = dict(zip(self.positional, args))
        if self._all_positional and len(args) == len(self.names) and not kwargs:
            return given
        if self.rest:
            given[self.rest] = args[len(self.positional) :]
        elif len(args) > len(self.positional):
            raise self._error(f"takes {len(self.positional)} positional arguments, but got {len(args)}")
        extra = Keywords()
        for name, value in kwargs.items():
            if name not in self.by_keyword:
                extra[name] = value
            elif name in given:
                raise self._error(f"got two values for {name!r}")
            else:
                given[name] = value
        if self.keywords:
            given[self.keywords] = extra
        elif extra:
            raise self._unknown(next(iter(extra)))
        defaults = dict(zip(self.positional[::-1], (self.function.__defaults__ or ())[::-1]))
        defaults |= self.function.__kwdefaults__ or {}
        if missing := [name for name in self.names if name not in given and name not in defaults]:
            hint = ". Only calling a method passes its object: give it to any other form, as in m.step.forall(n)(m)"
            raise self._error(f"got no value for {', '.join(map(repr, missing))}{hint * ('self' in missing)}")
        return {name: given[name] if name in given else defaults[name] for name in self.names}

    def _unknown(self, name: str) -> LaunchError:
        from difflib import get_close_matches

        if name in self.positional:
            return self._error(f"takes {name!r} by position only")
        close = get_close_matches(name, (*self.by_keyword, *LAUNCH_OPTIONS), 1)
        return self._error(
            f"has no parameter or launch option {name!r}", f" Did you mean {close[0]!r}?" if close else ""
        )

    def _error(self, problem: str, hint: str = "") -> LaunchError:
        return LaunchError(f"kernel {self.kernel}({', '.join(self.names)}) {problem}.{hint}")

"""Derivatives that users supply for their own functions.

Note: calls on the host. `custom_rule` leaves the user with their own function, so there is no wrapper that could see
a call. Instead the function has other code while a program is being differentiated, which passes each call on.
"""

from __future__ import annotations

import operator
import warnings
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, TypeAlias, TypeVar

from ka.errors import DifferentiationError
from ka.location import Location

_Rule = TypeVar("_Rule", bound=Callable[..., Any])

# A rule lives on its function, so the two are freed together, and the front end watches it like any attribute.
RULE_ATTRIBUTE = "_ka_custom_rule"
_DETOUR_ATTRIBUTE = "_ka_detour"
_ORIGIN_ATTRIBUTE = "_ka_derivative_of"
_HAS_ARGS, _HAS_KEYWORDS = 0x04, 0x08

Handler: TypeAlias = "Callable[[Detour, tuple[Any, ...], dict[str, Any]], Any]"

_detours: weakref.WeakSet[Detour] = weakref.WeakSet()
_handler: Handler | None = None


def custom_rule(function: Callable[..., Any]) -> Callable[[_Rule], _Rule]:
    """Decorate `rule(*args)`, which returns the tuple of `function`'s partial derivatives. Both modes use it.

    A function with several results has one such tuple for each. The partial derivative of a small array in
    another has the shape `result.shape + argument.shape`.

    Args:
        function: the function whose derivative the rule replaces.
    """

    def register(rule: _Rule) -> _Rule:
        try:
            setattr(function, RULE_ATTRIBUTE, rule)
        except (AttributeError, TypeError):
            raise DifferentiationError(
                f"{function!r} cannot take a custom rule. Wrap it in a Python function, and give that the rule."
            ) from None
        plain = function if isinstance(function, FunctionType) else getattr(function, "__wrapped__", None)
        if not isinstance(plain, FunctionType):
            warn(function, rule, "it is not a Python function. Wrap it in one, and give that the rule")
        elif str(plain.__module__).startswith("ka.") or hasattr(function, "py_func"):
            pass  # only kernels call ka's own, and Numba refuses differentiated values
        elif _returns_a_value((detour_of(plain) or plain).__code__):
            (detour_of(plain) or Detour(plain)).rule = rule
        else:
            setattr(plain, RULE_ATTRIBUTE, rule)  # which all forms of a kernel share
            warn(function, rule, _NO_RESULT)
        return rule

    return register


def derivative_of(derivative: _Rule, name: str, function: Any, **options: Any) -> _Rule:
    """Note that `derivative` is `ad.<name>(function, **options)`, so that a kernel may call it."""
    vars(derivative)[_ORIGIN_ATTRIBUTE] = derivative.__code__, name, function, options
    return derivative


def origin_of(derivative: FunctionType) -> tuple[str, Any, dict[str, Any]] | None:
    """What `derivative_of` noted."""
    noted = vars(derivative).get(_ORIGIN_ATTRIBUTE)
    return noted[1:] if noted and noted[0] is derivative.__code__ else None  # `functools.wraps` copies attributes


_NO_RESULT = (
    "it returns nothing, so its own code is differentiated. Give the rule to a function of floats that it calls"
)


def warn(function: Any, rule: Any, reason: str, verdict: str = "is not used") -> None:
    from ka.tracebacks import calling_line

    name, own_name = (getattr(each, "__name__", repr(each)) for each in (function, rule))
    place = calling_line() or Location("<unknown>", 0, "", "")
    message = f"the custom rule {own_name} of {name} {verdict}: {reason}."
    warnings.warn_explicit(message, UserWarning, place.file, place.line, registry=_shown.setdefault(place.file, {}))


_shown: dict[str, dict[Any, Any]] = {}  # by file, what `warnings` keeps to show each message once


def warn_if_ruled(*forms: Any) -> None:
    """A kernel, which is given in each form that could hold a rule, is being differentiated."""
    for form in forms:
        if rule := vars(form).get(RULE_ATTRIBUTE):
            warn(form, rule, _NO_RESULT)


def _returns_a_value(code: CodeType) -> bool:
    import dis

    steps = list(dis.get_instructions(code))
    return any(
        step.argval is not None
        if step.opname == "RETURN_CONST"
        else step.opname == "RETURN_VALUE" and (step.is_jump_target or last.argrepr != "None")
        for last, step in zip(steps[:1] + steps, steps)
    )


class Detour:
    """Stands between a function that has a rule and its callers on the host."""

    rule: Callable[..., Any]

    def __init__(self, function: FunctionType) -> None:
        self.function = function
        self._code = function.__code__
        self._passing_on: CodeType | None = None
        self._body: FunctionType | None = None
        setattr(function, _DETOUR_ATTRIBUTE, self)
        _detours.add(self)
        self.switch(_handler is not None)

    @property
    def __code__(self) -> CodeType:
        """The function's own, which a reloader may have replaced."""
        if (code := self.function.__code__) is not self._passing_on and code is not self._code:
            self._code, self._passing_on = code, None
        return self._code

    @property
    def body(self) -> FunctionType:
        """The function as it was written. This is one object for as long as its code and defaults are."""
        function, body, code = self.function, self._body, self.__code__
        if (
            body is None
            or body.__code__ is not code
            or body.__defaults__ is not function.__defaults__
            or body.__kwdefaults__ is not function.__kwdefaults__
        ):
            body = FunctionType(code, function.__globals__, function.__name__, None, function.__closure__)
            body.__defaults__, body.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
            body.__qualname__, body.__module__ = function.__qualname__, function.__module__
            self._body = body
        return body

    def switch(self, on: bool) -> None:
        code = self.__code__
        if on and self._passing_on is None:
            self._passing_on = _calling(_DetourCall(self), code)
        self.function.__code__ = self._passing_on if on and self._passing_on else code

    def __reduce__(self) -> tuple[Any, ...]:
        return Detour, (self.function,), {"rule": self.rule}


class _DetourCall:
    """A constant of code, which the collector cannot see into, so it must not keep the function alive."""

    def __init__(self, detour: Detour) -> None:
        self._detour: Any = weakref.ref(detour)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        detour, handler = self._detour(), _handler
        return handler(detour, args, kwargs) if handler else detour.body(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._detour().body,), 0)


def _calling(target: Callable[..., Any], like: CodeType) -> CodeType:
    """Code with the parameters, free variables and place of `like`, which hands its arguments to `target`."""
    names = iter(like.co_varnames)
    positional = [next(names) for _ in range(like.co_argcount)]
    named = [next(names) for _ in range(like.co_kwonlyargcount)]
    rest = [f"*{next(names)}"] if like.co_flags & _HAS_ARGS else []
    keywords = [f"**{next(names)}"] if like.co_flags & _HAS_KEYWORDS else []
    parameters = [*positional, *(rest or ["*"] * bool(named)), *named, *keywords]
    if like.co_posonlyargcount:
        parameters.insert(like.co_posonlyargcount, "/")
    arguments = ", ".join([*positional, *rest, *[f"{name}={name}" for name in named], *keywords])
    free = ", ".join(like.co_freevars)
    source = f"lambda {free}: lambda {', '.join(parameters)}: (...).__call__({arguments}) if True else [{free}]"
    code = compile(source, like.co_filename, "eval")
    for _ in range(2):
        code = next(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return code.replace(
        co_consts=tuple([target if constant is ... else constant for constant in code.co_consts]),
        co_name=like.co_name,
        co_qualname=like.co_qualname,
        co_firstlineno=like.co_firstlineno,
    )


def detour_of(function: FunctionType) -> Detour | None:
    detour: Detour | None = vars(function).get(_DETOUR_ATTRIBUTE)
    return detour if detour and detour.function is function else None  # `functools.wraps` copies attributes


def divert_calls(handler: Handler | None) -> None:
    """From now on `handler` makes every host call of a function that has a rule."""
    global _handler
    _handler = handler
    for detour in list(_detours) if _detours else ():
        detour.switch(handler is not None)

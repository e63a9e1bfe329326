"""`ad.custom_vjp`: a function whose derivatives the user gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from ka import trees
from ka.abi.contract import Allocation
from ka.ad.launches import raising_for_user
from ka.ad.rules import layouts
from ka.ad.rules.layouts import LeafForm
from ka.ad.rules.opaque import OpaqueCall, call_pure, held, read_only, run_opaque
from ka.ad.tracing.primitives import AGREEMENT, arrays_among, ran_differently
from ka.ad.tracing.sketches import differs, sketch
from ka.ad.tracing.tracer import innermost
from ka.bases import HostRuleBase
from ka.device import recording
from ka.dtypes import category
from ka.errors import DifferentiationError
from ka.fields import has_floats
from ka.introspection import signature
from ka.location import Location
from ka.memory.arrays import Array
from ka.memory.backends import Backend, backend
from ka.memory.views import allocation_of, is_writable
from ka.program.jit.eager import Eager, Wrapper
from ka.program.primitives import Derivatives, Primitive, apply
from ka.tracebacks import calling_line

_Rule = TypeVar("_Rule", bound=Callable[..., Any])

# What `forward` saved may be any object, so the program carries a token for it, as `ka.jit` can replay that.
_saved: WeakKeyDictionary[Allocation, Any] = WeakKeyDictionary()


class MissingRuleError(DifferentiationError):
    """The other mode may do."""


class _ArrayOutline(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    backend: Backend


class _CustomFields(NamedTuple):
    name: str
    function: Callable[..., Any]
    forward: Callable[..., Any] | None
    backward: Callable[..., Any] | None
    rule: Callable[..., Any] | None
    layout: tuple[Any, ...]  # of the arguments
    home: Backend | None
    place: Location | None


class _CustomCall(_CustomFields, Primitive):
    """Its last result is the layout of the others, in a tuple. See Note [Opaque functions]."""

    __slots__ = ()

    is_static = is_repeatable = False

    def evaluate(self, operands: Sequence[Array]) -> list[Any]:
        return run_opaque(partial(_plain, self), operands)

    def push(self, operands: Sequence[Array], tangents: Derivatives) -> tuple[list[Any], Derivatives]:
        if self.rule is None:
            raise self._missing("forward", "defjvp(rule)")
        given = [x.backend.zeros(x.shape, x.dtype) if dx is None else dx for x, dx in zip(operands, tangents)]
        *arrays, layout = apply(OpaqueCall(partial(_with_tangents, self)), *operands, *given)
        return [*arrays[: len(arrays) // 2], layout], arrays[len(arrays) // 2 :]

    def record(self, operands: Sequence[Array], wanted: Sequence[bool]) -> tuple[list[Any], Sequence[Any]]:
        if self.forward is None:
            raise self._missing("reverse", "defvjp(forward, backward)")
        if innermost():  # which must follow what is saved, so the backward pass makes that again
            results = apply(OpaqueCall(partial(_without_saving, self)), *operands)
            return results, [None, *operands, *arrays_among(results)]
        *results, token = run_opaque(partial(_saving, self), operands)
        return results, [(token,)]

    def cotangents(self, kept: Sequence[Any], cotangents: Derivatives, wanted: Sequence[bool]) -> Derivatives:
        given = [each for each in cotangents if each is not None]
        work = partial(_from_token, self, *kept[0]) if kept[0] else partial(_from_scratch, self, len(wanted))
        found = iter(apply(OpaqueCall(partial(work, tuple(wanted))), *kept[1:], *given))
        return [next(found) if is_wanted else None for is_wanted in wanted]

    def _missing(self, mode: str, remedy: str) -> DifferentiationError:
        message = f"{self.name} is an ad.custom_vjp function with no rule for {mode} mode. Give it one with {remedy}."
        return MissingRuleError(message, self.place)

    def arguments(self, operands: Sequence[Array]) -> tuple[Any, ...]:
        return tuple(layouts.unflatten(self.layout, [*map(read_only, operands)]))

    def results(self, result: Any) -> list[Any]:
        """New arrays, on the arguments' backend if they have one."""
        layout, arrays = layouts.flatten(result)
        for leaf in trees.loose_leaves(layout):
            if not (leaf is None or type(leaf) is LeafForm or np.isscalar(leaf)):
                raise DifferentiationError(
                    f"{self.name} returned a {type(leaf).__name__}, in which no derivative can be followed. Return "
                    "arrays and numbers, alone or in tuples, lists, dicts or ordinary objects.",
                    self.place,
                )
        forms = [LeafForm.ARRAY if self.home and each is LeafForm.NUMPY else each for each in layouts.forms_in(layout)]
        homes = [self.home if each is LeafForm.NUMPY else None for each in layouts.forms_in(layout)]
        copies = [(home or array.backend).asarray(array, copy=True) for home, array in zip(homes, arrays)]
        return [*copies, (layouts.fill(layout, forms),)]

    def pair(self, rule: Any, what: str, form: str, *args: Any) -> tuple[Any, Any]:
        found = call_pure(f"the {what} of {self.name}", rule, *args)
        if not isinstance(found, tuple | list) or len(found) != 2:
            raise DifferentiationError(
                f"the {what} of {self.name} returned {_described(found)}. It must return the pair {form}.", self.place
            )
        return found[0], found[1]

    def matched(self, layout: Any, likes: Sequence[Any], given: Any, name: str, partner: str) -> list[Array]:
        try:
            found = layouts.matched(layout, likes, given, name, partner)
        except DifferentiationError as error:
            raise DifferentiationError(f"in a rule of {self.name}, {error.message}", self.place) from None
        return [
            like.backend.zeros(like.shape, like.dtype)
            if each is None
            else (each.real if each.dtype.kind == "c" and category(like.dtype) == "f" else each).astype(like.dtype)
            for like, each in zip(likes, found)
        ]


def _described(value: Any) -> str:
    return (
        f"a {type(value).__name__} of {len(value)}" if isinstance(value, tuple | list) else f"a {type(value).__name__}"
    )


def _plain(call: _CustomCall, operands: Sequence[Array]) -> list[Any]:
    return call.results(call_pure(call.name, call.function, *call.arguments(operands)))


def _with_tangents(call: _CustomCall, arrays: Sequence[Array]) -> list[Any]:
    operands, tangents = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
    forms = layouts.forms_in(call.layout)
    given = [layouts.in_form(form, dx.copy()) if has_floats(dx.dtype) else None for form, dx in zip(forms, tangents)]
    shadow = layouts.fill(trees.map_leaves(lambda leaf: leaf if type(leaf) is LeafForm else None, call.layout), given)
    result, tangent = call.pair(call.rule, "jvp rule", "(result, tangent)", call.arguments(operands), tuple(shadow))
    *results, layout = call.results(result)
    return [*results, *call.matched(layout[0], results, tangent, "the tangent", "the result"), layout]


def _forward(call: _CustomCall, operands: Sequence[Array]) -> tuple[list[Any], Any]:
    result, saved = call.pair(call.forward, "forward rule", "(result, saved)", *call.arguments(operands))
    return call.results(result), saved


def _without_saving(call: _CustomCall, operands: Sequence[Array]) -> list[Any]:
    return _forward(call, operands)[0]


def _saving(call: _CustomCall, operands: Sequence[Array]) -> list[Any]:
    results, saved = _forward(call, operands)
    token = backend("cpu").empty(1, np.uint8)
    _saved[allocation_of(token)] = _frozen(saved), _outlines(operands), _outlines(results[:-1]), results[-1][0]
    return [*results, token]


def _outlines(arrays: Sequence[Array]) -> list[_ArrayOutline]:
    return [_ArrayOutline(each.shape, each.dtype, each.backend) for each in arrays]


def _frozen(saved: Any) -> Any:
    """A saved array may be scratch that the next call writes, and a pullback may be called again."""
    if isinstance(saved, np.ndarray) and saved.flags.writeable:
        return saved.copy("K")
    if isinstance(saved, Array) and is_writable(saved):
        return saved.copy()
    if isinstance(saved, tuple | list | dict) and (record := trees.members(saved)):
        return trees.rebuild(saved, [*map(_frozen, record[1])])
    return saved


def _from_token(call: _CustomCall, token: Array, wanted: Sequence[bool], cotangents: Sequence[Array]) -> list[Any]:
    saved, operands, results, layout = _saved[allocation_of(token)]
    return _backward(call, _frozen(saved), operands, results, layout, wanted, cotangents)


def _from_scratch(call: _CustomCall, count: int, wanted: Sequence[bool], arrays: Sequence[Array]) -> list[Any]:
    (*results, layout), saved = _forward(call, arrays[:count])
    first, cotangents = arrays[count : count + len(results)], arrays[count + len(results) :]
    if [x.shape for x in results] != [x.shape for x in first] or differs(results, sketch(first), AGREEMENT):
        raise ran_differently(call.place)
    return _backward(call, saved, _outlines(arrays[:count]), _outlines(results), layout[0], wanted, cotangents)


def _backward(
    call: _CustomCall, saved: Any, operands: Any, results: Any, layout: Any, wanted: Sequence[bool], cotangents: Any
) -> list[Array]:
    assert call.backward
    remaining = iter(cotangents)
    seeds = [
        layouts.in_form(form, next(remaining).copy()) if has_floats(result.dtype) else None
        for form, result in zip(layouts.forms_in(layout), results)
    ]
    gradients = call_pure(f"the backward rule of {call.name}", call.backward, saved, layouts.fill(layout, seeds))
    if not isinstance(gradients, tuple | list) or len(gradients) != len(call.layout):
        raise DifferentiationError(
            f"the backward rule of {call.name} returned {_described(gradients)}. It must return a tuple of "
            f"{len(call.layout)}, with a gradient or None for each argument.",
            call.place,
        )
    found = call.matched(call.layout, operands, tuple(gradients), "gradients", "the argument")
    return [gradient for gradient, is_wanted in zip(found, wanted) if is_wanted]


class CustomFunction(Wrapper, HostRuleBase):
    """What `ad.custom_vjp` returns."""

    def __init__(self, function: Callable[..., Any]) -> None:
        own = held(function, "what ad.custom_vjp takes")
        super().__init__(function)
        self.__wrapped__ = self.function = own
        self._forward = self._backward = self._rule = None

    def defvjp(self, forward: Callable[..., Any], backward: Callable[[Any, Any], Any]) -> None:
        """`forward(*args)` gives `(result, saved)`, and `backward(saved, cotangent)` a gradient for each argument."""
        self._forward, self._backward = held(forward, "forward"), held(backward, "backward")
        self._renew()

    def defjvp(self, rule: _Rule) -> _Rule:
        """`rule(args, tangents)` gives `(result, tangent)`. This may be used as a decorator."""
        self._rule = held(rule, "the rule")
        self._renew()
        return rule

    def _renew(self) -> None:
        """`ka.jit` watches this member, and so records again with the new rule."""
        self.__wrapped__ = held(_unheld(self.function), "")

    @raising_for_user
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or (self._forward or self._rule) and _has_defaults(self.function):
            bound = signature(self).bind(*args, **kwargs)
            if bound.kwargs.keys() - _positional_names(self):
                raise TypeError(f"{self.__name__} has its own rule, which takes no keyword-only arguments.")
            bound.apply_defaults()
            args = bound.args
        leaves = trees.leaves(args)
        home = layouts.home_of(leaves)
        if recording.thread.recorder is None:
            return trees.map_leaves(partial(_delivered, home), self.function(*args))
        layout, operands = layouts.flatten(args)
        rules = self.function, self._forward, self._backward, self._rule
        *results, (form,) = apply(_CustomCall(self.__name__, *rules, layout, home, calling_line()), *operands)
        return layouts.unflatten(form, results)

    def _recipe(self) -> tuple[Callable[[Any, Any], CustomFunction], Any, Any]:
        function, *rules = map(_unheld, (self.function, self._forward, self._backward, self._rule))
        return _define, function, rules

    def __repr__(self) -> str:
        return f"<ad.custom_vjp {self.__name__}>"


def _unheld(function: Any) -> Any:
    return function.function if type(function) is Eager else function


def _has_defaults(function: Any) -> bool:
    return bool(getattr(_unheld(function), "__defaults__", None))


def _positional_names(function: Any) -> set[str]:
    return {name for name, each in signature(function).parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD}


def _delivered(home: Backend | None, leaf: Any) -> Any:
    return home.asarray(leaf) if home and isinstance(leaf, np.ndarray) else leaf


def _define(function: Callable[..., Any], rules: Sequence[Any]) -> CustomFunction:
    made = CustomFunction(function)
    if rules[0]:
        made.defvjp(rules[0], rules[1])
    if rules[2]:
        made.defjvp(rules[2])
    return made


def custom_vjp(f: Callable[..., Any], /) -> CustomFunction:
    """Give a function derivatives of your own, through the result's `defvjp` and `defjvp`, as in JAX.

    `defvjp(forward, backward)` sets the reverse rule: `forward(*args)` returns `(result, saved)`, and `backward(saved,
    cotangent)` returns a gradient for each argument. `defjvp(rule)` sets the forward rule: `rule(args, tangents)`
    returns `(result, tangent)`.

    Args:
        f: the function. It and its rules may read their arrays on the host, and may return NumPy's. They must not
            change their arguments, or capture differentiated data.
    """
    return CustomFunction(f)

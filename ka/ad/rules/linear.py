"""`ad.linear`: a linear map that ka cannot see into."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ka.ad.launches import raising_for_user
from ka.ad.rules import layouts
from ka.ad.rules.layouts import LeafForm
from ka.ad.rules.opaque import held, run_opaque
from ka.bases import HostRuleBase
from ka.errors import DifferentiationError, Error
from ka.location import Location
from ka.memory.arrays import Array
from ka.memory.views import is_contiguous
from ka.program import primitives
from ka.program.jit.eager import Wrapper
from ka.program.primitives import LinearPrimitive
from ka.tracebacks import calling_line


class _LinearFields(NamedTuple):
    function: Callable[[Any], Any]
    transpose: Callable[[Any], Any]
    form: LeafForm  # in which they take an array
    shape: tuple[int, ...] | None  # of the result, if that is known
    place: Location | None


class _LinearCall(_LinearFields, LinearPrimitive):
    """See Note [Opaque functions]."""

    __slots__ = ()

    is_static = is_repeatable = False

    def evaluate(self, operands: Sequence[Array]) -> list[Any]:
        return run_opaque(partial(_applied, self), operands)

    def transposed(self, shape: tuple[int, ...], dtype: Any) -> _LinearCall:
        return _LinearCall(self.transpose, self.function, self.form, shape, self.place)


def _applied(call: _LinearCall, operands: Sequence[Array]) -> list[Array]:
    operand = operands[0] if is_contiguous(operands[0]) else operands[0].copy()
    try:
        result = call.function(layouts.in_form(call.form, operand))
    except TypeError as error:  # compiled code, such as the `solve` of SciPy's `splu`, takes only NumPy's own arrays
        if call.form is LeafForm.NUMPY or isinstance(error, Error):
            raise
        result = call.function(operand.numpy())
    if layouts.form_of(result) is None:
        raise DifferentiationError(
            f"a function given to ad.linear returned a {type(result).__name__}. Return one array.", call.place
        )
    array = operand.backend.asarray(layouts.as_operand(result), copy=True)
    if call.shape not in (None, array.shape):
        raise DifferentiationError(
            f"the transpose given to ad.linear returned the shape {array.shape} for an argument of shape {call.shape}. "
            "It must take an array like the map's result to one like its argument.",
            call.place,
        )
    return [array]


class LinearFunction(Wrapper, HostRuleBase):
    """What `ad.linear` returns."""

    def __init__(self, function: Callable[[Any], Any], transpose: Callable[[Any], Any]) -> None:
        own, self._transpose = held(function, "apply"), held(transpose, "transpose")
        super().__init__(function)
        self.__wrapped__ = self.function = own

    @raising_for_user
    def __call__(self, /, *args: Any) -> Any:
        form = layouts.form_of(args[0]) if len(args) == 1 else None
        if form is None:
            raise TypeError("a function from ad.linear takes one array. For more, use ad.custom_vjp.")
        form = form if form is LeafForm.NUMPY else LeafForm.ARRAY
        call = _LinearCall(self.function, self._transpose, form, None, calling_line())
        return layouts.in_form(form, primitives.apply(call, layouts.as_operand(args[0]))[0])

    def _bound(self, instance: Any) -> Any:
        return self

    def _recipe(self) -> tuple[Callable[[Any, Any], LinearFunction], Any, Any]:
        return LinearFunction, self.function, self._transpose

    def __repr__(self) -> str:
        return f"<ad.linear {self.__name__}>"


def linear(apply: Callable[[Any], Any], transpose: Callable[[Any], Any]) -> LinearFunction:
    """Make a linear map that ka cannot see into differentiable, in both modes and to any order.

    Args:
        apply: the map, as a function of one array. It may read that on the host, and may return a NumPy array.
        transpose: its transpose, in the same form. For complex numbers it does not conjugate.
    """
    return LinearFunction(apply, transpose)

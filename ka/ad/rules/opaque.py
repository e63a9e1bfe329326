"""Runs the user's functions where no recorder sees inside, so that they may read arrays and call any library.

Note [Opaque functions]
Under `ka.jit` such a function is a `ka.eager` one, whose closure each replay brings up to date. That looks into tuples
and partials, but not into ka's own objects, so whatever holds a user's function on its way there is a tuple.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ka.ad.tracing.primitives import arrays_among
from ka.ad.tracing.saving import compact_copy, unshared
from ka.ad.tracing.tracer import open_tracers, sealing, thread
from ka.ad.tracing.transformations import jvp, vjp
from ka.device import queues
from ka.device.recording import compiler, deferred_on, is_compiling, under
from ka.errors import DifferentiationError, Error
from ka.fields import has_floats
from ka.memory.arrays import Array
from ka.memory.views import is_contiguous, make_read_only
from ka.program.jit.eager import Eager
from ka.program.primitives import Derivatives, Primitive, apply
from ka.tracebacks import calling_line

ArrayFunction = Callable[[Sequence[Array]], list[Any]]  # as a primitive is


def held(function: Any, role: str) -> Any:
    """The user's function, to be kept. `ka.jit` does not watch one that it did not see made."""
    if not callable(function):
        raise TypeError(f"{role} must be a function, not a {type(function).__name__}.")
    return function if is_compiling() else Eager(function)


def _run_sealed(function: ArrayFunction, operands: Sequence[Array]) -> list[Any]:
    provenance, thread.provenance = thread.provenance, None
    try:
        copies = [*map(compact_copy, operands)]
        with sealing(open_tracers()):
            return function(copies)
    finally:
        thread.provenance = provenance


def run_opaque(function: ArrayFunction, operands: Sequence[Array]) -> list[Any]:
    """`function` of copies of the operands, also at each jitted call. It is refused any differentiated data."""
    if captured := deferred_on():
        queues.refuse_in_capture(captured, "a solve or a function with its own rule", "Call it between graph launches.")
    with under(compiler()):
        if is_compiling():
            return list(Eager(_run_sealed)(function, unshared(operands)))
        return _run_sealed(function, operands)


def read_only(array: Array) -> Array:
    """The function may keep it, or hand it to NumPy, but the caller would not see an update."""
    make_read_only(view := array[...] if is_contiguous(array) else array.copy())
    return view


def call_pure(name: str, function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except (Error, ValueError) as error:
        if "read-only" not in str(error) or isinstance(error, DifferentiationError):
            raise
        raise DifferentiationError(
            f"{name} updates an argument in place, which its rule cannot follow. Let it work on a copy.",
            getattr(error, "location", None) or calling_line(),
        ) from error


def _with_axes(array: Array) -> Array:
    """Between processes a 0-d array counts as one value for all, and these do not."""
    return array if array.ndim else array.reshape(1)


class _Partly:
    """A function of some of its operands, as `jvp` and `vjp` take it."""

    def __init__(self, function: ArrayFunction, operands: Sequence[Array], varied: Sequence[int]) -> None:
        self._function, self._operands, self._varied = function, operands, varied
        self.arguments = [_with_axes(operands[n]) for n in varied]
        self.results: list[Any] = []

    def __call__(self, *arrays: Array) -> list[Array]:
        given = {n: array.reshape(self._operands[n].shape) for n, array in zip(self._varied, arrays)}
        self.results = self._function([given.get(n, each) for n, each in enumerate(self._operands)])
        return [*map(_with_axes, arrays_among(self.results))]


def push_forward(
    function: ArrayFunction, operands: Sequence[Array], tangents: Derivatives
) -> tuple[list[Any], Derivatives]:
    """The results and their tangents."""
    given = {n: _with_axes(tangent) for n, tangent in enumerate(tangents) if tangent is not None}
    partly = _Partly(function, operands, list(given))
    found = jvp(partly, partly.arguments, list(given.values()))[1]
    shapes = [each.shape for each in arrays_among(partly.results)]
    return partly.results, [None if each is None else each.reshape(shape) for each, shape in zip(found, shapes)]


def pull_back(
    function: ArrayFunction, operands: Sequence[Array], wanted: Sequence[bool], cotangents: Derivatives
) -> list[Array | None]:
    """The gradients of the operands that are wanted."""
    varied = [n for n, is_wanted in enumerate(wanted) if is_wanted]
    partly = _Partly(function, operands, varied)
    outputs, pull = vjp(partly, *partly.arguments)
    seeds = [
        _with_axes(seed) if seed is not None else y.backend.zeros(y.shape, y.dtype)
        for y, seed in zip(outputs, cotangents, strict=True)
    ]
    found = dict(zip(varied, pull(seeds)))
    return [found[n].reshape(each.shape) if n in found else None for n, each in enumerate(operands)]


def _spread(present: Sequence[bool], arrays: Sequence[Array]) -> list[Array | None]:
    remaining = iter(arrays)
    return [next(remaining) if is_present else None for is_present in present]


def _present(derivatives: Derivatives) -> tuple[tuple[bool, ...], list[Array]]:
    return tuple([each is not None for each in derivatives]), [each for each in derivatives if each is not None]


def _pushed(function: ArrayFunction, present: tuple[bool, ...], arrays: Sequence[Array]) -> list[Any]:
    results, tangents = push_forward(function, arrays[: len(present)], _spread(present, arrays[len(present) :]))
    return [
        *results,
        *[each.copy() for each in tangents if each is not None],
        (None,) * len(results),
    ]  # not a run-time number


def _pulled(
    function: ArrayFunction, wanted: tuple[bool, ...], present: tuple[bool, ...], arrays: Sequence[Array]
) -> list[Any]:
    gradients = pull_back(function, arrays[: len(wanted)], wanted, _spread(present, arrays[len(wanted) :]))
    return [each for each in gradients if each is not None]


class _OpaqueFields(NamedTuple):
    function: ArrayFunction


class OpaqueCall(_OpaqueFields, Primitive):
    """A rule's own Python, which an outer derivative differentiates as ordinary code, where it runs."""

    __slots__ = ()

    is_static = is_repeatable = False

    def evaluate(self, operands: Sequence[Array]) -> list[Any]:
        return run_opaque(self.function, operands)

    def push(self, operands: Sequence[Array], tangents: Derivatives) -> tuple[list[Any], Derivatives]:
        present, given = _present(tangents)
        *both, count = apply(OpaqueCall(partial(_pushed, self.function, present)), *operands, *given)
        results = both[: len(count)]
        return results, _spread([has_floats(each.dtype) for each in arrays_among(results)], both[len(count) :])

    def kept(self, operands: Sequence[Array], results: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        return operands

    def cotangents(self, kept: Sequence[Any], cotangents: Derivatives, wanted: Sequence[bool]) -> Derivatives:
        present, given = _present(cotangents)
        return _spread(
            wanted, apply(OpaqueCall(partial(_pulled, self.function, tuple(wanted), present)), *kept, *given)
        )

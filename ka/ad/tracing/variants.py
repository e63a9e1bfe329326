"""A user's function and its derivatives as operations that keep nothing between calls, as a traced program needs.

Note [Signatures]
Such a derivative runs the function again, perhaps after something that it captures has changed. So the forward pass
gives one more result, a signature of what it computed, and each derivative checks its own run against that.
Reading a signature would make the host wait for a GPU. But a jitted function that reads no array beside its inputs has
one signature for each recording and its numbers. If no other has ever been issued, there is no need to read it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from ka.ad.tracing import operations, pure_replays, reruns
from ka.ad.tracing.operations import Operation
from ka.ad.tracing.provenance import is_whole
from ka.ad.tracing.pure_replays import Flatten, MatchedCall, PureReplays
from ka.device.recording import untraced
from ka.dtypes import category
from ka.errors import LaunchError
from ka.location import Location
from ka.memory.arrays import Array
from ka.memory.backends import backend
from ka.memory.views import address_of, allocation_of, array_at, assign_to, is_writable, peek

_T = TypeVar("_T")
_MAX_REMEMBERED = 256


class Derivation(NamedTuple):
    """Of an operation with `arity` inputs, in those at `varied`. It takes them, and then tangents or cotangents."""

    mode: Literal["push", "pull"]
    arity: int
    varied: tuple[int, ...]


class CallVariant(NamedTuple):
    """The function itself, or one of its derivatives. Those take its signature after its inputs."""

    signs: bool = False  # the signature is the last result
    steps: tuple[Derivation, ...] = ()
    axes: tuple[bool, ...] = ()  # that `vmap` has put before all others: whether the forward pass had each

    def derivative(self, mode: Literal["push", "pull"], arity: int, varied: Sequence[int]) -> CallVariant:
        return CallVariant(False, (*self.steps, Derivation(mode, arity, tuple(varied))), self.axes)

    def transposed(self) -> CallVariant:
        *steps, last = self.steps
        return self._replace(steps=(*steps, last._replace(mode="pull" if last.mode == "push" else "push")))

    def mapped(self, is_mapped: Sequence[bool]) -> CallVariant:
        """With one more axis, which these of its inputs had and the others are broadcast along."""
        return self._replace(axes=(not self.steps or is_mapped[self.steps[0].arity - 1], *self.axes))

    def results(self, own: list[_T], signature: _T, inputs: Sequence[_T], is_inexact: Callable[[_T], bool]) -> list[_T]:
        """Descriptions of them, from those of the function's."""
        found = [*own, signature] if self.signs else own
        for mode, _, varied in self.steps:
            found = [inputs[n] for n in varied] if mode == "pull" else list(filter(is_inexact, found))
        return found


class Memo:
    """What outlasts a call. It must be the same for a forward pass and its derivatives. See Note [Signatures]."""

    def __init__(self) -> None:
        self.replays = PureReplays()
        self.signatures: dict[Hashable, tuple[bytes, Array]] = {}  # by a call's identity
        self._issued: dict[Hashable, bytes | None] = {}  # by the inputs' shapes. None if there have been several.

    def issue(self, inputs: Sequence[Array], signature: bytes) -> None:
        if self._issued.setdefault(key := tuple([(x.shape, x.dtype) for x in inputs]), signature) != signature:
            self._issued[key] = None

    def read(self, inputs: Sequence[Array], signature: Array) -> bytes:
        only = self._issued.get(tuple([(x.shape, x.dtype) for x in inputs]))
        return only or peek(signature[(0,) * (signature.ndim - 1) + (...,)]).tobytes()

    def note(self, identity: Hashable, inputs: Sequence[Array], signature: bytes) -> Array:
        """Returns the signature as an array beside the inputs."""
        with untraced():
            home = inputs[0].backend if inputs else backend("cpu")
            array = home.asarray(np.frombuffer(signature, np.int32), copy=True)
        if identity and not reruns.depends_on_values(signature):
            if len(self.signatures) >= _MAX_REMEMBERED:
                self.signatures.clear()
            self.signatures[identity] = signature, array
        return array


class JittedCall(NamedTuple):
    """What a replay needs in order to stand for an operation."""

    function: Any
    arrange: Callable[[Sequence[Array]], tuple[Any, Any]]  # from the inputs to its args and kwargs
    flatten: Flatten  # raises for a result that is not as declared
    copy: bool


class StatelessFunction:
    """`operation(inputs, lead)` takes inputs with `lead` axes from `vmap`."""

    def __init__(
        self,
        operation: Callable[[Sequence[Array], int], list[Array]],
        place: Location | None = None,
        jitted: JittedCall | None = None,
        memo: Memo | None = None,
    ) -> None:
        self._operation, self._place, self._memo = operation, place, memo or Memo()
        self._jitted = jitted if jitted and pure_replays.is_jitted(jitted.function) else None

    def run(self, variant: CallVariant, inputs: Sequence[Array]) -> list[Array]:
        if variant.signs:
            return self._sign(len(variant.axes), inputs)
        if not variant.steps:
            return self._call(len(variant.axes), inputs)
        operation: Operation = partial(self._verify, variant.axes)
        for mode, arity, varied in variant.steps:
            derive = operations.pulled_back if mode == "pull" else operations.pushed_forward
            operation = derive(operation, arity, varied)
        return operation(inputs)

    def write(self, variant: CallVariant, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """`run`, into arrays that share no memory with the inputs."""
        if not (self._jitted and self._replay(self._jitted.flatten, variant, inputs, outputs)):
            for target, result in zip(outputs, self.run(variant, inputs), strict=True):
                assign_to(target, result)

    def _call(self, lead: int, inputs: Sequence[Array]) -> list[Array]:
        outputs = self._operation(inputs, lead)
        for output in outputs if lead else ():
            if output.shape[:lead] != inputs[0].shape[:lead]:
                raise LaunchError(
                    f"with batched=True, vmap gave each array the leading axes {inputs[0].shape[:lead]}, but the "
                    f"function returned one of shape {output.shape}. Keep those axes, or leave out batched=True."
                )
        return outputs

    def _match(self, inputs: Sequence[Array], varied: Sequence[int], is_varied: bool) -> MatchedCall | None:
        if self._jitted is None:
            return None
        function, arrange, _, copy = self._jitted
        given: Sequence[Array] = [_as_given(x, copy or n in varied or is_writable(x)) for n, x in enumerate(inputs)]
        given = pure_replays.distinct(given)
        return pure_replays.match(function, *arrange(given), given, is_varied)

    def _identity(self, inputs: Sequence[Array]) -> Hashable:
        with untraced():
            call = self._match(inputs, (), True)
        return call and call.identity

    def _sign(self, lead: int, inputs: Sequence[Array]) -> list[Array]:
        identity = self._identity(inputs)
        outputs, signature = reruns.signed(partial(self._call, lead), inputs)
        self._memo.issue(inputs, signature)
        words = self._memo.note(identity, inputs, signature)
        outputs.append(words.backend.empty((*inputs[0].shape[:lead], words.size) if lead else words.size, words.dtype))
        assign_to(outputs[-1], words)
        return outputs

    def _is_as_signed(self, identity: Hashable, inputs: Sequence[Array], signature: Array) -> bool:
        known = self._memo.signatures.get(identity)
        return known is not None and known[0] == self._memo.read(inputs, signature)

    def _verify(self, axes: tuple[bool, ...], arrays: Sequence[Array]) -> list[Array]:
        *inputs, signature = arrays
        if not all(axes):  # as for the rows of a Jacobian
            index = (*[slice(None) if was_there else 0 for was_there in axes], ...)
            with untraced():
                self._verify((True,) * sum(axes), [x[index].copy() for x in arrays])
        elif not self._is_as_signed(identity := self._identity(inputs), inputs, signature):
            expected = self._memo.read(inputs, signature)
            outputs = reruns.verified(partial(self._call, len(axes)), inputs, expected, self._place)
            if identity:
                self._memo.note(identity, inputs, expected)
            return outputs
        return self._call(len(axes), inputs)

    def _replay(
        self, flatten: Flatten, variant: CallVariant, arrays: Sequence[Array], outputs: Sequence[Array]
    ) -> bool:
        """False, with nothing done, if no pure replay serves."""
        memo, (signs, steps, axes) = self._memo, variant
        if not all(map(is_whole, (*arrays, *outputs))) or not all(axes):
            return False
        if not steps:
            call = self._match(arrays, (), signs)
            known = memo.signatures.get(call.identity) if call and signs else None
            found = memo.replays.find(call, flatten, ()) if call and (known or not signs) else None
            results = outputs[:-1] if signs else outputs
            if not (call and found and found[0].shapes == [(y.shape, y.dtype) for y in results]):
                return False
            found[0].forward(call, found[1], [*map(allocation_of, results)])
            if known:
                memo.issue(arrays, known[0])
                assign_to(outputs[-1], known[1])
            return True
        (mode, arity, varied), *more = steps
        inputs, signature, seeds = arrays[: arity - 1], arrays[arity - 1], arrays[arity:]
        call = self._match(inputs, varied, True) if mode == "pull" and not more else None
        if not (call and self._is_as_signed(call.identity, inputs, signature)):
            return False
        found = memo.replays.find(call, flatten, varied)
        seeded = [(y.shape, y.dtype) for y in seeds]
        if not (found and [each for each in found[0].shapes if category(each[1]) in "fc"] == seeded):
            return False
        found[0].pull(call, found[1], [*map(allocation_of, (*seeds, *outputs))])
        return True


def _as_given(array: Array, writable: bool) -> Array:
    """What the function would take it for. A pure replay writes no input."""
    place = allocation_of(array), address_of(array)
    return array_at(array.backend, *place, array.shape, array.strides, array.dtype, writable)

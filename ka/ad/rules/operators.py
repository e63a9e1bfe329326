"""The user's `matvec` or preconditioner, as a function with no hidden inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ka.ad.rules import layouts
from ka.ad.rules.opaque import held, pull_back
from ka.ad.tracing.external import Peers
from ka.ad.tracing.floats import Float
from ka.ad.tracing.tracer import chain, innermost, numbers
from ka.ad.tracing.transcripts import Transcriber, Transcript, TranscriptInputs
from ka.device.recording import under
from ka.dtypes import NumPyFloat
from ka.errors import DifferentiationError
from ka.language import global_id
from ka.launch.dispatch import kernel
from ka.memory.arrays import Array
from ka.memory.backends import backend
from ka.tracked import RuntimeNumber, example

Vector = Sequence[Array]
LinearOperator = Callable[[Vector], Vector]


@kernel(boundscheck=False)
def _scatter(x: Any, start: int) -> None:
    n = (global_id() + start) % 10007
    x[global_id()] = x.dtype.type((n * n * 7919 + n * 104729 + 3571) % 10007 - 5003) / 4096


def probe(like: Vector, start: int = 0) -> list[Array]:
    """A vector with no pattern, which is the same each time."""
    made = [x.backend.empty(x.shape, x.dtype) for x in like]
    for n, x in enumerate(made, start):
        _scatter(x.reshape(-1), n, ndrange=x.size)
    return made


def zeros_like(like: Vector) -> tuple[Array, ...]:
    return tuple([x.backend.zeros(x.shape, x.dtype) for x in like])


def call_on_vector(name: str, function: Any, layout: Any, vector: Vector) -> list[Array]:
    """`function` takes and returns the user's structure. It gets copies, as it may fill their halos."""
    return as_vector(name, layout, vector, function(layouts.fill(layout, [x.copy() for x in vector])))


def as_vector(name: str, layout: Any, like: Vector, given: Any) -> list[Array]:
    found = layouts.matched(layout, like, given, name, "b")
    if any(each is None for each in found):
        raise DifferentiationError(f"{name} is None where b has an array. Return a structure like b.")
    return [each for each in found if each is not None]


class _NeedsHost(BaseException):
    """The function looks at its argument on the host. It must not catch this."""


class _OperatorTranscriber(Transcriber):
    """Stops before the recorders below would refuse a read. What is read would differ for the next argument."""

    def __init__(self, may_share: bool) -> None:
        super().__init__()
        self._may_share, self.has_shared = may_share, False

    def before_shared_write(self) -> None:
        self.has_shared = True
        if not self._may_share:
            self.give_up()

    def give_up(self) -> None:
        raise _NeedsHost

    def read(self, array: Array) -> None:
        if self.follows(array):
            self.give_up()
        super().read(array)


class UsersOperator(NamedTuple):
    """A transcript, or else the function itself. See Note [Opaque functions].

    The operands of a transcript are its constants, and then the numbers that may be differentiated.
    """

    name: str
    layout: Any
    transcript: Transcript | None
    numbers: tuple[Any, ...] = ()  # None where an operand has it
    primitives: tuple[Any, ...] = ()
    peers: Peers | None = None
    function: Any = None

    def bound(self, operands: Sequence[Array]) -> LinearOperator:
        if self.transcript is None:
            return partial(call_on_vector, self.name, self.function, self.layout)
        count = len(operands) - sum(each is None for each in self.numbers)
        floats = (numbers(each)[0] for each in operands[count:])
        given = tuple([next(floats) if each is None else each for each in self.numbers])
        return partial(
            Transcript.play, self.transcript, TranscriptInputs(tuple(operands[:count]), given, self.primitives)
        )

    def find_peers(self, like: Vector) -> Peers | None:
        """Those with which it communicates. Called with no recorder open."""
        if self.transcript:
            return self.peers
        (watcher := Transcriber()).follow(partial(self.bound(()), probe(like)))
        return watcher.peers


def transposed(operator: LinearOperator, vector: Vector) -> Vector:
    found = pull_back(lambda x: list(operator(x)), zeros_like(vector), [True] * len(vector), vector)
    return [each for each in found if each is not None]


def convert(
    name: str, function: Any, layout: Any, x: Vector, may_share: bool = False
) -> tuple[UsersOperator, list[Array], list[Any]]:
    """The operator, its operands, and the dtypes of its result. It calls the function once, on `x`, which is new."""
    own, tracer = held(function, name), _OperatorTranscriber(may_share)
    result = f"the result of {name}"
    for array in x:
        tracer.add_argument(array)
    try:
        results = tracer.follow(lambda: as_vector(result, layout, x, function(layouts.fill(layout, x))))
    except _NeedsHost:
        if tracer.has_shared and innermost() and not may_share:
            # Derivatives need a transcript. If NumPy does read the scratch, a probe makes that one fail as not linear.
            return convert(name, function, layout, probe(x), True)
        return UsersOperator(result, layout, None, function=own), [], []
    with under(tracer.below):
        transcript, (constants, scalars, primitives) = tracer.finish(results)
    may_vary = Float | RuntimeNumber if any(each.is_provisional for each in chain()) else Float
    varies = [isinstance(each, may_vary) and isinstance(example(each), float | NumPyFloat) for each in scalars]
    floats = [backend("cpu").full(1, each, np.float64) for each, is_varied in zip(scalars, varies) if is_varied]
    rest = tuple([None if is_varied else each for each, is_varied in zip(scalars, varies)])
    operator = UsersOperator(result, layout, transcript, rest, tuple(primitives), tracer.peers)
    return operator, [*constants, *floats], [each.dtype for each in results]

"""The scalar arguments and results of a function that several processes differentiate together.

Note: replicated scalars. Inside the function every process has its own copy of each value, and the adjoint of a
replicated value is the sum of its copies' adjoints. That needs no marks on values, and nests. Only at the function's
boundary does a scalar count as one value for all: a result's seed is divided among the processes, and an argument's
adjoints are summed.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ka.ad.annotations import is_inexact
from ka.ad.tracing.argument_copies import array_or_none
from ka.device.recording import on_host
from ka.errors import DifferentiationError
from ka.memory.views import peek
from ka.tracked import concrete, primal

if TYPE_CHECKING:
    from ka.ad.tracing.external import Peers


def _is_scalar(leaf: Any) -> bool:
    if is_inexact(leaf):
        return True
    return (array := array_or_none(leaf)) is not None and not array.ndim and array.dtype.kind in "fc"


def _scalars(leaves: Sequence[Any]) -> list[Any]:
    return [concrete(leaf) if (array := array_or_none(leaf)) is None else peek(array)[()] for leaf in leaves]


def check(peers: Peers | None, arguments: Sequence[Any], results: Sequence[Any]) -> None:
    if peers is None:
        return
    numbers = [[primal(leaf) for leaf in leaves if _is_scalar(leaf)] for leaves in (arguments, results)]
    on_host(partial(_check, peers), *numbers)


def _check(peers: Peers, arguments: Sequence[Any], results: Sequence[Any]) -> None:
    given, returned = _scalars(arguments), _scalars(results)
    position = peers.differing(given + returned)
    if position is not None:
        role, remedy = (
            ("argument", "Pass a value that is each rank's own as an array of shape (1,)")
            if position < len(given)
            else ("result", "Sum the ranks' shares with all_reduce before returning it")
        )
        raise DifferentiationError(
            f"a scalar {role} of this function is {(given + returned)[position]} here and something else on another "
            f"rank, but its scalars stand for one value that all ranks share. {remedy}."
        )


def share(peers: Peers | None, seed: Any) -> Any:
    return seed if peers is None or getattr(seed, "shape", None) else seed / peers.size


def total(peers: Peers | None, gradient: Any) -> Any:
    return gradient if peers is None or gradient is None or getattr(gradient, "shape", None) else peers.total(gradient)

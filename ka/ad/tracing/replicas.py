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
from ka.dtypes import category
from ka.errors import DifferentiationError
from ka.memory.arrays import Array
from ka.memory.views import peek
from ka.tracked import concrete

if TYPE_CHECKING:
    from ka.ad.tracing.external import Peers


def _scalars(leaves: Sequence[Any]) -> list[Any]:
    found = []
    for leaf in leaves:
        if is_inexact(leaf):
            found.append(leaf)
        elif (array := array_or_none(leaf)) is not None and not array.ndim and category(array.dtype) in "fc":
            found.append(array)
    return found


def check(peers: Peers | None, arguments: Sequence[Any], results: Sequence[Any]) -> None:
    if peers is not None:
        on_host(partial(_compare, peers), _scalars(arguments), _scalars(results))


def _compare(peers: Peers, *both: list[Any]) -> None:
    given, returned = ([peek(x)[()] if isinstance(x, Array) else concrete(x) for x in part] for part in both)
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

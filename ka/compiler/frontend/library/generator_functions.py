"""What the built-ins do with a generator, written in the kernel language. They are compiled, never run."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ka.compiler.frontend import registry


def enumerated(values: Any, position: Any) -> Iterator[Any]:
    for value in values:
        yield position, value
        position += 1


def zipped(values: Any, before: Any, after: Any, strict: Any) -> Iterator[Any]:
    """`before` and `after` stand for the sequences on either side, each as its length and a function of a position.

    As in Python, the generator is not asked for a member once a sequence before it has ended.
    """
    position = 0
    if not strict and any(count == 0 for count, _ in before):
        return
    for value in values:
        if any(position == count for count, _ in before + after):
            assert not strict, "these sequences differ in length"
            return
        yield (*[member(position) for _, member in before], value, *[member(position) for _, member in after])
        position += 1
        if not strict and any(position == count for count, _ in before):
            return
    assert not strict or all(position == count for count, _ in before + after), "these sequences differ in length"


def mapped(function: Any, arguments: Any) -> Iterator[Any]:
    for each in arguments:
        yield function(*each)


def filtered(function: Any, values: Any) -> Iterator[Any]:
    for value in values:
        if value if function is None else function(value):
            yield value


def chained(iterables: Any) -> Iterator[Any]:
    for values in iterables:
        yield from values


def yields(values: Any, wanted: Any) -> Any:
    return any(value == wanted for value in values)


def extreme_or(default: Any, better: Any, key: Any, is_better: Any, values: Any) -> Any:
    best = None
    for value in values:
        if key is None:
            best = value if best is None else better(best, value)
        else:
            rank = key(value)
            best = (rank, value) if best is None or is_better(rank, best[0]) else best
    return default if best is None else best if key is None else best[1]


registry.define(globals())

"""The check before NumPy converts a value for ka, which would take the bare numbers of anything."""

from __future__ import annotations

from itertools import chain
from typing import Any

from ka.containers import PLAIN, contents
from ka.memory.interop.tensors import refuse_tracing

_MAX_AXES = 64  # NumPy refuses lists that nest deeper


def require_plain(value: Any) -> None:
    """Raise if `value`, or a member of nested lists, has units or a mask, or is being traced."""
    level = [value]
    for _ in range(_MAX_AXES):
        classes = set(map(type, level)) - PLAIN
        if not classes:
            return
        if not classes <= {list, tuple}:
            for member in level:
                refuse_tracing(contents(member))
        rows = {id(row): row for row in level if isinstance(row, list | tuple)}  # once each, as they may form a cycle
        level = list(chain.from_iterable(rows.values()))

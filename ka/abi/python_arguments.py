"""What `Device.run_function` gets in place of an argument block."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np

# From an array's name, memory and origin to the object that the function gets in its place.
WatchArray: TypeAlias = Callable[[str, np.ndarray[Any, Any], tuple[int, ...]], Any]
# From the name and dtype of records, and such an object for each of `ka.fields.numeric_fields`, to theirs.
JoinFields: TypeAlias = Callable[[str, np.dtype[Any], list[Any]], Any]


class PythonArguments(Protocol):
    def watched(
        self, watch: WatchArray, join: JoinFields | None = None
    ) -> tuple[dict[str, Any], dict[tuple[int, str], tuple[Any, Any]]]:
        """The arguments by name, with a stand-in for each array, and the attributes that the launch read.

        Each of those is a holder and a value, found by the holder's `id` and the attribute's name.
        """

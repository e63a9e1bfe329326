"""The Array API's questions about devices and their types."""

from __future__ import annotations

from typing import Any

import numpy as np

from ka.array.operands import INDEX, DType
from ka.dtypes import result_type
from ka.memory import backends
from ka.memory.backends import Backend

_STANDARD = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64 complex64 complex128".split()
_DOUBLE = ("float64", "complex128")
_MAX_AXES = 64  # NumPy's, which reads and writes the arrays on the host


class NamespaceInfo:
    """A `device` is a backend or its name, and None is the default one."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": _MAX_AXES}

    def default_device(self) -> Backend:
        return backends.backend()

    def devices(self) -> list[Backend]:
        return list(dict.fromkeys([*backends.backends(), backends.backend()]))

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        real = np.dtype(np.float64 if backends.backend(device).limits.has_float64 else np.float32)
        return {
            "real floating": real,
            "complex floating": result_type(real, 1j),
            "integral": INDEX,
            "indexing": INDEX,
        }

    def dtypes(self, *, device: Any = None, kind: str | tuple[str, ...] | None = None) -> dict[str, DType]:
        has_float64 = backends.backend(device).limits.has_float64
        found = {name: np.dtype(name) for name in _STANDARD if has_float64 or name not in _DOUBLE}
        return {name: dtype for name, dtype in found.items() if kind is None or np.isdtype(dtype, kind)}


def __array_namespace_info__() -> NamespaceInfo:
    """What the Array API lets a program ask: `capabilities`, `devices`, `dtypes` and the defaults."""
    return NamespaceInfo()

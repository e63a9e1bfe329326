"""Base classes by which the compiler and the debug backend recognise objects of the layers above them."""

from __future__ import annotations

from typing import Any

import numpy as np


class KernelBase:
    """The base of `ka.Kernel`. Another kernel may call it, and then compiles the function in `__wrapped__`."""

    __slots__ = ()


class HostRuleBase:
    """The base of what `ad.custom_vjp` and `ad.linear` return, which a kernel cannot call."""

    __slots__ = ()


class ArrayBase:
    """The base of `ka.Array`."""

    __slots__ = ()


def includes_arrays(classes: Any) -> bool:
    """`isinstance(a, classes)` in a kernel, where every array counts as both NumPy's and ka's."""
    return issubclass(np.ndarray, classes) or any(issubclass(cls, classes) for cls in ArrayBase.__subclasses__())

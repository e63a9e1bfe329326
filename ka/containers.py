"""Which of other libraries' types only hold an array, and which add a meaning that bare numbers would lose.

None of those libraries is imported: a value of theirs can exist only once they are.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from ka.errors import LaunchError

PLAIN = frozenset({bool, int, float, complex, np.ndarray, *np.sctypeDict.values()})


def _is_any(value: Any, module: str, *classes: str) -> bool:
    found = sys.modules.get(module)
    return found is not None and isinstance(value, tuple([getattr(found, name, ()) for name in classes]))


def _is_xarray(value: Any) -> bool:
    return _is_any(value, "xarray", "DataArray", "Variable", "NamedArray")


def _is_pandas(value: Any) -> bool:
    return _is_any(value, "pandas", "Series", "DataFrame", "Index") or _is_any(
        value, "pandas.api.extensions", "ExtensionArray"
    )


def is_container(value: Any) -> bool:
    """Whether it is one of xarray's or pandas' arrays with labels."""
    return _is_xarray(value) or _is_pandas(value)


def contents(value: Any) -> Any:
    """The array in a container, and anything else as it is. Raises if the numbers alone would mean something else."""
    if type(value) in PLAIN or not hasattr(type(value), "__array__"):
        return value
    if _is_xarray(value):
        data = contents(value.data)
        is_index = _is_any(getattr(value, "variable", value), "xarray", "IndexVariable")
        return _writable_if_own(data, None if is_index else value.data) if isinstance(data, np.ndarray) else data
    if _is_pandas(value):
        _require_numpy_dtypes(value)
        is_index = _is_any(value, "pandas", "Index")
        return _writable_if_own(np.asarray(value), None if is_index else np.asarray(value))
    _require_no_meaning(value)
    return value


def _writable_if_own(data: np.ndarray[Any, Any], again: Any) -> np.ndarray[Any, Any]:
    """A container that gives other memory when it is asked `again` made a copy, and would not see a write to it."""
    if isinstance(again, np.ndarray) and (not data.size or np.may_share_memory(data, again)):
        return data
    view = data.view()
    view.flags.writeable = False
    return view


def _require_numpy_dtypes(value: Any) -> None:
    if _is_any(value, "pandas.arrays", "NumpyExtensionArray"):
        return
    for dtype in value.dtypes if _is_any(value, "pandas", "DataFrame") else [value.dtype]:
        if not isinstance(dtype, np.dtype):
            raise LaunchError(
                f"pandas' dtype {dtype} is not NumPy's, and would lose its mask of missing values, its categories or "
                "its units. Convert it first, as with .to_numpy(dtype=float, na_value=np.nan)."
            )


def _require_no_meaning(value: Any) -> None:
    name, is_subclass = type(value).__name__, isinstance(value, np.ndarray)
    if hasattr(type(value), "mask") and hasattr(type(value), "filled"):
        raise LaunchError("a masked array would lose its mask. Pass its .filled(value), or its .data and .mask.")
    for attribute in ("units", "unit"):
        units = getattr(value, attribute, None) if is_subclass or hasattr(type(value), attribute) else None
        if units is not None:
            bare = ".m_as(unit)" if hasattr(value, "m_as") else ".to_value(unit)"
            remedy = f"its {bare}" if hasattr(value, "m_as") or hasattr(value, "to_value") else "np.asarray(it)"
            raise LaunchError(
                f"a {name} would lose its units ({str(units) or 'dimensionless'}). Pass {remedy}, the bare magnitude "
                "in the unit that the code expects."
            )
    if is_subclass and type(value).__array_ufunc__ is not np.ndarray.__array_ufunc__:
        raise LaunchError(
            f"a {name} has arithmetic of its own, which would be lost. Pass np.asarray(it) if its bare numbers are "
            "what you mean."
        )

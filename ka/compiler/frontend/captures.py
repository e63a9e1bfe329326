"""Other libraries' containers and quantities, when a kernel captures one rather than taking it as an argument."""

from __future__ import annotations

import ast
from typing import Any

import numpy as np

from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.syntax import is_holder
from ka.containers import contents, is_container
from ka.errors import LaunchError


def require_bare(t: Trace, value: Any, node: ast.expr) -> None:
    """Refuse `value` if it has units, a mask or labels. Its attributes may be read, as in `GRAVITY.magnitude`."""
    if not hasattr(type(value), "__array__"):
        return
    if not isinstance(value, np.ndarray) and is_holder(t.frame.source.node, node):
        return
    name = ast.unparse(node)
    try:
        contents(value)
    except LaunchError as error:
        t.at(node)
        t.refuse(f"the kernel cannot use '{name}': {error.message}")
    if is_container(value):
        t.at(node)
        t.refuse(
            f"the kernel captures the {type(value).__name__} '{name}', whose changes it would miss. Pass it as an "
            "argument instead."
        )

"""Lets IPython's `%autoreload` update the kernels that were imported by name, as it does functions."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


def follow_edits(cls: type, update: Callable[[Any, Any], None]) -> None:
    """If the extension is loaded, have it call `update(old, new)` for instances of `cls` that a reload makes again."""
    rules = getattr(sys.modules.get("IPython.extensions.autoreload"), "UPDATE_RULES", None)
    if rules is not None and not any(action is update for _, action in rules):
        rules.append((lambda old, new: isinstance(old, cls) and isinstance(new, cls), update))

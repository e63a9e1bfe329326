"""Floats that carry a derivative, as the layers below differentiation see them."""

from __future__ import annotations

from typing import Any


class Tracked:
    """A differentiated float. A launch takes its type from `concrete`, and keeps the object among its scalars."""

    __slots__ = ()

    @property
    def concrete(self) -> Any:
        raise NotImplementedError


def concrete(value: Any) -> Any:
    return value.concrete if isinstance(value, Tracked) else value

"""Helpers for testing kernels and backends. pytest imports this at start-up, so it loads nothing until asked."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ka.testing.gradients import check_gradients

__all__ = ["check_gradients"]


def _load(name: str) -> Any:
    if name == "check_gradients":
        from ka.testing.gradients import check_gradients

        return check_gradients
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not TYPE_CHECKING:  # so that type checkers still catch a misspelt name
    __getattr__ = _load


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

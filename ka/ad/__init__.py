"""Derivatives of kernels, and of programs that launch them."""

from typing import TYPE_CHECKING, Any

from ka.ad.annotations import Active, BatchDuplicated, Const, Duplicated, make_zero, remake_zero
from ka.ad.launches import Tape, augmented_forward, forward, inspect, reverse
from ka.custom_rules import custom_rule

if TYPE_CHECKING:
    from ka.ad.tracing.checkpoints import checkpointed
    from ka.ad.tracing.transformations import grad, hvp, jvp, stop_gradient, value_and_grad, vjp

__all__ = [
    "Active", "BatchDuplicated", "Const", "Duplicated", "Tape",
    "augmented_forward", "custom_rule", "forward", "inspect", "make_zero", "remake_zero", "reverse",
    "checkpointed", "grad", "hvp", "jvp", "stop_gradient", "value_and_grad", "vjp",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """Whole-program derivatives are imported at first use."""
    if name not in __all__:
        raise AttributeError(f"module 'ka.ad' has no attribute {name!r}")
    from ka.ad.tracing import checkpoints, transformations

    return globals().setdefault(name, getattr(checkpoints if name == "checkpointed" else transformations, name))


def __dir__() -> list[str]:
    return sorted(__all__)

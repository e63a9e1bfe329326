"""Derivatives of kernels, and of programs that launch them."""

from typing import TYPE_CHECKING, Any

from ka.ad.annotations import Active, BatchDuplicated, Const, Duplicated, make_zero, remake_zero
from ka.ad.launches import Tape, augmented_forward, forward, inspect, reverse
from ka.custom_rules import custom_rule

if TYPE_CHECKING:
    from ka.ad.rules.custom import custom_vjp
    from ka.ad.rules.jacobians import hessian, jacobian
    from ka.ad.rules.linear import linear
    from ka.ad.rules.solves import linear_solve
    from ka.ad.tracing.checkpoints import checkpointed
    from ka.ad.tracing.transformations import grad, hvp, jvp, stop_gradient, value_and_grad, vjp

__all__ = [
    "Active", "BatchDuplicated", "Const", "Duplicated", "Tape",
    "augmented_forward", "custom_rule", "forward", "inspect", "make_zero", "remake_zero", "reverse",
    "checkpointed", "grad", "hvp", "jvp", "stop_gradient", "value_and_grad", "vjp",
    "custom_vjp", "hessian", "jacobian", "linear", "linear_solve",
]  # fmt: skip


def _load(name: str) -> Any:
    """Whole-program derivatives are imported at first use."""
    if name not in __all__:
        raise AttributeError(f"module 'ka.ad' has no attribute {name!r}")
    from ka.ad.tracing import checkpoints, transformations

    modules = [transformations, checkpoints]
    if not any(name in vars(module) for module in modules):
        from ka.ad.rules import custom, jacobians, linear, solves

        modules = [custom, jacobians, linear, solves]
    return globals().setdefault(name, next(vars(module)[name] for module in modules if name in vars(module)))


if not TYPE_CHECKING:  # so that type checkers still catch a misspelt name
    __getattr__ = _load


def __dir__() -> list[str]:
    return sorted(__all__)

"""Autograd for calls whose backward pass uses the tape of the forward one."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._C import _functorch

from ka.ad.tracing import operations, reruns
from ka.ad.tracing.operations import Operation
from ka.ad.tracing.variants import CallVariant, StatelessFunction
from ka.errors import DifferentiationError
from ka.memory.arrays import Array
from ka.memory.interop.tensors import is_transformed, refuse_tracing
from ka.torch import stateless
from ka.torch.stateless import Tensors, TorchCallee
from ka.torch.tensors import has_tangent, is_inexact, may_have_tangent, needs_gradient, to_ka, to_torch, unshared
from ka.tracebacks import calling_line


class OperationRun:
    """One application of an operation. `tape` lasts as long as autograd keeps what was saved for the backward pass.

    An operation that `checks_itself` refuses to compute anything but what its first run did.
    """

    holder: torch.Tensor | None = None
    signed: tuple[TorchCallee, torch.Tensor] | None = None

    def __init__(self, operation: Operation, varied: Sequence[int], checks_itself: bool = False) -> None:
        self.operation, self.varied, self.checks_itself = operation, varied, checks_itself
        self.tape: Callable[[], Any] = _nothing

    def keep(self, tape: Any) -> None:
        self.holder = torch.empty(0)
        self.holder.tape, self.tape = tape, weakref.ref(tape)

    def hand_over(self, tensors: Tensors) -> None:
        """After the call, as each level of torch.func saves the tape in a context of its own."""
        self.holder = None
        if self.varied and not (self.tape() or self.checks_itself or any(map(is_transformed, tensors))):
            # A hook on saved tensors, as in checkpointing, has dropped the tape.
            callee = _callee(self.operation)
            with torch.no_grad():
                self.signed = callee, callee.run(CallVariant(signs=True), tensors)[-1]


def _nothing() -> None:
    return None


def _callee(operation: Operation) -> TorchCallee:
    return stateless.direct(StatelessFunction(lambda inputs, _: operation(inputs)), False)


def _needs_signature(tensors: Tensors) -> bool:
    """Whether a derivative may rerun the operation with no tape to compare with. A tape serves one reverse level."""
    levels = list(map(_functorch.maybe_get_level, tensors))
    if (top := max(levels, default=-1)) >= 0:
        if _functorch.is_batchedtensor(tensors[levels.index(top)]):
            return False  # each member decides
        below = [_functorch.get_unwrapped(tensor) if level == top else tensor for tensor, level in zip(tensors, levels)]
        if any(needs_gradient(tensor) or may_have_tangent(tensor) for tensor in below):
            return True
    return any(map(has_tangent, tensors))


def apply(operation: Operation, tensors: Tensors, checks_itself: bool = False, function: Any = None) -> Tensors:
    """`function` is a subclass of `KaFunction`, whose name the profiler shows."""
    for tensor in tensors:
        refuse_tracing(tensor)
    tensors = list(map(_functorch.unwrap_if_dead, tensors))  # one that outlived its transform needs no gradient
    if not checks_itself and _needs_signature(tensors):
        return stateless.apply(_callee(operation), CallVariant(signs=True), tensors)[:-1]
    run = OperationRun(operation, [n for n, tensor in enumerate(tensors) if needs_gradient(tensor)], checks_itself)
    outputs: Tensors = (function or KaFunction).apply(run, *tensors)
    run.hand_over(tensors)
    return outputs


def gradients(
    ctx: Any, tape: Operation | None, tensors: Tensors, grads: Tensors, is_opaque: bool = False
) -> list[torch.Tensor | None]:
    """A tape that `is_opaque` has no derivative in its seeds."""
    run, needs = ctx.run, ctx.needs_input_grad[1:]
    seeds = [grad for grad, takes in zip(grads, ctx.inexact) if takes]
    if run.signed:
        callee, signature = run.signed
        return stateless.gradients(partial(stateless.apply, callee), CallVariant(), [*tensors, signature], needs, seeds)

    def pull_back(variant: CallVariant, given: Tensors) -> Tensors:
        (_, count, varied), checks_itself = variant.steps[-1], run.checks_itself
        is_taped = tape is not None and varied == tuple(run.varied)
        # A tape holds the inputs as constants, so it cannot serve a backward pass that is itself differentiated.
        constants = given if is_opaque else tensors
        if tape and is_taped and not (torch.is_grad_enabled() or any(map(may_have_tangent, constants))):
            pull, given, checks_itself = tape, given[count:], True
        elif checks_itself:
            pull = operations.pulled_back(run.operation, count, varied)
        elif tape and is_taped:
            pull = reruns.pulled_back_as_taped(run.operation, count, varied, tape)
        else:
            raise DifferentiationError(
                "the tape of this ka.torch.function call is gone, so its gradient cannot be checked against the "
                "forward pass. Leave its saved tensors in place until the backward pass.",
                calling_line(),
            )
        return apply(partial(_unsharing, pull), given, checks_itself)

    return stateless.gradients(pull_back, CallVariant(), tensors, needs, seeds)


def _unsharing(operation: Operation, arrays: Sequence[Array]) -> list[Array]:
    return unshared(operation(arrays))


class KaFunction(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(run: OperationRun, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = list(map(to_ka, tensors))
        if run.varied:
            outputs, pull = operations.recorded(run.operation, inputs, run.varied)
            run.keep(pull)
        else:
            outputs = run.operation(inputs)
        return tuple(map(to_torch, outputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[torch.Tensor, ...]) -> None:
        run, *tensors = inputs
        ctx.run, ctx.inexact = run, list(map(is_inexact, outputs))
        ctx.mark_non_differentiable(*[output for output in outputs if not is_inexact(output)])
        ctx.save_for_backward(run.holder, *tensors)
        ctx.save_for_forward(None, *tensors)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        _, *tensors = ctx.saved_tensors
        return None, *gradients(ctx, ctx.run.tape(), tensors, grads)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """Only for an operation that checks itself."""
        _, *tensors = ctx.saved_tensors
        varied = [n for n, tensor in enumerate(tensors) if tangents[n] is not None and is_inexact(tensor)]
        push = operations.pushed_forward(ctx.run.operation, len(tensors), varied)
        given = [*tensors, *[tangents[n] for n in varied]]
        found = iter(apply(partial(_unsharing, push), given, ctx.run.checks_itself))
        return tuple(next(found) if has else None for has in ctx.inexact)

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], run: OperationRun, *tensors: torch.Tensor) -> tuple[Any, Any]:
        member = partial(apply, run.operation, checks_itself=run.checks_itself)
        outputs = stateless.by_member(member, stateless.stacked(info.batch_size, axes[1:], tensors))
        return tuple(outputs), (0,) * len(outputs)

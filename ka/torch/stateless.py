"""Autograd for calls that keep no tape, as under `torch.func` or in a trace. Each derivative is a `CallVariant`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from ka.ad.tracing.variants import CallVariant, StatelessFunction
from ka.errors import LaunchError
from ka.memory.interop.tensors import refuse_tracing
from ka.torch.tensors import has_derivative, is_inexact, to_ka, to_torch, unshared

Tensors = Sequence[torch.Tensor]


class TorchCallee(NamedTuple):
    run: Callable[[CallVariant, Tensors], Tensors]
    batched: bool


Apply = Callable[[TorchCallee, CallVariant, Tensors], Tensors]


class _Application:
    """Autograd would look inside a tuple."""

    def __init__(self, callee: TorchCallee, variant: CallVariant) -> None:
        self.callee, self.variant = callee, variant


def direct(function: StatelessFunction, batched: bool) -> TorchCallee:
    def run(variant: CallVariant, tensors: Tensors) -> Tensors:
        for tensor in tensors:
            refuse_tracing(tensor)
        return [*map(to_torch, unshared(function.run(variant, [*map(to_ka, tensors)])))]

    return TorchCallee(run, batched)


def call(callee: TorchCallee, tensors: Tensors, how: Apply) -> Tensors:
    """The function's own results."""
    if any(map(has_derivative, tensors)):
        return how(callee, CallVariant(signs=True), tensors)[:-1]
    return how(callee, CallVariant(), tensors)


def apply(callee: TorchCallee, variant: CallVariant, tensors: Tensors) -> Tensors:
    outputs: Tensors = KaStateless.apply(_Application(callee, variant), *tensors)
    return outputs


def kept(callee: TorchCallee, variant: CallVariant, tensors: Tensors, outputs: Tensors) -> list[torch.Tensor]:
    """The inputs that each derivative of it takes first."""
    if variant.steps:
        return [*tensors]
    if not variant.signs:  # it was traced when nothing needed a derivative
        with torch.no_grad():
            outputs = callee.run(variant._replace(signs=True), [tensor.detach() for tensor in tensors])
    return [*tensors, outputs[-1]]


def gradients(
    run: Callable[[CallVariant, Tensors], Tensors],
    variant: CallVariant,
    inputs: Tensors,
    needs: Sequence[bool],
    seeds: Tensors,
) -> list[torch.Tensor | None]:
    """For complex numbers, torch's gradients are the conjugates of ka's."""
    varied = [n for n, is_needed in enumerate(needs) if is_needed]
    found = run(variant.derivative("pull", len(inputs), varied), [*inputs, *map(_conjugate, seeds)])
    by_position = dict(zip(varied, map(_conjugate, found)))
    return [by_position.get(n) for n in range(len(needs))]


def _conjugate(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.conj().resolve_conj() if tensor.is_complex() else tensor


class KaStateless(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(application: _Application, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(application.callee.run(application.variant, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[torch.Tensor, ...]) -> None:
        application, *tensors = inputs
        ctx.callee, ctx.variant, ctx.inexact = application.callee, application.variant, [*map(is_inexact, outputs)]
        ctx.signature = [outputs[-1].detach()] if ctx.variant.signs else []
        ctx.mark_non_differentiable(*[output for output in outputs if not is_inexact(output)])
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, seeds = [*ctx.saved_tensors, *ctx.signature], [g for g, takes in zip(grads, ctx.inexact) if takes]
        return None, *gradients(partial(apply, ctx.callee), ctx.variant, inputs, ctx.needs_input_grad[1:], seeds)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        inputs = [*ctx.saved_tensors, *ctx.signature]
        varied = [n for n, tangent in enumerate(tangents) if tangent is not None and is_inexact(inputs[n])]
        push = ctx.variant.derivative("push", len(inputs), varied)
        found = iter(apply(ctx.callee, push, [*inputs, *[tangents[n] for n in varied]]))
        return tuple(next(found) if has else None for has in ctx.inexact)

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], application: _Application, *tensors: torch.Tensor) -> Any:
        outputs = mapped(application.callee, apply, application.variant, info.batch_size, axes[1:], tensors)
        return tuple(outputs), (0,) * len(outputs)


def stacked(size: int, axes: Sequence[int | None], tensors: Tensors) -> list[torch.Tensor]:
    """Each with the axis of `vmap` first.

    A shared tensor is broadcast, so that its shares meet in one accurate sum. Autograd would add them in turn.
    """
    if not size:
        raise LaunchError("ka.torch cannot map over an empty batch, as only a run gives the outputs' shapes.")
    return [x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0) for x, axis in zip(tensors, axes)]


def by_member(run: Callable[[Tensors], Tensors], tensors: Tensors) -> list[torch.Tensor]:
    return [*map(torch.stack, zip(*map(run, zip(*map(torch.unbind, tensors)))))]


def mapped(
    callee: TorchCallee, how: Apply, variant: CallVariant, size: int, axes: Sequence[int | None], tensors: Tensors
) -> Tensors:
    if callee.batched:
        return how(callee, variant.mapped([axis is not None for axis in axes]), stacked(size, axes, tensors))
    return by_member(partial(how, callee, variant), stacked(size, axes, tensors))

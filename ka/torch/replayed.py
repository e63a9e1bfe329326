"""Autograd for a warm call of a jitted function: each pass is one pure replay between torch's own tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ka.ad.launches import raising_for_user
from ka.ad.tracing import pure_replays
from ka.ad.tracing.pure_replays import MatchedCall, PureReplay, PureReplays, ReplayTape
from ka.device import recording
from ka.dtypes import category
from ka.errors import DifferentiationError
from ka.memory.arrays import Array
from ka.memory.views import allocation_of
from ka.torch import taped
from ka.torch.calls import TensorCall, flatten
from ka.torch.stateless import Tensors
from ka.torch.taped import OperationRun
from ka.torch.tensors import TORCH_DTYPES, ReplayViews, dense, is_intercepting, is_transforming, to_ka

_MAX_COPIED_BYTES = 1 << 20


def _can_lend(tensor: torch.Tensor) -> bool:
    """Whether the backward pass may read it in place, as that of torch's own operations does.

    torch misses a write through `.data` or another library. So a copy is kept where that costs little, where NumPy
    could reach the memory, and where it is known to be shared, which is what makes a storage not resizable.
    """
    return bool(tensor.is_cuda and tensor.nbytes > _MAX_COPIED_BYTES and tensor.untyped_storage().resizable())


def apply(function: Any, replays: PureReplays, call: TensorCall, tensors: Tensors) -> Tensors | None:
    """None, with nothing done, if no pure replay serves. `function` is a subclass of `KaReplay`."""
    if not tensors or is_transforming() or is_intercepting() or recording.thread.recorder:
        return None
    views = ReplayViews(tensors[0].device)
    if not all(map(views.takes, tensors)):
        return None
    is_recording, copy = torch.is_grad_enabled(), call.copy
    varied = tuple([n for n, tensor in enumerate(tensors) if tensor.requires_grad]) if is_recording else ()
    inputs = pure_replays.distinct([views.of(dense(x), copy or n in varied) for n, x in enumerate(tensors)])
    args, kwargs = call.arranged(inputs)
    matched = pure_replays.match(call.function, args, kwargs, inputs, bool(varied))
    if matched is None:
        return None
    lent = tuple([n for n, tensor in enumerate(tensors) if _can_lend(tensor)]) if varied else ()
    if (found := replays.find(matched, flatten, varied, lent)) is None:
        return None
    call.note_run(found[0].structure)
    if not varied:
        return _forward(views, matched, *found)[0]
    run = OperationRun(call, varied)
    outputs: Tensors = function.apply((run, views, matched, *found), *tensors)
    run.hand_over(tensors)
    return outputs


def _forward(views: ReplayViews, call: MatchedCall, replay: PureReplay, parameters: Any) -> tuple[Tensors, ReplayTape]:
    outputs = [views.empty(shape, dtype) for shape, dtype in replay.shapes]
    return outputs, replay.forward(call, parameters, [*map(views.memory, outputs)])


class _KeptPass:
    def __init__(self, replay: PureReplay, tape: ReplayTape, device: torch.device) -> None:
        self._replay, self._tape, self.device = replay, tape, device

    def _lent(self, tensors: Tensors) -> list[torch.Tensor]:
        """As autograd has them now."""
        for n in self._replay.lent:
            (shape, dtype), x = self._replay.input_shapes[n], tensors[n]
            if (x.shape, x.dtype, x.device) != (shape, TORCH_DTYPES[dtype], self.device) or not x.data_ptr():
                raise DifferentiationError(
                    "the .data of a tensor was replaced or freed after it was given to this ka.torch.function. Change "
                    "it only after the backward pass."
                )
        return [dense(tensors[n]) for n in self._replay.lent]

    def gradients(self, views: ReplayViews, tensors: Tensors, varied: Sequence[int], seeds: Tensors) -> list[Any]:
        found: list[Any] = [None] * len(tensors)
        for n in varied:
            found[n] = views.empty(*self._replay.input_shapes[n])
        lent = self._lent(tensors) if self._replay.lent else ()
        given = (*lent, *map(dense, seeds), *map(found.__getitem__, varied))
        self._replay.backward(self._tape, [*map(views.memory, given)])
        return found

    def pull(self, tensors: Tensors, varied: Sequence[int], seeds: Sequence[Array]) -> list[Array]:
        """As an operation. No tracer could follow it, as a replay copies bytes."""
        backend, shapes = self._replay.backend, self._replay.input_shapes
        found = [backend.empty(*shapes[n]) for n in varied]
        given = (*map(to_ka, self._lent(tensors)), *map(Array.copy, seeds), *found)
        self._replay.backward(self._tape, [*map(allocation_of, given)])
        return found


class KaReplay(torch.autograd.Function):  # type: ignore[misc]
    """It saves what `KaFunction` does, as checkpointing may get either of them for one call."""

    @staticmethod
    def forward(ctx: Any, job: tuple[Any, ...], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        run, views, call, replay, parameters = job
        outputs, tape = _forward(views, call, replay, parameters)
        run.keep(_KeptPass(replay, tape, views.device))
        ctx.run, ctx.inexact = run, [category(dtype) in "fc" for _, dtype in replay.shapes]
        ctx.is_plain = not replay.has_complex and all(ctx.inexact)
        if not ctx.is_plain:
            ctx.mark_non_differentiable(*[output for output, takes in zip(outputs, ctx.inexact) if not takes])
        ctx.save_for_backward(run.holder, *tensors)
        return tuple(outputs)

    @staticmethod
    @raising_for_user
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (_, *tensors), run = ctx.saved_tensors, ctx.run
        tape: _KeptPass | None = run.tape()
        if tape and not (torch.is_grad_enabled() or is_transforming() or is_intercepting()):
            views = ReplayViews(tape.device)
            seeds = grads if ctx.is_plain else [grad.conj() for grad, takes in zip(grads, ctx.inexact) if takes]
            if all(map(views.takes, seeds)):
                found = tape.gradients(views, tensors, run.varied, seeds)
                return None, *(found if ctx.is_plain else [x if x is None else x.conj_physical() for x in found])
        pull = partial(tape.pull, tensors, run.varied) if tape else None
        return None, *taped.gradients(ctx, pull, tensors, grads, is_opaque=True)

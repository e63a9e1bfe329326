"""Functions that launch kernels, as differentiable PyTorch operations."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from copy import deepcopy
from types import MethodType
from typing import Any, Literal

import numpy as np

try:
    import torch
except ModuleNotFoundError as error:
    raise ImportError(f"ka.torch needs PyTorch: pip install torch. ({error})") from None
from torch._C import _functorch
from torch.autograd import forward_ad

from ka import trees
from ka.ad.annotations import leaves_of
from ka.ad.launches import raising_for_user
from ka.ad.tracing import operations, reruns
from ka.ad.tracing.operations import Operation
from ka.errors import DifferentiationError, LaunchError
from ka.launch.pickling import FunctionWrapper
from ka.memory import backends
from ka.memory.arrays import Array
from ka.memory.interop.tensors import is_transformed, refuse_tracing, uncompiled
from ka.memory.views import allocation_of, is_contiguous, is_writable, view_of
from ka.tracebacks import calling_line

__all__ = ["function"]


def function(f: Callable[..., Any], *, copy: bool = True) -> Callable[..., Any]:
    """`f` as an operation on tensors that autograd differentiates, in both modes and to any order.

    `f` gets a `ka.Array` on the same device for each tensor among its arguments, and the rest as they are. It returns
    arrays, which come back as tensors. The arrays that it gets are copies, which it may update. With `copy=False`
    those that need no derivative are read-only views of the tensors.
    """
    if not callable(f):
        raise TypeError(f"ka.torch.function takes a function, not a {type(f).__name__}.")
    return _TorchOperation(f, copy)


class _TorchOperation(FunctionWrapper):
    """What `function` returns. Pickles hold this name."""

    def __init__(self, f: Callable[..., Any], copy: bool) -> None:
        self.__name__ = self.__qualname__ = type(f).__name__  # unless it has a name of its own
        functools.update_wrapper(self, f, updated=())
        self._function, self._copy = f, copy

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return uncompiled(_call)(self._function, self._copy, args, kwargs)

    def __ka_jit__(self, jit: Callable[[Any], Any]) -> _TorchOperation:
        """Autograd must see each call, so `ka.jit` goes inside."""
        return _TorchOperation(jit(self._function), self._copy)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def _recipe(self) -> tuple[type[_TorchOperation], Callable[..., Any], bool]:
        return _TorchOperation, self._function, self._copy

    def __deepcopy__(self, memo: Any) -> _TorchOperation:
        """The copy of a module gets ops of its own methods."""
        function = deepcopy(self._function, memo)
        return self if function is self._function else _TorchOperation(function, self._copy)

    def __repr__(self) -> str:
        return f"<ka.torch.function {self.__name__}>"


@raising_for_user
def _call(f: Callable[..., Any], copy: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    operations.refuse_in_jit("ka.torch.function")
    tensors = [leaf for leaf in leaves_of((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    arguments = trees.map_leaves(lambda leaf: _HOLE if isinstance(leaf, torch.Tensor) else leaf, (args, kwargs))
    layouts: list[Any] = []
    default = backends.chosen()  # autograd may run `f` again later, on a thread of its own
    scope = default if isinstance(default, backends.Backend) else nullcontext()
    # A derivative may run `f` again, when it or the caller has changed the arrays that torch does not follow.
    saved = trees.map_leaves(_copied, arguments) if copy and any(map(_is_varied, tensors)) else None

    def operation(inputs: Sequence[Array]) -> list[Array]:
        others = reruns.as_found(lambda: trees.map_leaves(_copied, saved)) if saved and layouts else arguments
        given, named = _filled(others, list(map(operations.own, inputs)) if copy else inputs)
        # Autograd turns both modes off here, which would hide a captured tensor's derivative from the launches.
        with scope, torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
            result = f(*given, **named)
        layouts[:] = [trees.map_leaves(lambda leaf: None if leaf is None else _HOLE, result)]
        outputs = [operations.as_result(leaf, inputs) for leaf in leaves_of(result) if leaf is not None]
        del result, given, named
        return _unshared(outputs)

    outputs = _apply(operation, tensors)
    return _filled(layouts[0], outputs)


_HOLE = object()


def _filled(layout: Any, leaves: Sequence[Any]) -> Any:
    remaining = iter(leaves)
    return trees.map_leaves(lambda leaf: next(remaining) if leaf is _HOLE else leaf, layout)


def _copied(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, Array | np.ndarray) else leaf


def _unshared(arrays: list[Array]) -> list[Array]:
    """Arrays that torch can own: those whose memory something else can still reach are copied. Empties `arrays`."""
    views = [view_of(array, 0, array.shape, array.strides) for array in arrays]
    arrays.clear()

    def is_free(view: Array) -> bool:
        is_alone = sys.getrefcount(allocation_of(view)) == 2  # the view's reference, and the argument
        return is_alone and not allocation_of(view).shared and is_writable(view) and is_contiguous(view)

    return [view if is_free(view) else view.copy() for view in views]


def _to_ka(tensor: torch.Tensor) -> Array:
    if tensor.layout != torch.strided or tensor.device.type not in ("cpu", "cuda"):
        raise LaunchError(
            f"ka.torch takes dense tensors on the CPU or CUDA, not a {tensor.layout} one on {tensor.device}."
        )
    return operations.shared(tensor.detach().resolve_conj().resolve_neg())


def _to_torch(array: Array) -> torch.Tensor:
    cuda = array.backend.device.dlpack_device
    if not array.size:
        device = f"cuda:{cuda[1]}" if cuda else "cpu"
        return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device=device)
    return torch.from_dlpack(array) if cuda else torch.from_numpy(array.numpy())


def _is_inexact(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def _has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def _may_have_tangent(tensor: torch.Tensor) -> bool:
    return is_transformed(tensor) or _has_tangent(tensor)


def _needs_gradient(tensor: torch.Tensor) -> bool:
    return bool(tensor.requires_grad and torch.is_grad_enabled())


def _is_varied(tensor: torch.Tensor) -> bool:
    return _needs_gradient(tensor) or _may_have_tangent(tensor)


def _needs_signature(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether a derivative may rerun the operation with no tape to compare with. A tape serves one reverse level."""
    levels = list(map(_functorch.maybe_get_level, tensors))
    if (top := max(levels, default=-1)) >= 0:
        if _functorch.is_batchedtensor(tensors[levels.index(top)]):
            return False  # each member decides
        if any(_is_varied(_functorch.get_unwrapped(t) if level == top else t) for t, level in zip(tensors, levels)):
            return True
    return forward_ad._current_level >= 0 and any(map(_has_tangent, tensors))


# How a later run is known to be like the first: by the first one's tape or signature, or by the operation itself.
_Check = Literal["tape", "signature", "itself"]


def _apply(operation: Operation, tensors: Sequence[torch.Tensor], check: _Check = "tape") -> tuple[torch.Tensor, ...]:
    for tensor in tensors:
        refuse_tracing(tensor)
    tensors = list(map(_functorch.unwrap_if_dead, tensors))  # one that outlived its transform needs no gradient
    if check == "tape" and _needs_signature(tensors):
        return _apply(operation, tensors, "signature")[:-1]
    run = _OperationRun(operation, [n for n, tensor in enumerate(tensors) if _needs_gradient(tensor)], check)
    outputs: tuple[torch.Tensor, ...] = KaFunction.apply(run, *tensors)
    run.holder = None  # only now, as each level of torch.func saves it in a context of its own
    if check == "tape" and run.varied and not run.tape() and not any(map(is_transformed, tensors)):
        # A hook on saved tensors, as in checkpointing, has dropped the tape.
        run.signature = _to_torch(reruns.signing(operation)(list(map(_to_ka, tensors)))[-1])
    return outputs


def _repeated(ctx: Any, tensors: list[torch.Tensor]) -> tuple[Operation, list[torch.Tensor], _Check]:
    """What a derivative runs again, the inputs of that, and how the derivative's own later runs are checked."""
    run = ctx.run
    signature = ctx.signature if run.check == "signature" else run.signature
    if signature is None:
        return run.operation, tensors, run.check
    return reruns.verifying(run.operation, None), [*tensors, signature], "itself"


class _OperationRun:
    """One application of an operation. `tape` lasts as long as autograd keeps what was saved for the backward pass."""

    def __init__(self, operation: Operation, varied: list[int], check: _Check) -> None:
        self.operation, self.varied, self.check = operation, varied, check
        self.signature: torch.Tensor | None = None
        self.holder: torch.Tensor | None = None
        self.tape: Callable[[], Operation | None] = lambda: None

    def keep(self, pull: Operation) -> None:
        self.holder = torch.empty(0)
        self.holder.tape, self.tape = pull, weakref.ref(pull)


class KaFunction(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(run: _OperationRun, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = list(map(_to_ka, tensors))
        if run.check == "signature":
            outputs = reruns.signing(run.operation)(inputs)
        elif run.varied:
            outputs, pull = operations.recorded(run.operation, inputs, run.varied)
            run.keep(pull)
        else:
            outputs = run.operation(inputs)
        return tuple(map(_to_torch, outputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[torch.Tensor, ...]) -> None:
        run, *tensors = inputs
        ctx.run, ctx.inexact = run, list(map(_is_inexact, outputs))
        ctx.signature = outputs[-1] if run.check == "signature" else None
        ctx.mark_non_differentiable(*[output for output in outputs if not _is_inexact(output)])
        ctx.save_for_backward(run.holder, *tensors)
        ctx.save_for_forward(None, *tensors)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        _, *tensors = ctx.saved_tensors
        varied = [n for n, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        # For complex numbers, torch's gradients are the conjugates of ka's.
        seeds = [grad.conj() for grad, takes in zip(grads, ctx.inexact) if takes]
        tape = ctx.run.tape()
        # A tape holds the inputs as constants, so it cannot serve a backward pass that is itself differentiated.
        is_differentiated = torch.is_grad_enabled() or any(map(_may_have_tangent, tensors))
        operation, inputs, check = _repeated(ctx, tensors)
        is_taped = tape and varied == ctx.run.varied
        if is_taped and not is_differentiated:
            pull, inputs, check = tape, [], "itself"
        elif check == "itself":
            pull = operations.pulled_back(operation, len(inputs), varied)
        elif is_taped:
            pull = reruns.pulled_back_as_taped(operation, len(inputs), varied, tape)
        else:
            raise DifferentiationError(
                "the tape of this ka.torch.function call is gone, so its gradient cannot be checked against the "
                "forward pass. Leave its saved tensors in place until the backward pass.",
                calling_line(),
            )
        found = dict(zip(varied, _apply(lambda arrays: _unshared(pull(arrays)), [*inputs, *seeds], check)))
        return None, *[found[n].conj_physical() if n in found else None for n in range(len(tensors))]

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        _, *tensors = ctx.saved_tensors
        varied = [n for n, tensor in enumerate(tensors) if tangents[n] is not None and _is_inexact(tensor)]
        operation, inputs, check = _repeated(ctx, tensors)
        push = operations.pushed_forward(operation, len(inputs), varied)
        found = iter(_apply(lambda arrays: _unshared(push(arrays)), [*inputs, *[tangents[n] for n in varied]], check))
        return tuple(next(found) if has else None for has in ctx.inexact)

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], run: _OperationRun, *tensors: torch.Tensor) -> tuple[Any, Any]:
        if not info.batch_size:
            raise LaunchError("ka.torch cannot map over an empty batch, as only a run gives the outputs' shapes.")
        # A shared tensor is broadcast, so that its shares meet in one accurate sum. Autograd would add them in turn.
        columns = [
            tensor.expand(info.batch_size, *tensor.shape).unbind() if axis is None else tensor.unbind(axis)
            for tensor, axis in zip(tensors, axes[1:])
        ]
        members = [_apply(run.operation, member, run.check) for member in zip(*columns)]
        outputs = tuple(map(torch.stack, zip(*members)))
        return outputs, (0,) * len(outputs)


_Op = _TorchOperation  # older pickles name this

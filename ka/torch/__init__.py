"""Functions that launch kernels, as differentiable PyTorch operations."""

from __future__ import annotations

import functools
from collections.abc import Callable
from copy import deepcopy
from types import MethodType
from typing import Any

try:
    import torch
except ModuleNotFoundError as error:
    raise ImportError(f"ka.torch needs PyTorch: pip install torch. ({error})") from None

from ka.ad.launches import raising_for_user
from ka.ad.tracing import operations, pure_replays
from ka.ad.tracing.variants import StatelessFunction
from ka.errors import LaunchError
from ka.launch.pickling import FunctionWrapper, picklable
from ka.memory.interop.tensors import is_traced, is_transformed, uncompiled
from ka.torch import calls, replayed, stateless, structures, taped
from ka.torch.calls import TensorCall
from ka.torch.tensors import PLAIN_TENSORS, is_intercepting
from ka.tracebacks import calling_line

__all__ = ["function"]


def function(
    f: Callable[..., Any], out_shapes: Any = None, batched: bool = False, *, copy: bool = True
) -> Callable[..., Any]:
    """Make `f` an operation on tensors, which autograd differentiates in both modes and to any order.

    Args:
        f: a function that launches kernels or uses `ka.array`. It gets a `ka.Array` on the same device for each tensor
            among its arguments, and the rest as they are. It returns arrays, which come back as tensors.
        out_shapes: the structure of the result with a shape or a tensor at each leaf, or a function that gives that for
            the arguments. It makes `f` a registered custom operation, which `torch.compile` and `torch.export` can
            trace.
        batched: whether `vmap` calls `f` just once, with one more leading axis on every array, and not once for each
            member.
        copy: whether `f` gets copies, which it may update. With False, arrays that need no derivative are read-only
            views of the tensors.
    """
    if not callable(f):
        raise TypeError(f"ka.torch.function takes a function, not a {type(f).__name__}.")
    operation: Callable[..., Any] = uncompiled(_define)(f, (copy, out_shapes, batched))
    return operation


def _define(f: Callable[..., Any], options: tuple[bool, Any, bool]) -> _UnboundOperation:
    """An older torch.compile cannot trace a module's own attribute if that has a `__get__`."""
    _, out_shapes, _ = options
    return (_TorchOperation if out_shapes is None or structures.COMPILES_OBJECTS else _UnboundOperation)(f, *options)


@functools.lru_cache(256)
def _named(base: type, name: str) -> type:
    """The profiler shows an autograd function by the name of its class."""
    return type(f"ka::{name}", (base,), {"__module__": base.__module__})


class _UnboundOperation(FunctionWrapper):
    """An operation that takes no `self` until a class's body names it."""

    def __init__(self, f: Callable[..., Any], copy: bool, out_shapes: Any = None, batched: bool = False) -> None:
        self.__name__ = self.__qualname__ = type(f).__name__  # unless it has a name of its own
        functools.update_wrapper(self, f, updated=())
        self._function, self._copy, self._out_shapes, self._batched = f, copy, out_shapes, batched
        self._name, self._replays = self.__name__, pure_replays.PureReplays() if pure_replays.is_jitted(f) else None
        if out_shapes is not None:
            from ka.torch import registered  # which imports torch's compiler

            self._out_shapes = structures.described(out_shapes)
            self._definition = registered.Definition(f, batched, copy, calling_line())
            self._name, self._traced = registered.register(self._name, self._definition), registered.call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._out_shapes is not None:
            args, kwargs = _autocast(args, kwargs)
            if torch.compiler.is_dynamo_compiling() and structures.can_compile((args, kwargs)):
                return self._traced(self._name, self._out_shapes, args, kwargs)
        return uncompiled(_UnboundOperation._call)(self, args, kwargs)

    @raising_for_user
    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operations.refuse_in_jit("ka.torch.function")
        call, tensors = TensorCall.of(self._function, self._copy, args, kwargs)
        out_shapes = self._out_shapes
        if out_shapes is not None and tensors and _needs_registered(tensors):
            return self._traced(self._name, out_shapes, args, kwargs)
        if self._replays is not None:
            outputs = replayed.apply(_named(replayed.KaReplay, self._name), self._replays, call, tensors)
            if outputs is not None:
                return calls.filled(call.layout, outputs)
        if out_shapes is not None:
            declared = structures.DeclaredResults(
                out_shapes(*args, **kwargs) if callable(out_shapes) else out_shapes, tensors
            )
            call.check = functools.partial(structures.declared_arrays, declared.outline, declared.extents)
        if self._batched and any(map(is_transformed, tensors)):
            outputs = stateless.call(stateless.direct(StatelessFunction(call), True), tensors, stateless.apply)
        else:
            outputs = taped.apply(call, tensors, function=_named(taped.KaFunction, self._name))
        return calls.filled(call.layout, outputs)

    def resolve(self, /, *args: Any, **kwargs: Any) -> tuple[Any, tuple[Any, ...]]:
        """The registered operation and its own arguments for this call, as `torch.library.opcheck` takes them."""
        if self._out_shapes is None:
            raise LaunchError("only a ka.torch.function with out_shapes is a registered operation. Give it those.")
        from ka.torch import registered

        return registered.resolve(self._name, self._out_shapes, args, kwargs)

    def __ka_jit__(self, jit: Callable[[Any], Any]) -> _UnboundOperation:
        """Autograd must see each call, so `ka.jit` goes inside."""
        return _define(jit(self._function), (self._copy, self._out_shapes, self._batched))

    def __set_name__(self, owner: type, name: str) -> None:
        self.__class__ = _TorchOperation

    def _recipe(self) -> tuple[Callable[[Any, Any], _UnboundOperation], Callable[..., Any], tuple[bool, Any, bool]]:
        return _define, self._function, (self._copy, picklable(self._out_shapes), self._batched)

    def __deepcopy__(self, memo: Any) -> _UnboundOperation:
        """The copy of a module gets ops of its own methods."""
        f, out_shapes = deepcopy(self._function, memo), self._out_shapes
        if callable(out_shapes):
            out_shapes = deepcopy(out_shapes, memo)
        is_same = f is self._function and out_shapes is self._out_shapes
        return self if is_same else _define(f, (self._copy, out_shapes, self._batched))

    def __repr__(self) -> str:
        return f"<ka.torch.function {self.__name__}>"


class _TorchOperation(_UnboundOperation):
    """What `function` returns. Pickles hold this name, and that of `_define`."""

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return (functools.partial if torch.compiler.is_dynamo_compiling() else MethodType)(self, instance)


def _needs_registered(tensors: list[torch.Tensor]) -> bool:
    is_special = any(type(tensor) not in PLAIN_TENSORS or tensor.is_meta for tensor in tensors)
    return is_special or is_intercepting() or is_traced(tensors[0])


def _autocast(args: Any, kwargs: Any) -> Any:
    """Under autocast a registered operation runs in float32, as torch's own that need the precision do."""
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        return structures.map_tensors(_widened, (args, kwargs))
    return args, kwargs


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    is_narrow = tensor.dtype in (torch.float16, torch.bfloat16) and tensor.device.type in ("cpu", "cuda")
    return tensor.float() if is_narrow and torch.is_autocast_enabled(tensor.device.type) else tensor


_Op = _TorchOperation  # older pickles name this

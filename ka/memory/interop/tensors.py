"""What ka asks and tells torch about its tensors, without ever importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

from ka.errors import LaunchError
from ka.tracebacks import calling_line

_Function = TypeVar("_Function", bound=Callable[..., Any])
# The address, the shape, the strides in elements, the storage, and the tensor itself.
TensorDescription: TypeAlias = tuple[int, tuple[int, ...], tuple[int, ...], Any, Any]
_uncompiled: dict[Callable[..., Any], Any] = {}


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def mark_written(values: Iterable[Any]) -> None:
    """Tell torch of the tensors among them, so that it refuses a backward pass that needs their old contents."""
    if (torch := sys.modules.get("torch")) and (tensors := list(filter(is_tensor, values))):
        torch.autograd.graph.increment_version(tensors)


def uncompiled(function: _Function) -> _Function:
    """A lasting `function` as one that torch.compile calls between its graphs. It would fail to trace ka."""
    if "torch._dynamo" not in sys.modules:  # it is not in use, and importing it is slow
        return function
    if function not in _uncompiled:
        _uncompiled[function] = sys.modules["torch"].compiler.disable(function)
    disabled: _Function = _uncompiled[function]
    return disabled


def _refuse_compiling() -> None:
    raise LaunchError(
        "torch.compile cannot trace this use of a tensor by ka. Put it in a function wrapped in ka.torch.function or "
        "torch.compiler.disable.",
        calling_line(),
    )


def refuse_tracing(value: Any) -> None:
    """Raise for a tensor that torch is tracing, since the trace would keep ka's results as constants."""
    if not _is_tensor_or_proxy(value):
        return
    torch = sys.modules["torch"]
    if torch.compiler.is_dynamo_compiling():
        uncompiled(_refuse_compiling)()  # an error that torch.compile traced would only make it try the next frame
    if tracer := _tracer(torch, value):
        raise LaunchError(
            f"{tracer} cannot see the work that ka does, and would record a wrong program. Run this eagerly, or "
            "wrap the function that uses ka as ka.torch.function(f, out_shapes), which registers it as a custom_op.",
            calling_line(),
        )
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise LaunchError(
            f"a {type(value).__name__} has arithmetic of its own, which would be lost. Pass a plain tensor.",
            calling_line(),
        )


def is_traced(tensor: Any) -> bool:
    return _tracer(sys.modules["torch"], tensor) is not None


def _is_tensor_or_proxy(value: Any) -> bool:
    return is_tensor(value) or isinstance(value, getattr(sys.modules.get("torch.fx"), "Proxy", ()))


def _tracer(torch: Any, value: Any) -> str | None:
    """What is recording operations, or running them without values. Modes that only watch, as counters do, are not."""
    if not is_tensor(value):
        return "torch.fx.symbolic_trace"
    if torch.jit.is_tracing():
        return "torch.jit.trace"
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if hasattr(proxies, "get_proxy_mode") and proxies.get_proxy_mode():  # type: ignore[union-attr]
        return "make_fx, which torch.export and torch.func.linearize use too,"
    is_fake = isinstance(value, getattr(sys.modules.get("torch._subclasses"), "FakeTensor", ()))
    if is_fake or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
        return "tracing with fake tensors"
    return None


def is_transformed(tensor: Any) -> bool:
    """Whether a torch tensor stands for another under `torch.func`."""
    return bool(sys.modules["torch"]._C._functorch.is_functorch_wrapped_tensor(tensor))


def without_autograd(tensor: Any) -> Any:
    """A torch tensor that can be shared, unless torch is following a derivative that a launch would lose."""
    refuse_tracing(tensor)
    if not is_tensor(tensor):
        return tensor
    torch = sys.modules["torch"]
    if is_transformed(tensor):
        raise LaunchError(
            "this tensor is being transformed by torch.func, and has no memory of its own. Make it an argument of a "
            "function wrapped in ka.torch.function."
        )
    if tensor.requires_grad and torch.is_grad_enabled():
        problem = "requires grad"
    elif torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        problem = "has a forward-mode tangent"
    elif tensor.is_neg() or tensor.is_conj():
        raise LaunchError("the tensor's memory lacks a sign that torch applies later. Pass its .clone().")
    else:
        return tensor.detach() if tensor.requires_grad else tensor
    raise LaunchError(
        f"the tensor {problem}, and torch cannot follow its derivative through a plain launch. Make it an argument "
        "of a function wrapped in ka.torch.function, or pass its .detach() if no derivative is needed."
    )


def tensor_describer(example: Any, dtype: Any) -> Callable[[Any], TensorDescription | None] | None:
    """For warm launches, a function that describes a tensor of this one's class, dtype and device.

    It gives None for any other, and wherever `without_autograd` might refuse, which is then left to decide.
    """
    torch = sys.modules.get("torch")
    if torch is None or type(example) not in (torch.Tensor, torch.nn.Parameter):
        return None
    own_dtype, device, strided, alignment = example.dtype, example.device, torch.strided, dtype.alignment
    if str(own_dtype) != f"torch.{dtype.name}" or not isinstance(example.shape, tuple):
        return None
    try:
        dispatch_modes, function_modes = torch._C._len_torch_dispatch_stack, torch._C._is_torch_function_mode_enabled
        is_tracing, is_wrapped = torch._C._is_tracing, torch._C._functorch.is_functorch_wrapped_tensor
        forward_ad, is_grad_enabled = torch.autograd.forward_ad, torch.is_grad_enabled
    except AttributeError:  # another version of torch
        return None

    def describe(tensor: Any) -> TensorDescription | None:
        if dispatch_modes() or function_modes() or is_tracing() or forward_ad._current_level >= 0 or is_wrapped(tensor):
            return None
        if (tensor.requires_grad and is_grad_enabled()) or tensor.is_neg() or tensor.is_conj():
            return None
        if tensor.dtype is not own_dtype or tensor.device != device or tensor.layout is not strided or tensor.is_nested:
            return None
        storage, address = tensor.untyped_storage(), tensor.data_ptr()  # `.data = ...` may swap the storage
        return (
            (address, tensor.shape, tensor.stride(), storage, tensor) if address and not address % alignment else None
        )

    return describe


def is_dense_cuda_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or type(value) not in (torch.Tensor, torch.nn.Parameter) or not value.is_cuda:
        return False
    try:
        return bool(
            value.layout is torch.strided and not value.is_nested and not torch.version.hip and value.data_ptr()
        )
    except RuntimeError:  # it has no memory, which DLPack will explain
        return False

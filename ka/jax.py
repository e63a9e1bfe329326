"""Functions that launch kernels, as differentiable JAX operations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

try:
    import jax
except ModuleNotFoundError as error:
    raise ImportError(f"ka.jax needs JAX: pip install jax. ({error})") from None
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import buffer_callback

from ka.ad.annotations import leaves_of
from ka.ad.launches import raising_for_user
from ka.ad.tracing import operations, reruns
from ka.ad.tracing.operations import Operation
from ka.errors import LaunchError
from ka.memory import backends
from ka.memory.arrays import DTYPES, SUPPORTED, Array
from ka.memory.interop import dlpack
from ka.tracebacks import calling_line

__all__ = ["function"]

_REMEMBERED_CALLS = 64


def function(f: Callable[..., Any], out_shapes: Any, *, copy: bool = True) -> Callable[..., Any]:
    """`f` as an operation on JAX arrays that works under `jit`, `vmap` and reverse mode of any order.

    `f` gets a `ka.Array` on the same device for each array in its arguments' pytrees, and the other leaves as they
    are. `out_shapes` has the structure of its result, with a `shape` and `dtype` at each leaf; or is a function that
    gives that for the arguments. The arrays that `f` gets are copies, which it may update. With `copy=False` those
    that need no derivative are read-only views of JAX's buffers, which it must not keep.
    """
    if not callable(f):
        raise TypeError(f"ka.jax.function takes a function, not a {type(f).__name__}.")

    place = calling_line()

    @functools.lru_cache(_REMEMBERED_CALLS)
    def specialized(structure: Any, others: tuple[_Plain | None, ...], layout: Any, shapes: tuple[Any, ...]) -> Any:
        """JAX compiles a callback once for each object, so like calls must share theirs."""

        def operation(inputs: Sequence[Array]) -> list[Array]:
            arrays = map(operations.own, inputs) if copy else iter(inputs)
            given, named = structure.unflatten([other.value if other else next(arrays) for other in others])
            results, found = jax.tree.flatten(f(*given, **named))
            if _as_tuples(found) != _as_tuples(layout):
                raise LaunchError(f"the function returned {found}, but out_shapes is {layout}. Make them alike.")
            return [_checked(result, shape, inputs) for result, shape in zip(results, shapes)]

        return _differentiable(operation, shapes, _Rerun(reruns.verifying(operation, place), False))

    @functools.wraps(f, updated=())
    @raising_for_user
    def call(*args: Any, **kwargs: Any) -> Any:
        operations.refuse_in_jit("ka.jax.function")
        leaves, structure = jax.tree.flatten((args, kwargs))
        others = tuple(None if isinstance(leaf, jax.Array | np.ndarray) else _Plain(leaf) for leaf in leaves)
        arrays = [jax.numpy.asarray(leaf) for leaf, other in zip(leaves, others) if not other]
        declared = out_shapes(*args, **kwargs) if callable(out_shapes) else out_shapes
        given, layout = jax.tree.flatten(declared, is_leaf=_is_shape)
        shapes = tuple(_described(shape, arrays) for shape in given)
        for array in (*arrays, *shapes):
            if array.dtype not in DTYPES:
                raise LaunchError(f"ka.jax cannot pass {array.dtype}; kernels take {SUPPORTED}. Convert it.")
        return layout.unflatten(specialized(structure, others, layout, shapes)(*arrays))

    # JAX must see each call, so `ka.jit` goes inside. Bound, as `functools.wraps` copies attributes.
    vars(call)["__ka_jit__"] = MethodType(lambda _, jit: function(jit(f), out_shapes, copy=copy), call)
    return call


class _Plain:
    """An argument that JAX does not see. Numbers and strings are alike if they are written alike."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = (type(value), repr(value)) if isinstance(value, int | float | complex | str) else id(value)
        if any(isinstance(leaf, jax.Array) for leaf in leaves_of(value)):
            raise LaunchError(
                f"a {type(value).__name__} holds JAX arrays but is no pytree, so JAX would not follow them. Use a "
                "named tuple or a dict, or jax.tree_util.register_dataclass."
            )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Plain) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def _is_shape(node: Any) -> bool:
    return type(node) is tuple and all(isinstance(extent, int | np.integer) for extent in node)


def _described(leaf: Any, arrays: Sequence[Any]) -> Any:
    """A bare shape takes the dtype of the first inexact argument."""
    if _is_shape(leaf):
        dtype = next((a.dtype for a in arrays if jax.numpy.issubdtype(a.dtype, np.inexact)), float)
        return jax.ShapeDtypeStruct(tuple(map(int, leaf)), jax.dtypes.canonicalize_dtype(dtype))
    if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
        raise LaunchError(f"out_shapes holds {leaf!r}. Give a jax.ShapeDtypeStruct for each result.")
    if jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype:
        raise LaunchError(f"out_shapes asks for {leaf.dtype}, which needs jax.config.update('jax_enable_x64', True).")
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)


def _as_tuples(structure: Any) -> Any:
    """So that a list stands for a tuple."""
    kind = structure.node_data()
    return (tuple, None) if kind and kind[0] is list else kind, [_as_tuples(child) for child in structure.children()]


def _checked(result: Any, wanted: Any, inputs: Sequence[Array]) -> Array:
    array = operations.as_result(result, inputs)
    if not hasattr(result, "dtype") and np.can_cast(array.dtype, wanted.dtype, "same_kind"):
        array = array.astype(wanted.dtype)  # a Python number
    if (array.shape, array.dtype) != (wanted.shape, wanted.dtype):
        raise LaunchError(
            f"the function returned {array.dtype} of shape {array.shape} where out_shapes has {wanted.dtype} of shape "
            f"{wanted.shape}. Make them alike."
        )
    return array


def _viewed(context: Any, buffer: Any, writable: bool) -> Array:
    kind, index = buffer.__dlpack_device__()
    if kind != dlpack.CUDA:
        return operations.shared(np.asarray(buffer), writable)
    if 0 in buffer.shape:  # no address tells which device it is on
        return backends.backend(f"cuda:{index}").empty(buffer.shape, buffer.dtype)
    # The buffer is ready only in the order of XLA's stream, which its own description leaves out.
    interface = {**buffer.__cuda_array_interface__, "version": 3, "stream": context.stream or 1}
    return operations.shared(SimpleNamespace(__cuda_array_interface__=interface), writable)


def _varying(array: Any) -> frozenset[Any]:
    return frozenset(jax.typeof(array).manual_axis_type.varying)


def _varying_with(sources: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    """Marks `arrays` as differing between the shards of `jax.shard_map` wherever any source does.

    A callback's results count as the same on every shard, so JAX would not sum the gradient of a shared argument.
    """
    axes = frozenset().union(*map(_varying, sources))
    return [jax.lax.pcast(a, tuple(sorted(axes - _varying(a), key=str)), to="varying") for a in arrays]


class _Rerun(NamedTuple):
    """How a backward pass runs the user's function again, when what that captures may have changed."""

    operation: Operation  # takes the signature of the forward pass after the arguments
    is_signed: bool  # whether that signature is the last result already


def _differentiable(
    operation: Operation, shapes: Sequence[Any], rerun: _Rerun | None = None
) -> Callable[..., list[Any]]:
    """Without `rerun`, the operation is a derivative, which has a signature among its arguments."""

    def callback(context: Any, outputs: list[Any], *inputs: Any) -> None:
        targets = [_viewed(context, buffer, True) for buffer in outputs]
        sources = [_viewed(context, buffer, False) for buffer in inputs]
        try:
            for target, result in zip(targets, operation(sources)):
                target[...] = result
        finally:  # XLA may use or free the buffers once this returns
            for backend in {array.backend for array in (*targets, *sources)}:
                backend.synchronize()

    called = jax.jit(buffer_callback(callback, list(shapes), vmap_method="sequential"))

    def primal(*arrays: Any) -> list[Any]:
        # JAX may run the callback after the call returns, when the caller has changed the Python objects it reads.
        return _varying_with(arrays, jax.block_until_ready(called(*arrays)))

    apply = jax.custom_vjp(primal)

    @functools.cache
    def pullback(count: int, varied: tuple[int, ...], alike: tuple[Any, ...]) -> Callable[..., list[Any]]:
        return _differentiable(operations.pulled_back(rerun.operation if rerun else operation, count, varied), alike)

    @functools.cache
    def signed(rerun: _Rerun) -> Callable[..., list[Any]]:
        signature = jax.ShapeDtypeStruct((reruns.SIGNATURE_WORDS,), np.uint32)
        return _differentiable(reruns.signing(operation), (*shapes, signature), rerun._replace(is_signed=True))

    def forward(*primals: Any) -> tuple[list[Any], Any]:
        arrays = [primal.value for primal in primals]
        # A dict's keys are not traced, so they can tell the backward pass which gradients are wanted.
        varied = {n: None for n, p in enumerate(primals) if p.perturbed and p.value.dtype.kind in "fc"}
        results = signed(rerun)(*arrays) if rerun and not rerun.is_signed else apply(*arrays)
        return results[: len(shapes)], ([*arrays, results[-1]] if rerun else arrays, varied)

    def backward(saved: Any, cotangents: list[Any]) -> tuple[Any, ...]:
        arrays, varied = saved[0], tuple(sorted(saved[1]))
        seeds = [
            jax.numpy.zeros(shape.shape, shape.dtype) if isinstance(cotangent, SymbolicZero) else cotangent
            for cotangent, shape in zip(cotangents, shapes)
            if shape.dtype.kind in "fc"
        ]
        alike = tuple(jax.ShapeDtypeStruct(arrays[n].shape, arrays[n].dtype) for n in varied)
        found = dict(zip(varied, pullback(len(arrays), varied, alike)(*arrays, *seeds) if varied else ()))
        return tuple(map(found.get, range(len(arrays) - bool(rerun))))

    apply.defvjp(forward, backward, symbolic_zeros=True)
    return lambda *arrays: apply(*_varying_with(arrays, arrays))

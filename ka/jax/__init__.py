"""Functions that launch kernels, as differentiable JAX operations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import numpy as np

try:
    import jax
except ModuleNotFoundError as error:
    raise ImportError(f"ka.jax needs JAX: pip install jax. ({error})") from None

from ka.ad.annotations import leaves_of
from ka.ad.launches import raising_for_user
from ka.ad.tracing import operations
from ka.ad.tracing.pure_replays import is_jitted
from ka.ad.tracing.variants import CallVariant, JittedCall, StatelessFunction
from ka.errors import LaunchError
from ka.jax.primitive import JaxCallee, bind
from ka.memory.arrays import SUPPORTED, Array, can_hold
from ka.tracebacks import calling_line

__all__ = ["function"]

_REMEMBERED_CALLS = 64


def function(f: Callable[..., Any], out_shapes: Any, batched: bool = False, *, copy: bool = True) -> Callable[..., Any]:
    """Make `f` an operation on JAX's arrays, which works under `jit`, `vmap` and derivatives of any mode and order.

    Args:
        f: a function that launches kernels or uses `ka.array`. It gets a `ka.Array` on the same device for each array
            in its arguments' pytrees, and the other leaves as they are. It returns arrays.
        out_shapes: the structure of the result with a shape, an array or a `jax.ShapeDtypeStruct` at each leaf, or a
            function that gives that for the arguments.
        batched: whether `vmap` calls `f` just once, with one more leading axis on every array, and not once for each
            member.
        copy: whether `f` gets copies, which it may update. With False, arrays that need no derivative are read-only
            views of JAX's buffers, which `f` must not keep.
    """
    if not callable(f):
        raise TypeError(f"ka.jax.function takes a function, not a {type(f).__name__}.")

    place, name = calling_line(), getattr(f, "__name__", type(f).__name__)

    @functools.lru_cache(_REMEMBERED_CALLS)
    def specialized(structure: Any, others: tuple[_Plain | None, ...], layout: Any, shapes: Any) -> JaxCallee:
        def arrange(inputs: Sequence[Array]) -> Any:
            arrays = iter(inputs)
            return structure.unflatten([other.value if other else next(arrays) for other in others])

        def flatten(result: Any) -> tuple[list[Any], None]:
            results, found = jax.tree.flatten(result)
            if _as_tuples(found) != _as_tuples(layout):
                raise LaunchError(f"the function returned {found}, but out_shapes is {layout}. Make them alike.")
            return results, None

        def operation(inputs: Sequence[Array], lead: int) -> list[Array]:
            given, named = arrange(list(map(operations.own, inputs)) if copy else inputs)
            pairs = zip(flatten(f(*given, **named))[0], shapes)
            return [operations.as_declared(result, y.shape, y.dtype, inputs, lead) for result, y in pairs]

        stateless = StatelessFunction(operation, place, JittedCall(f, arrange, flatten, copy))
        return JaxCallee(name, stateless, shapes, batched, is_jitted(f))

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
            if not can_hold(array.dtype):
                raise LaunchError(f"ka.jax cannot pass {array.dtype}; kernels take {SUPPORTED}. Convert it.")
        callee = specialized(structure, others, layout, shapes)
        return layout.unflatten(bind(callee, CallVariant(), _varying_alike(arrays)))

    # JAX must see each call, so `ka.jit` goes inside. Bound, as `functools.wraps` copies attributes.
    vars(call)["__ka_jit__"] = MethodType(lambda _, jit: function(jit(f), out_shapes, batched, copy=copy), call)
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


def _varying(array: Any) -> frozenset[Any]:
    return frozenset(jax.typeof(array).manual_axis_type.varying)


def _varying_alike(arrays: Sequence[Any]) -> list[Any]:
    """Each differs between the shards of `jax.shard_map` wherever any does, so a shared one's gradient is summed."""
    axes = frozenset().union(*map(_varying, arrays))
    return [jax.lax.pcast(a, tuple(sorted(axes - _varying(a), key=str)), to="varying") if axes else a for a in arrays]

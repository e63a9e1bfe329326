"""The JAX primitive that runs a user's function, or a derivative of it. Each of its rules binds it again."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ka.ad.tracing import operations, reruns
from ka.ad.tracing.variants import CallVariant, StatelessFunction
from ka.dtypes import is_bfloat16
from ka.memory import backends
from ka.memory.arrays import Array
from ka.memory.interop import dlpack
from ka.memory.views import current_queue, view_of


class JaxCallee:
    """A function with its plain arguments. JAX compiles once for each such object."""

    def __init__(self, name: str, function: StatelessFunction, shapes: Any, batched: bool, is_jitted: bool) -> None:
        self.function, self.shapes, self.batched, self.is_jitted = function, shapes, batched, is_jitted
        self._name = name
        self.direct = jax.jit(partial(_called_back, callee=self, waits=True), static_argnames="variant")
        self.sequential = jax.jit(partial(_one_by_one, self), static_argnums=(0, 1))

    def __repr__(self) -> str:
        return self._name


def bind(callee: JaxCallee, variant: CallVariant, arrays: Sequence[Any]) -> list[Any]:
    return list(_call_p.bind(*arrays, callee=callee, variant=variant))


def _is_inexact(array: Any) -> bool:
    return bool(jax.numpy.issubdtype(array.dtype, np.inexact))


def _result_shapes(arrays: Sequence[Any], callee: JaxCallee, variant: CallVariant) -> list[Any]:
    lead = arrays[0].shape[: len(variant.axes)] if variant.axes else ()
    own = [jax.ShapeDtypeStruct((*lead, *each.shape), each.dtype) for each in callee.shapes]
    signature = jax.ShapeDtypeStruct((*lead, reruns.SIGNATURE_WORDS), np.int32)
    return variant.results(own, signature, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays], _is_inexact)


def _abstract(*avals: Any, callee: JaxCallee, variant: CallVariant) -> list[Any]:
    """Under `jax.shard_map`, the results differ between the same shards as the inputs."""
    manual = {}
    if avals and not avals[0].sharding.mesh.empty:
        whole = jax.sharding.NamedSharding(avals[0].sharding.mesh, jax.sharding.PartitionSpec())
        manual = {"sharding": whole, "manual_axis_type": avals[0].manual_axis_type}
    return [jax.core.ShapedArray(y.shape, y.dtype, **manual) for y in _result_shapes(avals, callee, variant)]


def _viewed(context: Any, buffer: Any, writable: bool) -> Array:
    kind, index = buffer.__dlpack_device__()
    if kind != dlpack.CUDA:
        return operations.shared(np.asarray(buffer), writable)
    if 0 in buffer.shape:  # no address tells which device it is on
        return backends.backend(f"cuda:{index}").empty(buffer.shape, buffer.dtype)
    # Named here, XLA's stream is ordered with each use of the buffer in both directions, by events.
    interface = {**buffer.__cuda_array_interface__, "version": 3, "stream": context.stream or 1}
    if is_bfloat16(buffer.dtype):  # for which the interface has no name
        interface["typestr"] = np.dtype(np.uint16).str
    array = operations.shared(SimpleNamespace(__cuda_array_interface__=interface), writable)
    return view_of(array, 0, array.shape, array.strides, buffer.dtype)


def _called_back(*arrays: Any, callee: JaxCallee, variant: CallVariant, waits: bool = False) -> list[Any]:
    def callback(context: Any, outputs: list[Any], *inputs: Any) -> None:
        targets = [_viewed(context, buffer, True) for buffer in outputs]
        sources = [_viewed(context, buffer, False) for buffer in inputs]
        used, must_wait = {array.backend for array in (*targets, *sources)}, True
        try:
            callee.function.write(variant, sources, targets)
            must_wait = waits or not callee.is_jitted
        finally:
            for backend in used:
                if must_wait or current_queue(backend).inner.shows_reports():  # such as an earlier call's fault
                    backend.synchronize()

    found: list[Any] = buffer_callback(callback, _result_shapes(arrays, callee, variant))(*arrays)
    return found


def _direct(*arrays: Any, callee: JaxCallee, variant: CallVariant) -> Any:
    # JAX may run the callback after the call returns, when the caller has changed the Python objects it reads.
    return jax.block_until_ready(callee.direct(*arrays, variant=variant))


def _jvp(primals: Any, tangents: Any, *, callee: JaxCallee, variant: CallVariant) -> tuple[list[Any], list[Any]]:
    varied = [n for n, tangent in enumerate(tangents) if type(tangent) is not ad.Zero and _is_inexact(primals[n])]
    if not varied:
        results = bind(callee, variant, primals)
        return results, list(map(_zero_like, results))
    if variant.steps:
        results, inputs = bind(callee, variant, primals), primals
    else:
        results = bind(callee, variant._replace(signs=True), primals)
        inputs = [*primals, results[-1] if variant.signs else results.pop()]
    if variant.steps and varied[0] >= (arity := variant.steps[-1].arity):  # it is linear in all that varies
        return results, bind(callee, variant, [*primals[:arity], *map(ad.instantiate_zeros, tangents[arity:])])
    push = variant.derivative("push", len(inputs), varied)
    found = iter(
        bind(callee, push, [*inputs, *[tangents[n] for n in varied]]) if any(map(_is_inexact, results)) else ()
    )
    return results, [next(found) if _is_inexact(y) else _zero_like(y) for y in results]


def _zero_like(array: Any) -> Any:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


def _transpose(cotangents: Any, *arrays: Any, callee: JaxCallee, variant: CallVariant) -> list[Any]:
    arity = variant.steps[-1].arity if variant.steps else len(arrays)
    if any(map(ad.is_undefined_primal, arrays[:arity])):
        raise TypeError(f"JAX cannot know that the ka.jax.function {callee} is linear. Transpose it with jax.vjp.")
    found = bind(callee, variant.transposed(), [*arrays[:arity], *map(ad.instantiate_zeros, cotangents)])
    return [None] * arity + [each if ad.is_undefined_primal(x) else None for each, x in zip(found, arrays[arity:])]


def _one_by_one(callee: JaxCallee, variant: CallVariant, is_mapped: tuple[bool, ...], *arrays: Any) -> Any:
    def member(mapped: list[Any]) -> list[Any]:
        remaining = iter(mapped)
        return bind(callee, variant, [next(remaining) if has else x for x, has in zip(arrays, is_mapped)])

    return jax.lax.map(member, [x for x, has in zip(arrays, is_mapped) if has])


def _batch(arrays: Any, axes: Any, *, callee: JaxCallee, variant: CallVariant) -> tuple[list[Any], list[int]]:
    is_mapped = tuple([axis is not None for axis in axes])
    arrays = [x if axis is None else jax.numpy.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes)]
    size = arrays[is_mapped.index(True)].shape[0]
    if callee.batched and size:
        arrays = [x if has else jax.numpy.broadcast_to(x, (size, *x.shape)) for x, has in zip(arrays, is_mapped)]
        results = bind(callee, variant.mapped(is_mapped), arrays)
    else:
        results = callee.sequential(variant, is_mapped, *arrays)
    return results, [0] * len(results)


_call_p = Primitive("ka_call")
_call_p.multiple_results = True
_call_p.def_impl(_direct)
_call_p.def_abstract_eval(_abstract)
mlir.register_lowering(_call_p, mlir.lower_fun(_called_back, multiple_results=True))
ad.primitive_jvps[_call_p] = _jvp
ad.primitive_transposes[_call_p] = _transpose
batching.primitive_batchers[_call_p] = _batch

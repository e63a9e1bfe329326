"""A function with `out_shapes` as a custom operation, `torch.ops.ka.NAME`, which is what a trace records.

Note [What a graph holds]
The operation's arguments are the tensors and numbers, the results' extents, and two texts. The `form` tells how they
nest, and the `variant` which derivative is meant. So the results' shapes follow from the arguments alone, and torch's
caches and saved programs stay right in another process. Only an object with no literal is kept here, under a token.
"""

from __future__ import annotations

import ast
import itertools
import re
import threading
import uuid
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import torch

from ka import trees
from ka.ad.annotations import leaves_of
from ka.ad.launches import raising_for_user
from ka.ad.tracing import operations, reruns
from ka.ad.tracing.variants import CallVariant, Derivation, JittedCall, Memo, StatelessFunction
from ka.errors import LaunchError
from ka.location import Location
from ka.memory.arrays import Array
from ka.torch import stateless, structures
from ka.torch.calls import seeing_derivatives
from ka.torch.stateless import Tensors, TorchCallee
from ka.torch.structures import ArgumentParts, DeclaredResults, Outline
from ka.torch.tensors import dense, has_tangent, is_inexact, is_transforming, to_ka

_SCHEMA = "(Tensor[] tensors, SymInt[] integers, float[] floats, SymInt[] extents, str form, str variant) -> Tensor[]"
_PROCESS = uuid.uuid4().hex[:12]
_lock = threading.Lock()
_objects: dict[str, Any] = {}
_operations: dict[str, _CustomOperation] = {}


class Definition:
    """What an operation runs."""

    def __init__(self, function: Callable[..., Any], batched: bool, copy: bool, place: Location | None) -> None:
        self.function, self.batched, self.copy, self.place = function, batched, copy, place
        self.memos: dict[str, Memo] = {}


def register(name: str, definition: Definition) -> str:
    """Returns a name that no other live function has. torch cannot forget an operation, so unused ones are reused."""
    stem = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
    stem = stem if stem[:1].isalpha() and stem not in ("name", "default", "lambda") else f"function_{stem}".strip("_")
    with _lock:
        for count in itertools.count(1):
            name = stem if count == 1 else f"{stem}_{count}"
            if name not in _operations:
                _operations[name] = _CustomOperation(name)
            if _operations[name].definition() is None:
                _operations[name].definition = weakref.ref(definition)
                return name
    raise AssertionError


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _form(arguments: Outline, results: Outline, *objects: Any) -> str:
    for each in objects:
        if not isinstance(each, type) and any(isinstance(leaf, torch.Tensor) for leaf in leaves_of(each)):
            raise LaunchError(
                f"a {type(each).__name__} holds tensors that a trace would not follow. Pass them in tuples, lists, "
                "dicts with strings for keys, or ordinary objects."
            )
    tokens = {f"{_PROCESS}-{id(each):x}": each for each in objects}
    _objects.update(tokens)
    return repr((arguments, results, tuple([f"{_PROCESS}-{id(each):x}" for each in objects])))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _slots_of(cls: type) -> tuple[str, ...] | None:
    is_ordinary = trees.is_structure(cls) and trees.native_base(cls) in (object, SimpleNamespace)
    return tuple(trees.slots(cls)) if is_ordinary else None


_parsed = lru_cache(1024)(ast.literal_eval)


def _text(variant: CallVariant) -> str:
    return repr((variant.signs, tuple(map(tuple, variant.steps)), variant.axes))


def _variant(text: str) -> CallVariant:
    signs, steps, axes = _parsed(text)
    return CallVariant(signs, tuple(itertools.starmap(Derivation, steps)), axes)


def _parts(out_shapes: Any, args: Any, kwargs: Any) -> tuple[list[torch.Tensor], tuple[Any, ...], DeclaredResults]:
    parts = ArgumentParts(_slots_of)
    outline = parts.take((args, kwargs))
    declared = DeclaredResults(out_shapes(*args, **kwargs) if callable(out_shapes) else out_shapes, parts.tensors)
    form = _form(outline, declared.outline, *parts.objects)
    return parts.tensors, (parts.integers, parts.floats, declared.extents, form), declared


def call(name: str, out_shapes: Any, args: Any, kwargs: Any) -> Any:
    """torch.compile traces this."""
    tensors, rest, declared = _parts(out_shapes, args, kwargs)
    return declared.filled(_in_graph(name, tensors, *rest))


def resolve(name: str, out_shapes: Any, args: Any, kwargs: Any) -> tuple[Any, tuple[Any, ...]]:
    tensors, rest, _ = _parts(out_shapes, args, kwargs)
    _operations[name].used()
    return _operations[name].overload, (tensors, *rest, _text(CallVariant(signs=any(x.requires_grad for x in tensors))))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _in_graph(name: str, tensors: Tensors, *rest: Any) -> Tensors:
    """A custom operation has no forward mode, and no derivatives under `torch.func`. An autograd function has."""
    callee = _operations[name].callee(rest)
    return list(stateless.call(callee, tensors, stateless.apply if is_transforming() else _run))


def _run(callee: TorchCallee, variant: CallVariant, tensors: Tensors) -> Tensors:
    return callee.run(variant, tensors)


def _empty_results(tensors: Tensors, integers: Any, floats: Any, extents: Any, form: str, text: str) -> Tensors:
    variant = _variant(text)
    lead = tuple(tensors[0].shape[: len(variant.axes)])
    own = [((*lead, *shape), dtype) for shape, dtype in structures.shapes_of(_parsed(form)[1], iter(extents))]
    found = variant.results(
        own,
        ((*lead, reruns.SIGNATURE_WORDS), torch.int32),
        [(tuple(x.shape), x.dtype) for x in tensors],
        lambda each: bool(each[1].is_floating_point or each[1].is_complex),
    )
    homes = [tensors[n] for n in variant.steps[-1].varied] if variant.steps and variant.steps[-1].mode == "pull" else []
    homes = homes or [next((x for x in tensors if x.device.type != "cpu"), tensors[0])] * len(found)
    return [home.new_empty(shape, dtype=dtype) for home, (shape, dtype) in zip(homes, found)]


class _CustomOperation:
    def __init__(self, name: str) -> None:
        self.definition: Callable[[], Definition | None] = lambda: None
        self._name, self._kept = name, None
        tags = (torch.Tag.cudagraph_unsafe,)  # torch's graphs cannot hold ka's work
        custom = torch.library.custom_op(f"ka::{name}", self._kernel, mutates_args=(), schema=_SCHEMA, tags=tags)
        custom.register_fake(_empty_results)
        custom.register_autograd(self._backward, setup_context=self._setup_context)
        custom.register_vmap(self._vmap)
        for device in "cpu", "cuda":
            custom.register_autocast(device, torch.float32)
        self._custom, self.overload = custom, getattr(torch.ops.ka, name).default

    def used(self) -> Definition:
        """From now on a graph may name this operation, so its function is kept."""
        definition = self.definition()
        if definition is None:
            raise LaunchError(f"the function of ka::{self._name} is gone. Keep what ka.torch.function returned.")
        self._kept = definition  # type: ignore[assignment]
        return definition

    def callee(self, rest: Sequence[Any]) -> TorchCallee:
        def run(variant: CallVariant, tensors: Tensors) -> Tensors:
            outputs: Tensors = self.overload(list(tensors), *rest, _text(variant))
            return outputs

        return TorchCallee(run, self.used().batched)

    @raising_for_user
    def _kernel(self, tensors: Tensors, integers: Any, floats: Any, extents: Any, form: str, text: str) -> Tensors:
        definition, (arguments, results, tokens) = self.used(), _parsed(form)
        function, copy = definition.function, definition.copy
        if not all(token in _objects for token in tokens):
            raise LaunchError(
                f"ka::{self._name} was traced in another process, with an argument that cannot be saved in a graph. "
                "Pass only tensors, numbers, strings and None, in tuples, lists and dicts."
            )
        if torch._C._is_fwd_grad_enabled() and any(map(has_tangent, tensors)):
            raise LaunchError(f"a traced graph cannot take a tangent through ka::{self._name}. Trace the jvp itself.")

        def arrange(inputs: Sequence[Array]) -> Any:
            parts = {"tensor": iter(inputs), "integer": iter(integers), "float": iter(floats)}
            return structures.arranged(arguments, parts, [_objects[token] for token in tokens])

        def flatten(result: Any) -> tuple[list[Any], None]:
            return structures.declared_leaves(results, result), None

        def operation(inputs: Sequence[Array], lead: int) -> list[Array]:
            given, named = arrange(list(map(operations.own, inputs)) if copy else inputs)
            return structures.declared_arrays(results, extents, function(*given, **named), inputs, lead)

        memo = definition.memos.get(form) or definition.memos.setdefault(form, Memo())
        outputs = _empty_results(tensors, integers, floats, extents, form, text)
        inputs = [to_ka(dense(x) if copy and x.layout is torch.strided else x) for x in tensors]
        with seeing_derivatives():
            whole = StatelessFunction(operation, definition.place, JittedCall(function, arrange, flatten, copy), memo)
            whole.write(_variant(text), inputs, [to_ka(y, writable=True) for y in outputs])
        return outputs

    def _setup_context(self, ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        tensors, *ctx.rest, text = inputs
        ctx.variant, ctx.inexact = _variant(text), [*map(is_inexact, output)]
        ctx.save_for_backward(*stateless.kept(self.callee(ctx.rest), ctx.variant, tensors, output))

    def _backward(self, ctx: Any, grads: Tensors) -> tuple[Any, ...]:
        seeds = [grad for grad, takes in zip(grads, ctx.inexact) if takes]
        run = partial(stateless.apply if is_transforming() else _run, self.callee(ctx.rest))
        found = stateless.gradients(run, ctx.variant, ctx.saved_tensors, ctx.needs_input_grad[0], seeds)
        return found, *[[] if type(each) is list else None for each in ctx.needs_input_grad[1:]]

    def _vmap(self, info: Any, axes: Any, tensors: Tensors, *rest: Any) -> tuple[Tensors, list[int]]:
        outputs = stateless.mapped(self.callee(rest[:-1]), _run, _variant(rest[-1]), info.batch_size, axes[0], tensors)
        return outputs, [0] * len(outputs)

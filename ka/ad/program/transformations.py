"""`ad.grad` and its relatives, which are called as JAX's are."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ka.ad.annotations import is_inexact, leaves_of
from ka.ad.launches import blaming_the_caller
from ka.ad.program import replicas
from ka.ad.program.floats import Float, settled
from ka.ad.program.forward_tracer import ForwardTracer
from ka.ad.program.observer import is_differentiated
from ka.ad.program.reverse_tracer import ReverseTracer, run_backward
from ka.ad.program.sweep import Sweep, add_into
from ka.ad.program.tracer import Tracer
from ka.ad.running import under
from ka.errors import DifferentiationError
from ka.runtime import trees
from ka.runtime.arrays import Array
from ka.runtime.backends import backend
from ka.runtime.foreign import Borrowed, as_array
from ka.runtime.interception import concrete


def _varies(leaf: Any) -> bool:
    array = None if isinstance(leaf, Float) else as_array(leaf)
    return is_inexact(leaf) if array is None else array.dtype.kind in "fc"


def _refilled(tree: Any, leaves: Sequence[Any]) -> Any:
    remaining = iter(leaves)
    return trees.map_leaves(lambda _: next(remaining), tree)


def _matching(tree: Any, other: Any, name: str) -> Iterator[tuple[str, Any]]:
    """For each leaf of `tree`, its name and what stands in its place in `other`."""
    tree, other = (getattr(part, "array", part) if hasattr(part, "origin") else part for part in (tree, other))
    record, found = (trees.members(tuple(part) if type(part) is list else part) for part in (tree, other))
    if record is None:
        yield name, other
        return
    names, members = record
    if other is None and not any(map(_varies, leaves_of(tree))):
        found = names, [None] * len(members)
    if found is None or len(found[1]) != len(members) or set(found[0] or ()) != set(names or ()):
        raise DifferentiationError(f"{name} must have the structure of the {type(tree).__name__} that it goes with.")
    for n, member in enumerate(members):
        partner = found[1][found[0].index(names[n]) if names and found[0] else n]
        yield from _matching(member, partner, trees.path(name, type(tree), names, n))


def _own_copy(leaf: Any) -> Any:
    """What `f` gets for one leaf of a differentiated argument, before it is tracked."""
    if isinstance(leaf, complex | np.complexfloating):
        leaf = np.asarray(leaf)
    array = None if isinstance(leaf, Float) else as_array(leaf)
    if array is None:
        return settled(leaf)
    return (backend() if isinstance(array, Borrowed) else array.backend).asarray(array, copy=True)


def _in_form_of(leaf: Any, derivative: Any) -> Any:
    if isinstance(derivative, Array):
        if isinstance(leaf, np.ndarray | complex | np.complexfloating) and not is_differentiated(derivative):
            return derivative.numpy() if isinstance(leaf, np.ndarray) else type(leaf)(derivative.item())
        return derivative
    derivative = settled(derivative)
    return derivative if derivative is None or isinstance(derivative, Float) else type(concrete(leaf))(derivative)


def _seed_array(name: str, like: Array, seed: Any) -> Array:
    given = None if isinstance(seed, Float) else as_array(seed)
    shape = () if isinstance(seed, Float) else np.shape(seed) if given is None else given.shape
    if seed is None or shape != like.shape:
        found = "is None" if seed is None else f"has the shape {shape}"
        raise DifferentiationError(
            f"{name} {found}, but it goes with an array of shape {like.shape}. Give it that shape."
        )
    return like.backend.asarray(seed, like.dtype)


def _seed_number(name: str, seed: Any) -> Any:
    if isinstance(settled(seed), Float):
        return seed
    try:
        return float(seed)
    except (TypeError, ValueError):
        raise DifferentiationError(f"{name} goes with a float, so it must be one, not {type(seed).__name__}.") from None


def _untracked(tracer: Tracer, tree: Any) -> Any:
    return trees.map_leaves(lambda leaf: leaf.value if tracer.owns(leaf) else leaf, tree)


def _check_outputs(outputs: Sequence[Any]) -> None:
    for leaf in outputs:
        if not (leaf is None or np.isscalar(concrete(leaf)) or as_array(leaf) is not None):
            raise DifferentiationError(
                f"the function returned a {type(leaf).__name__}, in which no derivative can be followed. Return "
                "arrays and floats, in tuples, lists, dicts or dataclasses."
            )


class _Pullback:
    """Runs `f` under reverse mode, and then gives gradients for cotangents of its result."""

    def __init__(self, f: Callable[..., Any], args: tuple[Any, ...], has_aux: bool) -> None:
        for argument in args:
            if not any(map(_varies, leaves_of(argument))):
                raise DifferentiationError(
                    f"a differentiated argument must be, or hold, floats or float arrays, not {argument!r:.60}. "
                    "Write 2.0 for 2, convert an array with astype, or leave the argument out of argnums."
                )
        self.tracer = tracer = ReverseTracer()
        self.args = args
        self.inputs = [_own_copy(leaf) for leaf in leaves_of(args)]
        for n, leaf in enumerate(self.inputs):
            if isinstance(leaf, Array) and _varies(leaf):
                tracer.regions.add(leaf)
            elif _varies(leaf):
                self.inputs[n] = Float(tracer, leaf, ())
        with tracer.opened():
            result = f(*_refilled(args, self.inputs))
        if has_aux and not (isinstance(result, tuple) and len(result) == 2):
            raise DifferentiationError("with has_aux=True the function must return a pair (value, aux).")
        self.output, aux = result if has_aux else (result, None)
        _check_outputs(leaves_of(self.output))
        replicas.check(tracer.peers, leaves_of(args), leaves_of(self.output))
        self.value, self.aux = _untracked(tracer, self.output), _untracked(tracer, aux)

    @blaming_the_caller
    def __call__(self, cotangent: Any) -> tuple[Any, ...]:
        return self.gradients(cotangent, list(self.tracer.nodes or ()))

    def gradients(self, cotangent: Any, nodes: list[Any]) -> tuple[Any, ...]:
        tracer, sweep = self.tracer, Sweep()
        for leaf, (name, seed) in zip(leaves_of(self.output), _matching(self.output, cotangent, "the cotangent")):
            if tracer.owns(leaf):
                sweep.add(leaf, replicas.share(tracer.peers, _seed_number(name, seed)))
            elif isinstance(leaf, Array) and _varies(leaf):
                seeds = _seed_array(name, leaf, seed)
                if region := tracer.regions.find(leaf):
                    add_into(sweep.shadows.of(region, leaf), replicas.share(tracer.peers, seeds))
        run_backward(nodes, sweep)
        sweep.propagate()

        def gradient(leaf: Any) -> Any:
            if tracer.owns(leaf):
                return sweep.adjoint(leaf)
            region = tracer.regions.find(leaf) if isinstance(leaf, Array) else None
            return region and sweep.gradient(region, leaf, leaf._address)

        totals = [replicas.total(tracer.peers, gradient(leaf)) for leaf in self.inputs]
        found = list(map(_in_form_of, leaves_of(self.args), totals))
        gradients: tuple[Any, ...] = _refilled(self.args, found)
        return gradients


@blaming_the_caller
def vjp(f: Callable[..., Any], *args: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`f(*args)`, and a function from a cotangent of that result to a tuple with the gradient of each argument."""
    pullback = _Pullback(f, args, has_aux)
    pullback.tracer.saver.save_all()  # the caller may now change any array unseen
    return (pullback.value, pullback, pullback.aux) if has_aux else (pullback.value, pullback)


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that returns the scalar `f(*args)` and its gradient in the arguments at `argnums`."""

    @functools.wraps(f, updated=())
    @blaming_the_caller
    def both(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        chosen = _positions(argnums, len(args))

        def of_chosen(*differentiated: Any) -> Any:
            given = dict(zip(chosen, differentiated))
            return f(*[given.get(n, argument) for n, argument in enumerate(args)], **kwargs)

        pullback = _Pullback(of_chosen, tuple(args[n] for n in chosen), has_aux)
        _check_scalar(pullback.output)
        pullback.tracer.saver.forget()
        gradients = pullback.gradients(1.0, pullback.tracer.nodes or [])
        value = (pullback.value, pullback.aux) if has_aux else pullback.value
        return value, gradients if isinstance(argnums, Sequence) else gradients[0]

    return both


def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that returns the gradient of the scalar `f(*args)` in the arguments at `argnums`."""
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def _positions(argnums: int | Sequence[int], count: int) -> list[int]:
    given = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not all(-count <= n < count for n in given) or len({n % count for n in given}) < len(given):
        raise DifferentiationError(
            f"argnums={argnums} does not suit a call with {count} positional arguments. Name each of them at most once."
        )
    return [n % count for n in given]


def _check_scalar(output: Any) -> None:
    array = None if isinstance(output, Float) else as_array(output)
    dtype, shape = (
        (np.asarray(concrete(output)).dtype, ())
        if array is None and np.isscalar(concrete(output))
        else (getattr(array, "dtype", None), getattr(array, "shape", None))
    )
    if dtype is None or dtype.kind != "f" or shape != ():
        found = f"{dtype} of shape {shape}" if dtype else f"a {type(output).__name__}"
        raise DifferentiationError(
            f"a gradient needs a function that returns one real float or 0-d array, not {found}. Reduce the result "
            "with ka.array.sum, or use ad.vjp."
        )


@blaming_the_caller
def jvp(f: Callable[..., Any], args: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`f(*args)`, and its derivative in the direction of `tangents`, which has one entry for each argument."""
    if not isinstance(args, tuple | list) or not isinstance(tangents, tuple | list):
        raise DifferentiationError("the arguments and their tangents must be tuples, as in ad.jvp(f, (x,), (dx,)).")
    args, tracer = tuple(args), ForwardTracer()
    inputs = [_own_copy(leaf) for leaf in leaves_of(args)]
    for n, (name, tangent) in enumerate(_matching(args, tuple(tangents), "tangents")):
        leaf = inputs[n]
        if not _varies(leaf):
            if name.count("[") == 1 and name.endswith("]") and tangent is not None and np.any(tangent):
                raise DifferentiationError(f"{name} goes with an argument that is not a float. Write 2.0 for 2.")
        elif isinstance(leaf, Array):
            tracer.tangents.of(tracer.regions.add(leaf), leaf)._assign(_seed_array(name, leaf, tangent))
        else:
            inputs[n] = Float(tracer, leaf, _seed_number(name, tangent))
    with tracer.opened():
        output = f(*_refilled(args, inputs))
    _check_outputs(leaves_of(output))

    def tangent_of(leaf: Any) -> Any:
        if tracer.owns(leaf):
            return _in_form_of(leaf, leaf.derivative)
        if not _varies(leaf):
            return None
        if not isinstance(leaf, Array):
            return concrete(leaf) * 0 if is_inexact(leaf) and np.isfinite(concrete(leaf)) else np.zeros_like(leaf)[()]
        region = tracer.regions.find(leaf)
        return tracer.tangents.of(region, leaf) if region else leaf.backend.zeros(leaf.shape, leaf.dtype)

    return _untracked(tracer, output), trees.map_leaves(tangent_of, output)


@blaming_the_caller
def hvp(f: Callable[..., Any], args: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, ...]:
    """The Hessian of the scalar `f` times `tangents`: one product for each argument, None where it has no floats."""
    if not isinstance(args, tuple | list):
        raise DifferentiationError("the arguments and their tangents must be tuples, as in ad.hvp(f, (x,), (v,)).")
    chosen = [n for n, argument in enumerate(args) if any(map(_varies, leaves_of(argument)))] or [0]
    _, products = jvp(grad(f, chosen), args, tangents)
    found = {
        n: _refilled(args[n], list(map(_in_form_of, leaves_of(args[n]), leaves_of(product))))
        for n, product in zip(chosen, products)
    }
    return tuple(found.get(n) for n in range(len(args)))


def stop_gradient(tree: Any) -> Any:
    """The values of a differentiated float or array, or of a structure of them, without their derivatives."""

    def plain(leaf: Any) -> Any:
        if not isinstance(leaf, Array):
            return concrete(leaf)
        with under(None):
            return leaf.copy()

    return trees.map_leaves(plain, tree)

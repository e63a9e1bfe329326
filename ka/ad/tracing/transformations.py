"""`ad.grad` and its relatives, which are called as JAX's are."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ka import references, trees
from ka.ad.annotations import is_inexact, leaves_of
from ka.ad.launches import raising_for_user
from ka.ad.tracing import replicas
from ka.ad.tracing.argument_copies import array_or_none
from ka.ad.tracing.entries import Reversible, run_backward
from ka.ad.tracing.floats import Float, settled
from ka.ad.tracing.forward_tracer import ForwardTracer
from ka.ad.tracing.reverse_tracer import ReverseTracer
from ka.ad.tracing.sweep import Sweep
from ka.ad.tracing.tracer import Tracer, is_differentiated
from ka.ad.tracing.tracer import stop_gradient as stop_gradient
from ka.custom_rules import derivative_of
from ka.device.recording import is_compiling, on_host, under
from ka.dtypes import category, result_type
from ka.errors import DifferentiationError, LaunchError
from ka.fields import has_floats
from ka.memory.arrays import Array
from ka.memory.backends import backend
from ka.memory.interop.foreign import Borrowed, as_array, as_records_like
from ka.memory.views import assign_to
from ka.program.stand_ins import NumPyStandIn, as_numpy_result
from ka.tracked import Tracked, at_run_time, example
from ka.wrappers import without_origin


def varies(leaf: Any) -> bool:
    array = array_or_none(leaf)
    return is_inexact(leaf) if array is None else has_floats(array.dtype)


def _refilled(tree: Any, leaves: Iterable[Any]) -> Any:
    remaining = iter(leaves)

    def fill(old: Any) -> Any:
        new = next(remaining)
        return old if type(old) is type(new) and _may_refer_back(old) else new

    return trees.map_leaves(fill, tree, rekey=True)


def _may_refer_back(leaf: Any) -> bool:
    """Such a leaf stays in a layout, so that each copy of the layout gets one that refers to that copy."""
    return any(trees.is_structure(type(target)) for target in references.referents(leaf))


def matching(tree: Any, other: Any, name: str, may_lack: bool = False) -> Iterator[tuple[str, Any]]:
    """For each leaf of `tree`, its name and what stands in its place in `other`. Only floats need anything there.

    If it `may_lack` them, None may stand for any part.
    """
    found: dict[str, Any] = {}
    pending, paired = [(name, tree, other)], set()
    wanted = dict(trees.named_leaves(name, tree))
    while pending:
        path, own, partner = pending.pop()
        own, partner = without_origin(own), without_origin(partner)
        if (record := trees.members(own)) is None:
            found[path] = partner
            continue
        names, members = record
        is_container = isinstance(own, tuple | list | dict) or hasattr(own, "__dataclass_fields__")
        if id(own) in paired and not any(leaf.startswith((f"{path}.", f"{path}[")) for leaf in wanted):
            continue  # shared, or a cycle: its leaves go by the first way to them
        paired.add(id(own))
        given_names, given = trees.members(partner) or ((), ())
        partners = dict(zip(given_names or range(len(given)), given))
        keys = names or range(len(members))
        if set(partners) != set(keys) and not (may_lack and partner is None):
            lacking = [member for key, member in zip(keys, members) if key not in partners]
            if (is_container and partner is not None) or any(map(varies, leaves_of(lacking))):
                raise DifferentiationError(
                    f"{path} must have the structure of the {type(own).__name__} that it goes with."
                )
        for n in reversed(range(len(members))):
            pending.append((trees.path(path, type(own), names, n), members[n], partners.get(keys[n])))
    return ((path, found.get(path)) for path, _ in trees.named_leaves(name, tree))


class DifferentiatedArguments:
    """The differentiated arguments, with a copy of each array. Each argument is a variable of its own."""

    def __init__(self, tracer: Tracer, args: Sequence[Any], positions: Sequence[int]) -> None:
        self._tracer, self._positions = tracer, positions
        self.leaves: list[Any] = []
        self.inputs: list[Any] = []
        self._layouts = []  # the function or its caller may change the originals
        for position in positions:
            argument = args[position]
            leaves = leaves_of(argument)
            self._layouts.append(
                trees.map_leaves(lambda leaf: leaf if _may_refer_back(leaf) else _HOLE, argument, rekey=True)
            )
            self.leaves += leaves
            self.inputs += [self._own_copy(leaf, argument, position, n) for n, leaf in enumerate(leaves)]

    def _own_copy(self, leaf: Any, argument: Any, position: int, number: int) -> Any:
        if isinstance(leaf, complex | np.complexfloating):
            return backend().full((), leaf, result_type(example(leaf)))
        array = array_or_none(leaf)
        if array is None:
            if not isinstance(leaf, Float | float | int | str | None):
                _refuse_bad_array(leaf, argument)
            return settled(leaf)
        copy = (backend() if isinstance(array, Borrowed) else array.backend).asarray(array, copy=True)
        self._tracer.arguments.add(array, copy, functools.partial(_name, argument, position, number))
        return copy

    def filled(self, leaves: Iterable[Any]) -> tuple[Any, ...]:
        remaining = iter(leaves)
        return tuple([_refilled(layout, remaining) for layout in self._layouts])

    def call(self, f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """`f` under the tracer, with `inputs` in the places of the differentiated arguments."""
        tracer, given = self._tracer, dict(zip(self._positions, self.filled(self.inputs)))
        tracer.arguments.watch(f, [*[other for n, other in enumerate(args) if n not in given], *kwargs.values()])

        def checked() -> Any:
            result = f(*[given.get(n, other) for n, other in enumerate(args)], **kwargs)
            with under(tracer.below):
                tracer.before_access([leaf for leaf in leaves_of(result) if isinstance(leaf, Array)], [])
            return result

        try:
            return tracer.follow(checked)
        finally:
            tracer.arguments.forget()
            tracer.shared.forget()


_HOLE = object()


def _refuse_bad_array(leaf: Any, argument: Any) -> None:
    try:
        as_array(leaf)
    except LaunchError:
        if any(leaf is loose for loose in trees.loose_leaves(argument)):  # an object may hold anything
            raise


def _name(argument: Any, position: int, number: int) -> str:
    return next(itertools.islice(trees.named_leaves(f"args[{position}]", argument), number, None), ("argument",))[0]


def _in_form_of(leaf: Any, derivative: Any) -> Any:
    if isinstance(derivative, Array):
        is_numpy = isinstance(leaf, np.ndarray | np.void | NumPyStandIn | complex | np.complexfloating)
        if is_numpy and not is_differentiated(derivative):
            if isinstance(leaf, complex | np.complexfloating):
                return at_run_time(type(example(leaf)), on_host(Array.item, derivative))
            return as_numpy_result(derivative) if is_compiling() else as_records_like(leaf, derivative.numpy())
        return derivative
    derivative = settled(derivative)
    if derivative is None or isinstance(derivative, Float):
        return derivative
    return at_run_time(type(example(leaf)), derivative)


def _seed_array(name: str, like: Array, seed: Any) -> Array:
    given = None if isinstance(seed, Tracked) else as_array(seed)
    shape = () if isinstance(seed, Tracked) else np.shape(seed) if given is None else given.shape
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
        return at_run_time(float, settled(seed))
    except (TypeError, ValueError):
        raise DifferentiationError(f"{name} goes with a float, so it must be one, not {type(seed).__name__}.") from None


def _untracked(tracer: Tracer, tree: Any) -> Any:
    return trees.map_leaves(lambda leaf: leaf.value if tracer.owns(leaf) else leaf, tree)


def check_outputs(output: Any) -> None:
    for leaf in trees.loose_leaves(output):
        if not (leaf is None or np.isscalar(example(leaf)) or trees.members(leaf) or as_array(leaf) is not None):
            raise DifferentiationError(
                f"the function returned a {type(leaf).__name__}, in which no derivative can be followed. Return "
                "arrays and floats, in tuples, lists, dicts or ordinary objects."
            )


class _Pullback:
    """Runs `f` under reverse mode, and then gives gradients for cotangents of its result."""

    def __init__(
        self, f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], chosen: Sequence[int], has_aux: bool
    ) -> None:
        self.tracer = tracer = ReverseTracer()
        self.arguments = arguments = DifferentiatedArguments(tracer, args, chosen)
        for argument in [args[n] for n in chosen]:
            if not any(map(varies, leaves_of(argument))):
                raise DifferentiationError(
                    f"a differentiated argument must be, or hold, floats or float arrays, not {argument!r:.60}. "
                    "Write 2.0 for 2, convert an array with astype, or leave the argument out of argnums."
                )
        for n, leaf in enumerate(arguments.inputs):
            if isinstance(leaf, Array) and varies(leaf):
                tracer.regions.add(leaf)
            elif varies(leaf):
                arguments.inputs[n] = Float(tracer, leaf, ())
        result = arguments.call(f, args, kwargs)
        if has_aux and not (isinstance(result, tuple) and len(result) == 2):
            raise DifferentiationError("with has_aux=True the function must return a pair (value, aux).")
        self.output, aux = result if has_aux else (result, None)
        check_outputs(self.output)
        self._results = leaves_of(self.output)
        replicas.check(tracer.peers, arguments.leaves, self._results)
        self.value, self.aux = _untracked(tracer, self.output), _untracked(tracer, aux)
        # The caller may change the objects that it is given, before it calls the pullback.
        self._layout = trees.map_leaves(lambda leaf: 0.0 if varies(leaf) else _HOLE, self.output)

    @raising_for_user
    def __call__(self, cotangent: Any) -> tuple[Any, ...]:
        return self.gradients(cotangent, list(self.tracer.entries or ()))

    def gradients(self, cotangent: Any, entries: list[Reversible]) -> tuple[Any, ...]:
        tracer, sweep = self.tracer, Sweep()
        for leaf, (name, seed) in zip(self._results, matching(self._layout, cotangent, "the cotangent")):
            if tracer.owns(leaf):
                sweep.add(leaf, replicas.share(tracer.peers, _seed_number(name, seed)))
            elif isinstance(leaf, Array) and varies(leaf):
                seeds = _seed_array(name, leaf, seed)
                if region := tracer.regions.find(leaf):
                    sweep.seed(region.view(leaf), replicas.share(tracer.peers, seeds))
        run_backward(entries, sweep)
        sweep.propagate()

        def gradient(leaf: Any) -> Any:
            if tracer.owns(leaf):
                return sweep.adjoint(leaf)
            region = tracer.regions.find(leaf) if isinstance(leaf, Array) else None
            return region and sweep.gradient(region.view(leaf))

        totals = [replicas.total(tracer.peers, gradient(leaf)) for leaf in self.arguments.inputs]
        return self.arguments.filled(map(_in_form_of, self.arguments.leaves, totals))


@raising_for_user
def vjp(f: Callable[..., Any], *args: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Run `f`, and return `(value, pullback)` for vector-Jacobian products.

    `pullback(cotangent)` takes a structure like the value, and returns a tuple with the gradient of each argument. It
    may be called many times.

    Args:
        f: a function of floats, arrays and structures of them, which may launch kernels and use `ka.array`.
        *args: its arguments.
        has_aux: whether `f` returns `(value, aux)`, where `aux` is not differentiated. The result is then `(value,
            pullback, aux)`.
    """
    pullback = _Pullback(f, args, {}, range(len(args)), has_aux)
    pullback.tracer.saver.save_all()  # the caller may now change any array unseen
    return (pullback.value, pullback, pullback.aux) if has_aux else (pullback.value, pullback)


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Like `grad`, but the function that it makes returns `(value, gradient)`.

    Args:
        f: a function of floats, arrays and structures of them, which may launch kernels and use `ka.array`. It returns
            one real number.
        argnums: the position of the argument to differentiate. A tuple of positions gives a tuple of gradients.
        has_aux: whether `f` returns `(value, aux)`, where `aux` is not differentiated. The result is then `((value,
            aux), gradient)`.
    """

    @functools.wraps(f, updated=())
    @raising_for_user
    def both(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        pullback = _Pullback(f, args, kwargs, positions_of(argnums, len(args)), has_aux)
        _check_scalar(pullback.output)
        pullback.tracer.saver.forget()
        gradients = pullback.gradients(1.0, pullback.tracer.entries or [])
        value = (pullback.value, pullback.aux) if has_aux else pullback.value
        return value, gradients if isinstance(argnums, Sequence) else gradients[0]

    return derivative_of(both, "value_and_grad", f, argnums=argnums, has_aux=has_aux)


def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """Make a function that takes the arguments of `f`, and returns the gradient of its result by reverse mode.

    A gradient has the form of its argument, with None for whatever is not a float.

    Args:
        f: a function of floats, arrays and structures of them, which may launch kernels and use `ka.array`. It returns
            one real number.
        argnums: the position of the argument to differentiate. A tuple of positions gives a tuple of gradients.
        has_aux: whether `f` returns `(value, aux)`, where `aux` is not differentiated. The result is then `(gradient,
            aux)`.
    """
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return derivative_of(gradient, "grad", f, argnums=argnums, has_aux=has_aux)


def positions_of(argnums: int | Sequence[int], count: int) -> list[int]:
    given = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not all(-count <= n < count for n in given) or len({n % count for n in given}) < len(given):
        raise DifferentiationError(
            f"argnums={argnums} does not suit a call with {count} positional arguments. Name each of them at most once."
        )
    return [n % count for n in given]


def _check_scalar(output: Any) -> None:
    array = None if isinstance(output, Tracked) else as_array(output)
    dtype, shape = (
        (np.asarray(example(output)).dtype, ())
        if array is None and np.isscalar(example(output))
        else (getattr(array, "dtype", None), getattr(array, "shape", None))
    )
    if dtype is None or category(dtype) != "f" or shape != ():
        found = f"{dtype} of shape {shape}" if dtype else f"a {type(output).__name__}"
        raise DifferentiationError(
            f"a gradient needs a function that returns one real float or 0-d array, not {found}. Reduce the result "
            "with ka.array.sum, or use ad.vjp."
        )


@raising_for_user
def jvp(f: Callable[..., Any], args: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """Run `f` in forward mode, and return `(value, tangent)`: its result, and its derivative in one direction.

    Args:
        f: a function of floats, arrays and structures of them, which may launch kernels and use `ka.array`.
        args: a tuple of its arguments.
        tangents: the direction, as a tuple with the form of `args`.
    """
    if not isinstance(args, tuple | list) or not isinstance(tangents, tuple | list):
        raise DifferentiationError("the arguments and their tangents must be tuples, as in ad.jvp(f, (x,), (dx,)).")
    args, tracer = tuple(args), ForwardTracer()
    if len(args) != len(tangents):
        raise DifferentiationError("tangents must have the structure of the tuple of arguments that it goes with.")
    arguments = DifferentiatedArguments(tracer, args, range(len(args)))
    inputs = arguments.inputs
    seeds = [pair for n, each in enumerate(args) for pair in matching(each, tangents[n], f"tangents[{n}]")]
    for n, (name, tangent) in enumerate(seeds):
        leaf = inputs[n]
        if not varies(leaf):
            if name.count("[") == 1 and name.endswith("]") and tangent is not None and np.any(tangent):
                raise DifferentiationError(f"{name} goes with an argument that is not a float. Write 2.0 for 2.")
        elif isinstance(leaf, Array):
            assign_to(tracer.tangents.of(tracer.regions.add(leaf), leaf), _seed_array(name, leaf, tangent))
        else:
            inputs[n] = Float(tracer, leaf, _seed_number(name, tangent))
    output = arguments.call(f, args, {})
    check_outputs(output)

    def tangent_of(leaf: Any) -> Any:
        if tracer.owns(leaf):
            return _in_form_of(leaf, leaf.derivative)
        if not varies(leaf):
            return None
        if not isinstance(leaf, Array):
            return type(example(leaf))(0) if is_inexact(leaf) else np.zeros_like(leaf)[()]
        region = tracer.regions.find(leaf)
        return tracer.tangents.of(region, leaf) if region else leaf.backend.zeros(leaf.shape, leaf.dtype)

    return _untracked(tracer, output), trees.map_leaves(tangent_of, output)


@raising_for_user
def hvp(f: Callable[..., Any], args: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, ...]:
    """The Hessian of `f` times a vector, as one product for each argument, or None for one that has no floats.

    Args:
        f: a function of floats, arrays and structures of them, which may launch kernels and use `ka.array`. It returns
            one real number.
        args: a tuple of its arguments.
        tangents: the vector, as a tuple with the form of `args`.
    """
    if not isinstance(args, tuple | list):
        raise DifferentiationError("the arguments and their tangents must be tuples, as in ad.hvp(f, (x,), (v,)).")
    chosen = [n for n, argument in enumerate(args) if any(map(varies, leaves_of(argument)))] or [0]
    _, products = jvp(grad(f, chosen), args, tangents)
    found = {
        n: _refilled(args[n], list(map(_in_form_of, leaves_of(args[n]), leaves_of(product))))
        for n, product in zip(chosen, products)
    }
    return tuple(found.get(n) for n in range(len(args)))

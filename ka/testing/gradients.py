"""`check_gradients`: forward mode, reverse mode and finite differences must tell one story."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from ka import ad, trees
from ka import array as xp
from ka.ad.annotations import is_inexact, zeros_like_all
from ka.ad.rules.custom import MissingRuleError
from ka.ad.rules.layouts import as_operand, home_of
from ka.ad.tracing.argument_copies import array_or_none
from ka.dtypes import finfo
from ka.fields import has_floats, numeric_fields
from ka.introspection import signature
from ka.launch.dispatch import Kernel, parameters_of, resolve_call
from ka.launch.parameters import LAUNCH_OPTIONS
from ka.memory.arrays import Array, HostArray
from ka.memory.backends import backend
from ka.memory.interop.foreign import as_array
from ka.memory.structured import float_parts
from ka.memory.views import address_of, allocation_of, array_at

_ALL_ELEMENTS = 64  # an array up to this size has every element probed
_SAMPLED_ELEMENTS = 12


class _Leaf(NamedTuple):
    """A float, or a host copy of an array."""

    name: str
    value: Any

    @property
    def is_array(self) -> bool:
        return isinstance(self.value, np.ndarray)

    @property
    def varies(self) -> bool:
        return has_floats(np.asarray(self.value).dtype) and np.size(self.value) > 0


class _Difference(NamedTuple):
    slope: HostArray
    excess: HostArray  # of its distance from the derivative, over what rounding explains


class _Parts(list[Any]):
    """A float or an array for each leaf. Arrays of records, which launches take whole, are here as their fields."""

    def __init__(self, wholes: Iterable[Any]) -> None:
        self.wholes = list(wholes)
        super().__init__(part for whole in self.wholes for part in _fields(whole))

    def joined(self) -> Iterator[Any]:
        position = 0
        for whole in self.wholes:
            yield whole if _has_fields(whole) else self[position]
            position += len(_fields(whole))


class _LeafNumber(int):
    """Of a leaf, in whose place it stands."""


def check_gradients(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Compare forward mode, reverse mode and finite differences, for every float argument.

    Small arrays are probed element by element. Larger ones are probed at a sample of elements, and along one random
    direction. A failure is an `AssertionError` that names the argument and the element.

    Args:
        kernel: a kernel, or a plain function as `ad.grad` takes one. A mode for which a function has no rule is left
            out.
        *args: plain arguments, without annotations. They are left unchanged.
        **kwargs: a kernel's launch options and arguments by name. A function's keyword arguments are constants.
    """
    __tracebackhide__ = True
    if isinstance(kernel, MethodType) and isinstance(kernel.__func__, Kernel):
        args, kernel = (kernel.__self__, *args), kernel.__func__
    checker = (
        _KernelChecker(kernel, args, kwargs) if isinstance(kernel, Kernel) else _FunctionChecker(kernel, args, kwargs)
    )
    for number in checker.inputs():
        for label, direction in checker.directions(checker.leaves[number]):
            checker.check(number, label, direction)


class _Checker:
    """Leaves are inputs, outputs or both. Subclasses say how to compute with them."""

    mode = "forward"  # which is compared with finite differences

    def __init__(self, title: str, names: Sequence[Any], args: tuple[Any, ...], own: dict[str, Any]) -> None:
        self.arguments = args, own
        self.random = np.random.default_rng(0)
        prefixes = {f"[0][{n}]": str(name) for n, name in enumerate(names[: len(args)])}
        prefixes |= {f"[1][{name!r}]": name for name in own}
        found = [
            (next(name + path[len(prefix) :] for prefix, name in prefixes.items() if path.startswith(prefix)), leaf)
            for path, leaf in trees.named_leaves("", self.arguments)
            if _is_leaf(leaf)
        ]
        self.wholes = _copies([value for _, value in found])
        paths = [each for (name, _), whole in zip(found, self.wholes) for each in _names(name, whole)]
        self.leaves = list(map(_Leaf, paths, _Parts(self.wholes)))
        kinds = {np.asarray(leaf.value).dtype for leaf in self.leaves if leaf.varies}
        if not kinds:
            raise AssertionError(f"{title} has no float argument, so there is no gradient to check")
        self.epsilon = max(float(finfo(kind).eps) for kind in kinds)
        self.seeds = self.zeros()
        for leaf, seed in zip(self.leaves, self.seeds):
            if leaf.is_array and leaf.varies:
                seed[...] = self.noise(seed)
        self.gradients = self.reverse()

    def noise(self, like: HostArray) -> HostArray:
        """Of size about 1, and never near 0."""
        parts = self.random.uniform(0.5, 1.5, (2, *like.shape)) * self.random.choice([-1, 1], (2, *like.shape))
        return np.asarray(parts[0] + 1j * parts[1] if like.dtype.kind == "c" else parts[0], like.dtype)

    def values(self) -> _Parts:
        return _Parts(_copies(self.wholes))

    def zeros(self) -> _Parts:
        return _Parts(ad.make_zero(tuple(self.wholes)))

    def filled(self, leaves: Iterable[Any]) -> Any:
        remaining = iter(leaves)
        return trees.map_leaves(lambda leaf: next(remaining) if _is_leaf(leaf) else leaf, self.arguments)

    def evaluate(self, values: _Parts) -> None:
        """Update the outputs among them."""
        raise NotImplementedError

    def forward(self, tangents: _Parts) -> None:
        """Likewise."""
        raise NotImplementedError

    def reverse(self) -> list[Any] | None:
        """The gradient of each leaf for `seeds`, if there is a reverse mode."""
        raise NotImplementedError

    def inputs(self) -> list[int]:
        return [n for n, leaf in enumerate(self.leaves) if leaf.varies]

    def directions(self, leaf: _Leaf) -> Iterator[tuple[str, HostArray]]:
        value = np.asarray(leaf.value)
        chosen: Any = range(value.size)
        if value.size > _ALL_ELEMENTS:
            chosen = sorted({0, value.size - 1, *self.random.choice(value.size, _SAMPLED_ELEMENTS).tolist()})
        for flat in chosen:
            for unit in (1, 1j) if value.dtype.kind == "c" else (1,):
                direction = np.zeros(value.shape, value.dtype)
                direction.flat[flat] = unit
                yield _element(leaf.name, flat, value.shape) + ".imag" * (unit == 1j), direction
        if value.size > _ALL_ELEMENTS:
            yield f"{leaf.name} (in a random direction)", self.noise(value)

    def moved(self, leaves: _Parts, number: int, step: HostArray) -> _Parts:
        if self.leaves[number].is_array:
            leaves[number] += step
        else:
            leaves[number] = type(leaves[number])(leaves[number] + step)
        return leaves

    def outputs(self) -> list[int]:
        return [n for n, leaf in enumerate(self.leaves) if leaf.is_array and leaf.varies]

    def check(self, number: int, label: str, direction: HostArray) -> None:
        __tracebackhide__ = True
        tangents = self.moved(self.zeros(), number, direction)
        self.forward(tangents)
        self.compare_with_differences(number, label, direction, tangents)
        if self.gradients is None:
            return

        # <J v, w> = <v, J'w>. Seeds are cleared as they are used, so that overlapping arrays count once.
        seeds, terms = _Parts(_copies(self.seeds.wholes)), []
        for n in self.outputs():
            terms.append(np.ravel(tangents[n].astype(np.complex128) * seeds[n]).real)
            seeds[n][...] = 0
        forward = np.concatenate(terms) if terms else np.zeros(1)
        reverse = (np.asarray(self.gradients[number], np.complex128) * direction)[direction != 0].real
        scale = np.abs(forward).sum() + np.abs(reverse).sum()
        if not abs(forward.sum() - reverse.sum()) <= self.epsilon**0.6 * scale + self.epsilon**2:
            raise AssertionError(
                f"forward and reverse mode disagree on the derivative with respect to {label}: "
                f"{forward.sum()} and {reverse.sum()}, for one random seed"
            )

    def compare_with_differences(self, number: int, label: str, direction: HostArray, tangents: list[Any]) -> None:
        """An element passes if any step size confirms it, as no one step suits every kernel."""
        __tracebackhide__ = True
        sizes = np.abs(np.asarray(self.leaves[number].value))[direction != 0]
        typical = float(np.median(sizes[np.isfinite(sizes)])) if np.isfinite(sizes).any() else 0.0
        failing = {n: np.ones(tangents[n].shape, bool) for n in self.outputs()}
        steps = [2.0 ** round(np.log2(scale * self.epsilon ** (1 / 3))) for scale in _scales(typical or 1.0)]

        def differences(step: float) -> dict[int, _Difference]:
            above, below = (self.moved(self.values(), number, sign * step * direction) for sign in (1, -1))
            self.evaluate(above)
            self.evaluate(below)
            found = {}
            for n in failing:
                with np.errstate(all="ignore"):
                    high, low = above[n].astype(np.complex128), below[n].astype(np.complex128)
                    slope = (high - low) / (2 * step)
                    # A small step earns no more slack than the first, or it would excuse anything.
                    rounding = 2 * self.epsilon * (np.abs(high) + np.abs(low)) / max(step, steps[0])
                    excess = np.abs(slope - tangents[n]) - self.epsilon**0.4 * np.abs(slope) - rounding
                found[n] = _Difference(slope, np.where(np.isfinite(high) & np.isfinite(low), excess, 0))
            return found

        tried = {}
        for step in steps:
            tried[step] = differences(step)
            for n in failing:
                failing[n] &= ~(tried[step][n].excess <= 0)
            if not any(mask.any() for mask in failing.values()):
                return
        # Near a flat point, the difference's own error is all there is to see. Two steps estimate it, for the finest.
        # Noise could pass for that error, and so could a jump within the first step, but not both at once.
        first, finest, doubled = tried[steps[0]], tried[min(steps)], differences(2 * min(steps))
        for n in failing:
            with np.errstate(all="ignore"):
                near, far = (np.abs(other[n].slope - finest[n].slope) for other in (doubled, first))
                failing[n] &= ~(finest[n].excess <= np.minimum(3 * near, far / 16))
        if not any(mask.any() for mask in failing.values()):
            return
        n, flat = next((n, int(np.argmax(mask))) for n, mask in failing.items() if mask.any())
        slope = first[n].slope.flat[flat]
        raise AssertionError(
            f"the derivative of {_element(self.leaves[n].name, flat, tangents[n].shape)} with respect to {label} is "
            f"{tangents[n].flat[flat]} in {self.mode} mode, but "
            f"{slope if tangents[n].dtype.kind == 'c' else slope.real} by finite differences"
        )


class _KernelChecker(_Checker):
    def __init__(self, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = resolve_call(kernel, args, kwargs)
        self.kernel = kernel
        self.options = {name: kwargs.get(name) for name in LAUNCH_OPTIONS} | {"backend": call.launch.backend}
        own = {name: value for name, value in kwargs.items() if name not in LAUNCH_OPTIONS}
        names = [*parameters_of(kernel).positional, *[parameters_of(kernel).rest] * len(args)]
        super().__init__(f"kernel {kernel.__name__}", names, args, own)

    def evaluate(self, values: _Parts) -> None:
        self.launch(None, values)

    def forward(self, tangents: _Parts) -> None:
        self.launch(ad.forward, self.values(), tangents)

    def launch(self, how: Any, values: _Parts, shadows: _Parts | None = None) -> Any:
        def paired(value: Any, shadow: Any) -> Any:
            varies = any(_Leaf("", leaf).varies for leaf in trees.leaves(value) if _is_leaf(leaf))
            return ad.Duplicated(value, shadow) if varies else value

        args, own = self.filled(values.joined())
        if shadows is None:
            return self.kernel(*args, **own, **self.options)
        shadow_args, shadow_own = self.filled(shadows.joined())
        named = {name: paired(own[name], shadow_own[name]) for name in own}
        return how(self.kernel, *map(paired, args, shadow_args), **named, **self.options)

    def reverse(self) -> list[Any]:
        shadows = _Parts(_copies(self.seeds.wholes))
        entries = self.launch(ad.reverse, self.values(), shadows)
        args, own = self.arguments
        order = [name for name in parameters_of(self.kernel).names if name in own]
        order += [name for name in own if name not in order]
        by_name = dict(zip(order, entries[len(args) :]))
        named_args, named_own = self.filled(
            map(_LeafNumber, accumulate(map(len, map(_fields, self.wholes)), initial=0))
        )
        totals = [shadow if leaf.is_array else 0.0 for leaf, shadow in zip(self.leaves, shadows)]
        for numbers, entry in (*zip(named_args, entries), *[(named_own[name], by_name[name]) for name in own]):
            gradients = dict(trees.named_leaves("", entry))
            for path, number in trees.named_leaves("", numbers):
                if isinstance(number, _LeafNumber) and not self.leaves[number].is_array:
                    totals[number] += gradients.get(path) or 0.0
        return totals


class _FunctionChecker(_Checker):
    """The floats of the result are one more argument, which is the only output."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function = partial(function, **kwargs)
        self.homes = [home_of([leaf]) or backend() for leaf in trees.leaves(args) if _is_leaf(leaf)]
        self.weights: list[Array] | None = None
        self.random = np.random.default_rng(1)
        results = self.results(*self.on_devices(args))
        if not results:
            raise AssertionError("the function returns no floats, so there is no gradient to check")
        try:
            self.pushed(self.on_devices(args), self.on_devices(ad.make_zero(args)))
        except MissingRuleError:  # reverse mode can be compared with differences of one number
            self.weights = [
                y.backend.asarray(self.noise(y.numpy()) if y.size > 1 else np.ones_like(y)) for y in results
            ]
            results, self.mode = self.results(*self.on_devices(args)), "reverse"
        name, values = getattr(function, "__name__", "the function"), [np.array(y) for y in results]
        self.count = len(values)
        super().__init__(
            name, _parameter_names(function, len(args)), args, {"result": values[0] if len(values) == 1 else values}
        )
        if not self.inputs():
            raise AssertionError(f"{name} has no float argument, so there is no gradient to check")

    def on_devices(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Copies, as `ad.grad` gives."""
        homes = iter(self.homes)

        def placed(leaf: Any) -> Any:
            home = next(homes) if _is_leaf(leaf) else None
            return home.asarray(leaf, copy=True) if home and not is_inexact(leaf) else leaf

        return tuple(trees.map_leaves(placed, args))

    def results(self, *args: Any) -> list[Array]:
        found = [as_operand(leaf) for leaf in trees.leaves(self.function(*args)) if _is_leaf(leaf)]
        found = [part for each in found for part in float_parts(each) if has_floats(part.dtype)]
        if self.weights is None:
            return found
        first, *rest = [xp.sum((y * weight).real) for y, weight in zip(found, self.weights)]
        return [sum([first.backend.asarray(each) for each in rest], first)]

    def pushed(self, args: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
        return ad.jvp(lambda all_args: self.results(*all_args), (args,), (tangents,))[1]

    def given(self, parts: _Parts) -> tuple[Any, ...]:
        return self.on_devices(self.filled(parts.joined())[0])

    def inputs(self) -> list[int]:
        return [n for n in super().inputs() if n < len(self.leaves) - self.count]

    def outputs(self) -> list[int]:
        return list(range(len(self.leaves) - self.count, len(self.leaves)))

    def evaluate(self, values: _Parts) -> None:
        for n, result in zip(self.outputs(), self.results(*self.given(values))):
            values[n][...] = result.numpy()

    def forward(self, tangents: _Parts) -> None:
        if self.weights is None:
            found = [each.numpy() for each in self.pushed(self.given(self.values()), self.given(tangents))]
        else:
            assert self.gradients
            slope = sum(np.sum(self.gradients[n] * tangents[n]).real for n in self.inputs())
            found = [slope / self.seeds[-1]]
        for n, tangent in zip(self.outputs(), found):
            tangents[n][...] = tangent

    def reverse(self) -> list[Any] | None:
        if not self.inputs():
            return None
        args, seeds = self.given(self.values()), [self.seeds[n] for n in self.outputs()]
        try:
            (gradients,) = ad.vjp(lambda all_args: self.results(*all_args), args)[1](seeds)
        except MissingRuleError:
            if self.weights:
                raise
            return None
        by_path = dict(trees.named_leaves("", gradients))
        found = [(by_path.get(path), leaf) for path, leaf in trees.named_leaves("", args) if _is_leaf(leaf)]
        return _Parts([np.array(leaf if gradient is None else gradient) for gradient, leaf in found])


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    names: list[str] = []
    with suppress(TypeError, ValueError):
        names = [name for name, each in signature(function).parameters.items() if each.kind < each.VAR_POSITIONAL]
    return [*names, *[f"args[{n}]" for n in range(len(names), count)]]


def _scales(typical: float) -> tuple[float, ...]:
    return typical, 1.0, typical / 30, typical * 30, typical / 1000


def _is_leaf(value: Any) -> bool:
    return is_inexact(value) or array_or_none(value) is not None


def _has_fields(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.names is not None


def _fields(value: Any) -> list[Any]:
    return [f.part_of(value) for f in numeric_fields(value.dtype)] if _has_fields(value) else [value]


def _names(name: str, value: Any) -> list[str]:
    return [field.name_in(name) for field in numeric_fields(value.dtype)] if _has_fields(value) else [name]


def _copies(values: list[Any]) -> list[Any]:
    """Host copies of the arrays, overlapping as they do."""
    arrays = {n: array for n, value in enumerate(values) if (array := as_array(value)) is not None}
    cpu, copies = backend("cpu"), list(values)
    for device in {array.backend for array in arrays.values()}:
        here = {n: array for n, array in arrays.items() if array.backend is device}
        as_if_host = [
            array_at(cpu, allocation_of(a), address_of(a), a.shape, a.strides, a.dtype) for a in here.values()
        ]
        for (n, array), copy in zip(here.items(), zeros_like_all(as_if_host)):
            copies[n] = copy.numpy()
            copies[n][...] = array.numpy()
    return copies


def _element(name: str, flat: int, shape: tuple[int, ...]) -> str:
    return f"{name}[{', '.join(map(str, np.unravel_index(flat, shape)))}]" if shape else name

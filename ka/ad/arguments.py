"""Matches annotated arguments with a launch's flat arrays and scalars, and checks every shadow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from ka import reads, references, trees
from ka.ad.annotations import Active, Annotation, BatchDuplicated, Const, Duplicated, is_inexact
from ka.ad.members import Members, mismatch
from ka.dtypes import category
from ka.errors import DifferentiationError, LaunchError
from ka.fields import has_floats
from ka.launch.arguments import leaf_names
from ka.launch.dispatch import Kernel, bind_arguments, resolve_call
from ka.launch.parameters import LAUNCH_OPTIONS
from ka.memory import overlap
from ka.memory.arrays import Array
from ka.memory.interop.foreign import as_argument
from ka.memory.interop.tensors import is_tensor
from ka.memory.structured import numeric_parts
from ka.memory.views import address_of, is_writable, reaches
from ka.signature import ArraySpec, ObjectSpec, RecordSpec, ScalarSpec, Spec, StructuredSpec
from ka.tracked import at_run_time, example, primal
from ka.wrappers import Offset, without_origin

_MAX_COMPARED = 1 << 22  # elements whose addresses are compared one by one


class _Given(NamedTuple):
    """Stands for an argument while parameters are bound, as `*args` and defaults would hide which were given."""

    argument: Any


class _ValueSource(NamedTuple):
    """Where a value comes from."""

    argument: Any  # with its annotation
    members: Members | None  # if that is differentiated
    again: Callable[[], Any]  # finds the same value in `members.probe`
    is_shared: bool = False  # it may belong to a class, and so be a constant


class Annotated:
    """A differentiated launch that has passed every check."""

    def __init__(self, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any], mode: str) -> None:
        if isinstance(getattr(kernel, "__func__", None), Kernel):
            raise DifferentiationError(
                f"ad.{mode} needs the object of a method as an argument. Take the kernel from the class, as in "
                f"ad.{mode}({kernel.__wrapped__.__qualname__}, ad.Duplicated(model, shadow), ...)."
            )
        if not isinstance(kernel, Kernel):
            raise DifferentiationError(
                f"ad.{mode} differentiates a kernel, not {kernel!r}. Decorate the function with @ka.kernel, or use "
                "ad.grad or ad.jvp for a function that launches kernels."
            )
        values = [given.value for given in (*args, *kwargs.values()) if isinstance(given, Annotation)]
        leaves_before = [leaf for value in values for leaf in _leaves_of(value)]  # kept, so that no id is used again
        stored = set(map(id, leaves_before))
        self.call = resolve_call(
            kernel, tuple(map(_bare, args)), {name: _bare(value) for name, value in kwargs.items()}
        )
        self.array_names = leaf_names(self.call.trace.all_specs)[0]
        self.shadows: dict[int, list[Array]] = {}
        self.shadow_tensors: dict[tuple[int, int], Any] = {}  # those of torch, by position and direction
        self.tangents: dict[int, list[Any]] = {}  # by scalar position; empty for an `Active`
        self.constant: set[int] = set()
        self._objects: dict[int, _ValueSource] = {}
        self._arrays = self._scalars = 0

        marked = {name: value if name in LAUNCH_OPTIONS else _Given(value) for name, value in kwargs.items()}
        bound, _ = bind_arguments(kernel, tuple(map(_Given, args)), marked)
        given = [entry for name, spec in self.call.trace.specs.items() for entry in _entries(name, spec, bound[name])]
        self.width, batched = _width([(name, argument) for name, _, argument, _ in given], mode)
        self.gradients = Gradients(self.width, batched, [], [])
        for name, spec, argument, explicit in given:
            members = _members_of(name, spec, argument, stored)
            if members and members.referred_to:
                self._check_captures(name, members)
            self._visit(
                name, spec, _bare(argument), _ValueSource(argument, members, partial(getattr, members, "probe"))
            )
            if explicit:
                self.gradients.returned.append(members if members and members.has_floats() else None)
        leaves, specs = self.call.leaves, self.call.trace.all_specs[len(bound) :]
        for read, answer, (name, spec) in zip(leaves.reads, leaves.answers, specs):
            holder = self._objects[read.holder]
            if read.function is reads.itself and holder.members and any(map(_varies, trees.leaves(answer))):
                raise DifferentiationError(
                    f"kernel {kernel.__name__} compiles only as {name}, whose members are constants without "
                    "derivatives. Wrap just those that it needs at compile time in ka.Static."
                )
            is_shared = holder.is_shared or (
                read.function is getattr and reads.in_class(read.cls, read.args[0]) is answer
            )
            again = partial(_read_again, read, holder.again)
            self._visit(name, spec, answer, holder._replace(again=again, is_shared=is_shared))
        self._check_overlaps()

    def _check_captures(self, name: str, members: Members) -> None:
        for holder, key, value, _ in self.call.trace.guards.watched:
            if id(references.referent(holder)) in members.referred_to and any(map(_varies, trees.loose_leaves(value))):
                raise DifferentiationError(
                    f"the kernel reaches {repr(key) if key else 'a float'} in {name} through a closure, a partial "
                    "function or a weak reference, as a constant, which would lose its derivative. Use a method or a "
                    "plain reference."
                )

    def _visit(self, name: str, spec: Spec, value: Any, source: _ValueSource) -> None:
        if isinstance(spec, RecordSpec):
            for n, (member, inner) in enumerate(zip(spec.members, (trees.members(value) or ((), ()))[1])):
                again = partial(_member_again, n, source.again)
                self._visit(trees.path(name, spec.cls, spec.names, n), member, inner, source._replace(again=again))
        elif isinstance(spec, ObjectSpec):
            self._objects[spec.position] = source
            if spec.number:
                self._visit(name, spec.number, value, source)
        elif isinstance(spec, ArraySpec | StructuredSpec):
            self._visit_array(name, spec, value, source)
            self._arrays += len(spec.members) if isinstance(spec, StructuredSpec) else 1
            self._scalars += spec.ndim * spec.has_origin
        elif isinstance(spec, ScalarSpec):
            parts = ("real", "imag") if spec.dtype.kind == "c" else ("real",)
            if source.members and _differentiable(spec) and (leaf := _leaf(name, value, source)) is not None:
                shadows = source.members.shadows_at(leaf)
                for shadow in shadows:
                    _check_tangent(name, spec, shadow)
                for n, part in enumerate(parts):
                    self.tangents[self._scalars + n] = [_part(shadow, part) for shadow in shadows]
                self.gradients.numbers.append((source.members, leaf, len(parts) == 2))
            self._scalars += len(parts)
        elif source.members and any(map(_varies, references.referents(value))) and source.again() is not value:
            _leaf(name, value, source)  # Python may have made this function around the floats

    def _visit_array(self, name: str, spec: ArraySpec | StructuredSpec, value: Any, source: _ValueSource) -> None:
        positions = range(self._arrays, self._arrays + (len(spec.members) if isinstance(spec, StructuredSpec) else 1))
        if isinstance(source.argument, Const):
            self.constant.update(positions)
        if isinstance(source.argument, Active) and source.members and _differentiable(spec):
            _leaf(name, value, source)  # Python may have computed it from the floats
        if not isinstance(source.argument, Duplicated | BatchDuplicated) or not _differentiable(spec):
            return
        if value is source.argument.value:
            shadows = _shadows_of(source.argument)
        elif source.members and (leaf := _leaf(name, value, source)) is not None:
            shadows = source.members.shadows_at(leaf)
        else:
            return
        arrays, bare = self.call.launch.arrays, without_origin(value)
        whole = arrays[self._arrays] if isinstance(spec, ArraySpec) else as_argument(bare)
        assert whole is not None
        parts = zip(*[numeric_parts(_checked_shadow(name, value, whole, shadow)) for shadow in shadows])
        self.shadows.update({n: list(part) for n, part in zip(positions, parts) if category(arrays[n].dtype) in "fc"})
        for direction, shadow in enumerate(map(without_origin, shadows)):
            if is_tensor(shadow):
                self.shadow_tensors[self._arrays, direction] = shadow

    def check_writable(self, position: int, direction: int, may_fold: bool) -> None:
        shadow = self.shadows[position][direction]
        if not is_writable(shadow) or (not may_fold and overlap.overlaps_itself(shadow)):
            raise DifferentiationError(
                f"the shadow of {self.array_names[position]} is written, but it is read-only or broadcast. "
                "Pass a copy of it, or make one with ad.make_zero."
            )

    def _check_overlaps(self) -> None:
        arrays, names = self.call.launch.arrays, self.array_names
        owners = [(n, direction) for n, shadows in self.shadows.items() for direction in range(len(shadows))]
        everything = [*arrays, *(self.shadows[n][direction] for n, direction in owners)]
        written = self.call.launch.overload.writes
        for members in overlap.find(everything, range(len(everything))):
            for a, b in combinations(members, 2):
                if not overlap.shares(everything[a], everything[b]):
                    continue
                if b < len(arrays):
                    self._check_pair(a, b, a in written or b in written)
                    continue
                owner, direction = owners[b - len(arrays)]
                if a < len(arrays):
                    raise DifferentiationError(
                        f"the shadow of {names[owner]} overlaps the argument {names[a]}. Give it memory of its own, "
                        "as ad.make_zero does."
                    )
                other, other_direction = owners[a - len(arrays)]
                if direction != other_direction or not overlap.shares(arrays[owner], arrays[other]):
                    raise DifferentiationError(
                        f"a shadow of {names[other]} overlaps a shadow of {names[owner]}, but they hold different "
                        "derivatives. Give each memory of its own, as ad.make_zero does."
                    )

    def _check_pair(self, a: int, b: int, written: bool) -> None:
        """Two arguments overlap."""
        first, second = self.call.launch.arrays[a], self.call.launch.arrays[b]
        shadowed = (a in self.shadows) + (b in self.shadows)
        if shadowed == 0 or (shadowed == 1 and not written):
            return
        pair = f"{self.array_names[a]} and {self.array_names[b]}"
        if first.dtype != second.dtype:
            raise DifferentiationError(
                f"{pair} overlap but differ in dtype, which derivatives cannot follow. Copy one."
            )
        if shadowed == 1 or not all(_overlap_alike(first, second, *s) for s in zip(self.shadows[a], self.shadows[b])):
            raise DifferentiationError(
                f"{pair} overlap, so both need shadows that overlap in just the same way. Take the same views of one "
                "shadow, or call ad.make_zero on both together."
            )


class Gradients(NamedTuple):
    """How a reverse pass's results are given back. It keeps only the arguments that have floats."""

    width: int
    batched: bool
    returned: list[Members | None]  # for each argument
    numbers: list[tuple[Members, int, bool]]  # each one's argument, leaf, and whether it is complex

    def of(self, totals: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
        """One entry an argument, from the gradient of each differentiated scalar in each direction."""
        by_direction = []
        for direction in range(self.width):
            numbers = iter([row[direction] for row in totals])
            found: defaultdict[Members, dict[int, Any]] = defaultdict(dict)
            for members, leaf, is_complex in self.numbers:
                share = complex(next(numbers), -next(numbers)) if is_complex else next(numbers)  # JAX's convention
                found[members][leaf] = found[members][leaf] + share if leaf in found[members] else share
            by_direction.append([entry and entry.gradient(found[entry]) for entry in self.returned])
        if not self.batched:
            return tuple(by_direction[0])
        return tuple(column if entry else None for entry, column in zip(self.returned, zip(*by_direction)))


def _bare(argument: Any) -> Any:
    return argument.value if isinstance(argument, Annotation) else argument


def _leaves_of(value: Any) -> Sequence[Any]:
    return (value,) if type(value) in (Array, np.ndarray, float) else trees.leaves(value)


def _entries(name: str, spec: Spec, bound: Any) -> Iterator[tuple[str, Spec, Any, bool]]:
    """The name, spec and argument of what one parameter took, and whether the user gave it."""
    if isinstance(bound, _Given):
        yield name, spec, bound.argument, True
        return
    members = (trees.members(bound) or ((), ()))[1]
    if isinstance(spec, RecordSpec) and any(isinstance(member, _Given) for member in members):
        for n, member in enumerate(members):
            yield trees.path(name, spec.cls, spec.names, n), spec.members[n], member.argument, True
    else:
        yield name, spec, bound, False


def _width(arguments: Sequence[tuple[str, Any]], mode: str) -> tuple[int, bool]:
    widths = {name: len(value.shadows) for name, value in arguments if isinstance(value, BatchDuplicated)}
    for name, value in arguments:
        if isinstance(value, Active) and mode == "forward":
            raise DifferentiationError(
                f"argument {name} is ad.Active, which is for reverse mode. Give a tangent: ad.Duplicated({name}, 1.0)."
            )
        if isinstance(value, Duplicated) and widths:
            raise DifferentiationError(
                f"argument {name} is ad.Duplicated, but {next(iter(widths))} is ad.BatchDuplicated. Make both batches."
            )
    if len(set(widths.values())) > 1:
        listed = ", ".join(f"{name} has {width}" for name, width in widths.items())
        raise DifferentiationError(f"the batches differ in width: {listed}. Give each the same number of shadows.")
    return next(iter(widths.values()), 1), bool(widths)


def _differentiable(spec: Spec) -> bool:
    return isinstance(spec, ArraySpec | StructuredSpec | ScalarSpec) and has_floats(spec.dtype)


def _varies(leaf: Any) -> bool:
    return is_inexact(leaf) or (isinstance(dtype := getattr(leaf, "dtype", None), np.dtype) and has_floats(dtype))


def _shadows_of(argument: Annotation) -> Sequence[Any]:
    if isinstance(argument, BatchDuplicated):
        return argument.shadows
    return [argument.shadow] if isinstance(argument, Duplicated) else []


def _members_of(name: str, spec: Spec, argument: Any, stored: Container[int]) -> Members | None:
    if not isinstance(argument, Active | Duplicated | BatchDuplicated):
        return None
    spec = spec.number or spec if isinstance(spec, ObjectSpec) else spec
    if not isinstance(spec, RecordSpec | ObjectSpec) and not _differentiable(spec):
        raise DifferentiationError(
            f"argument {name} is not a float or an array of floats, so it has no derivative. Pass it bare, "
            "or convert it to floats."
        )
    return (
        None
        if isinstance(spec, ArraySpec | StructuredSpec)
        else Members(name, argument.value, _shadows_of(argument), stored)
    )


def _read_again(read: reads.Read, holder: Callable[[], Any]) -> Any:
    return read.function(holder(), *read.args)


def _member_again(position: int, holder: Callable[[], Any]) -> Any:
    return (trees.members(holder()) or ((), ()))[1][position]


def _leaf(name: str, value: Any, source: _ValueSource) -> int | None:
    """Which of its argument's leaves a value is, or None for a constant of a class."""
    assert source.members
    position = source.members.find(name, value, source.again)
    if position is None and not source.is_shared:
        raise DifferentiationError(
            f"{name} is computed by Python code that cannot be compiled, so its derivative would be lost. Store it in "
            "the object, pass it as an argument of its own, or write that code as a kernel would."
        )
    return position


def _checked_shadow(name: str, value: Any, array: Array, given: Any) -> Array:
    origin, shadow_origin = (tree.origin if isinstance(tree, Offset) else None for tree in (value, given))
    if origin != shadow_origin:
        raise DifferentiationError(
            f"the shadow of {name} has the origin {shadow_origin}, but {name} has {origin}. Give both one ka.offset."
        )
    try:
        shadow = as_argument(without_origin(given))
    except LaunchError as error:
        raise DifferentiationError(f"the shadow of {name} cannot be used: {error.message}") from None
    if shadow is None:
        raise mismatch(name, f"is a {type(given).__name__}", "is an array")
    if shadow.shape != array.shape:
        raise mismatch(name, f"has the shape {shadow.shape}", f"has {array.shape}")
    if shadow.dtype != array.dtype and shadow.dtype.newbyteorder("=") != array.dtype.newbyteorder("="):
        raise mismatch(name, f"has the dtype {shadow.dtype}", f"has {array.dtype}")
    if not reaches(array.backend, shadow):
        raise mismatch(name, f"is on {shadow.backend.name}", f"is on {array.backend.name}")
    return shadow


def _check_tangent(name: str, spec: ScalarSpec, shadow: Any) -> None:
    number = example(shadow)
    is_complex = isinstance(number, complex | np.complexfloating)
    if not (is_inexact(number) or isinstance(number, int | np.integer)) or (is_complex and spec.dtype.kind != "c"):
        raise mismatch(name, f"is a {type(shadow).__name__}", f"is a {spec.dtype} number")


def _part(number: Any, part: str) -> Any:
    if number is not primal(number):
        return number if part == "real" else 0.0
    return at_run_time(float, getattr(number, part))


def _overlap_alike(a: Array, b: Array, shadow_a: Array, shadow_b: Array) -> bool:
    def view(array: Array) -> tuple[Any, ...]:
        return address_of(array), array.shape, array.strides

    if view(a) == view(b):
        return view(shadow_a) == view(shadow_b)
    if (a.strides, b.strides) == (shadow_a.strides, shadow_b.strides):
        return address_of(a) - address_of(b) == address_of(shadow_a) - address_of(shadow_b)
    if a.size + b.size > _MAX_COMPARED:
        return False

    def addresses(*arrays: Array) -> Any:
        offsets = [sum(np.ix_(*[np.arange(n) * s for n, s in zip(x.shape, x.strides)]), np.int64(0)) for x in arrays]
        return np.concatenate([np.ravel(address_of(x) + offset) for x, offset in zip(arrays, offsets)])

    own, shadowed = addresses(a, b), addresses(shadow_a, shadow_b)
    return len(np.unique(own)) == len(np.unique(shadowed)) == len(np.unique(np.stack([own, shadowed], 1), axis=0))

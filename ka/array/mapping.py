"""Applies a function of numbers to broadcast operands, in one launch."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from ka.array import operands as given
from ka.array.operands import DType, planned
from ka.device.recording import is_differentiating
from ka.dtypes import NumPyFloat, result_type, scalar_maker
from ka.language import global_id, group_id, group_size, local_id
from ka.launch.dispatch import Kernel, kernel
from ka.memory import geometry, overlap
from ka.memory.arrays import Array, as_dtype, blank
from ka.memory.backends import Backend
from ka.memory.geometry import Ints
from ka.memory.transfers import check_writable
from ka.memory.views import address_of, allocation_of, is_contiguous, layout_of, view_of
from ka.tracked import RuntimeNumber, Tracked, at_run_time, example
from ndrange import MAX_RANK

_PYTHON_NUMBERS = frozenset({bool, int, float, complex})
_CROSSING_TILE = {True: (16, 16), False: (256, 8)}  # by whether the device is a GPU


class TypedLoop(NamedTuple):
    """How one combination of types is computed."""

    function: Any  # None if each call brings its own
    types: tuple[Any, ...]  # what each operand is converted to; None leaves it as it is
    result: DType


class Rule(Hashable, Protocol):
    """It is given a dtype for each operand, or Python's type for a weak number."""

    def __call__(self, types: tuple[Any, ...], /) -> TypedLoop: ...


class _Described(NamedTuple):
    shape: Ints
    strides: Ints
    dtype: DType
    backend: Backend


def _convert(to: Any, operand: Any, ids: Any, axes: Any) -> Any:
    value = operand if axes is None else operand[tuple([ids[axis] for axis in axes])]
    return value if to is None else to(value)


@cache
def _kernel(types: tuple[Any, ...], axes: tuple[Ints | None, ...], result: DType, checked: bool, tiled: bool) -> Kernel:
    """An operand has only the `axes` along which it varies, so the compiler knows what is broadcast."""

    to_result = result.type

    def elementwise(function: Any, out: Any, *operands: Any) -> None:
        if tiled:  # a CPU keeps to workgroups only in a kernel that can tell
            ids = [group_id(axis) * group_size(axis) + local_id(axis) for axis in range(out.ndim)]
        else:
            ids = [global_id(axis) for axis in range(out.ndim)]
        values = [_convert(to, operand, ids, own) for to, operand, own in zip(types, operands, axes)]
        out[tuple(ids)] = to_result(function(*values))

    return kernel(elementwise, boundscheck=checked)


class _MapPlan(NamedTuple):
    allocate: Callable[[], Array]
    launch: Callable[..., None]
    function: Any
    converters: tuple[tuple[int, Callable[[Any], Any]], ...]  # the position and conversion of each argument with one

    def run(self, function: Any, args: list[Any]) -> None:
        """`args` are the output and the operands."""
        for position, convert in self.converters:
            args[position] = convert(args[position])
        self.launch(function or self.function, *args)


def _as_type(described: Any) -> Any:
    if type(described) is tuple:
        return described[2] if len(described) == 4 else _as_type(described[0])
    return described if described in (int, float, complex) else np.dtype(described)


@planned
def _plan(rule: Rule, out: Any, *described: Any) -> _MapPlan:
    """An array is described as by `_Described`, and a number by its class.

    A tracked number is described by its class and whether the host may convert it, which would lose a derivative.
    """
    arrays = {n: _Described(*each) for n, each in enumerate(described) if type(each) is tuple and len(each) == 4}
    target = out and _Described(*out)
    everything = [*arrays.values(), *[target] * bool(target)]
    backend = everything[0].backend
    if any(each.backend is not backend for each in everything):
        given.home([each.backend.empty(0) for each in everything])
    loop = rule(tuple(map(_as_type, described)))
    result = as_dtype(loop.result)
    shape = np.broadcast_shapes(*[each.shape for each in everything])
    if target:
        given.check_cast(result, target.dtype)
        if shape != target.shape:
            raise ValueError(f"out has the shape {target.shape}, but the operands broadcast to {shape}.")
    strides = target.strides if target else geometry.c_strides(shape, result.itemsize)
    layouts = [strides, *[geometry.broadcast_strides(each.shape, each.strides, shape) for each in arrays.values()]]
    sizes = [(target.dtype if target else result).itemsize, *[each.dtype.itemsize for each in arrays.values()]]
    extents, (out_steps, *steps), is_crossed = _arranged(shape, layouts, sizes)

    axes: list[Ints | None] = [None] * len(described)
    converters: dict[int, Callable[[Any], Any]] = {}
    for n, (each, to) in enumerate(zip(described, loop.types)):
        if to is not None and type(each) is not tuple:
            converters[n + 1] = scalar_maker(to)
        elif to is not None and n not in arrays and each[1]:
            converters[n + 1] = partial(at_run_time, scalar_maker(to))
    views = {0: ((shape, strides), (extents, out_steps))}  # the layout of each array, and the one that the kernel takes
    outer = max(len(extents) - MAX_RANK, 0)
    for n, own in zip(arrays, steps):
        varying = [axis for axis, step in enumerate(own) if step or axis < outer]
        axes[n] = tuple([axis - outer for axis in varying[outer:]])
        views[n + 1] = arrays[n][:2], (geometry.picked(extents, varying), geometry.picked(own, varying))
    converters |= {n: _viewer(*taken) for n, (own_layout, taken) in views.items() if taken != own_layout}
    types = tuple([None if to is None else to.type for to in loop.types])
    tile = _CROSSING_TILE[backend.device.is_gpu]
    is_crossed = is_crossed and math.prod(tile) <= backend.limits.workgroup_items
    made = _kernel(types, tuple(axes), result, loop.function is None, is_crossed and backend.device.is_host)
    bound = made.bind(None, tile if is_crossed else None, extents[outer:])
    launch = _nothing if 0 in shape else _repeated(bound, extents[:outer]) if outer else bound
    return _MapPlan(blank(backend, shape, result), launch, loop.function, tuple(converters.items()))


def _viewer(shape: Ints, strides: Ints) -> Callable[[Array], Array]:
    return lambda array: view_of(array, 0, shape, strides)


def _arranged(shape: Ints, layouts: list[Ints], sizes: list[int]) -> tuple[Ints, list[Ints], bool]:
    """The fewest axes, with the output's finest last. An operand that runs across it gets the last but one."""
    extents, steps = geometry.fewest_axes(shape, layouts)
    if not extents:
        return (1,), [(size,) for size in sizes], False
    last = len(extents) - 1
    for own in steps[1:]:
        finest = min(range(last + 1), key=lambda axis: abs(own[axis]) or math.inf)
        if abs(own[last]) > max(abs(own[finest]), 32):
            order = [*range(finest), *range(finest + 1, last), finest, last]
            is_tiled = min(extents[finest], extents[last]) >= 16
            return geometry.picked(extents, order), [geometry.picked(each, order) for each in steps], is_tiled
    return extents, steps, False


def _nothing(*args: Any) -> None:
    pass


def _repeated(launch: Kernel, outer: Ints) -> Callable[..., None]:
    """For more axes than a range can have."""

    def launch_all(*args: Any) -> None:
        for index in np.ndindex(outer):
            launch(*[arg[(*index, ...)] if isinstance(arg, Array) else arg for arg in args])

    return launch_all


def normalized(operands: Sequence[Any], out: Any = None) -> list[Any]:
    """Each operand as a number or as a ka.Array of the common backend. At least one is an array."""
    backend = given.home(operands if any(type(each) is Array for each in operands) else (*operands, out))
    found = [_plain(each) if given.is_scalar(each) else given.placed(each, backend) for each in operands]
    if not any(type(each) is Array for each in found):
        found[0] = backend.full((), found[0], result_type(*map(given.promotable, found)))
    return found


def _plain(number: Any) -> Any:
    if isinstance(number, np.generic | Tracked) or type(number) in _PYTHON_NUMBERS:
        return number
    return int(number) if isinstance(number, int) else number + 0  # of a subclass, such as an IntEnum


def type_of(operand: Any) -> Any:
    """As a rule is given it."""
    return operand.dtype if type(operand) is Array else _as_type(type(given.promotable(operand)))


def apply(rule: Rule, operands: Sequence[Any], out: Any = None, function: Any = None) -> Any:
    """The rule's function, or else `function`, of each element."""
    described: list[Any] = []
    first = None
    for operand in operands:
        cls = type(operand)
        if cls is Array:
            first = operand
            described.append(layout_of(operand))
        elif cls in _PYTHON_NUMBERS or issubclass(cls, np.generic):
            described.append(cls)
        elif isinstance(operand, Tracked):
            may_gain = isinstance(operand, float | NumPyFloat) and is_differentiating()  # a derivative, in a replay
            described.append((type(operand.example), isinstance(operand, RuntimeNumber) and not may_gain))
        else:
            first = None
            break
    if type(out) is tuple and len(out) == 1:  # as a ufunc takes it
        (out,) = out
    if first is None:
        return apply(rule, normalized(operands, out), out, function)
    if out is None:
        plan = _plan(rule, None, *described)
        out = target = plan.allocate()
    elif given.is_direct(out, first.backend):
        target = out if type(out) is Array else first.backend.asarray(out)
        plan = _plan(rule, layout_of(target), *described)
        check_writable(target)
        if any(type(operand) is Array and _is_in_the_way(operand, target) for operand in operands):
            copies = [
                each.copy() if type(each) is Array and _is_in_the_way(each, target) else each for each in operands
            ]
            return apply(rule, copies, out, function)
    else:
        result = apply(rule, operands, None, function)
        return given.deliver(given.stretched(result, given.output(out).shape), out)
    plan.run(function, [target, *operands])
    return out


def binary(rule: Rule) -> Callable[..., Any]:
    """`apply` for two operands, with a short way for the commonest call: two arrays and a new result."""

    def function(x1: Any, x2: Any, /, *, out: Any = None) -> Any:
        if out is not None or type(x1) is not Array or type(x2) is not Array:
            return apply(rule, (x1, x2), out)
        plan = _plan(rule, None, layout_of(x1), layout_of(x2))
        plan.run(None, [out := plan.allocate(), x1, x2])
        return out

    return function


def store(target: Array, source: Any) -> None:
    """`target[...] = source` with no checks. The source is a NumPy scalar, or an array that is not in the way."""
    described: Any = layout_of(source) if isinstance(source, Array) else type(example(source))
    _plan(_casting(target.dtype), layout_of(target), described).run(None, [target, source])


def _is_in_the_way(operand: Array, out: Array) -> bool:
    """Whether one item might write what another reads."""
    if operand is out:
        return False
    a, b = allocation_of(operand), allocation_of(out)
    if a.address >= b.address + b.nbytes or b.address >= a.address + a.nbytes:
        return False
    same = address_of(operand) == address_of(out) and operand.strides == out.strides and operand.shape == out.shape
    return not (same and operand.dtype == out.dtype) and overlap.shares(operand, out)


class Formula:
    """The rule of a function whose operands keep their types, and whose result has `result`, or the first one's."""

    def __init__(self, function: Callable[..., Any], result: Any = None) -> None:
        self._function, self._result = function, result

    def __call__(self, types: tuple[Any, ...]) -> TypedLoop:
        return TypedLoop(self._function, (None,) * len(types), np.dtype(self._result or types[0]))


def same(x: Any) -> Any:
    return x


@cache
def _casting(dtype: DType | None) -> Rule:
    return Formula(same, dtype)


def copy(x: Array, out: Any = None) -> Any:
    """As `x.copy()` or an assignment, but planned, and on all threads of a CPU."""
    if x.dtype.names:
        out = x.backend.empty(x.shape, x.dtype) if out is None else out
        out[...] = x
        return out
    return apply(_casting(None), (x,), out)


def contiguous(x: Array) -> Array:
    return x if is_contiguous(x) else copy(x)

"""What a recompiled function calls in place of Python's own operators, calls and attribute reads."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, GeneratorType, MethodType
from typing import TYPE_CHECKING, Any

import numpy as np

from ka.abi.reports import index_error
from ka.bases import KernelBase
from ka.compiler.frontend import source
from ka.compiler.frontend.definitions import nested_codes
from ka.compiler.frontend.library import numba_calls
from ka.dtypes import is_bfloat16
from ka.errors import KernelAssertionError, KernelIndexError, KernelZeroDivisionError
from ka_debug import arithmetic, library, linalg, rewrite, small_arrays
from ka_debug.arithmetic import OPERATORS, Fault, is_number
from ka_debug.structured import MAKERS, CheckedRecords, making_records, of_numpy
from ka_debug.updates import SUMS, Forwarder, UpdateTarget, Write
from ka_debug.views import CheckedArray, NegativeLiteral, WatchedMemory, contents, number

if TYPE_CHECKING:
    from ka_debug.python_launch import PythonLaunch

_BFLOAT16_METHODS = ("sum", "prod", "mean", "var", "std", "trace", "clip", "argsort")  # see `with_bfloat16`


class _Indexed:
    """A tuple, a list or an object of the user's, about to be subscripted."""

    def __init__(self, hooks: Hooks, holder: Any, name: str) -> None:
        self._hooks, self._holder, self._name = hooks, holder, name

    def __getitem__(self, index: Any) -> Any:
        try:
            return self._hooks.callee(self._holder.__getitem__)(_plain(index))
        except IndexError:
            if not isinstance(self._holder, tuple | list) or not arithmetic.is_whole(index):
                raise
        launch = self._hooks.launch
        raise index_error(self._name, [int(index)], [len(self._holder)], (), launch.item.where, launch.here())

    def __setitem__(self, index: Any, value: Any) -> None:
        self._hooks.callee(self._holder.__setitem__)(_plain(index), value)


def _plain(index: Any) -> Any:
    return (
        tuple(map(_plain, index)) if type(index) is tuple else int(index) if type(index) is NegativeLiteral else index
    )


class Hooks:
    def __init__(self, launch: PythonLaunch) -> None:
        self.launch = launch
        self.forwarder: Forwarder | None = None  # while an object's own subscript runs for `+=` or `-=`
        self.lines: dict[int, list[str]] = {}  # by the id of each recompiled code object
        self._codes: dict[int, tuple[CodeType, CodeType]] = {}  # by the id of the original, which is kept alive
        self._library = library.replacements(self) | linalg.replacements(self)

    def release(self) -> None:
        """Recompiled code holds this object, and the collector does not see cycles through code."""
        del self.launch, self._codes, self._library

    # Calls and attributes

    def callee(self, function: Any) -> Any:
        """What to call in place of `function`."""
        kind = type(function)
        if kind is FunctionType and source.is_single_dispatch(function):
            return functools.partial(self._dispatched, function)
        if kind is FunctionType and (meaning := function.__dict__.get("_ka_for_numbers")):  # one of ka.array's
            return self.callee(meaning)
        if kind is FunctionType:
            return self._library.get(function) or self._recompiled(function)
        if kind is MethodType:
            return MethodType(self.callee(function.__func__), function.__self__)
        if kind is functools.partial:
            return functools.partial(self.callee(function.func), *function.args, **function.keywords)
        if isinstance(function, type):
            return self._library.get(function) or self._constructor(function)
        if kind is np.ufunc:
            return library.of_ufunc(function)
        if type(owner := getattr(function, "__self__", None)) is np.ufunc and function.__name__ == "at":
            return functools.partial(small_arrays.update_at, self, owner)
        if isinstance(function, KernelBase) or source.is_library(kind.__module__):
            if str(getattr(function, "__module__", None)).partition(".")[0] == "numpy":
                call = linalg.of_numpy(function) or small_arrays.of_numpy(function)
                return making_records(call, self.launch) if getattr(function, "__name__", "") in MAKERS else call
            if scalar := numba_calls.scalar_kind(function):
                return library.of_scalar_type(scalar.dtype.type)
            if signatures := numba_calls.fixed_signatures(function):
                return library.with_signatures(self.callee(function.py_func), signatures)
            # Under numba.njit, functools.cache or ka.kernel
            wrapped = getattr(function, "py_func", None) or getattr(function, "__wrapped__", None)
            return self.callee(wrapped) if wrapped else self._library.get(function, function)
        return self.callee(function.__call__)

    def _dispatched(self, function: Any, first: Any, /, *args: Any, **kwargs: Any) -> Any:
        chosen = function.dispatch(np.ndarray if type(first) is CheckedArray else type(first))
        return self.callee(chosen)(first, *args, **kwargs)

    def _recompiled(self, function: FunctionType) -> FunctionType:
        code = function.__code__
        if id(code) in self.lines:
            return function
        if id(code) not in self._codes:
            self._codes[id(code)] = code, self._recompiled_code(function)
        new = self._codes[id(code)][1]
        if new is code:
            return function
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        closure = tuple(cells[name] for name in new.co_freevars)
        copy = FunctionType(new, function.__globals__, function.__name__, function.__defaults__, closure)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy

    def _recompiled_code(self, function: FunctionType) -> CodeType:
        if library.runs_as_it_is(function):
            return function.__code__
        try:
            found = source.find(function)
        except source.NoSource:  # generated, as a dataclass's methods are: the compiler has refused all others
            return function.__code__
        new = rewrite.recompile(function.__code__, found, self)
        self.lines.update({id(inner): found.lines for inner in nested_codes(new)})
        return new

    def _constructor(self, cls: Any) -> Any:
        if issubclass(cls, np.generic):
            return library.of_scalar_type(cls)
        if not isinstance(cls.__init__, FunctionType) or cls.__new__ is not object.__new__:
            return cls

        def construct(*args: Any, **kwargs: Any) -> Any:
            made = object.__new__(cls)
            self.callee(cls.__init__)(made, *args, **kwargs)
            return made

        return construct

    def attribute(self, holder: Any, name: str) -> Any:
        if read := self.launch.looked_up.get((id(holder), name)):
            return read[1]
        if isinstance(holder, np.ndarray | np.void) and name in (holder.dtype.names or ()):
            return getattr(self.indexable(holder, "a table"), name)
        descriptor = getattr(type(holder), name, None)
        if type(descriptor) is property:
            return self.callee(descriptor.fget)(holder)
        if type(descriptor) is functools.cached_property and name not in vars(holder):
            return self.callee(descriptor.func)(holder)  # never cached: items share their arguments here
        if name == "astype" and isinstance(holder, np.generic):
            return lambda dtype: arithmetic.convert(holder, np.dtype(dtype))
        if name in ("astype", "dot") and type(holder) in (CheckedArray, np.ndarray):
            return functools.partial(small_arrays.astype if name == "astype" else self.callee(np.dot), holder)
        if name in _BFLOAT16_METHODS and type(holder) in (CheckedArray, np.ndarray) and is_bfloat16(holder.dtype):
            return functools.partial(self.callee(getattr(np, name)), holder)
        return getattr(holder, name)

    # Operators

    def binary(self, name: str, a: Any, b: Any, exact: bool = False) -> Any:
        if not (is_number(a) and is_number(b)):
            a, b = number(a), number(b)
        if is_number(a) and is_number(b):
            return arithmetic.binary(name, a, b, exact)
        if small_arrays.takes(a, b):
            return small_arrays.binary(name, a, b)
        function, stem = OPERATORS[name]
        result = self._overloaded(f"__{stem}__", a, b)
        if result is NotImplemented:
            result = self._overloaded(f"__r{stem}__", b, a)
        return function(a, b) if result is NotImplemented else result

    def exact(self, name: str, a: Any, b: Any) -> Any:
        return self.binary(name, a, b, exact=True)

    def in_place(self, name: str, a: Any, b: Any) -> Any:
        if type(a) in (CheckedArray, np.ndarray):
            target = self.indexable(a, "an array")
            if name == "MatMult":
                target.fill(self.binary(name, a, b))
            else:
                target.update(functools.partial(self.binary, name), number(b), name in SUMS)
            return a
        method = None if is_number(a) else getattr(a, f"__i{OPERATORS[name][1]}__", None)
        return self.callee(method)(b) if method else self.binary(name, a, b)

    def unary(self, name: str, x: Any) -> Any:
        x = contents(x)
        return arithmetic.unary(name, x) if is_number(x) else self.callee(getattr(x, f"__{OPERATORS[name][1]}__"))()

    def _overloaded(self, name: str, holder: Any, other: Any) -> Any:
        method = getattr(type(holder), name, None)
        return self.callee(method)(holder, other) if isinstance(method, FunctionType) else NotImplemented

    # Arrays

    from_end = NegativeLiteral

    def cells(self, holder: Any, name: str) -> UpdateTarget:
        return UpdateTarget(self, holder, name)

    def attribute_cell(self, holder: Any, attribute: str, name: str) -> tuple[Any, Write]:
        if type(holder) is CheckedRecords:
            return self.cells(holder, name)[attribute]
        return self.attribute(holder, attribute), lambda combine, *both: setattr(holder, attribute, combine(*both))

    def indexable(self, holder: Any, name: str) -> Any:
        if type(holder) in (CheckedArray, CheckedRecords) or isinstance(holder, type):
            return holder
        if isinstance(holder, np.ndarray | np.void) and holder.dtype.names:
            return of_numpy(holder, self.launch, name)
        return (
            CheckedArray(holder, WatchedMemory(self.launch, name, is_plain=True))
            if isinstance(holder, np.ndarray)
            else _Indexed(self, holder, name)
        )

    def update(self, name: str, cell: tuple[Any, Write], operand: Any) -> None:
        old, write = cell
        write(functools.partial(self.in_place, name), old, operand)

    def named(self, value: Any, name: str) -> Any:
        """A new local or private array takes the name of its variable."""
        if type(value) in (CheckedArray, CheckedRecords):
            value.name_once(name)
        return value

    # Statements

    def looped(self, iterable: Iterable[Any]) -> Iterable[Any]:
        is_generator = isinstance(iterable, GeneratorType) and iterable.gi_code.co_name != "<genexpr>"
        if is_generator or isinstance(iterable, range | np.ndarray | CheckedArray | CheckedRecords):
            return iterable
        return self.unrolled(iterable)

    def unrolled(self, iterable: Iterable[Any]) -> Iterator[Any]:
        """Each trip of an unrolled loop has local arrays of its own."""
        trips, loop = self.launch.running.trips, object()
        try:
            for trips[loop], member in enumerate(iterable):
                yield member
        finally:
            trips.pop(loop, None)

    def fail(self, message: Any) -> None:
        raise Fault(KernelAssertionError, f"assertion failed: {message}")

    def raised(self, cls: type, *args: Any) -> None:
        nearest = {IndexError: KernelIndexError, ZeroDivisionError: KernelZeroDivisionError}
        kind = next((kind for base, kind in nearest.items() if issubclass(cls, base)), KernelAssertionError)
        raise Fault(kind, f"{cls.__name__}: {args[0] if len(args) == 1 else args}" if args else cls.__name__)

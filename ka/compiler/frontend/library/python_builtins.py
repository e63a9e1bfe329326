"""Python's built-in functions, and a few from `operator`, `functools`, `itertools` and `dataclasses`."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from ka.compiler.frontend import (
    arguments,
    arithmetic,
    arrays,
    attributes,
    calls,
    kinds,
    operators,
    records,
    sequences,
    subscripts,
)
from ka.compiler.frontend.branches import branch, each_option
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import convert, index_value, numeric, parts_as, present
from ka.compiler.frontend.diagnostics import describe
from ka.compiler.frontend.guards import MISSING
from ka.compiler.frontend.library import mathematics, text
from ka.compiler.frontend.values import (
    Argument,
    Builtin,
    Choice,
    Closure,
    List,
    Number,
    Partial,
    Range,
    Record,
    Series,
    class_of,
    integer,
    is_constant,
    kind_of,
    number,
)
from ka.ir import Const

Handler = Callable[..., Any]


def handler(package: str, name: str) -> Handler | None:
    if package == "operator":
        return _operator(name.rstrip("_"))
    if package == "itertools" and name in ("product", "chain", "combinations", "permutations", "pairwise"):
        return partial(_rearranged, name)
    return _HANDLERS.get(name if package == "builtins" else f"{package}.{name}")


def _operator(name: str) -> Handler | None:
    names: dict[str, Handler] = {
        **{own: lambda t, a, b, op=op: operators.binary(t, op, a, b) for op, (own, _) in operators.BINARY.items()},
        **{own: lambda t, a, b, op=op: operators.compare(t, op, a, b) for op, own in operators.COMPARISONS.items()},
        **{own: lambda t, a, op=op: operators.unary(t, op, a) for op, own in operators.UNARY.items()},
        "abs": _HANDLERS["abs"],
        "not": lambda t, a: operators.compare(t, ast.Eq, operators.to_bool(t, a), False),
        "index": lambda t, a: integer(index_value(t, a)),
        "getitem": subscripts.get,
    }
    return names.get(name)


def _rearranged(name: str, t: Trace, *args: Any, **keywords: Any) -> Any:
    """These only move members about, so Python's own work on run-time ones too."""
    plain = [arg if isinstance(arg, int) else sequences.members(t, arg) for arg in args]
    try:
        found = getattr(itertools, name)(*plain, **keywords)
    except (TypeError, ValueError) as error:
        t.refuse(f"itertools.{name} raised {type(error).__name__}: {error}")
    return sequences.of_members(t, list(itertools.islice(found, sequences.MAX_UNROLLED + 1)))


def _overridable(name: str, default: Handler) -> Handler:
    """A function that defers to a record's own `__name__` method."""

    def call(t: Trace, *args: Any, **keywords: Any) -> Any:
        if args and isinstance(first := present(t, args[0]), Choice):
            return each_option(t, first, lambda option: call(t, option, *args[1:], **keywords))
        if args and attributes.special_method(t, first, f"__{name}__"):
            return attributes.call_special(t, first, f"__{name}__", *args[1:])
        return calls.run_handler(t, default, name, [first, *args[1:]] if args else [], keywords)

    return call


def _range(t: Trace, first: Any, stop: Any = None, step: Any = 1, /) -> Any:
    bounds = (0, first, step) if stop is None else (first, stop, step)
    start, stop, step = values = [index_value(t, bound, "an argument of range()") for bound in bounds]
    arrays.require_step(t, step, "a range")
    constants = [value.value for value in values if isinstance(value, Const)]
    if len(constants) == 3:
        return range(*constants)
    return Range(integer(start), integer(step), integer(arrays.trip_count(t, start, stop, step)))


def _len(t: Trace, value: Any) -> Any:
    if kind_of(value) or isinstance(value, Series) or value is None:
        t.refuse(f"{describe(value)} has no len().")
    if isinstance(value, Argument):
        return arguments.constant(t, value, f"len({value.name})", len)
    if isinstance(value, tuple):
        return tuple.__len__(value)
    return sequences.series_of(t, value).count


def _enumerate(t: Trace, iterable: Any, start: Any = 0) -> Series:
    source, first = sequences.plain_series(t, iterable), integer(index_value(t, start, "the start"))
    return Series(source.count, lambda n: (arithmetic.binary(t, "add", n, first), source.member(n)), source.unrolled)


def _zip(t: Trace, *iterables: Any, strict: Any = False) -> Series:
    sources = [sequences.plain_series(t, iterable) for iterable in iterables]
    counts = [source.count for source in sources] or [0]
    count = reduce(partial(arithmetic.extreme, t, "min"), counts)
    if strict:
        count = next((known for known in counts if isinstance(known, int)), count)
        for other in counts:
            equal = operators.truth(t, arithmetic.compare(t, "eq", other, count))
            t.check(equal, "KernelAssertionError", ["these sequences differ in length"])
    unrolled = isinstance(count, int) and any(source.unrolled for source in sources)
    return Series(count, lambda n: tuple([source.member(n) for source in sources]), unrolled)


def _reversed(t: Trace, iterable: Any) -> Series:
    source = sequences.plain_series(t, iterable)
    last = arithmetic.binary(t, "sub", source.count, 1)
    return Series(source.count, lambda n: source.member(arithmetic.binary(t, "sub", last, n)), source.unrolled)


def _map(t: Trace, function: Any, *iterables: Any) -> Series:
    source = _zip(t, *iterables)
    return Series(source.count, lambda n: calls.call(t, function, list(source.member(n))), source.unrolled)


def _filter(t: Trace, function: Any, iterable: Any) -> Series:
    source = sequences.plain_series(t, iterable)

    def member(position: Any) -> Any:
        value = source.member(position)
        return operators.truth(t, value if function is None else calls.call(t, function, [value])), lambda: value

    return Series(source.count, member, source.unrolled, filtered=True)


def _next(t: Trace, iterator: Any, *default: Any) -> Any:
    if not isinstance(iterator, Series) or iterator.consumed:
        t.refuse("next() takes only the first member of a new iterator in a kernel. Use a `for` loop.")
    return mathematics.from_library(t, "first_of", iterator, *default[:1])


def _sorted(t: Trace, iterable: Any, /, *, key: Any = None, reverse: Any = False) -> List:
    """Stable exchanges of neighbours, which suit the few values that a kernel sorts."""
    pairs = [(value if key is None else calls.call(t, key, [value]), value) for value in sequences.members(t, iterable)]
    if len(pairs) > 64 or not is_constant(reverse):
        t.refuse("sorted() takes up to 64 values and a constant `reverse` in a kernel. Sort an array with loops.")
    for end in range(1, len(pairs)):
        for n in range(end, 0, -1):
            a, b = pairs[n - 1 : n + 1]
            swap = operators.truth(t, operators.compare(t, ast.Gt if reverse else ast.Lt, b[0], a[0]))
            pairs[n - 1 : n + 1] = branch(t, swap, lambda a=a, b=b: (b, a), lambda a=a, b=b: (a, b))  # type: ignore[misc]
    return List([value for _, value in pairs], t.block)


def _extreme(name: str, t: Trace, *args: Any, key: Any = None, default: Any = MISSING) -> Any:
    def is_better(t: Trace, new: Any, best: Any) -> Any:
        return operators.compare(t, ast.Lt if name == "min" else ast.Gt, new, best)

    def better(t: Trace, best: Any, new: Any) -> Any:
        if not isinstance(best, tuple | Record | str):
            return arithmetic.extreme(t, name, numeric(t, best)[0], numeric(t, new)[0])
        return branch(t, operators.truth(t, is_better(t, new, best)), lambda: new, lambda: best)

    given = args[0] if len(args) == 1 and type(args[0]) is tuple else args
    if len(given) > 1 and key is None:
        return arithmetic.with_even_ties(t, reduce(partial(better, t), given), given)
    values = sequences.series_of(t, args[0] if len(args) == 1 else args)
    values.consumed = False

    def search() -> Any:
        if key is None:
            return mathematics.from_library(t, "fold", Builtin(better), values)
        return mathematics.from_library(t, "first_by", key, Builtin(is_better), values)

    if default is MISSING:
        return search()
    if values.filtered:
        t.refuse(f"{name}() cannot take both a filter and a default in a kernel. Use a loop.")
    return branch(t, operators.truth(t, values.count), search, lambda: default)


def _int(t: Trace, value: Any = 0, *base: Any) -> Any:
    return _parsed(t, int, value, *base) if isinstance(value, str) else mathematics.to_int(t, "trunc", value)


def _parsed(t: Trace, cls: Any, *args: Any) -> Any:
    try:
        return cls(*args)
    except (ValueError, TypeError) as error:
        t.refuse(f"{cls.__name__}() raised {type(error).__name__}: {error}")


def _float(t: Trace, value: Any = 0.0) -> Any:
    if is_constant(value) and not kind_of(value):
        return _parsed(t, float, value)
    return convert(t, numeric(t, value)[0], kinds.WEAK_FLOAT)


def _complex(t: Trace, real: Any = 0, imag: Any = None) -> Any:
    if isinstance(real, str):
        return _parsed(t, complex, real)
    if imag is None:
        return convert(t, numeric(t, real)[0], kinds.WEAK_COMPLEX)
    return number(kinds.WEAK_COMPLEX, *[parts_as(t, numeric(t, x)[0], kinds.WEAK_FLOAT)[0] for x in (real, imag)])


def _round(t: Trace, number: Any, ndigits: Any = None) -> Any:
    if ndigits is None:
        return mathematics.to_int(t, "rint", number)
    value, digits = numeric(t, number)[0], integer(index_value(t, ndigits, "the number of digits"))
    return (
        round(value, digits) if is_constant((value, digits)) else mathematics.from_library(t, "round_to", value, digits)
    )


def _pow(t: Trace, base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None:
        return operators.binary(t, ast.Pow, base, exp)
    if is_constant((base, exp, mod)):
        return _parsed(t, pow, base, exp, mod)
    return mathematics.from_library(t, "modular_power", *[integer(index_value(t, x, "this")) for x in (base, exp, mod)])


def _isinstance(t: Trace, value: Any, classes: Any) -> Any:
    if isinstance(value, Choice):
        return each_option(t, value, lambda option: _isinstance(t, option, classes))
    possible = value.classes if type(value) is Number and value.classes else [class_of(value)]
    try:
        if isinstance(value, Argument) and not _are_plain(classes):  # such as a Protocol, which asks the instance
            return arguments.related(t, isinstance, value, classes)
        answers = {
            issubclass(cls, classes) or (cls.__name__ == "ndarray" and issubclass(_device_array(), classes))
            for cls in possible
        }
    except TypeError:
        t.refuse(f"isinstance() needs a class or a tuple of classes, not {describe(classes)}.")
    if len(answers) > 1:
        t.refuse("the class of this number is chosen at run time. Test it before the choice.")
    return answers.pop()


def _are_plain(classes: Any) -> bool:
    if isinstance(classes, tuple):
        return all(map(_are_plain, classes))
    return not getattr(classes, "_is_protocol", False)


def _device_array() -> type:
    from ka.memory.arrays import Array

    return Array


def _type(t: Trace, value: Any) -> Any:
    if type(value) is Number and len(value.classes) > 1:
        t.refuse("the class of this number is chosen at run time. Test it before the choice.")
    return each_option(t, value, class_of) if isinstance(value, Choice) else class_of(value)


def _getattr(t: Trace, holder: Any, name: Any, default: Any = MISSING) -> Any:
    if isinstance(holder, Choice) and default is not MISSING:
        return each_option(t, holder, lambda option: _getattr(t, option, name, default))
    if default is not MISSING and not _hasattr(t, holder, name):
        return default
    return attributes.get(t, holder, _attribute_name(t, name))


def _attribute_name(t: Trace, name: Any) -> str:
    if not isinstance(name, str):
        t.refuse(f"an attribute's name must be a compile-time string, not {describe(name)}.")
    return name


def _hasattr(t: Trace, holder: Any, name: Any) -> bool:
    return attributes.has(t, holder, _attribute_name(t, name))


def _callable(t: Trace, value: Any) -> Any:
    if isinstance(value, Choice):
        return each_option(t, value, lambda option: _callable(t, option))
    return isinstance(value, Closure | Partial | Builtin) or any("__call__" in vars(c) for c in class_of(value).__mro__)


def _pairs(t: Trace, source: Any) -> list[Any]:
    pairs = [sequences.members(t, pair) for pair in sequences.members(t, source)]
    if any(len(pair) != 2 for pair in pairs):
        t.refuse("dict() takes pairs of a key and a value.")
    return pairs


def _dict(t: Trace, source: Any = (), /, **keywords: Any) -> Record:
    pairs = sequences.entries(t, source).items() if sequences.is_mapping(source) else _pairs(t, source)
    return Record(dict, {subscripts.dict_key(t, key): value for key, value in pairs} | keywords, t.block)


def _super(t: Trace, *args: Any) -> attributes.Super:
    function = t.frame.function
    code = function.__code__
    if not args and function.__closure__ and "__class__" in code.co_freevars:
        cls = function.__closure__[code.co_freevars.index("__class__")].cell_contents
        args = cls, t.frame.state.variables.get(code.co_varnames[0])
    if len(args) != 2 or args[0] not in class_of(args[1]).__mro__:
        t.refuse("super() works only in an instance's method in a kernel. Name the base class.")
    return attributes.Super(*args)


def _debugger(t: Trace, *args: Any, **keywords: Any) -> None:
    """Only the debug backend stops, and it runs the Python function itself."""


def _from_library(name: str, t: Trace, /, *args: Any, **keywords: Any) -> Any:
    return mathematics.from_library(t, name, *args, **keywords)


_HANDLERS: dict[str, Handler] = {
    "abs": _overridable("abs", lambda t, x: arithmetic.unary(t, "abs", numeric(t, x, "the argument of abs")[0])),
    "all": partial(_from_library, "all_of"),
    "any": partial(_from_library, "any_of"),
    "bool": lambda t, value=False: operators.to_bool(t, value),
    "breakpoint": _debugger,
    "callable": _callable,
    "complex": _overridable("complex", _complex),
    "dict": _dict,
    "divmod": lambda t, a, b: (operators.binary(t, ast.FloorDiv, a, b), operators.binary(t, ast.Mod, a, b)),
    "enumerate": _enumerate,
    "filter": _filter,
    "float": _overridable("float", _float),
    "format": lambda t, value, spec="": text.formatted(t, value, spec, False),
    "getattr": _getattr,
    "hasattr": _hasattr,
    "int": _overridable("int", _int),
    "isinstance": _isinstance,
    "iter": lambda t, iterable: sequences.plain_series(t, iterable),
    "len": _overridable("len", _len),
    "list": lambda t, iterable=(): List(sequences.members(t, iterable), t.block),
    "map": _map,
    "max": partial(_extreme, "max"),
    "min": partial(_extreme, "min"),
    "next": _next,
    "pow": _pow,
    "print": lambda t, *values, **options: calls.run_handler(t, text.run_print, "print", list(values), options),
    "range": _range,
    "repr": lambda t, value: text.formatted(t, value, "", True),
    "reversed": _reversed,
    "round": _overridable("round", _round),
    "slice": lambda t, first, *rest: slice(first, *rest[:2]),
    "sorted": _sorted,
    "str": lambda t, value="": text.formatted(t, value, None, False),
    "sum": partial(_from_library, "total"),
    "super": _super,
    "tuple": lambda t, iterable=(): tuple(sequences.members(t, iterable)),
    "type": _type,
    "vars": lambda t, holder: attributes.get(t, holder, "__dict__"),
    "zip": _zip,
    "dataclasses.replace": lambda t, value, /, **changes: records.replace(t, value, **changes),
    "functools.partial": lambda t, function, /, *args, **keywords: Partial(function, args, keywords),
    "functools.reduce": partial(_from_library, "fold"),
    "numba.prange": _range,
    "pdb.set_trace": _debugger,
    "typing.cast": lambda t, annotation, value: value,
}

"""Python's functions that make or consume sequences: the built-in ones, and some of `itertools` and `functools`."""

from __future__ import annotations

import itertools
from functools import partial, reduce
from typing import Any

from ka.compiler.frontend import arithmetic, mappings, operators, registry, sequences
from ka.compiler.frontend.branches import branch
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import index_value, numeric
from ka.compiler.frontend.diagnostics import describe
from ka.compiler.frontend.library.python_numbers import overridable
from ka.compiler.frontend.mappings import dict_key, is_mapping
from ka.compiler.frontend.ranges import Range, require_step, trip_count
from ka.compiler.frontend.registry import Handler, from_library, library_handler
from ka.compiler.frontend.values import (
    Abstract,
    Builtin,
    GeneratorObject,
    IndexedIterator,
    Instance,
    List,
    integer,
    is_constant,
    kind_of,
)
from ka.ir import Const
from ka.reads import MISSING


def _range(t: Trace, first: Any, stop: Any = None, step: Any = 1, /) -> Any:
    bounds = (0, first, step) if stop is None else (first, stop, step)
    start, stop, step = values = [index_value(t, bound, "an argument of range()") for bound in bounds]
    require_step(t, step, "a range")
    constants = [value.value for value in values if isinstance(value, Const)]
    if len(constants) == 3:
        return range(*constants)
    return Range(integer(start), integer(step), integer(trip_count(t, start, stop, step)))


def _len(t: Trace, value: Any) -> Any:
    if kind_of(value) or isinstance(value, IndexedIterator | GeneratorObject) or value is None:
        t.refuse(f"{describe(value)} has no len().")
    if isinstance(value, Abstract) and (own := value.length(t)) is not NotImplemented:
        return own
    if isinstance(value, tuple):
        return tuple.__len__(value)
    return sequences.iterator_of(t, value).count


def _enumerate(t: Trace, iterable: Any, start: Any = 0) -> Any:
    iterable, first = sequences.reusable(t, iterable), integer(index_value(t, start, "the start"))
    if isinstance(iterable, GeneratorObject):
        return from_library(t, "enumerated", iterable, first)
    source = sequences.unfiltered(t, iterable)
    return IndexedIterator(
        source.count, lambda n: (arithmetic.binary(t, "add", n, first), source.member(n)), source.unrolled
    )


def _zip(t: Trace, *iterables: Any, strict: Any = False) -> Any:
    given = [sequences.reusable(t, iterable) for iterable in iterables]
    leader = next((n for n, each in enumerate(given) if isinstance(each, GeneratorObject)), None)
    sources = [sequences.unfiltered(t, each) for n, each in enumerate(given) if n != leader]
    if leader is not None:
        others = tuple((each.count, Builtin(lambda t, n, each=each: each.member(n))) for each in sources)
        return from_library(t, "zipped", given[leader], others[:leader], others[leader:], strict)
    counts = [source.count for source in sources] or [0]
    count = reduce(partial(arithmetic.extreme, t, "min"), counts)
    if strict:
        count = next((known for known in counts if isinstance(known, int)), count)
        for other in counts:
            equal = operators.truth(t, arithmetic.compare(t, "eq", other, count))
            t.check(equal, "KernelAssertionError", ["these sequences differ in length"])
    unrolled = isinstance(count, int) and any(source.unrolled for source in sources)
    return IndexedIterator(count, lambda n: tuple([source.member(n) for source in sources]), unrolled)


def _reversed(t: Trace, iterable: Any) -> IndexedIterator:
    source = sequences.unfiltered(t, iterable)
    last = arithmetic.binary(t, "sub", source.count, 1)
    return IndexedIterator(source.count, lambda n: source.member(arithmetic.binary(t, "sub", last, n)), source.unrolled)


def _map(t: Trace, function: Any, *iterables: Any) -> Any:
    source = _zip(t, *iterables)
    if isinstance(source, GeneratorObject):
        return from_library(t, "mapped", function, source)
    return IndexedIterator(source.count, lambda n: t.call(function, list(source.member(n))), source.unrolled)


def _filter(t: Trace, function: Any, iterable: Any) -> Any:
    if isinstance(iterable := sequences.reusable(t, iterable), GeneratorObject):
        return from_library(t, "filtered", function, iterable)
    source = sequences.unfiltered(t, iterable)

    def member(position: Any) -> Any:
        value = source.member(position)
        return operators.truth(t, value if function is None else t.call(function, [value])), lambda: value

    return IndexedIterator(source.count, member, source.unrolled, filtered=True)


def _next(t: Trace, iterator: Any, *default: Any) -> Any:
    if not isinstance(iterator, GeneratorObject) and (not isinstance(iterator, IndexedIterator) or iterator.consumed):
        t.refuse("next() takes only the first member of a new iterator in a kernel. Use a `for` loop.")
    return from_library(t, "first_of", iterator, *default[:1])


def _sorted(t: Trace, iterable: Any, /, *, key: Any = None, reverse: Any = False) -> List:
    """Stable exchanges of neighbours, which suit the few values that a kernel sorts."""
    pairs = [(value if key is None else t.call(key, [value]), value) for value in sequences.members(t, iterable)]
    if len(pairs) > 64 or not is_constant(reverse):
        t.refuse("sorted() takes up to 64 values and a constant `reverse` in a kernel. Sort an array with loops.")
    for end in range(1, len(pairs)):
        for n in range(end, 0, -1):
            a, b = pairs[n - 1 : n + 1]
            swap = operators.truth(t, operators.compare(t, "gt" if reverse else "lt", b[0], a[0]))
            pairs[n - 1 : n + 1] = branch(t, swap, lambda a=a, b=b: (b, a), lambda a=a, b=b: (a, b))  # type: ignore[misc]
    return List([value for _, value in pairs], t.block)


def _extreme(name: str, t: Trace, *args: Any, key: Any = None, default: Any = MISSING) -> Any:
    def is_better(t: Trace, new: Any, best: Any) -> Any:
        return operators.compare(t, "lt" if name == "min" else "gt", new, best)

    def better(t: Trace, best: Any, new: Any) -> Any:
        if not isinstance(best, tuple | Instance | str):
            return arithmetic.extreme(t, name, numeric(t, best)[0], numeric(t, new)[0])
        return branch(t, operators.truth(t, is_better(t, new, best)), lambda: new, lambda: best)

    given = args[0] if len(args) == 1 and type(args[0]) is tuple else args
    if len(given) > 1 and key is None:
        return arithmetic.with_even_ties(t, reduce(partial(better, t), given), given)
    values = sequences.reusable(t, args[0] if len(args) == 1 else args)

    def search() -> Any:
        if key is None:
            return from_library(t, "fold", Builtin(better), values)
        return from_library(t, "first_by", key, Builtin(is_better), values)

    if default is MISSING:
        return search()
    if isinstance(values, GeneratorObject):
        return from_library(t, "extreme_or", default, Builtin(better), key, Builtin(is_better), values)
    if values.filtered:
        t.refuse(f"{name}() cannot take both a filter and a default in a kernel. Use a loop.")
    return branch(t, operators.truth(t, values.count), search, lambda: default)


def _pairs(t: Trace, source: Any) -> list[Any]:
    pairs = [sequences.members(t, pair) for pair in sequences.members(t, source)]
    if any(len(pair) != 2 for pair in pairs):
        t.refuse("dict() takes pairs of a key and a value.")
    return pairs


def _dict(t: Trace, source: Any = (), /, **keywords: Any) -> Instance:
    pairs = mappings.entries(t, source).items() if is_mapping(source) else _pairs(t, source)
    return Instance(dict, {dict_key(t, key): value for key, value in pairs} | keywords, t.block)


def _rearranged(name: str, t: Trace, *args: Any, **keywords: Any) -> Any:
    """These only move members about, so Python's own work on run-time ones too."""
    if name == "chain" and not keywords and any(isinstance(arg, GeneratorObject) for arg in args):
        return from_library(t, "chained", args)
    plain = [arg if isinstance(arg, int) else sequences.members(t, arg) for arg in args]
    try:
        found = getattr(itertools, name)(*plain, **keywords)
    except (TypeError, ValueError) as error:
        t.refuse(f"itertools.{name} raised {type(error).__name__}: {error}")
    return sequences.of_members(t, list(itertools.islice(found, sequences.MAX_UNROLLED + 1)))


_BUILTINS: dict[str, Handler] = {
    "all": library_handler("all_of"),
    "any": library_handler("any_of"),
    "dict": _dict,
    "enumerate": _enumerate,
    "filter": _filter,
    "iter": lambda t, iterable: (
        iterable if isinstance(iterable, GeneratorObject) else sequences.unfiltered(t, iterable)
    ),
    "len": overridable("len", _len),
    "list": lambda t, iterable=(): List(sequences.members(t, iterable), t.block),
    "map": _map,
    "max": partial(_extreme, "max"),
    "min": partial(_extreme, "min"),
    "next": _next,
    "range": _range,
    "reversed": _reversed,
    "slice": lambda t, first, *rest: slice(first, *rest[:2]),
    "sorted": _sorted,
    "sum": library_handler("total"),
    "tuple": lambda t, iterable=(): tuple(sequences.members(t, iterable)),
    "zip": _zip,
}
_REARRANGING = ("product", "chain", "combinations", "permutations", "pairwise")
registry.register("builtins", _BUILTINS)
registry.register("functools", {"reduce": library_handler("fold")})
registry.register("itertools", {name: partial(_rearranged, name) for name in _REARRANGING})
registry.register("numba", {"prange": _range})

"""`ad.grad` and its relatives inside a kernel. These only mark the function: `autodiff.inner` differentiates it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count
from types import FunctionType
from typing import Any

from ka import language
from ka.compiler.frontend import kinds, registry, sequences
from ka.compiler.frontend import small_arrays as small
from ka.compiler.frontend.branches import each_option
from ka.compiler.frontend.context import Ending, Keywords, Trace
from ka.compiler.frontend.conversions import constant_int, present
from ka.compiler.frontend.diagnostics import describe
from ka.compiler.frontend.library.structures import NumberLeaf, Structure, has_floats, map_members
from ka.compiler.frontend.values import Builtin, Choice, Function, List, Number, Parts, kind_of, number
from ka.custom_rules import origin_of
from ka.errors import CompileError
from ka.ir import I64, Op, Scope, Value, const
from ka.ir.ops import COLLECTIVES, ORDERING, WRITES
from ka.reads import MISSING


class _Marked:
    """One run of `f`, on copies of the arguments at `chosen`, of which derivatives can then be asked."""

    def __init__(
        self, t: Trace, f: Any, args: Sequence[Any], keywords: Keywords, chosen: Sequence[int], has_aux: bool = False
    ) -> None:
        self.inputs = _floats_in(t, tuple([args[n] for n in chosen]), "a differentiated argument")
        parts, arrays = self.inputs.parts, (*t.private_arrays, *t.small_memories)
        token, *variables = t.emit("enter", parts, [I64, *[part.type for part in parts]], attr=arrays)
        start, given = len(t.block.ops), dict(zip(chosen, self.inputs.build(t, variables)))
        self.value, self.aux = t.call(f, [given.get(n, arg) for n, arg in enumerate(args)], keywords), None
        if has_aux:
            if not (isinstance(self.value, tuple) and len(self.value) == 2):
                t.refuse(f"with has_aux=True the function must return a pair (value, aux), not {describe(self.value)}.")
            self.value, self.aux = self.value
        self.outputs = _floats_in(t, self.value, "the result of a differentiated function")
        _require_no_effects(t.block.ops[start:])
        (self._token,) = t.emit("leave", (token, *self.outputs.parts), (I64,))

    def derive(self, t: Trace, mode: str, seeds: Sequence[Value], like: Sequence[Value]) -> Sequence[Value]:
        if not (self.inputs.parts and self.outputs.parts):
            return [const(0, value.type) for value in like]
        return t.emit("derive", (self._token, *seeds), [value.type for value in like], attr=mode)

    def pull_back(self, t: Trace, cotangent: Any) -> tuple[Any, ...]:
        seeds = _conjugated(t, self.outputs, self.outputs.seeds(t, cotangent, "the cotangent"))
        found = _conjugated(t, self.inputs, self.derive(t, "reverse", seeds, self.inputs.parts))
        return tuple(self.inputs.build(t, found, keeps_others=False))

    def jacobian(self, t: Trace, arrange: Callable[[tuple[Any, ...]], Any]) -> Any:
        inputs, outputs = self.inputs, self.outputs
        if any(leaf.kind.is_complex for leaf in (*inputs.leaves, *outputs.leaves)):
            t.refuse("a Jacobian in a kernel takes and gives real numbers. Use .real and .imag, or ad.jvp.")
        entries = self.derive(t, "jacobian", (), [y for y in outputs.parts for _ in inputs.parts])
        rows, columns = _positions(outputs), _positions(inputs)

        def block(y: NumberLeaf, x: NumberLeaf) -> Any:
            kind = kinds.promote(y.kind, x.kind)
            parts = [entries[row * len(inputs.parts) + column] for row in rows[y] for column in columns[x]]
            numbers = [number(kind, t.cast(part, t.storage(kind))) for part in parts]
            return small.from_elements(t, shape, kind.strong, numbers) if (shape := y.shape + x.shape) else numbers[0]

        return outputs.map(t, lambda y: arrange(inputs.map(t, lambda x: block(y, x), False)), False)


def _positions(structure: Structure) -> dict[NumberLeaf, list[int]]:
    numbers = count()
    return {leaf: [next(numbers) for _ in leaf.parts] for leaf in structure.leaves}


def _conjugated(t: Trace, structure: Structure, parts: Sequence[Value]) -> list[Value]:
    """JAX's cotangent of a complex number is the conjugate of the pair of real ones."""
    turned = [leaf.kind.is_complex and n % 2 for leaf in structure.leaves for n in range(len(leaf.parts))]
    return [t.op("neg", part) if is_imaginary else part for part, is_imaginary in zip(parts, turned)]


def _floats_in(t: Trace, value: Any, role: str) -> Structure:
    found = Structure(t, value, has_floats)
    if any(isinstance(other, Choice) for other in found.others):
        found = Structure(t, _settled(t, value), has_floats)
    for other in found.others:
        if isinstance(other, Choice) and any(Structure(t, option, has_floats).leaves for option in other.options):
            t.refuse(f"{role} is {describe(other)}. Give it one structure and shape on every path.")
    return found


def _settled(t: Trace, value: Any) -> Any:
    """With a copy of the chosen one in place of each choice among like arrays."""

    def copied(option: Any) -> Any:
        found = Structure(t, option, has_floats)
        return found.build(t, found.parts)

    if isinstance(value, Choice):
        return each_option(t, value, copied)
    return map_members(t, value, lambda member: _settled(t, member))


def _require_no_effects(ops: Sequence[Op]) -> None:
    for op in (inner for outer in ops for inner in outer.walk()):
        if op.name in COLLECTIVES | ORDERING:
            problem = "has a barrier or a group operation. Move that out of the function, and apply it to the result"
        elif op.name in WRITES and op.array.scope is not Scope.PRIVATE:
            problem = f"writes to {op.array.name}. Return the value, with has_aux=True if need be, and store it after"
        else:
            continue
        raise CompileError(f"a function that is differentiated inside a kernel {problem}.", op.location)


def _require_floats(t: Trace, args: Sequence[Any]) -> None:
    for argument in args:
        if not _floats_in(t, argument, "a differentiated argument").leaves:
            t.refuse(
                f"a differentiated argument must be, or hold, floats or float arrays, not {describe(argument)}. "
                "Write 2.0 for 2, convert it with float(), or leave the argument out of argnums."
            )


class _DerivedFunction(Function):
    """What `ad.<name>(f, argnums, has_aux)` gives."""

    cls = FunctionType

    def __init__(self, name: str, f: Any, argnums: int | tuple[int, ...], has_aux: bool) -> None:
        self._name, self._f, self._argnums, self._has_aux = name, f, argnums, has_aux

    def take_apart(self) -> Parts:
        return (_DerivedFunction, self._name, self._argnums, self._has_aux), [self._f]

    def put_together(self, members: list[Any]) -> _DerivedFunction:
        return _DerivedFunction(self._name, members[0], self._argnums, self._has_aux)

    def call(self, t: Trace, args: list[Any], keywords: Keywords, ending: Ending | None) -> Any:
        argnums, has_aux, total = self._argnums, self._has_aux, len(args)
        given = argnums if isinstance(argnums, tuple) else (argnums,)
        if not all(-total <= n < total for n in given) or len({n % total for n in given}) < len(given):
            t.refuse(
                f"argnums={argnums} does not suit a call with {total} positional arguments. Name each at most once."
            )
        chosen = [n % total for n in given]
        _require_floats(t, [args[n] for n in chosen])
        f = _DerivedFunction("jacobian", self._f, argnums, has_aux) if self._name == "hessian" else self._f
        run = _Marked(t, f, args, keywords, chosen, has_aux)

        def arrange(derivatives: tuple[Any, ...]) -> Any:
            return derivatives if isinstance(argnums, tuple) else derivatives[0]

        if self._name in ("jacobian", "hessian"):
            found = run.jacobian(t, arrange)
        else:
            _require_scalar(t, run)
            found = arrange(run.pull_back(t, 1.0))
        if self._name == "value_and_grad":
            return (run.value, run.aux) if has_aux else run.value, found
        return (found, run.aux) if has_aux else found


def _require_scalar(t: Trace, run: _Marked) -> None:
    leaf = run.outputs.leaves[0] if run.outputs.is_leaf else None
    if leaf is None or leaf.shape or leaf.kind.is_complex:
        found = f"an array of shape {leaf.shape}" if leaf and leaf.shape else describe(run.value)
        t.refuse(
            f"a gradient needs a function that returns one real float, not {found}. Sum the result, or use "
            "ad.jacobian or ad.vjp."
        )


def _transformation(name: str) -> registry.Handler:
    def transform(t: Trace, f: Any, argnums: Any = 0, has_aux: Any = False) -> _DerivedFunction:
        numbers = [argnums] if kind_of(argnums) else sequences.members(t, argnums)
        fixed = tuple([constant_int(t, n, "argnums") for n in numbers])
        return _DerivedFunction(name, present(t, f), fixed[0] if kind_of(argnums) else fixed, _flag(t, has_aux))

    return transform


def _flag(t: Trace, has_aux: Any) -> bool:
    return bool(constant_int(t, has_aux, "has_aux"))


class _KernelPullback(Function):
    description = "the function that ad.vjp returns"
    can_join = False

    def __init__(self, run: _Marked) -> None:
        self._run = run

    def call(self, t: Trace, args: list[Any], keywords: Keywords, ending: Ending | None) -> Any:
        if len(args) != 1 or keywords:
            t.refuse(f"{self.description} takes one cotangent, in the structure of the result. Pass a tuple as one.")
        return self._run.pull_back(t, args[0])


def _vjp(t: Trace, f: Any, *args: Any, has_aux: Any = False) -> tuple[Any, ...]:
    _require_floats(t, args)
    run = _Marked(t, f, args, {}, range(len(args)), _flag(t, has_aux))
    return (run.value, _KernelPullback(run), *[run.aux] * _flag(t, has_aux))


def _listed(t: Trace, args: Any, tangents: Any, name: str) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    if not all(isinstance(each, tuple | List | list) for each in (args, tangents)):
        t.refuse(f"the arguments and their tangents must be tuples, as in ad.{name}(f, (x,), (dx,)).")
    args, tangents = (tuple(sequences.members(t, each)) for each in (args, tangents))
    if len(args) != len(tangents):
        t.refuse(f"ad.{name} needs one tangent for each of the {len(args)} arguments, not {len(tangents)}.")
    return args, tangents


def _jvp(t: Trace, f: Any, args: Any, tangents: Any) -> tuple[Any, Any]:
    args, tangents = _listed(t, args, tangents, "jvp")
    for n, (argument, tangent) in enumerate(zip(args, tangents)):
        if kind_of(argument) and not has_floats(argument) and kind_of(tangent) and (type(tangent) is Number or tangent):
            t.refuse(f"tangents[{n}] goes with an argument that is not a float. Write 2.0 for 2, or pass None.")
    seeds = _floats_in(t, args, "a differentiated argument").seeds(t, tangents, "a tangent")
    run = _Marked(t, f, args, {}, range(len(args)))
    return run.value, run.outputs.build(t, run.derive(t, "forward", seeds, run.outputs.parts), keeps_others=False)


def _hvp(t: Trace, f: Any, args: Any, tangents: Any) -> tuple[Any, ...]:
    args, tangents = _listed(t, args, tangents, "hvp")
    chosen = [n for n, argument in enumerate(args) if _floats_in(t, argument, "an argument").leaves] or [0]
    found = dict(zip(chosen, _jvp(t, _DerivedFunction("grad", f, tuple(chosen), False), args, tangents)[1]))
    return tuple(map(found.get, range(len(args))))


_HANDLERS: dict[str, registry.Handler] = {"vjp": _vjp, "jvp": _jvp, "hvp": _hvp}
_HANDLERS |= {name: _transformation(name) for name in ("grad", "value_and_grad", "jacobian", "hessian")}
_HANDLERS["stop_gradient"] = lambda t, tree: t.call(language.stop_gradient, [tree])
grad: Any = Builtin(_HANDLERS["grad"])  # these two are for library code
jvp: Any = Builtin(_jvp)


def _call(t: Trace, called: Any, function: FunctionType, args: list[Any], keywords: Keywords) -> Any:
    if origin := origin_of(function):
        name, f, options = origin
        return t.call(_HANDLERS[name](t, f, **options), args, keywords)
    modules, name = (function.__module__, function.__globals__.get("__name__")), function.__name__
    if name in _HANDLERS and all(str(module).startswith("ka.ad.") for module in modules):
        return registry.run_handler(t, _HANDLERS[name], f"ad.{name}", args, keywords)
    return MISSING


registry.decorators.append(_call)

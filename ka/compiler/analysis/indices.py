"""Each access's indices as polynomials in the ids, with the limits that hold where it is made.

Limits use exact arithmetic: an index that passes its check is taken not to have wrapped round 2**64 on the way.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ka.compiler.analysis.affine import Form, Polynomials, summands
from ka.compiler.analysis.conditions import implied, inequalities
from ka.compiler.analysis.linear import ONE, ZERO, LinearForm
from ka.ir import I64, Block, Const, Kernel, Memory, Op, Param, Scope, Value, const, folding
from ka.ir.ops import IDS, PURE

_MAX_BRANCHES = 32  # the outermost around an access, whose conditions are used
_MAX_CHECKS = 8  # the latest before an access, whose limits are used
_MAX_STEPS = 12  # atoms eliminated for one limit
_MAX_CHOICES = 8  # partial limits that are followed at once


class Condition(NamedTuple):
    value: Value
    truth: bool


class Path(NamedTuple):
    """What an item that reaches an op has been through."""

    branches: tuple[Condition, ...] = ()
    checks: tuple[Value, ...] = ()
    loops: tuple[Op, ...] = ()


class Facts(NamedTuple):
    natural: list[Form]  # each is at least zero
    zero: list[Form]


class AxisIds(NamedTuple):
    """The atoms of one axis."""

    position: Value
    local_id: Value
    group_id: Value


class Paths(dict[Op, Path]):
    """The path to each access and loop. It depends on no launch."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.invariant: set[Value] = set()  # results that are the same for every item and trip of a launch
        self._written = {alias for memory in kernel.written() for alias in kernel.aliases(memory)}
        self.accesses: dict[Memory, list[Op]] = {}  # in program order
        self.loop_of: dict[Value, Op] = {}  # for the parameters of each loop
        self._visit(kernel.body, Path())

    def _visit(self, block: Block, path: Path) -> bool:
        """Whether any item can get to the end."""
        goes_on = True
        for op in block.ops:
            if op.memory:
                self[op] = path
                self.accesses.setdefault(op.memory, []).append(op)
            elif op.name == "retire":
                goes_on = False
            elif op.name == "check":
                path = path._replace(checks=(*path.checks[1 - _MAX_CHECKS :], op.args[0]))
            elif op.name == "if":
                ways = [path._replace(branches=(*path.branches, Condition(op.args[0], way))) for way in (True, False)]
                onward = [way for way, inner in zip(ways, op.blocks) if self._visit(inner, way)]
                path = onward[0] if len(onward) == 1 else path
            elif op.blocks:
                self[op] = path
                self.loop_of.update(dict.fromkeys(op.blocks[0].params, op))
                self._visit(op.blocks[0], path._replace(loops=(*path.loops, op)))
            is_input = op.name == "load" and op.array.scope is Scope.GLOBAL and op.array not in self._written
            if is_input or op.name == "if" or (op.name in PURE and op.name not in IDS):
                for n, result in enumerate(op.results):
                    if all(map(self.is_invariant, (*op.args, *(inner.yields[n] for inner in op.blocks)))):
                        self.invariant.add(result)
        return goes_on

    def is_invariant(self, value: Value) -> bool:
        return value in self.invariant or isinstance(value, Const | Param)


class Indices(Polynomials):
    """A kernel's index arithmetic, for any launch whose parameters have the values in `given`.

    Atoms that are computed alike are one, so the kernel need not be simplified first.
    """

    def __init__(self, paths: Paths, given: Mapping[Value, int]) -> None:
        super().__init__()
        self._forms.update({value: LinearForm({}, const(number, value.type).value) for value, number in given.items()})
        self.definitions: dict[Value, tuple[str, list[Form]]] = {}  # of the atoms that pure ops give
        self._atoms: dict[Hashable, Value] = {}
        self.paths, self.kernel = paths, paths.kernel
        self.ids = [AxisIds(Value(I64), Value(I64), Value(I64)) for _ in self.kernel.axes]
        self._id_atoms = {atom for ids in self.ids for atom in ids}
        self._trips: dict[Op, Value] = {}  # an atom that counts the trips of each `loop`
        self._facts: dict[Path, Facts] = {}
        self._least = {extent: 0 for array in self.kernel.arrays for extent in array.shape}
        self._least |= {extent: 1 for axis in self.kernel.axes for extent in (axis.size, axis.groups, axis.workgroup)}

    # Forms

    def _inputs(self, value: Value) -> Sequence[Value]:
        op = value.op
        is_followed = op and (op.name in PURE or op.name == "assume_uniform")
        return op.args if op and is_followed and not any(arg.type.is_float for arg in (value, *op.args)) else ()

    def _form(self, value: Value) -> Form:
        op = value.op
        if op and op.name in AxisIds._fields:
            ids = self.ids[op.attr]
            if self[self.kernel.axes[op.attr].workgroup] == ONE:
                return ZERO if op.name == "local_id" else self.monomial([ids.position])
            return self.monomial([getattr(ids, op.name)])
        return self._with_positions(self._result(op)) if op and self._inputs(value) else LinearForm({value: 1})

    def _result(self, op: Op) -> Form:
        value, forms = op.result, [self._forms[arg] for arg in op.args]
        if op.name == "assume_uniform":
            return forms[0]
        if not any(form.terms for form in forms):
            numbers = [const(form.constant, arg.type) for form, arg in zip(forms, op.args)]
            return LinearForm({}, folding.evaluate(op.name, numbers, value.type).value)
        if op.name == "select" and not forms[0].terms:
            return forms[2 - forms[0].constant]
        if op.name == "cast" and value.type.is_integer and value.type.size < op.args[0].type.size:
            return forms[0]
        if (op.name == "mul" or summands(value)) and value not in (total := super()._form(value)).terms:
            return total
        return self._atom(op, forms)

    def _atom(self, op: Op, forms: list[Form]) -> Form:
        name: str = op.name
        last = forms[-1]
        if op.result.type is I64 and not last.terms:  # as the simplifier and users spell a power of two
            if name == "shr" and 0 <= last.constant < 63:
                name, forms = "floordiv", [forms[0], LinearForm({}, 1 << last.constant)]
            elif name == "and" and last.constant > 0 and (last.constant + 1).bit_count() == 1:
                name, forms = "mod", [forms[0], last + 1]
        if name == "cast" and (source := op.args[0].type).is_integer and source.size < op.result.type.size:
            name, forms = "wrap", [last, LinearForm({}, 1 << source.bits)]  # as "mod", but it may be negative
        types = [value.type for value in (op.result, *op.args)]
        atom = self._atoms.setdefault((name, *types, *forms), op.result)
        self.definitions[atom] = name, forms
        return LinearForm({atom: 1})

    def _with_positions(self, form: Form) -> Form:
        """`group_id * workgroup + local_id` is the position."""
        for axis, ids in zip(self.kernel.axes, self.ids) if len(form.terms) > 1 else ():
            scale = self.coefficient(form, ids.local_id)
            if scale != ZERO and isinstance(axis.workgroup, Const):
                if self.coefficient(form, ids.group_id) == scale * axis.workgroup.value:
                    local = LinearForm({ids.position: 1, ids.group_id: -axis.workgroup.value})
                    form = self.replaced(form, ids.local_id, local)
        return form

    def index(self, value: Value) -> Form:
        """The form of `value`, with each variable that a loop steps evenly spelt in terms of that loop's trip."""
        form = self[value]
        for atom in self.varying(form):
            if loop := self.paths.loop_of.get(atom):
                (body,), counted = loop.blocks, loop.name == "for"
                n = body.params.index(atom)
                if n >= counted and atom.type is I64:
                    step = self[body.yields[n - 1 if counted else n + 1]] - self[atom]
                    if not self.varying(step):
                        moved = self.product(step, self.monomial([self._trip(loop)]))
                        form = self.replaced(form, atom, self.index(loop.args[n]) + moved)
        return form

    def _trip(self, loop: Op) -> Value:
        return loop.blocks[0].params[0] if loop.name == "for" else self._trips.setdefault(loop, Value(I64))

    def varies(self, atom: Value) -> bool:
        """Whether it may differ between two items, or two trips of a loop."""
        return not self.paths.is_invariant(atom)

    def varying(self, form: Form) -> list[Value]:
        return [atom for atom in self.atoms(form) if self.varies(atom)]

    def same_cell(self, a: Op, b: Op) -> bool:
        return a.memory is b.memory and all(x is y or self[x] == self[y] for x, y in zip(a.indices, b.indices))

    def may_meet(self, a: Op, b: Op) -> bool:
        """False if the accesses are at different constant indices of one array."""
        pairs = [(self[x], self[y]) for x, y in zip(a.indices, b.indices)]
        return a.memory is not b.memory or all(x.terms or y.terms or x == y for x, y in pairs)

    # Facts

    def facts(self, path: Path) -> Facts:
        if path not in self._facts:
            facts = Facts([], [])
            for condition in path.branches[:_MAX_BRANCHES]:
                self._learn(facts, *condition)
            for loop in path.loops:
                facts.natural.extend(self._of_loop(loop))
            checked = Facts([], [])
            for value in path.checks:
                self._learn(checked, value, True)
            facts.natural.extend(form for form in checked.natural if len(self.varying(form)) == 1)
            if self.kernel.skips_padding or self.kernel.whole_groups:
                facts.natural.extend(self._in_range())
            self._facts[path] = facts
        return self._facts[path]

    def _in_range(self) -> list[Form]:
        return [self[axis.size] - LinearForm({ids.position: 1}, 1) for axis, ids in zip(self.kernel.axes, self.ids)]

    def _learn(self, facts: Facts, condition: Value, truth: bool) -> None:
        for value, holds in implied(condition, truth):
            if (op := value.op) is None:
                continue
            if op.name == "in_range" and holds:
                facts.natural.extend(self._in_range())
            elif op.name == "cast" and not holds and op.args[0].type is I64:  # Python's `not n`
                facts.zero.append(gap := self.index(op.args[0]))
                facts.natural.extend((gap, -gap))
            else:
                facts.natural.extend(found := inequalities(op, holds, self.index))
                facts.zero.extend(found[: op.name in ("eq", "ne")])

    def _of_loop(self, loop: Op) -> Iterator[Form]:
        trip = self._trip(loop)
        yield LinearForm({trip: 1})
        if loop.name == "for":
            count = loop.args[0]
            if count.op and count.op.name == "max" and self[count.op.args[1]] == ZERO:
                count = count.op.args[0]
            yield self.index(count) - LinearForm({trip: 1}, 1)
            return
        # What the previous trip tested holds in the first too, if the loop was entered by the same test.
        again, before = Facts([], []), self.facts(self.paths[loop]).natural
        self._learn(again, loop.blocks[0].yields[0], True)
        for form in again.natural:
            if self.replaced(form, trip, -ONE) in before:
                yield self.replaced(form, trip, LinearForm({trip: 1}, -1))

    def _of_atom(self, atom: Value) -> Iterable[Form]:
        own = self.monomial([atom])
        for axis, ids in zip(self.kernel.axes, self.ids):
            if atom in ids:
                width, groups = self[axis.workgroup], self[axis.groups]
                extent = (self.product(width, groups), width, groups)[ids.index(atom)]
                return own, extent - own - 1
        name, args = self.definitions.get(atom, ("", []))
        if atom.type is not I64:
            return ()
        if name in ("min", "max"):
            return [arg - own if name == "min" else own - arg for arg in args]
        if name in ("mod", "floordiv") and self.is_natural(args[1] - 1):
            remainder = own if name == "mod" else args[0] - self.product(own, args[1])
            return remainder, args[1] - remainder - 1
        return ()

    # Limits

    def is_natural(self, form: Form) -> bool:
        """Whether a form that does not vary is certainly at least zero."""
        least = form.constant
        for term, coefficient in form.terms.items():
            factors = self.factors(term)
            if coefficient < 0 or not all(atom in self._least for atom in factors):
                return False
            least += coefficient * math.prod(self._least[atom] for atom in factors)
        return least >= 0

    def is_natural_at(self, form: Form, access: Op) -> bool:
        """Whether any form is certainly at least zero where an access is made."""
        return any(self.is_natural(-limit) for limit in self._highest(-form, self.paths[access]).values())

    def spreads(self, forms: Sequence[Form], accesses: Sequence[Op]) -> list[Form]:
        """Limits, which do not vary, on how far apart any two values are. Each form is taken at its access, and those
        are in program order.
        """
        # Unrolled accesses differ by constants. The first one's checks have been passed at the later ones too.
        cases: dict[Hashable, tuple[Form, Path, list[int]]] = {}
        for form, op in zip(forms, accesses):
            path, terms = self.paths[op], LinearForm(form.terms)
            cases.setdefault((terms, path.branches, path.loops), (terms, path, []))[2].append(form.constant)
        sides = []
        for sign in (1, -1):
            shared: dict[Hashable, Form] | None = None
            for terms, path, constants in cases.values():
                most = max(sign * n for n in constants)
                found = self._highest(terms * sign + most, path)
                if shared is not None:
                    found = {key: max(shared[key], form, key=_constant) for key, form in found.items() if key in shared}
                if not (shared := found):
                    return []
            sides.append(list((shared or {}).values()))
        return [high + low for high in sides[0] for low in sides[1]]

    def _highest(self, form: Form, path: Path) -> dict[Hashable, Form]:
        """Upper limits by their terms. Each step adds the multiple of a fact that cancels one atom."""
        found: dict[Hashable, Form] = {}
        pending: list[tuple[Form, tuple[Value, ...]]] = [(form, ())]
        for _ in range(_MAX_STEPS):
            following: dict[Form, tuple[Value, ...]] = {}
            for form, gone in pending:
                atoms = self.varying(form)
                if not atoms:
                    key = frozenset(form.terms.items())
                    found[key] = min(found.get(key, form), form, key=_constant)
                elif not any(atom in gone for atom in atoms):
                    atom = min(atoms, key=self._id_atoms.__contains__)  # other atoms' limits may cancel the ids
                    following |= dict.fromkeys(self._without(form, atom, path), (*gone, atom))
            pending = sorted(following.items(), key=lambda case: len(self.varying(case[0])))[:_MAX_CHOICES]
        return found

    def _without(self, form: Form, atom: Value, path: Path) -> Iterator[Form]:
        scale = self.coefficient(form, atom)
        for fact in (*self._of_atom(atom), *self.facts(path).natural):
            n = -fact.terms.get(atom, 0)
            if n and not any(m % n for m in (scale.constant, *scale.terms.values())):
                times = LinearForm({term: m // n for term, m in scale.terms.items()}, scale.constant // n)
                if self.is_natural(times):
                    yield form + self.product(times, fact)


def _constant(form: Form) -> int:
    return form.constant

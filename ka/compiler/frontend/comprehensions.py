"""Comprehensions and generator expressions. A member is traced only when it is asked for, as in Python."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from ka.compiler.frontend import expressions, generators, sequences, statements
from ka.compiler.frontend.context import RUNNING, CallFrame, Trace
from ka.compiler.frontend.mappings import dict_key
from ka.compiler.frontend.syntax import binds_names
from ka.compiler.frontend.values import GeneratorObject, IndexedIterator, Instance
from ka.ir import Value

NO_WALRUS: frozenset[str] = frozenset({"<comprehension>"})  # the local names of a comprehension's frame
MAX_UNROLLED = 32  # a longer generator expression becomes a loop where it can


class _OverGenerator(Exception):
    """A later clause goes through a generator."""


def generator(t: Trace, node: ast.GeneratorExp | ast.ListComp | ast.DictComp) -> Any:
    first = expressions.evaluate(t, node.generators[0].iter)
    t.at(node.generators[0].iter)
    first, start = sequences.reusable(t, first), len(t.block.ops)
    if isinstance(first, IndexedIterator):
        try:
            return _indexed(t, node, first)
        except _OverGenerator:
            del t.block.ops[start:]
            first.consumed = False
    if binds_names(node):
        t.refuse("`:=` inside a comprehension is not supported in a kernel. Use a `for` statement.")
    return t.call(expressions.closure(t, generators.function_of(node)), [first])


def _indexed(t: Trace, node: ast.GeneratorExp | ast.ListComp | ast.DictComp, first: Any) -> IndexedIterator:
    outer, clauses = t.frame, node.generators
    element = ast.Tuple([node.key, node.value], ast.Load()) if isinstance(node, ast.DictComp) else node.elt

    def scope(clause: ast.comprehension, member: Any, variables: dict[str, Any]) -> CallFrame:
        frame = CallFrame(outer.function, outer.source, outer.name, variables, outer.caller, outer, NO_WALRUS)
        with t.entering(frame, (node, 0)):
            statements.count_work(t, node)
            statements.assign(t, clause.target, member)
        return frame

    def is_kept(frame: CallFrame, clause: ast.comprehension) -> Value:
        test = ast.copy_location(ast.BoolOp(ast.And(), clause.ifs), node)
        with t.entering(frame, (node, 0)):
            return expressions.condition(t, test)

    def scopes(iterable: Any, depth: int, variables: dict[str, Any]) -> Iterator[CallFrame]:
        for member in sequences.members(t, iterable):
            frame = scope(clauses[depth], member, variables)
            if depth == len(clauses) - 1:
                yield frame
            elif not clauses[depth].ifs or sequences.constant_filter(t, is_kept(frame, clauses[depth])):
                with t.entering(frame, (node, 0)):
                    inner = expressions.evaluate(t, clauses[depth + 1].iter)
                if isinstance(inner, GeneratorObject):
                    raise _OverGenerator
                bound = {name: frame.state.variables[name] for name in sorted(frame.state.paths[RUNNING])}
                yield from scopes(inner, depth + 1, bound)

    frames = list(scopes(first, 0, {})) if len(clauses) > 1 else None
    source = sequences.unfiltered(t, first if frames is None else tuple(frames))
    captured: list[CallFrame] = []

    def member(position: Any) -> Any:
        frame = scope(clauses[0], source.member(position), {}) if frames is None else frames[position]
        for earlier in captured:  # a function made by an earlier trip sees the same variables
            earlier.state = frame.state

        def make() -> Any:
            with t.entering(frame, (node, position if isinstance(position, int) else 0)):
                value = expressions.evaluate(t, element)
            frame.finished = True
            if frame.has_closures and isinstance(position, int):
                captured.append(frame)
            return value

        return (is_kept(frame, clauses[-1]), make) if clauses[-1].ifs else make()

    unrolled = source.unrolled or (isinstance(source.count, int) and source.count <= MAX_UNROLLED)
    return IndexedIterator(source.count, member, unrolled, filtered=bool(clauses[-1].ifs))


def dictionary(t: Trace, node: ast.DictComp) -> Instance:
    pairs = sequences.members(t, generator(t, node))
    return Instance(dict, {dict_key(t, key): value for key, value in pairs}, t.block)

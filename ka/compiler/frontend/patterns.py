"""The `match` statement."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from ka.compiler.frontend import attributes, expressions, operators, sequences, statements
from ka.compiler.frontend.branches import MAX_NESTED, branch, first_true
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.syntax import binds_names
from ka.compiler.frontend.values import Choice, boolean, class_of
from ka.ir import BOOL, Value, const

_TRUE, _FALSE = const(True, BOOL), const(False, BOOL)


def run_match(t: Trace, node: ast.Match) -> None:
    _cases(t, expressions.evaluate(t, node.subject), node.cases)


def _cases(t: Trace, subject: Any, cases: Sequence[ast.match_case]) -> None:
    if not cases:
        return
    if len(links := list(takewhile(_binds_nothing, cases))) > MAX_NESTED:
        arms = [(partial(_holds, t, subject, link), partial(statements.run, t, link.body)) for link in links]
        first_true(t, arms, partial(_cases, t, subject, cases[len(links) :]))
        return
    case, captured = cases[0], dict[str, Any]()
    matched = _matches(t, case.pattern, subject, captured)

    def bind() -> None:
        for name, value in captured.items():
            t.frame.state.assign(name, value)

    def guard() -> Any:
        bind()
        assert case.guard is not None
        return operators.to_bool(t, expressions.evaluate(t, case.guard))

    def body() -> None:
        bind()
        statements.run(t, case.body)

    if case.guard:
        matched = operators.truth(t, branch(t, matched, guard, lambda: False))
    branch(t, matched, body, lambda: _cases(t, subject, cases[1:]))


def _binds_nothing(case: ast.match_case) -> bool:
    return not binds_names(case.pattern) and not (case.guard and binds_names(case.guard))


def _holds(t: Trace, subject: Any, case: ast.match_case) -> Value:
    matched = _matches(t, case.pattern, subject, {})
    if (guard := case.guard) is None:
        return matched
    return operators.truth(t, branch(t, matched, lambda: boolean(expressions.condition(t, guard)), lambda: False))


def _matches(t: Trace, pattern: ast.pattern, subject: Any, captured: dict[str, Any]) -> Value:
    t.at(pattern)
    if isinstance(pattern, ast.MatchValue):
        return operators.truth(t, operators.compare(t, "eq", subject, expressions.evaluate(t, pattern.value)))
    if isinstance(pattern, ast.MatchSingleton):
        return operators.truth(t, operators.compare(t, "is", subject, pattern.value))
    if isinstance(pattern, ast.MatchAs | ast.MatchStar):
        if pattern.name:
            captured[pattern.name] = subject
        inner = getattr(pattern, "pattern", None)
        return _matches(t, inner, subject, captured) if inner else _TRUE
    if isinstance(pattern, ast.MatchOr):
        matched: Value = _FALSE
        for option in pattern.patterns:
            inside: dict[str, Any] = {}
            matched = t.op("or", matched, _matches(t, option, subject, inside))
            if inside:
                t.refuse("alternatives that capture names are not supported in a kernel. Write one case for each.")
        return matched
    pairs = _parts(t, pattern, subject)
    matched = _FALSE if pairs is None else _TRUE
    for inner, member in pairs or ():
        matched = t.op("and", matched, _matches(t, inner, member, captured))
    return matched


def _parts(t: Trace, pattern: ast.pattern, subject: Any) -> list[tuple[ast.pattern, Any]] | None:
    """The inner patterns with what each must match, or None if the subject has another structure."""
    if isinstance(subject, Choice) or not isinstance(pattern, ast.MatchSequence | ast.MatchClass):
        t.refuse("this pattern is not supported in a kernel. Use `if`.")
    if isinstance(pattern, ast.MatchSequence):
        if not issubclass(class_of(subject), tuple | list | range):
            return None
        members = sequences.members(t, subject)
        starred = any(isinstance(inner, ast.MatchStar) for inner in pattern.patterns)
        if len(members) < len(pattern.patterns) - starred or (len(members) > len(pattern.patterns) and not starred):
            return None
        return list(zip(pattern.patterns, statements.unpack(t, pattern.patterns, members)))
    cls = expressions.evaluate(t, pattern.cls)
    if not (isinstance(cls, type) and issubclass(class_of(subject), cls)):
        return None
    if cls in (bool, int, float, str, tuple) and pattern.patterns:
        return [(pattern.patterns[0], subject)]
    names = getattr(cls, "__match_args__", ())
    if len(pattern.patterns) > len(names):
        t.refuse(f"{cls.__name__}() takes {len(names)} positional patterns.")
    named = [*zip(pattern.patterns, names), *zip(pattern.kwd_patterns, pattern.kwd_attrs)]
    return [(inner, attributes.get(t, subject, name)) for inner, name in named]

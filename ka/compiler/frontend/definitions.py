"""Finds, in a text, the definition that compiles to a function's own code."""

from __future__ import annotations
import __future__

import ast
import linecache
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ka.compiler.frontend.guards import same_constant

_COMPARED = ("co_name", "co_code", "co_names", "co_varnames", "co_freevars", "co_argcount", "co_kwonlyargcount")


def find_definition(function: FunctionType, lines: list[str]) -> tuple[ast.FunctionDef | ast.Lambda, int] | None:
    """The tree, and what to add to its line numbers."""
    for node, offset, imported in _candidates(function, lines):
        if _compiles_to(function, node, imported):
            return node, offset
    unchecked = _before_typeguard(function.__code__, lines)
    return (unchecked, 0) if unchecked else None


def _candidates(function: FunctionType, lines: list[str]) -> Iterator[tuple[Any, int, Iterable[str]]]:
    """Trees that may be the function's, cheapest first, each with a guess at the names that its file imports."""
    code = function.__code__
    first = code.co_firstlineno
    if first <= len(lines):
        indented = lines[first - 1][:1] in " \t"
        text = "if 1:\n" * indented + "".join(lines[first - 1 : _last_line(code, lines)])
        names = {name for inner in nested_codes(code) for name in inner.co_names}
        modules = [name for name in names if isinstance(function.__globals__.get(name), ModuleType)]
        for node in _definitions(parse(text), code.co_name):
            for imported in (modules, ()):
                yield node, first - 1 - indented, imported
    tree, imported = _parse_file("".join(lines))
    for node in sorted(_definitions(tree, code.co_name), key=lambda node: abs(node.lineno - first)):
        yield node, 0, imported
        yield node, 0, ()  # IPython compiles each statement of a cell alone


def _last_line(code: CodeType, lines: list[str]) -> int:
    last = max(line or 0 for inner in nested_codes(code) for _, _, line in inner.co_lines())
    head = lines[code.co_firstlineno - 1]
    margin = len(head) - len(head.lstrip())
    while last < len(lines) and lines[last][: margin + 1].lstrip()[:1] in ("", "#", ")", "]"):
        last += 1
    return last


def parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


@lru_cache(maxsize=4)
def _parse_file(text: str) -> tuple[ast.Module, list[str]]:
    tree = parse(text)
    imported = []
    pending: list[ast.AST] = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.alias):
            imported.append(node.asname or node.name.partition(".")[0])
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            pending += ast.iter_child_nodes(node)
    return tree, imported


def _definitions(tree: ast.Module, name: str) -> Iterator[ast.FunctionDef | ast.Lambda]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda | ast.FunctionDef) and getattr(node, "name", "<lambda>") == name:
            yield node


def owner_of(code: CodeType) -> str:
    scopes = code.co_qualname.split(".")
    classes = [name for name, after in zip(scopes, scopes[1:]) if name.isidentifier() and after != "<locals>"]
    return classes[-1] if classes else ""


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_codes(constant)


def _compiles_to(function: FunctionType, node: Any, imported: Iterable[str]) -> bool:
    """Compile `node` in scopes like the function's own. Calls on imported names compile differently from others."""
    code = function.__code__
    header = "".join(f"import {name}\n" for name in imported if name.isidentifier())
    own_names = {code.co_name, owner_of(code)} - {*code.co_freevars, "<lambda>", ""}
    text = f"{header}def _({', '.join(code.co_freevars)}):\n" + "".join(f" global {name}\n" for name in own_names)
    module: Any = ast.parse(text + (f" class {owner_of(code)}: pass" if owner_of(code) else " if 1: pass"))
    statement = node if isinstance(node, ast.FunctionDef) else ast.copy_location(ast.Expr(node), node)
    module.body[-1].body[-1].body = [statement]
    if any("@pytest_ar" in inner.co_names for inner in nested_codes(code)):
        module = _with_pytest_asserts(module, function)
    try:
        flags = code.co_flags & __future__.annotations.compiler_flag
        compiled = compile(module, code.co_filename, "exec", flags, dont_inherit=True)
    except SyntaxError:
        return False
    own = _last_defined(_last_defined(compiled))
    if owner_of(code):
        own = _last_defined(own)
    return _same_code(code, own)


def _last_defined(scope: CodeType) -> CodeType:
    """A function's own code comes after that of any lambdas in its decorators and defaults."""
    last = [constant for constant in scope.co_consts if isinstance(constant, CodeType)][-1]
    return _last_defined(last) if last.co_name.startswith("<generic parameters") else last


def _with_pytest_asserts(module: ast.Module, function: FunctionType) -> ast.Module:
    import copy

    module = copy.deepcopy(module)
    file = function.__code__.co_filename
    config = getattr(function.__globals__.get("__loader__"), "config", None)
    text = "".join(linecache.getlines(file)).encode()
    sys.modules["_pytest.assertion.rewrite"].rewrite_asserts(module, text, file, config)
    return module


def _same_code(a: Any, b: Any) -> bool:
    if not (isinstance(a, CodeType) and isinstance(b, CodeType)):
        return same_constant(a, b) or (isinstance(a, frozenset) and a == b)
    return (
        all(getattr(a, field) == getattr(b, field) for field in _COMPARED)
        and len(a.co_consts) == len(b.co_consts)
        and all(map(_same_code, a.co_consts, b.co_consts))
    )


def _before_typeguard(code: CodeType, lines: list[str]) -> ast.FunctionDef | None:
    """The definition that typeguard compiles to `code` by adding its checks, which a kernel does without."""
    if "typeguard" not in sys.modules or not any("TypeCheckMemo" in inner.co_names for inner in nested_codes(code)):
        return None
    from typeguard._transformer import TypeguardTransformer

    text = "".join(lines)
    definitions = [node for node in ast.walk(_parse_file(text)[0]) if isinstance(node, ast.FunctionDef)]
    around = [node for node in definitions if _first_line(node) <= code.co_firstlineno <= (node.end_lineno or 0)]
    if not around or around[-1].name != code.co_name:
        return None
    path = [name for name in code.co_qualname.split(".") if name != "<locals>"]
    # The decorator may be on this function or on one around it, and the import hook takes the whole module.
    for depth in range(len(path), -1, -1):
        TypeguardTransformer(path[:depth]).visit(tree := parse(text))
        module = compile(ast.fix_missing_locations(tree), code.co_filename, "exec", dont_inherit=True)
        for made in nested_codes(module):
            if _first_line(around[-1]) <= made.co_firstlineno <= around[-1].lineno and _same_code(code, made):
                return around[-1]
    return None


def _first_line(node: ast.FunctionDef) -> int:
    return min([node.lineno, *[decorator.lineno for decorator in node.decorator_list]])

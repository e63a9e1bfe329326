"""Recompiles a function so that it calls `Hooks` wherever plain Python differs from the kernel language.

The copy keeps the file, lines, names, globals and closure of the original, so a debugger shows the user's source.
"""

from __future__ import annotations
import __future__

import ast
import copy
from types import CodeType
from typing import Any, TypeVar

from ka.compiler.frontend.definitions import nested_codes
from ka.compiler.frontend.source import Source, room_for_deep_trees
from ka.compiler.frontend.syntax import is_negative_literal
from ka_debug.constants import Constants

_Node = TypeVar("_Node", bound=ast.AST)
_HOOKS = "<ka_debug hooks>"  # a constant that is swapped for the object, so no variable of ours is in scope
_OUTER = "<ka_debug scope>"


@room_for_deep_trees()
def recompile(code: CodeType, source: Source, hooks: object) -> CodeType:
    node = ast.increment_lineno(copy.deepcopy(source.node), source.line_offset)
    rewriter = _HookInserter(Constants(node))
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    if isinstance(node, ast.Lambda):
        node.body = rewriter.visit(node.body)
        statement: ast.stmt = ast.Expr(node)
    else:
        node.decorator_list, node.name = [], "<function>"
        statement = rewriter.visit(node)
    # The scope supplies the free variables, and the class makes Python mangle private names as it did before.
    module: Any = ast.parse(f"class _:\n def _({', '.join(code.co_freevars)}): pass")
    module.body[0].name = source.owner or "_"
    module.body[0].body[0].name, module.body[0].body[0].body = _OUTER, [statement]
    flags = __future__.annotations.compiler_flag  # a kernel never evaluates annotations
    compiled = compile(ast.fix_missing_locations(module), code.co_filename, "exec", flags, dont_inherit=True)
    scope = next(inner for inner in nested_codes(compiled) if inner.co_name == _OUTER)
    *_, result = (each for each in scope.co_consts if isinstance(each, CodeType))  # after any `__annotate__`
    names = {"co_name": code.co_name, "co_qualname": code.co_qualname}
    return _with_hooks(result, hooks).replace(**names)  # type: ignore[arg-type]


def _with_hooks(code: CodeType, hooks: object) -> CodeType:
    def swapped(constant: object) -> object:
        if isinstance(constant, CodeType):
            return _with_hooks(constant, hooks)
        return hooks if isinstance(constant, str) and constant == _HOOKS else constant

    return code.replace(co_consts=tuple(map(swapped, code.co_consts)))


def _at(source: ast.AST, node: _Node) -> _Node:
    return ast.copy_location(node, source)


def _hook(source: ast.AST, name: str, *args: ast.expr | str) -> ast.Call:
    # Python gives a method call the position of the method's last line, so keep that on the first line.
    start = {"lineno": source.lineno, "col_offset": source.col_offset}  # type: ignore[attr-defined]
    method = ast.Attribute(ast.Constant(_HOOKS), name, ast.Load(), **start)
    method.end_lineno, method.end_col_offset = method.lineno, method.col_offset
    return _at(source, ast.Call(method, [ast.Constant(arg) if isinstance(arg, str) else arg for arg in args], []))


def _as_load(target: _Node) -> _Node:
    twin = copy.deepcopy(target)
    twin.ctx = ast.Load()  # type: ignore[attr-defined]
    return twin


class _HookInserter(ast.NodeTransformer):
    def __init__(self, constants: Constants) -> None:
        self._constants = constants

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        hook = "exact" if node in self._constants else "binary"
        return _hook(node, hook, type(node.op).__name__, self.visit(node.left), self.visit(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not) or isinstance(node.operand, ast.Constant):
            return self.generic_visit(node)
        return _hook(node, "unary", type(node.op).__name__, self.visit(node.operand))

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        name, old = type(node.op).__name__, self.visit(_as_load(node.target))
        if isinstance(node.target, ast.Subscript):
            # The array and the index are evaluated once, and the load comes before the right-hand side.
            old.value = _hook(node.target, "cells", old.value, name)
            return _at(node, ast.Expr(_hook(node, "update", name, old, self.visit(node.value))))
        if isinstance(node.target, ast.Attribute) and isinstance(old, ast.Call):  # unless its name is mangled
            cell = _hook(node.target, "attribute_cell", *old.args, name)
            return _at(node, ast.Expr(_hook(node, "update", name, cell, self.visit(node.value))))
        return _at(
            node, ast.Assign([self.visit(node.target)], _hook(node, "in_place", name, old, self.visit(node.value)))
        )

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        return self.visit_Assign(_at(node, ast.Assign([node.target], node.value))) if node.value else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = _hook(node.func, "callee", node.func)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        is_mangled = node.attr.startswith("__")
        if is_mangled or not isinstance(node.ctx, ast.Load):
            return node
        return _hook(node, "attribute", node.value, node.attr)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        name = ast.unparse(node.value)
        self.generic_visit(node)
        node.value = _hook(node.value, "indexable", node.value, name)
        node.slice = self._marked(node.slice)
        return node

    def _marked(self, index: ast.expr) -> ast.expr:
        if isinstance(index, ast.Tuple):
            index.elts = [self._marked(part) for part in index.elts]
        elif is_negative_literal(index):
            return _hook(index, "from_end", index)
        return index

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        node.value = self._named(node.targets[0], node.value)
        return node

    def _named(self, target: ast.expr, value: ast.expr) -> ast.expr:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
            value.elts = list(map(self._named, target.elts, value.elts))
        elif isinstance(target, ast.Name) and isinstance(value, ast.Call) and isinstance(value.func, ast.Call):
            return _hook(value, "named", value, target.id)
        return value

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        node.iter = _hook(node.iter, "looped", node.iter)
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        node.iter = _hook(node.iter, "unrolled", node.iter)
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        if not __debug__:
            return _at(node, ast.Pass())
        message = self.visit(node.msg) if node.msg else ast.unparse(node.test)
        fail = _at(node, ast.Expr(_hook(node, "fail", message)))
        return _at(node, ast.If(_at(node.test, ast.UnaryOp(ast.Not(), self.visit(node.test))), [fail], []))

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        if node.exc is None:
            return node
        parts = [node.exc.func, *node.exc.args] if isinstance(node.exc, ast.Call) else [node.exc]
        return _at(node, ast.Expr(_hook(node, "raised", *map(self.visit, parts))))

    def visit_match_case(self, node: ast.match_case) -> ast.AST:
        pattern, node.pattern = node.pattern, ast.MatchAs()  # a pattern's dotted names must stay as they are
        self.generic_visit(node)
        node.pattern = pattern
        return node

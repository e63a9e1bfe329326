"""Questions that the syntax tree alone answers."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeVar

_Conditional = TypeVar("_Conditional", ast.If, ast.IfExp)
OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.MatMult: "matmul", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor", ast.LShift: "lshift",
    ast.RShift: "rshift", ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert", ast.Eq: "eq", ast.NotEq: "ne",
    ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Is: "is", ast.IsNot: "is not", ast.In: "in",
    ast.NotIn: "not in",
}  # fmt: skip
_OWN_SCOPE = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@lru_cache(maxsize=1024)
def assigned_names(root: ast.AST) -> tuple[str, ...]:
    """The variables that are bound or deleted anywhere under `root`, in its own scope."""
    names = set()
    pending = list(ast.iter_child_nodes(root))
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name):
            if not isinstance(node.ctx, ast.Load):
                names.add(node.id)
        elif isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif not isinstance(node, _OWN_SCOPE):
            if isinstance(node, ast.MatchAs | ast.MatchStar) and node.name:
                names.add(node.name)
            pending += ast.iter_child_nodes(node)
    return tuple(sorted(names))


@lru_cache(maxsize=1024)
def has_yield(root: ast.AST) -> bool:
    """Whether there is one under `root`, in its own scope."""
    pending = list(ast.iter_child_nodes(root))
    while pending:
        if isinstance(node := pending.pop(), ast.Yield | ast.YieldFrom):
            return True
        if not isinstance(node, ast.FunctionDef | ast.Lambda):
            pending += ast.iter_child_nodes(node)
    return False


@lru_cache(maxsize=256)
def mentioned_names(root: ast.AST) -> tuple[str, ...]:
    return tuple(sorted({node.id for node in ast.walk(root) if isinstance(node, ast.Name)}))


def is_parameter(function: ast.FunctionDef | ast.Lambda, name: str) -> bool:
    return any(isinstance(node, ast.arg) and node.arg == name for node in ast.walk(function.args))


def is_loop_variable(function: ast.FunctionDef | ast.Lambda, name: str) -> bool:
    return any(isinstance(node, ast.For | ast.While) and name in assigned_names(node) for node in ast.walk(function))


def is_holder(root: ast.AST, node: ast.expr) -> bool:
    """Whether only an attribute of `node` is read."""
    return any(isinstance(outer, ast.Attribute) and outer.value is node for outer in ast.walk(root))


def binds_names(root: ast.AST) -> bool:
    """Whether a test or a pattern assigns to a variable."""
    return any(isinstance(node, ast.NamedExpr) or _captures(node) for node in ast.walk(root))


def _captures(node: ast.AST) -> bool:
    return isinstance(node, ast.pattern) and bool(getattr(node, "name", None) or getattr(node, "rest", None))


def else_chain(first: _Conditional) -> list[_Conditional]:
    """An `if` and its `elif`s, or the links of `a if b else c if d else e`, up to a test that binds a name."""
    links = []
    node: Any = first
    while type(node) is type(first) and not binds_names(node.test):
        links.append(node)
        node = node.orelse[0] if isinstance(node.orelse, list) and len(node.orelse) == 1 else node.orelse
    return links


def last_calls(body: Sequence[ast.stmt]) -> set[ast.AST]:
    """The calls, as statements or as what is returned, that only the function's return follows."""
    calls: set[ast.AST] = set()
    pending = [(body, True)]
    while pending:
        body, is_last = pending.pop()
        for statement, after in zip(body, [*body[1:], None]):
            ends = is_last if after is None else isinstance(after, ast.Return) and after.value is None
            if isinstance(statement, ast.Return) or (ends and isinstance(statement, ast.Expr)):
                if isinstance(statement.value, ast.Call):
                    calls.add(statement.value)
            elif isinstance(statement, ast.If | ast.For | ast.While):
                pending += [(statement.body, ends and isinstance(statement, ast.If)), (statement.orelse, ends)]
    return calls


def is_negative_literal(node: ast.AST | None) -> bool:
    return isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub) and isinstance(node.operand, ast.Constant)


def mangled(name: str, owner: str) -> str:
    """The attribute that `self.__name` means inside the class `owner`."""
    return f"_{owner.lstrip('_')}{name}" if owner and name.startswith("__") and not name.endswith("__") else name

"""A Python module whose only values are 64-bit words, as LLVM IR.

It takes functions, assignment, `if`, `for` over `range(n)`, `return`, integer operators and the names in `words`.
Integers in globals and modules are constants. Comparisons, `and`, `or` and `not` give 0 or 1; `//` and `%` truncate.
"""

from __future__ import annotations

import ast
import inspect
import itertools
from types import ModuleType

from ka.machine.words import API

_OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "sdiv", ast.Mod: "srem",
    ast.LShift: "shl", ast.RShift: "ashr", ast.BitAnd: "and", ast.BitOr: "or",
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "slt", ast.LtE: "sle", ast.Gt: "sgt", ast.GtE: "sge",
}  # fmt: skip


def translate(module: ModuleType, exported: str) -> str:
    lines = [f"declare {result} @{name}({', '.join(['i64'] * count)})" for name, (result, count) in API.items()]
    lines.append("@ka_launcher_shared = external global i64")
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef):
            lines += _Function(module).define(node, "" if node.name == exported else "internal")
    return "\n".join(lines)


class _Function:
    def __init__(self, module: ModuleType) -> None:
        self.module = module
        self.variables: set[str] = set()
        self.lines: list[str] = []
        self.numbers = itertools.count()

    def define(self, node: ast.FunctionDef, linkage: str) -> list[str]:
        names = [parameter.arg for parameter in node.args.args]
        for name in names:
            self.assign(name, f"%{name}.given")
        self.statements(node.body[bool(ast.get_docstring(node)) :])
        head = f"define {linkage} i64 @{node.name}({', '.join(f'i64 %{name}.given' for name in names)}) nounwind {{"
        return [head, *[f"%{name} = alloca i64" for name in sorted(self.variables)], *self.lines, "ret i64 0", "}"]

    def emit(self, instruction: str) -> str:
        result = f"%t.{next(self.numbers)}"
        self.lines.append(f"{result} = {instruction}")
        return result

    def labels(self, count: int) -> list[str]:
        return [f"block.{next(self.numbers)}" for _ in range(count)]

    def jump(self, target: str, then_start: str) -> None:
        self.lines += [f"br label %{target}", f"{then_start}:"]

    def branch(self, value: str, taken: str, other: str, then_start: str) -> None:
        self.lines += [
            f"br i1 {self.emit(f'icmp ne i64 {value}, 0')}, label %{taken}, label %{other}",
            f"{then_start}:",
        ]

    def assign(self, name: str, value: str) -> None:
        self.variables.add(name)
        self.lines.append(f"store i64 {value}, ptr %{name}")

    def compare(self, relation: str, left: str, right: str) -> str:
        return self.emit(f"zext i1 {self.emit(f'icmp {relation} i64 {left}, {right}')} to i64")

    def statements(self, body: list[ast.stmt]) -> None:
        for node in body:
            match node:
                case ast.Assign([ast.Name(name)], value):
                    self.assign(name, self.value(value))
                case ast.AugAssign(ast.Name(name) as target, operator, value):
                    self.assign(name, self.value(ast.BinOp(target, operator, value)))
                case ast.Expr(value):
                    self.value(value)
                case ast.Return(ast.expr() as value):
                    self.lines += [f"ret i64 {self.value(value)}", f"{self.labels(1)[0]}:"]
                case ast.If(test, then, otherwise):
                    taken, other, end = self.labels(3)
                    self.branch(self.value(test), taken, other, taken)
                    self.statements(then)
                    self.jump(end, other)
                    self.statements(otherwise)
                    self.jump(end, end)
                case ast.For(ast.Name(name) as counter, ast.Call(ast.Name("range"), [count]), inner, []):
                    head, taken, end = self.labels(3)
                    limit = self.value(count)
                    self.assign(name, "0")
                    self.jump(head, head)
                    self.branch(self.compare("slt", self.value(counter), limit), taken, end, taken)
                    self.statements([*inner, ast.AugAssign(counter, ast.Add(), ast.Constant(1))])
                    self.jump(head, end)
                case _:
                    raise SyntaxError(f"cannot translate {ast.unparse(node)}")

    def value(self, node: ast.expr) -> str:
        match node:
            case ast.Constant(int(number)):
                return str(int(number))
            case ast.Name("shared"):
                return self.emit("ptrtoint ptr @ka_launcher_shared to i64")
            case ast.Attribute(ast.Name(holder), name):
                return f"{getattr(vars(self.module)[holder], name):d}"
            case ast.Name(name):
                return self.emit(f"load i64, ptr %{name}") if name in self.variables else f"{vars(self.module)[name]:d}"
            case ast.BinOp(left, operator, right):
                return self.emit(f"{_OPERATORS[type(operator)]} i64 {self.value(left)}, {self.value(right)}")
            case ast.Compare(left, [relation], [right]):
                return self.compare(_OPERATORS[type(relation)], self.value(left), self.value(right))
            case ast.UnaryOp(ast.Not(), operand):
                return self.compare("eq", self.value(operand), "0")
            case ast.BoolOp(junction, operands):
                return self.short_circuit(isinstance(junction, ast.And), operands)
            case ast.Call(ast.Attribute(ast.Name("api"), name), args):
                return self.call(API[name][0], f"@{name}", [self.value(arg) for arg in args])
            case ast.Call(ast.Name(name), args):
                return self.primitive(name, [self.value(arg) for arg in args])
        raise SyntaxError(f"cannot translate {ast.unparse(node)}")

    def short_circuit(self, is_and: bool, operands: list[ast.expr]) -> str:
        end, result = self.labels(1)[0], f"truth.{next(self.numbers)}"
        for operand in operands:
            (rest,) = self.labels(1)
            truth = self.compare("ne", self.value(operand), "0")
            self.assign(result, truth)
            self.branch(truth, *((rest, end) if is_and else (end, rest)), rest)
        self.jump(end, end)
        return self.emit(f"load i64, ptr %{result}")

    def pointer(self, address: str, words: str = "0") -> str:
        return self.emit(f"getelementptr i64, ptr {self.emit(f'inttoptr i64 {address} to ptr')}, i64 {words}")

    def primitive(self, name: str, args: list[str]) -> str:
        if name == "word":
            return self.emit(f"load i64, ptr {self.pointer(*args)}")
        if name == "set_word":
            self.lines.append(f"store i64 {args[2]}, ptr {self.pointer(*args[:2])}")
            return "0"
        if name == "int32":
            return self.emit(f"sext i32 {self.emit(f'load i32, ptr {self.pointer(*args)}')} to i64")
        if name == "stack":
            return self.emit(f"ptrtoint ptr {self.emit(f'alloca i64, i64 {args[0]}, align 16')} to i64")
        if name == "call_entry":
            return self.call("i32", self.pointer(args[0]), args[1:])
        return self.call("i64", f"@{name}", args)

    def call(self, result: str, function: str, args: list[str]) -> str:
        text = f"call {result} {function}({', '.join(f'i64 {arg}' for arg in args)})"
        if result == "void":
            self.lines.append(text)
            return "0"
        return self.emit(text) if result == "i64" else self.emit(f"sext {result} {self.emit(text)} to i64")

"""A helper, in the subset of Python that `words` describes, as LLVM IR."""

from __future__ import annotations

import ast
import inspect
import itertools
from collections.abc import Collection
from types import ModuleType

from ka.machine.system import ARCHITECTURE

_OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "sdiv", ast.Mod: "srem",
    ast.LShift: "shl", ast.RShift: "ashr", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor",
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "slt", ast.LtE: "sle", ast.Gt: "sgt", ast.GtE: "sge",
}  # fmt: skip
_ACCESSES = {  # of a pointer and the remaining arguments
    "word": "load i64, ptr {}",
    "set_word": "store i64 {1}, ptr {0}",
    "atomic_word": "load atomic i64, ptr {} seq_cst, align 8",
    "set_atomic_word": "store atomic i64 {1}, ptr {0} release, align 8",
    "fetch_add": "atomicrmw add ptr {}, i64 {} seq_cst",
    "compare_exchange": "cmpxchg ptr {}, i64 {}, i64 {} seq_cst seq_cst",
}
_PAUSES = {"x86_64": "x86.sse2.pause()", "aarch64": "aarch64.hint(i32 1)"}
_RESULTS = {"c": "i64", "call": "i64", "c_int": "i32", "call_int": "i32"}


def translate(module: ModuleType, exports: Collection[str]) -> str:
    nodes = [node for node in ast.parse(inspect.getsource(module)).body if isinstance(node, ast.FunctionDef)]
    imports: dict[str, str] = {}
    lines = [line for node in nodes for line in _FunctionWriter(module, imports).define(node, node.name in exports)]
    return "\n".join([*imports.values(), *lines])


class _FunctionWriter:
    def __init__(self, module: ModuleType, imports: dict[str, str]) -> None:
        self.globals = vars(module)
        self.imports = imports  # the declaration of each
        self.variables: set[str] = set()
        self.lines: list[str] = []
        self.numbers = itertools.count()
        self.loops: list[tuple[str, str]] = []  # where `break` and `continue` go

    def define(self, node: ast.FunctionDef, is_exported: bool) -> list[str]:
        names = [parameter.arg for parameter in node.args.args]
        for name in names:
            self.assign(name, f"%{name}.given")
        self.statements(node.body[bool(ast.get_docstring(node)) :])
        linkage, parameters = (
            "dso_local" if is_exported else "internal",
            ", ".join(f"i64 %{name}.given" for name in names),
        )
        head = f"define {linkage} i64 @{node.name}({parameters}) nounwind {{"
        return [head, *[f"%{name} = alloca i64" for name in sorted(self.variables)], *self.lines, "ret i64 0", "}"]

    def emit(self, instruction: str) -> str:
        if instruction.startswith("store"):
            self.lines.append(instruction)
            return "0"
        result = f"%t.{next(self.numbers)}"
        self.lines.append(f"{result} = {instruction}")
        return result

    def names(self, count: int) -> list[str]:
        """For labels and variables of the translation's own."""
        return [f"own.{next(self.numbers)}" for _ in range(count)]

    def jump(self, target: str, then_start: str) -> None:
        self.lines += [f"br label %{target}", f"{then_start}:"]

    def branch(self, test: ast.expr, taken: str, other: str) -> None:
        """Goes on at `taken`."""
        truth = self.emit(f"icmp ne i64 {self.value(test)}, 0")
        self.lines += [f"br i1 {truth}, label %{taken}, label %{other}", f"{taken}:"]

    def assign(self, name: str, value: str) -> None:
        self.variables.add(name)
        self.emit(f"store i64 {value}, ptr %{name}")

    def statements(self, body: list[ast.stmt]) -> None:
        for node in body:
            match node:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    self.assign(name, self.value(value))
                case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                    for variable, result in zip(targets, [self.value(value) for value in values], strict=True):
                        self.assign(ast.unparse(variable), result)
                case ast.AugAssign(ast.Name(name) as target, operator, value):
                    self.assign(name, self.value(ast.BinOp(target, operator, value)))
                case ast.Expr(value):
                    self.value(value)
                case ast.Return(returned):
                    self.lines += [f"ret i64 {self.value(returned) if returned else 0}", f"{self.names(1)[0]}:"]
                case ast.Break() | ast.Continue():
                    self.jump(self.loops[-1][isinstance(node, ast.Continue)], *self.names(1))
                case ast.If(ast.Name(name), then, otherwise) if isinstance(self.globals.get(name), bool):
                    self.statements(then if self.globals[name] else otherwise)
                case ast.If(test, then, otherwise):
                    taken, other, end = self.names(3)
                    self.branch(test, taken, other)
                    self.statements(then)
                    self.jump(end, other)
                    self.statements(otherwise)
                    self.jump(end, end)
                case ast.While(test, inner, []):
                    head, taken, end = self.names(3)
                    self.jump(head, head)
                    self.branch(test, taken, end)
                    self.loops.append((end, head))
                    self.statements(inner)
                    self.loops.pop()
                    self.jump(head, end)
                case ast.For(ast.Name() as target, ast.Call(ast.Name("range"), [_] | [_, _] as ends), inner, []):
                    counter, stop = map(ast.Name, self.names(2))
                    self.assign(counter.id, self.value(ends[0]) if ends[1:] else "0")
                    self.assign(stop.id, self.value(ends[-1]))
                    step = [ast.Assign([target], counter), ast.AugAssign(counter, ast.Add(), ast.Constant(1))]
                    self.statements([ast.While(ast.Compare(counter, [ast.Lt()], [stop]), [*step, *inner], [])])
                case _:
                    raise SyntaxError(f"cannot translate {ast.unparse(node)}")

    def value(self, node: ast.expr) -> str:
        match node:
            case ast.Constant(int(number)):
                return str(int(number))
            case ast.Name(name) if name in self.variables:
                return self.emit(f"load i64, ptr %{name}")
            case ast.Name(name) if inspect.isfunction(self.globals.get(name)):
                return self.emit(f"ptrtoint ptr @{name} to i64")
            case ast.Attribute(ast.Name("symbols"), name):
                self.imports[name] = f"@{name} = external global i64"
                return self.emit(f"ptrtoint ptr @{name} to i64")
            case ast.Name() | ast.Attribute():
                return f"{eval(ast.unparse(node), self.globals):d}"
            case ast.BinOp(left, operator, right):
                return self.emit(f"{_OPERATORS[type(operator)]} i64 {self.value(left)}, {self.value(right)}")
            case ast.Compare(left, [relation], [right]):
                truth = self.emit(f"icmp {_OPERATORS[type(relation)]} i64 {self.value(left)}, {self.value(right)}")
                return self.emit(f"zext i1 {truth} to i64")
            case ast.UnaryOp(ast.Not(), operand):
                return self.value(ast.Compare(operand, [ast.Eq()], [ast.Constant(0)]))
            case ast.UnaryOp(ast.USub(), operand):
                return self.emit(f"sub i64 0, {self.value(operand)}")
            case ast.IfExp(test, then, otherwise):
                result = ast.Name(self.names(1)[0])
                self.statements([ast.If(test, [ast.Assign([result], then)], [ast.Assign([result], otherwise)])])
                return self.value(result)
            case ast.BoolOp(junction, operands):
                is_and = isinstance(junction, ast.And)
                rest: ast.expr = ast.Constant(is_and)
                for test in reversed(operands):
                    rest = ast.IfExp(test, rest, ast.Constant(0)) if is_and else ast.IfExp(test, ast.Constant(1), rest)
                return self.value(rest)
            case ast.Call(ast.Attribute(ast.Name("c" | "c_int" as form), name), args, []):
                self.imports[name] = f"declare {_RESULTS[form]} @{name}({', '.join(['i64'] * len(args))})"
                return self.call(_RESULTS[form], f"@{name}", [self.value(arg) for arg in args])
            case ast.Call(ast.Name(name), args, []):
                return self.primitive(name, [self.value(arg) for arg in args])
        raise SyntaxError(f"cannot translate {ast.unparse(node)}")

    def pointer(self, address: str, words: str = "0") -> str:
        return self.emit(f"getelementptr i64, ptr {self.emit(f'inttoptr i64 {address} to ptr')}, i64 {words}")

    def primitive(self, name: str, args: list[str]) -> str:
        match name, args:
            case _, [address, number, *rest] if name in _ACCESSES:
                result = self.emit(_ACCESSES[name].format(self.pointer(address, number), *rest))
                return self.emit(f"extractvalue {{i64, i1}} {result}, 0") if name == "compare_exchange" else result
            case "int32", [address]:
                return self.emit(f"sext i32 {self.emit(f'load i32, ptr {self.pointer(address)}')} to i64")
            case "pause", []:
                if intrinsic := _PAUSES.get(ARCHITECTURE):
                    self.imports[f"llvm.{intrinsic}"] = f"declare void @llvm.{intrinsic.replace(' 1)', ')')}"
                    self.lines.append(f"call void @llvm.{intrinsic}")
                return "0"
            case "stack", [count]:
                return self.emit(f"ptrtoint ptr {self.emit(f'alloca i64, i64 {count}, align 16')} to i64")
            case "array", _:
                address = self.primitive("stack", [str(len(args))])
                for position, arg in enumerate(args):
                    self.primitive("set_word", [address, str(position), arg])
                return address
            case "min" | "max", [a, b]:
                first = self.emit(f"icmp {'slt' if name == 'min' else 'sgt'} i64 {a}, {b}")
                return self.emit(f"select i1 {first}, i64 {a}, i64 {b}")
            case "call" | "call_int", [address, *rest]:
                return self.call(_RESULTS[name], self.pointer(address), rest)
        inspect.signature(self.globals[name]).bind(*args)  # LLVM would let a wrong count pass
        return self.call("i64", f"@{name}", args)

    def call(self, type: str, function: str, args: list[str]) -> str:
        result = self.emit(f"call {type} {function}({', '.join(f'i64 {arg}' for arg in args)})")
        return result if type == "i64" else self.emit(f"sext {type} {result} to i64")

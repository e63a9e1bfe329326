"""The IR as text. With `exact`, two kernels print alike only if they compile and report alike."""

from __future__ import annotations

from collections.abc import Iterable

from ka.ir.nodes import Block, Const, Kernel, Memory, Op, Param, Scope, Value
from ka.ir.rules import TangentRule
from ka.ir.sites import IndexSite, TextSite
from ka.location import Location


def show(kernel: Kernel, exact: bool = False) -> str:
    return _Printer(kernel, exact).text()


class _Printer:
    def __init__(self, kernel: Kernel, exact: bool) -> None:
        self.kernel = kernel
        self.exact = exact
        self.names: dict[Value | Memory, str] = {}
        self.taken: set[str] = set()
        self.places: dict[Location, int] = {}
        self.lines: list[str] = []
        self.rules: list[TangentRule] = []

    def text(self) -> str:
        kernel = self.kernel
        flags = [flag for flag in ("skips_padding", "whole_groups", "boundscheck", "fastmath") if getattr(kernel, flag)]
        self.lines.append(f"kernel {kernel.name} [{', '.join(flags)}]{self.place(kernel.location)}")
        self.lines += [f"  axis ({self.values(axis)})" for axis in kernel.axes]
        for memory in (*kernel.arrays, *kernel.memories(Scope.LOCAL), *kernel.memories(Scope.PRIVATE)):
            self.declare(memory)
        self.lines += [f"  scalar {self.name(scalar)}: {scalar.type}" for scalar in kernel.scalars]
        self.lines += [f"  overlap {positions}" for positions in kernel.overlaps]
        self.block(kernel.body, "  ")
        for rule in self.rules if self.exact else ():
            self.rule(rule)
        for place, number in self.places.items():  # callers are numbered before their callees
            self.lines.append(f"@{number} {place[:-1]} {self.places[place.caller] if place.caller else ''}")
        return "\n".join(self.lines) + "\n"

    def rule(self, rule: TangentRule) -> None:
        self.lines.append(f"rule {rule.name}({self.typed(rule.body.params)}) {rule.moving} {rule.problem}")
        for memory in {op.memory: None for op in rule.body.walk() if op.memory}:
            self.declare(memory)
        self.block(rule.body, "  ")

    def declare(self, memory: Memory) -> None:
        details = " complex" * memory.is_complex + (f" fill ({self.values(memory.fill)})" if memory.fill else "")
        if any(usual := [stride.usual if isinstance(stride, Param) else None for stride in memory.strides]):
            details += f" usually {usual}"
        self.lines.append(
            f"  {memory.scope.value} {self.name(memory)}: {memory.type}[{self.values(memory.shape)}]"
            f" strides ({self.values(memory.strides)}){details}{self.place(memory.location)}"
        )

    def name(self, node: Value | Memory) -> str:
        name = self.names.get(node)
        if name is None:
            if isinstance(node, Const):
                return repr(node)
            name = node.name if isinstance(node, Param | Memory) else f"%{len(self.names)}"
            while name in self.taken:
                name += "'"
            self.names[node] = name
            self.taken.add(name)
        return name

    def values(self, values: Iterable[Value]) -> str:
        return ", ".join([self.name(value) for value in values])

    def typed(self, values: Iterable[Value]) -> str:
        return ", ".join([f"{self.name(value)}: {value.type}" for value in values])

    def number(self, location: Location) -> int:
        if location not in self.places:
            if location.caller:
                self.number(location.caller)
            self.places[location] = len(self.places)
        return self.places[location]

    def place(self, location: Location | None) -> str:
        if location is None:
            return ""
        return f"  @{self.number(location)}" if self.exact else f"  # {location.function}:{location.line}"

    def attr(self, op: Op) -> str:
        attr = op.attr
        if isinstance(attr, IndexSite):
            if self.exact:
                return f"<{[(access[:-1], self.place(access.location)) for access in attr.accesses]}>"
            return f"<{', '.join({access.array: None for access in attr.accesses})}>"
        if isinstance(attr, TextSite):
            return f"<{attr.kind} {attr.pieces}{self.place(attr.location) if self.exact else ''}>"
        if isinstance(attr, TangentRule) and self.exact:
            self.rules += [attr] * (attr not in self.rules)
            return f"<{self.rules.index(attr)}>"
        if op.name == "enter":
            return ""
        return "" if attr is None else f"<{attr}>"

    def block(self, block: Block, indent: str) -> None:
        for op in block.ops:
            results = f"{self.typed(op.results)} = " if op.results else ""
            if op.memory:
                args = f"{self.name(op.memory)}[{self.values(op.indices)}] {self.values(op.operands)}"
            else:
                args = self.values(op.args)
            self.lines.append(f"{indent}{results}{op.name}{self.attr(op)} {args}".rstrip() + self.place(op.location))
            for inner, label in zip(op.blocks, ("then", "else") if len(op.blocks) == 2 else ("body",)):
                self.lines.append(f"{indent}{label}({self.typed(inner.params)}):")
                self.block(inner, indent + "  ")
        if block.yields:
            self.lines.append(f"{indent}yield {self.values(block.yields)}")

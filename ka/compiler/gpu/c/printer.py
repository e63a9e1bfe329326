"""Spells a plan's statements as C. It decides nothing. This file has control flow, collectives and reports."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ka.abi import reports
from ka.abi.block import TAG_WORD
from ka.compiler.gpu.c import atomics, groups
from ka.compiler.gpu.c.memory import MemoryPrinter
from ka.ir import BOOL, U32, Block, Op, Scope, Value
from ka.ir.hints import ROLLED
from ka.ir.ops import ELEMENTWISE, GROUP_OPS, IDS


class CPrinter(MemoryPrinter):
    """Each op is spelt by the method of its name. After `statements`, the attributes say what they need declared."""

    reports = False

    def statements(self) -> tuple[list[str], list[str]]:
        """What defines the parameters and ids, and the code."""
        ids = self.ids.definitions()
        self._fill_local_arrays()
        self._block(self.plan.before)
        self._nested("{", self.plan.body, [])
        self._line("} done:;")
        self._block(self.plan.after)
        return [f"  {line}" for line in self._params + ids], self._lines

    # Control

    def _block(self, block: Block) -> None:
        enclosing = self._location
        for op in block.ops:
            self._location = op.location or enclosing
            if op.name in ELEMENTWISE:
                self._define(op.result, self._elementwise(op))
            elif op.name in IDS:
                self._define(op.result, self.ids.spell(op.name, op.attr, *map(self._name, op.args)))
            elif op.name in GROUP_OPS:
                self._group_op(op)
            else:
                getattr(self, f"_{op.name}")(op)
        self._location = enclosing

    def _nested(self, opening: str, block: Block, targets: Sequence[Value | str]) -> None:
        self._line(opening)
        self._indent += "  "
        self._block(block)
        for target, value in zip(targets, block.yields):
            self._line(f"{target if isinstance(target, str) else self._name(target)} = {self._name(value)};")
        self._indent = self._indent[:-2]

    def _if(self, op: Op) -> None:
        for result in op.results:
            self._line(f"{self._c_type(result)} {self._name(result)};")
        self._nested(f"if ({self._name(op.args[0])}) {{", op.blocks[0], op.results)
        if op.results or op.blocks[1].ops:
            self._nested("} else {", op.blocks[1], op.results)
        self._line("}")

    def _carry(self, op: Op, initial: Iterable[Value], params: Iterable[Value]) -> str:
        """Declares a loop's results. Each trip starts by copying them, so that it can assign them in any order."""
        copies = ""
        for result, value, param in zip(op.results, initial, params):
            self._line(f"{self._c_type(result)} {self._name(result)} = {self._name(value)};")
            copies += f" const {self._c_type(param)} {self._name(param)} = {self._name(result)};"
        return copies

    def _for(self, op: Op) -> None:
        (body,) = op.blocks
        copies = self._carry(op, op.args[1:], body.params[1:])
        i, count = self._name(body.params[0]), self._operand(op, op.args[0], self._held_as(op.args[0]))
        if op.attr == ROLLED:
            self._line("#pragma unroll 1")
        header = f"for ({self._c_type(body.params[0])} {i} = 0; {i} < {count}; {i}++) {{"
        self._nested(header + copies, body, op.results)
        self._line("}")

    def _loop(self, op: Op) -> None:
        (body,) = op.blocks
        copies = self._carry(op, op.args, body.params)
        again = self._name(Value(BOOL))
        waits = any(
            inner.name == "atomic" and inner.result in self.plan.used for inner in op.walk()
        )  # for another item
        # Were the exit plain to see, a compiler could move a lock's release behind the lanes that wait for it.
        self._line(f"{'volatile ' * waits}bool {again};")
        self._nested("do {" + copies, body, [again, *op.results])
        if waits and "check" in self.plan.body.op_names():  # the item that it waits for may have stopped
            peek = self.dialect.peek(U32, Scope.GLOBAL)
            faulted = self.scalars.helper("faulted", "bool", f"{self._global}u32 *p", f"return {peek} != 0;")
            self._line(f"  if ({again} && {faulted}({self._counter(reports.FAULT_CLAIM)})) goto done;")
        self._line(f"}} while ({again});")

    # Collectives

    def _barrier(self, op: Op) -> None:
        self._line(self.dialect.barrier)

    def _group_op(self, op: Op) -> None:
        type = op.result.type
        self.scratch[type] = max(self.scratch.get(type, 0), groups.scratch_size(self.scalars, op, self.items))
        value, *source = (self._as(arg, arg.type) for arg in op.args)
        operands = ", ".join([value, f"shared_{type}", "me", "items", *source])
        self._define(op.result, f"{groups.group_op(self.scalars, op)}({operands})")

    # Reports

    def _counter(self, word: int) -> str:
        return f"({self._global}u32 *)(reports + {word})"

    def _record(self, op: Op, payload: Sequence[Value]) -> str:
        """A call that writes the op's record."""
        self.reports = True
        words = [f"{self.dialect.word(TAG_WORD, self._spills)} + {op.attr}", *map(self._name, payload)]
        if op.name == "print":
            add, peek = atomics.atomic(self.scalars, "add", U32, Scope.GLOBAL), self.dialect.peek(U32, Scope.GLOBAL)
            room = f"""{self._global}u32 *const p = {self._counter(reports.PRINT_USED)};
if ({peek} > {reports.PRINT_WORDS}) return;
const u32 at = {reports.PRINT_RECORDS} + {add}(p, {len(words)});
if (at + {len(words)} > {reports.REPORT_WORDS}) return;"""
        else:
            swap = atomics.atomic(self.scalars, "cas", U32, Scope.GLOBAL)
            room = f"""if ({swap}({self._counter(reports.FAULT_CLAIM)}, 0, 1) != 0) return;
const u32 at = {reports.FAULT_RECORD};"""
        stores = " ".join(f"reports[at + {n}] = x{n};" for n in range(len(words)))
        parameters = f"{self._global}i64 *reports" + "".join(f", i64 x{n}" for n in range(len(words)))
        name = f"{'print' if op.name == 'print' else 'fault'}{len(words)}"
        function = self.scalars.helper(name, "void", parameters, f"{room}\n{stores}\n{self.dialect.after_report}")
        return f"{function}(reports, {', '.join(words)});"

    def _check(self, op: Op) -> None:
        self._line(f"if (!{self._name(op.args[0])}) {{ {self._record(op, op.args[1:])} goto done; }}")

    def _report(self, op: Op) -> None:
        self._line(self._record(op, op.args))

    _print = _report

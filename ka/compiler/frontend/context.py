"""The state of one trace: the IR written so far, and the variables of the function being inlined."""

from __future__ import annotations

import ast
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeAlias

from ka.compiler.frontend.guards import Guards
from ka.compiler.frontend.kinds import Kind
from ka.compiler.frontend.registry import hidden_modules
from ka.compiler.frontend.source import Source
from ka.compiler.frontend.storage import AliasEvent, SmallMemory
from ka.compiler.frontend.values import Mutable, Number
from ka.errors import CompileError
from ka.ir import BOOL, F32, F64, Builder, Const, Kernel, Memory, Op, Param, Type, Value, const
from ka.ir.ops import PURE
from ka.ir.sites import TextSite
from ka.location import Location
from ka.signature import Space

if TYPE_CHECKING:
    from ka.compiler.frontend.changes import Changes
    from ka.reads import Reader

Keywords: TypeAlias = dict[str, Any]

# The ways to reach a point: by running up to it, or by skipping to it after one of three statements.
RUNNING, CONTINUE, BREAK, RETURN = "running", "continue", "break", "return"

# Hidden variables. STOPPED: after any of the three. LEAVING: after `break` or `return`.
STOPPED, LEAVING, RETURNED, RESULT = "<stopped>", "<leaving>", "<returned>", "<result>"
NO_EXIT = {STOPPED: False, LEAVING: False, RETURNED: False}
UNASSIGNED = object()  # the first value of a variable in `Hints.tracked`


class Unreachable(Exception):
    """No item gets past this point: each has retired or faulted."""


class Unroll(Exception):
    """Asks the loop with this counter to start again, unrolled."""

    def __init__(self, counter: Value) -> None:
        self.counter = counter


class Restart(Exception):
    """Asks for the whole kernel to be traced again, since its `Hints` have grown."""


class Hints:
    """What earlier attempts to trace a kernel found that it needs."""

    def __init__(self) -> None:
        self.tracked: dict[ast.AST, list[str]] = {}  # by function: variables that only run time can tell are assigned
        self.unrolled: set[ast.AST] = set()  # loops that must run at compile time
        self.met_callables = False  # among the arguments: objects with `__call__`, or bound methods
        self.constant_callables = False  # those are taken as if in `ka.Static`
        self.met_flags = False  # among the members of arguments: bools
        self.constant_flags = False  # those are constants, so that a branch that they turn off is not compiled
        self.pinned: set[Any] = set()  # numbers of the launch that are constants from the start
        self.writable: set[Location | None] = set()  # where arrays of constants are made that the kernel then writes
        self.sized_views: set[str] = set()  # arrays whose views get constant lengths at once, before a join hides them
        self.by_reference: set[Location | None] = set()  # where arrays are made whose copy by a join would show


class Environment:
    """A function's variables at one point. `paths` has, for each way to get here, the names sure to be bound."""

    __slots__ = ("paths", "variables")

    def __init__(self, variables: dict[str, Any], paths: dict[str, set[str]]) -> None:
        self.variables = variables
        self.paths = paths

    def copy(self) -> Environment:
        return Environment(dict(self.variables), {way: set(names) for way, names in self.paths.items()})

    def assign(self, name: str, value: Any) -> None:
        self.variables[name] = value
        self.paths[RUNNING].add(name)

    def add_path(self, way: str, bound: set[str]) -> None:
        self.paths[way] = self.paths[way] & bound if way in self.paths else bound

    def resume(self, way: str) -> None:
        """Items that were skipping after a `continue` or `break` run again from here."""
        if way in self.paths:
            self.add_path(RUNNING, self.paths.pop(way))
        if way == BREAK:
            self.variables[LEAVING] = self.variables[RETURNED]
        self.variables[STOPPED] = self.variables[LEAVING]


class CallFrame:
    """One inlined call, or a comprehension. One defined inside the kernel has a `parent`."""

    def __init__(
        self,
        function: FunctionType,
        source: Source,
        name: str,
        variables: dict[str, Any],
        caller: Location | None,
        parent: CallFrame | None = None,
        local_names: Container[str] = (),
    ) -> None:
        self.function = function  # whose globals and cells it sees
        self.source = source
        self.name = name
        self.state = Environment({**variables, **NO_EXIT}, {RUNNING: set(variables)})
        self.caller = caller
        self.parent = parent
        self.local_names = local_names
        self.hidden = caller is not None and function.__globals__.get("__name__") in hidden_modules
        self.node: ast.FunctionDef | ast.Lambda | None = None  # the definition being run
        self.ends_kernel = False  # nothing follows its return
        self.may_return_value = True
        self.last_calls: Container[ast.AST] = ()  # calls that nothing follows
        self.has_closures = False
        self.finished = False
        # Of a generator: what takes its members, the variables that it keeps for that, and whether it may run out.
        self.consumer: Callable[[Any], None] | None = None
        self.lent: tuple[str, ...] = ()
        self.is_exhaustible = False


class Ending(NamedTuple):
    """Marks a call that is the kernel's last action, so that its `return` can retire the item."""

    may_return_value: bool


class Trace(Builder):
    """The evaluator supplies `call` and `inline`, through which operations on values run the user's code."""

    frame: CallFrame
    reader: Reader | None  # of the launch that is being traced, if that has objects among its arguments

    def __init__(self, kernel: Kernel, space: Space, hints: Hints) -> None:
        super().__init__(kernel)
        self.space = space
        self.hints = hints
        self.guards = Guards()
        self.answers: dict[Hashable, Any] = {}  # of the reads from arguments
        self.calls: list[tuple[ast.AST, Location | None]] = []  # the functions being inlined, and from where
        # The calls and unrolled trips that lead here. Trip n is ~n in a loop that the user did not unroll.
        self.path: tuple[tuple[Any, int], ...] = ()
        self.statements = 0
        self.loop_depth = 0  # of run-time loops
        self.changes: Changes | None = None  # of the innermost run-time branch or loop
        self.rules: list[Any] = []  # the functions whose custom rules are being traced
        self.narrowed_at: Location | None = None  # arithmetic on Python floats, on a device without float64
        self.local_arrays: dict[Hashable, Memory] = {}
        self.tables: dict[Hashable, Memory] = {}
        self.columns: dict[int, tuple[Any, list[Any]]] = {}  # by address: a captured array, and its constants
        self.private_arrays: list[Memory] = []
        self.small_memories: list[SmallMemory] = []
        self.uses: list[Any] = []  # of arrays, in the innermost run-time loop: see Note [Small arrays]
        self.has_copies = False  # among those uses
        self.pinned: dict[Value, Const] = {}  # what has joined the signature
        self.slices: dict[Value, tuple[Value, ...]] = {}  # by their run-time lengths: see `extents.window`
        self.pins_lengths = False  # a comprehension's length may join the signature, as it is for an array
        self.settled: dict[Hashable, Any] = {}  # the types that loops carried when last traced
        # While a loop is first traced with a variable still None: errors of branches that may need a later trip.
        self.deferred: list[CompileError] | None = None
        self.short_loops: list[Value] = []  # counters of the enclosing loops that could be unrolled
        self.entered_loops: list[ast.AST] = []  # the enclosing `while` loops whose first test is a constant
        self.constant_loops: dict[Op, ast.AST] = {}  # finished loops that may only be working out a constant
        self.unrolled_on_demand: set[Hashable] = set()
        self.narrowed: dict[Hashable, Value | None] = {}

    def call(
        self, function: Any, args: list[Any], keywords: Keywords | None = None, ending: Ending | None = None
    ) -> Any:
        raise NotImplementedError

    def inline(self, function: FunctionType, args: list[Any], keywords: Keywords, ending: Ending | None = None) -> Any:
        """Run the function's body, whatever rule or signature it has."""
        raise NotImplementedError

    def at(self, node: Any) -> None:
        """Attribute what follows to `node`."""
        frame = self.frame
        if frame.hidden:
            self.location = frame.caller
            return
        source = frame.source
        line = node.lineno + source.line_offset
        text = source.lines[line - 1].rstrip("\n")
        start, end = node.col_offset, node.end_col_offset if node.end_lineno == node.lineno else 4 * len(text)
        if not text.isascii():  # the tree counts bytes
            start, end = (len(text.encode()[:offset].decode(errors="ignore")) for offset in (start, end))
        self.location = Location(source.file, line, frame.name, text, start, min(end, len(text)), frame.caller)

    def refuse(self, message: str) -> NoReturn:
        raise CompileError(message, self.location)

    @contextmanager
    def entering(self, frame: CallFrame, step: tuple[Any, int]) -> Iterator[None]:
        location, outer = self.location, (self.frame, self.path)
        self.frame, self.path = frame, (*self.path, step)
        try:
            yield
        finally:
            self.frame, self.path = outer
        self.location = location

    def observe_groups(self) -> None:
        """From here on the workgroup's shape is part of the code."""
        sized = zip(self.kernel.axes, self.space.workgroup)
        self.kernel.axes = tuple(axis._replace(workgroup=const(size)) for axis, size in sized)

    def storage(self, kind: Kind) -> Type:
        """The IR type of a number's parts."""
        return F32 if kind.weak and kind.type is F64 and not self.space.has_float64 else kind.type

    def note_arithmetic(self, kind: Kind) -> None:
        if self.narrowed_at is None and self.storage(kind) is not kind.type:
            self.narrowed_at = self.location

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        if a.type is BOOL and a is not b:
            if isinstance(b, Const):
                return self.op("or", self.op("not", condition), a) if b.value else self.op("and", condition, a)
            if isinstance(a, Const):
                return self.op("or", condition, b) if a.value else self.op("and", self.op("not", condition), b)
        return super().select(condition, a, b)

    def note_use(self, kind: str, root: Any = None) -> None:
        last = self.uses[-1] if self.uses else None
        if not (type(last) is AliasEvent and last.root is root and last.kind == kind):
            self.uses.append(AliasEvent(kind, root, None, self.location))

    def store(self, memory: Memory, indices: Sequence[Value], value: Value) -> None:
        self.note_use("write", memory)
        super().store(memory, indices, value)

    def atomic(self, kind: str, memory: Memory, indices: Sequence[Value], *operands: Value) -> Value:
        self.note_use("write", memory)
        self.note_use("wait")
        return super().atomic(kind, memory, indices, *operands)

    def check(self, ok: Value, error: str, pieces: Sequence[Any], payload: Sequence[Value] = ()) -> None:
        """Fault with the exception named `error` unless `ok`."""
        if ok is not const(True, BOOL):
            self.emit("check", (ok, *payload), attr=TextSite(error, tuple(pieces), self.location))

    def prefer_constant(self, value: Any) -> None:
        """If unrolling short loops would make `value` a constant, have the outermost of them do so."""
        if not (self.short_loops and isinstance(value, Number)):
            return
        pending, seen = list(value.parts), set()
        while pending:
            part = pending.pop()
            if part not in seen and not isinstance(part, Const):
                seen.add(part)
                if part.op and part.op.name in PURE and part.op.args:
                    pending += part.op.args
                elif part not in self.short_loops:
                    return
        raise Unroll(next(counter for counter in self.short_loops if counter in seen))

    def try_unrolling(self) -> None:
        """The last resort before an error that a run-time loop may have caused."""
        if self.short_loops:
            raise Unroll(self.short_loops[-1])

    def try_constant_loops(self, *wanted: Value) -> None:
        """The last resort before saying that something, which may be `wanted`, must be known at compile time."""
        loops, pending, seen = set(self.entered_loops[-1:]), [value.op for value in wanted], set()
        while pending:
            if (op := pending.pop()) is None or op in seen:
                continue
            seen.add(op)
            pending += [arg.op for arg in op.args]
            if op in self.constant_loops:
                loops.add(self.constant_loops[op])
        if not loops <= self.hints.unrolled:
            self.hints.unrolled |= loops
            raise Restart

    def require_changeable(self, value: Mutable, what: str) -> None:
        if value.owner is self.block:
            return
        self.try_unrolling()
        self.try_constant_loops()
        if value.owner is None:
            self.refuse(
                f"this {what} cannot be changed here: it is an argument, or a run-time branch or loop chose it. "
                "Change a copy, as from list() or dataclasses.replace(), or store into an array."
            )
        self.refuse(
            f"a {what} cannot be changed in length or order inside a run-time loop or branch. "
            "Give it all its members first, or use ka.private_array."
        )


def is_everywhere(value: Value) -> bool:
    """Whether the value is in scope in every block."""
    return isinstance(value, Const | Param)

"""Spells group ops: on warp shuffles where there are any, else through local memory alone.

Each helper takes the item's value `a`, a local array `s`, the item's local linear id `me`, and the group's size
`n`, which is usually a constant. Each starts its use of `s` with a barrier, so one array serves all ops of a type.
"""

from __future__ import annotations

from ka.compiler.gpu.c import ptx
from ka.compiler.gpu.c.dialect import C_TYPES, STORED_TYPES, unsigned
from ka.compiler.gpu.c.scalars import Scalars
from ka.ir import BOOL, U64, Op, Scope, Type
from ka.ir.hints import WARP

_WARP = """const int lane = me & 31, width = n % 32 == 0 || (me | 31) < n ? 32 : n & 31;
const u32 lanes = ~0U >> (32 - width);
"""
_ROW = 16  # without shuffles, one item folds this many values


def shuffle(scalars: Scalars, mode: str, type: Type) -> str:
    """The name of a function `(lanes, a, b)`, as `ptx.shuffle`."""
    word = scalars.helper(f"shuffle_{mode}", "u32", "u32 lanes, u32 a, int b", ptx.shuffle(mode))
    bits = scalars.bitcast("a", type, unsigned(type))
    moved = f"{word}(lanes, (u32){bits}, b)"
    if type.size == 8:
        moved = f"((u64){word}(lanes, (u32)({bits} >> 32), b) << 32 | {moved})"
    body = f"return {scalars.bitcast(moved, U64, type)};"
    return scalars.helper(f"shuffle_{mode}_{type}", C_TYPES[type], f"u32 lanes, {C_TYPES[type]} a, int b", body)


def _stays_in_warp(scalars: Scalars, op: Op) -> bool:
    return bool(scalars.dialect.ptx_version and op.name == "group_broadcast" and op.attr and op.attr.width <= WARP)


def scratch_size(scalars: Scalars, op: Op, items: int) -> int:
    if _stays_in_warp(scalars, op):
        return 1  # never touched
    return -(-items // 32) if scalars.dialect.ptx_version and op.name != "group_broadcast" else items


def group_op(scalars: Scalars, op: Op) -> str:
    """The helper's name. A broadcast's takes the source's position last."""
    type, dialect = op.result.type, scalars.dialect
    kind = op.attr if op.name == "group_reduce" else "add"
    if type is BOOL:
        kind = "and" if kind == "min" else "or"
    spelling = _GroupSpelling(scalars, kind, type)
    parameters = f"{C_TYPES[type]} a, {dialect.spaces[Scope.LOCAL]}{STORED_TYPES[type]} *s, int me, int n"
    if _stays_in_warp(scalars, op):
        kind, body, parameters = "warp", spelling.warp_broadcast(), f"{parameters}, i64 from"
    elif op.name == "group_broadcast":
        body, parameters = spelling.broadcast(), f"{parameters}, i64 from"
    elif dialect.ptx_version:
        body = spelling.warp_reduce() if op.name == "group_reduce" else spelling.warp_scan()
    else:
        body = spelling.reduce() if op.name == "group_reduce" else spelling.scan()
    return scalars.helper(f"{op.name}_{kind}_{type}", C_TYPES[type], parameters, body)


class _GroupSpelling:
    def __init__(self, scalars: Scalars, kind: str, type: Type) -> None:
        self.scalars, self.kind, self.type = scalars, kind, type
        self.barrier = scalars.dialect.barrier

    def join(self, a: str, b: str) -> str:
        return self.scalars.elementwise(self.kind, self.type, a, b)

    def move(self, mode: str, lane: str) -> str:
        return f"{shuffle(self.scalars, mode, self.type)}(lanes, a, {lane})"

    def share(self, store: str = "s[me] = a;") -> str:
        return f"{self.barrier}\n{store}\n{self.barrier}"

    def broadcast(self) -> str:
        return f"{self.share()}\nreturn s[(u64)from < (u64)n ? (int)from : 0];"

    def warp_broadcast(self) -> str:
        """Only an inactive item can name a lane that the warp lacks, and it ignores what it gets."""
        return f"{_WARP}return {self.move('idx', '(int)from & 31')};"

    def warp_reduce(self) -> str:
        return f"""{_WARP}for (int d = 16; d > 0; d >>= 1) {{
  const {C_TYPES[self.type]} b = {self.move("down", "d")};
  if (width == 32 || lane + d < width) a = {self.join("a", "b")};
}}
if (n <= 32) return {self.move("idx", "0")};
{self.share("if (lane == 0) s[me >> 5] = a;")}
a = s[0];
for (int w = 1; 32 * w < n; w++) a = {self.join("a", "s[w]")};
return a;"""

    def warp_scan(self) -> str:
        return f"""{_WARP}for (int d = 1; d < 32; d <<= 1) {{
  const {C_TYPES[self.type]} b = {self.move("up", "d")};
  if (lane >= d) a = {self.join("b", "a")};
}}
if (n <= 32) return a;
{self.share("if (lane == width - 1) s[me >> 5] = a;")}
for (int w = (me >> 5) - 1; w >= 0; w--) a = {self.join("s[w]", "a")};
return a;"""

    def _scan_rows(self) -> str:
        """Leaves in `s` the inclusive scan of each row."""
        return f"""{self.share()}
if (me % {_ROW} == 0)
  for (int k = me + 1; k < me + {_ROW} && k < n; k++) s[k] = {self.join("s[k - 1]", "s[k]")};
{self.barrier}"""

    def reduce(self) -> str:
        return f"""{self._scan_rows()}
a = s[n - 1];
for (int k = {_ROW - 1}; k < n - 1; k += {_ROW}) a = {self.join("a", "s[k]")};
return a;"""

    def scan(self) -> str:
        return f"""{self._scan_rows()}
a = s[me];
for (int k = {_ROW - 1}; k < me; k += {_ROW}) a = {self.join("s[k]", "a")};
return a;"""

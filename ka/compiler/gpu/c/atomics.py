"""Spells atomics. What the device lacks is a compare-and-swap loop on the word that holds the element."""

from __future__ import annotations

from collections.abc import Iterator

from ka.compiler.gpu.c import ptx
from ka.compiler.gpu.c.dialect import STORED_TYPES, unsigned
from ka.compiler.gpu.c.groups import shuffle
from ka.compiler.gpu.c.scalars import Scalars
from ka.ir import BOOL, U8, U32, U64, Scope, Type

_ON_BOOLS = {"add": "or", "max": "or", "min": "and"}


def atomic(scalars: Scalars, kind: str, type: Type, scope: Scope, used: bool = True) -> str:
    """The name of a function of a pointer and the operands, which returns the old value if that is `used`."""
    if type is BOOL:
        kind, type = _ON_BOOLS.get(kind, kind), U8
    dialect, element = scalars.dialect, STORED_TYPES[type]
    if type.size < 4:
        body = None
    elif kind in ("cas", "exchange") and type.kind != "u":
        bits = unsigned(type)
        operands = "".join(f", {scalars.bitcast(name, type, bits)}" for name in "ab"[: 1 + (kind == "cas")])
        call = f"{atomic(scalars, kind, bits, scope)}(({dialect.spaces[scope]}{bits} *)p{operands})"
        body = f"return {scalars.bitcast(call, bits, type)};"
    else:
        body = dialect.atomic(kind, type, scope, used)
    parameters = f"{dialect.spaces[scope]}{element} *p, {element} a" + f", {element} b" * (kind == "cas")
    name = f"{'atomic' if used else 'update'}_{kind}_{scope.value}_{type}"
    return scalars.helper(name, element, parameters, body or _retry_loop(scalars, kind, type, scope))


def updated(scalars: Scalars, kind: str, type: Type, old: str, *operands: str) -> str:
    """What an atomic leaves in its cell."""
    if kind == "exchange":
        return operands[0]
    if kind == "cas":
        old_bits, expected = (scalars.bitcast(value, type, unsigned(type)) for value in (old, operands[0]))
        return f"{old_bits} == {expected} ? {operands[1]} : {old}"
    return scalars.elementwise(_ON_BOOLS.get(kind, kind) if type is BOOL else kind, type, old, *operands)


def _retry_loop(scalars: Scalars, kind: str, type: Type, scope: Scope) -> str:
    space, element, bits = scalars.dialect.spaces[scope], STORED_TYPES[type], unsigned(type)
    word = U64 if type.size == 8 else U32
    new_bits = scalars.bitcast("now", type, bits)
    if type.size < 4:
        opening = f"const int skip = (int)((size_t)p & 3);\np = ({space}{element} *)(({space}u8 *)p - skip);\n"
        old_bits = f"({bits})(seen >> 8 * skip)"
        new_bits = f"(seen & ~({(1 << type.bits) - 1}U << 8 * skip)) | (u32){new_bits} << 8 * skip"
    else:
        opening, old_bits = "", "seen"
    return f"""{opening}{word} seen = {scalars.dialect.peek(word, scope)};
for (;;) {{
  const {element} old = {scalars.bitcast(old_bits, bits, type)};
  const {element} now = {updated(scalars, kind, type, "old", *"ab"[: 1 + (kind == "cas")])};
  const {word} wanted = {new_bits};
  if (wanted == seen) return old;
  const {word} found = {atomic(scalars, "cas", word, scope)}(({space}{word} *)p, seen, wanted);
  if (found == seen) return old;
  seen = found;
}}"""


def colliding_adds(scalars: Scalars, type: Type, scope: Scope, offset: Type, count: int) -> str:
    """The name of a function of `at`, then of `count` pointers and values, which adds each value at `pointer + at`.

    Nothing promises that a warp is together here, or in the same trip of a loop, so it looks.
    """
    add, element = atomic(scalars, "add", type, scope, used=False), STORED_TYPES[type]
    pointer = f"{scalars.dialect.spaces[scope]}{element} *"
    lines = [f"{add}(p{n} + at, a{n});" for n in range(count)]
    if scalars.dialect.ptx_version:
        active = scalars.helper("active_lanes", "u32", "void", ptx.ACTIVE_LANES)
        agree = scalars.helper("all_lanes", "bool", "bool a", ptx.ALL_LANES)
        lines = [
            f"if ({active}() == ~0U && {agree}(at == {shuffle(scalars, 'idx', offset)}(~0U, at, 0))) {{",
            *(f"  {line}" for line in _deal_sums(scalars, type, count)),
            f"  if (mine0) {add}(p0 + at, a0);",
            "  return;",
            "}",
            *lines,
        ]
    parameters = f"{offset} at" + "".join(f", {pointer}p{n}, {element} a{n}" for n in range(count))
    return scalars.helper(f"colliding_adds{count}_{offset}_{scope.value}_{type}", "void", parameters, "\n".join(lines))


def _deal_sums(scalars: Scalars, type: Type, count: int) -> Iterator[str]:
    """Leaves each of the warp's sums in `a0`, and its pointer in `p0`, of one lane: the one where `mine0` holds.

    At each step two lanes share out their values, and each goes on with the sums of its half.
    """
    swap, element = shuffle(scalars, "bfly", type), STORED_TYPES[type]
    yield f"const u32 lane = {scalars.helper('lane', 'u32', 'void', ptx.LANE)}();"
    yield f"bool up, {', '.join(f'mine{n} = true' for n in range(count))};"
    yield f"{element} kept, taken;"
    for distance in (16, 8, 4, 2, 1):
        yield f"up = (lane & {distance}) != 0;"
        half = (count + 1) // 2
        for n in range(half):
            if (other := n + half) < count:
                yield f"kept = up ? a{other} : a{n}; taken = {swap}(~0U, up ? a{n} : a{other}, {distance});"
                yield f"p{n} = up ? p{other} : p{n}; mine{n} = up ? mine{other} : mine{n};"
            else:
                yield f"kept = a{n}; taken = {swap}(~0U, a{n}, {distance}); mine{n} = mine{n} && !up;"
            yield f"a{n} = {scalars.elementwise('add', type, 'kept', 'taken')};"
        count = half

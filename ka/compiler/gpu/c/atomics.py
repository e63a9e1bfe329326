"""Spells atomics. What the device lacks is a compare-and-swap loop on the word that holds the element."""

from __future__ import annotations

from ka.compiler.gpu.c.dialect import STORED_TYPES, unsigned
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

"""Cuts long basic blocks, as LLVM's schedulers take time that grows with the square of a block's length."""

from __future__ import annotations

import re

MAX_BLOCK = 600  # instructions; far more than a processor looks ahead
_SOURCE = re.compile(r", %(\w+)\]")  # of a phi's value


def cut_long_blocks(lines: list[str]) -> list[str]:
    """Of a function, after its allocas. A jump of empty assembly is free, and LLVM does not merge across it."""
    if len(lines) <= MAX_BLOCK:
        return lines
    cut: list[str] = []
    ends: dict[str, str] = {}  # the last piece of each block that was cut
    label, length = "entry", 0
    for line in lines:
        if line.endswith(":"):
            label, length = line[:-1], 0
        elif " = phi " not in line:
            length += 1
            if length > MAX_BLOCK:
                ends[label], length = f"cut{len(cut)}", 0
                cut += (f'callbr void asm sideeffect "", ""() to label %{ends[label]} []', f"{ends[label]}:")
        cut.append(line)
    if not ends:
        return lines
    return [_SOURCE.sub(lambda m: f", %{ends.get(m[1], m[1])}]", line) if " = phi " in line else line for line in cut]

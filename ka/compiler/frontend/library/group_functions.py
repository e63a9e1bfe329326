"""A scan with the user's own operation, written in the kernel language. It is compiled, never run."""

from __future__ import annotations

from typing import Any

from ka.compiler.frontend import registry
from ka.ir.hints import WARP
from ka.language import local_linear_id


def scan_run(op: Any, x: Any, previous: Any, width: Any, run_start: Any, shuffle: Any) -> Any:
    """Pointer jumping, which needs no identity and reads only active items.

    `x` covers the active items after `previous`, up to this one, and each trip doubles their number. The first trips
    stay within a warp. After them `previous` is the last active item of an earlier warp, so the rest join whole warps.
    """
    for reach, span in ((min(width, WARP), min(width, WARP)), (width, width // WARP)):
        for _ in range(max(span.bit_length() - 1, 0)):
            joins = previous >= run_start(reach)
            earlier, further = shuffle((x, previous), previous if joins else local_linear_id(), reach)
            if joins:
                x, previous = op(earlier, x), further
    return x


registry.define(globals())

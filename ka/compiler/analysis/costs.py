"""Rough costs of pure ops, in additions, for deciding what is worth running speculatively."""

from __future__ import annotations

from ka.ir import Op
from ka.ir.ops import ELEMENTWISE

_SIMPLE = "add sub mul mul_zero fma neg abs min max and or xor not shl shr eq ne lt le copysign floor ceil trunc rint"
_COSTS = dict.fromkeys(ELEMENTWISE, 20) | dict.fromkeys(_SIMPLE.split(), 1) | {"div": 8, "sqrt": 8}


def cost(op: Op) -> int:
    return _COSTS.get(op.name, 1)

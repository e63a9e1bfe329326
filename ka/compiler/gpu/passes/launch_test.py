"""What the fast variant assumes of the argument block, gathered into a Python function for the host to run."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TypeAlias

from ka.abi.block import FIRST_AXIS_WORD, axis_word, layout
from ka.compiler.analysis.linear import LinearForm
from ka.compiler.gpu.program import quotients
from ka.ir import Const, Kernel, Param, Value

Number: TypeAlias = LinearForm[str]  # known at launch: over the block's words and what is computed from them
INT32_MAX = (1 << 31) - 1
_TYPICAL = 1000
_TYPICAL_AXIS = (_TYPICAL, 0, 1, 16, 64)


def number(value: int) -> Number:
    return LinearForm({}, value)


class LaunchTest:
    """Each number also has a value in a made-up, typical launch: it tells what is worth assuming, never what holds."""

    number = staticmethod(number)  # so that this is an `intervals.EndArithmetic`

    def __init__(self, kernel: Kernel) -> None:
        self._words = layout(kernel).params
        self._typical = {f"w{word}": _TYPICAL for word in self._words.values()}
        self._scalars = {self._words[scalar] for scalar in kernel.scalars}
        self._typical |= {f"h{word}": _TYPICAL for word in self._scalars}
        self._unsigned: set[str] = set()
        for axis in kernel.axes:
            for value, typical in zip(axis, _TYPICAL_AXIS):
                self._typical.update(dict.fromkeys(self.word(value).terms, typical))
        extents = [extent for array in kernel.arrays for extent in array.shape]
        for value in extents + [value for axis in kernel.axes for value in (axis.size, axis.workgroup, axis.groups)]:
            self._unsigned.update(self.word(value).terms)
        self._always = set(range(FIRST_AXIS_WORD, axis_word(len(kernel.axes))))
        self._names: dict[str, str] = {}  # of each computed number, by its expression
        self._margins: dict[tuple[tuple[str, ...], tuple[str, ...]], int] = {}

    def word(self, value: Value) -> Number:
        """A constant or a parameter."""
        return number(value.value) if isinstance(value, Const) else LinearForm({f"w{self._words[value]}": 1})

    def ends(self, param: Param) -> tuple[Number, Number]:
        """A scalar argument has two, so that one test can cover a run of values, such as the steps of a time loop."""
        word = self._words[param]
        return self.word(param), LinearForm({f"{'h' if word in self._scalars else 'w'}{word}": 1})

    def typical(self, value: Number) -> int:
        return value.constant + sum([self._typical[name] * factor for name, factor in value.terms.items()])

    def known(self, value: Number) -> int | None:
        return None if value.terms else value.constant

    def never_negative(self, value: Number) -> bool:
        return value.constant >= 0 and all(f > 0 and name in self._unsigned for name, f in value.terms.items())

    def least(self, a: Number, b: Number) -> Number:
        if self.never_negative(b - a) or self.never_negative(a - b):
            return a if self.never_negative(b - a) else b
        return self._computed(f"min({a}, {b})", min(self.typical(a), self.typical(b)))

    def greatest(self, a: Number, b: Number) -> Number:
        if self.never_negative(b - a) or self.never_negative(a - b):
            return b if self.never_negative(b - a) else a
        return self._computed(f"max({a}, {b})", max(self.typical(a), self.typical(b)))

    def product(self, a: Number, b: Number) -> Number:
        if not a.terms or not b.terms:
            return a * b.constant if a.terms else b * a.constant
        return self._computed(f"({a}) * ({b})", self.typical(a) * self.typical(b))

    def magnitude(self, a: Number) -> Number:
        return self._computed(f"abs({a})", abs(self.typical(a))) if a.terms else number(abs(a.constant))

    def quotient_range(self, *ends: Number) -> tuple[Number, Number]:
        """Takes the two ends of the dividend, then those of the divisor."""
        typical = quotients(*map(self.typical, ends))
        if not any(end.terms for end in ends):
            return number(min(typical)), number(max(typical))
        call = f"quotients({', '.join(map(str, ends))})"
        return self._computed(f"min({call})", min(typical)), self._computed(f"max({call})", max(typical))

    def _computed(self, expression: str, typical: int) -> Number:
        name = self._names.setdefault(expression, f"t{len(self._names)}")
        self._typical[name] = typical
        return LinearForm({name: 1})

    def require(self, *alternatives: Number, unless: Sequence[Number] = ()) -> None:
        """Some alternative, or some number in `unless`, is not negative."""
        if any(map(self.never_negative, alternatives)):
            return
        # A stencil's many requirements differ by a constant alone, and only the tightest is kept.
        margin = alternatives[0].constant
        key = tuple([str(value - margin) for value in alternatives]), tuple(map(str, unless))
        self._margins[key] = min(self._margins.get(key, margin), margin)

    def require_int32(self, low: Number, high: Number) -> None:
        self.require(low + (INT32_MAX + 1))
        self.require(number(INT32_MAX) - high)

    def source(self) -> tuple[str, tuple[int, ...], int]:
        """The function `fits`, the words that it takes, and how many of those are scalars.

        The scalars come last. Their words are their low ends, and their high ends follow.
        """
        lines = []
        for (alternatives, unless), margin in self._margins.items():
            failures = [f"{value} < {-margin}" for value in alternatives] + [f"{value} < 0" for value in unless]
            lines.append(f"if {' and '.join(failures)}: return False")
        needed = set(re.findall(r"[htw]\d+", " ".join(lines)))
        definitions = []
        for expression, name in reversed(self._names.items()):
            if name in needed:
                needed.update(re.findall(r"[htw]\d+", expression))
                definitions.append(f"{name} = {expression}")
        words = sorted(self._always | {int(name[1:]) for name in needed if name[0] != "t"})
        highs = [f"h{word}" for word in words if word in self._scalars]
        header = f"def fits({', '.join([f'w{word}' for word in words] + highs)}):"
        return "\n    ".join([header, *reversed(definitions), *lines, "return True"]) + "\n", tuple(words), len(highs)

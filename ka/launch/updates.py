"""Settles, for each launch, what the analysis of updates leaves open: which adds are atomic, and any races."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ka.abi import block
from ka.memory.overlap import Overlaps
from ka.tracked import at_run_time, example, primal, tied

if TYPE_CHECKING:
    from ka.compiler.passes.updates import Verdict
    from ka.ir import Kernel, Memory, Value
    from ka.launch.record import Launch
    from ka.memory.arrays import Array

_MAX_VERDICTS = 1024


class Updates(dict[Overlaps, "Case"]):
    """The updates of one traced kernel, for each way in which its arrays overlap."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    def __missing__(self, overlaps: Overlaps) -> Case:
        kernel = self._kernel.with_body(self._kernel.body)
        kernel.overlaps = overlaps
        loaded, stored = ({op.memory for op in kernel.body.walk() if op.name == name} for name in ("load", "store"))
        return self.setdefault(overlaps, Case(kernel) if loaded.isdisjoint(stored) else _Updating(kernel))


class Case:
    """A kernel that stores into nothing that it loads."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    def settle(self, ranges: Sequence[range], arrays: Sequence[Array], scalars: Sequence[Any]) -> frozenset[Memory]:
        """The arrays whose adds must be atomic in this launch. Raises `RaceError` if items would lose updates."""
        return frozenset()

    def kernel_with(self, atomic: frozenset[Memory]) -> Kernel:
        return self._kernel

    def guard(self, launch: Launch) -> tuple[list[int], Callable[[tuple[int, ...]], bool] | None]:
        """Words of the argument block, and a test of them that says whether the code of `launch` suits a launch."""
        return [], None


class _Updating(Case):
    def __init__(self, kernel: Kernel) -> None:
        from ka.compiler.passes.updates import UpdateAnalysis

        super().__init__(kernel)
        self._analysis = analysis = UpdateAnalysis(kernel)
        known: list[Value] = [value for axis in kernel.axes for value in (axis.size, axis.start, axis.step)]
        known += [*[extent for array in kernel.arrays for extent in array.shape[: array.ndim]], *kernel.scalars]
        watched = self._watched = {n: value for n, value in enumerate(known) if value in analysis.parameters}

        @functools.lru_cache(_MAX_VERDICTS)
        def verdict(numbers: tuple[int, ...]) -> Verdict:
            given: dict[Any, int] = dict(zip(watched.values(), numbers))
            for axis, width in zip(kernel.axes, kernel.workgroup or ()):
                given[axis.groups] = -(-given[axis.size] // width)
            return analysis.judge(given)

        self._verdict = verdict

    def settle(self, ranges: Sequence[range], arrays: Sequence[Array], scalars: Sequence[Any]) -> frozenset[Memory]:
        if not (self._watched and all(ranges)):
            return self._analysis.may_be_atomic
        known = [number for ids in ranges for number in (len(ids), ids.start, ids.step)]
        known += [*[extent for array in arrays for extent in array.shape], *scalars]
        numbers = [known[n] for n in self._watched]
        atomic, collision = self._verdict(tuple([int(example(number)) for number in numbers]))
        if any(type(number) is not int for number in numbers):  # a replay needs the same verdict, not the same numbers
            tied(at_run_time(self._atomic_mask, *map(primal, numbers)))
        if collision:
            raise self._analysis.refusal(collision)
        return atomic

    def _atomic_mask(self, *numbers: Any) -> int:
        """A bit for each array whose adds must be atomic, or -1 for a race."""
        atomic, collision = self._verdict(tuple(map(int, numbers)))
        return -1 if collision else sum(1 << n for n, array in enumerate(self._kernel.arrays) if array in atomic)

    def kernel_with(self, atomic: frozenset[Memory]) -> Kernel:
        return self._analysis.with_atomics(atomic) if atomic else self._kernel

    def guard(self, launch: Launch) -> tuple[list[int], Callable[[tuple[int, ...]], bool] | None]:
        atomic = self.settle(launch.ranges, launch.arrays, launch.scalars)
        if atomic == self._analysis.may_be_atomic and not self._analysis.collisions:
            return [], None

        @functools.lru_cache(_MAX_VERDICTS)  # so a known answer runs no Python
        def suits(numbers: tuple[int, ...]) -> bool:
            verdict = self._verdict(numbers)
            return verdict.atomic <= atomic and not verdict.collision

        words = block.layout(self._kernel).params
        return [words[value] for value in self._watched.values()], suits

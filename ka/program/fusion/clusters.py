"""Gathers launches into clusters, each of which can run as one launch.

A launch moves back to join the last cluster that it depends on, and the others that it depends on move forward to join
it if nothing in between needs them. Nothing crosses an entry that may fault, print or run Python.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from itertools import pairwise

from ka.compiler.fusion.bodies import Ints, inner_sizes
from ka.program.fusion.members import SMALL, Fusibles, Member, OperandView
from ka.program.record import Entry, ProgramBuffer, Record
from ndrange import MAX_RANK

_REACH = 16  # clusters that a launch may pass: it bounds the search, and how much longer a buffer may live
_MAX_MEMBERS, MAX_OPS, _MAX_INPUTS, MAX_SCALARS = 64, 800, 24, 64  # for compile time, registers and parameters
_VECTOR = 16  # items. A shorter last axis would leave lanes idle


class Cluster:
    def __init__(self, entry: Entry, member: Member | None, index: int) -> None:
        self.entry, self.index = entry, index  # the entry stands for it if it has no members
        self.members = [member] if member else []
        self.shape = member.body.shape if member else ()
        self.accesses: dict[ProgramBuffer, list[OperandView]] = {}
        self.dependents: set[Cluster] = set()
        self.merged_into: Cluster | None = None
        self.ops = self.scalars = self.inputs = 0
        if member:
            self.ops, self.scalars = member.body.size, len(member.launch.scalars)
            self.inputs = sum(access.operand.reads for access in member.accesses)
            for access in member.accesses:
                self.accesses.setdefault(access.view.buffer, []).append(access)

    @property
    def current(self) -> Cluster:
        return self.merged_into.current if self.merged_into else self

    def absorb(self, other: Cluster, is_host: bool) -> bool:
        """Take the members of an earlier or later cluster, if the two can run as one."""
        if not (self.members and other.members) or not (shape := _common_shape(self.shape, other.shape)):
            return False
        first, second = (self, other) if self.index < other.index else (other, self)
        bodies = self.members[0].body, other.members[0].body
        if (
            bodies[0].kernel.fastmath != bodies[1].kernel.fastmath
            or (is_host and any(body.has_atomics for body in bodies))  # they may cost the whole kernel its vectors
            or len(self.members) + len(other.members) > _MAX_MEMBERS
            or self.ops + other.ops > MAX_OPS
            or self.scalars + other.scalars > MAX_SCALARS
        ):
            return False
        inputs = first.inputs
        for buffer, later in second.accesses.items():
            earlier = first.accesses.get(buffer, ())
            if any(a.clashes(b) for a in earlier for b in later):
                return False
            firsts = {access.view: access.operand.reads for access in reversed(later)}
            inputs += sum(reads and all(view != a.view for a in earlier) for view, reads in firsts.items())
        if inputs > _MAX_INPUTS:
            return False
        for buffer, later in second.accesses.items():
            first.accesses.setdefault(buffer, []).extend(later)
        self.members, self.accesses = first.members + second.members, first.accesses
        self.shape, self.inputs, other.merged_into = shape, inputs, self
        self.ops += other.ops
        self.scalars += other.scalars
        self.dependents |= other.dependents
        return True


@functools.lru_cache(1024)
def _common_shape(a: Ints, b: Ints) -> Ints | None:
    """The range whose axes split those of both, with the items in the same order."""
    size = math.prod(a)
    if a == b or size != math.prod(b):
        return a if a == b else None
    cuts = sorted({size, *inner_sizes(a), *inner_sizes(b)}, reverse=True)
    if len(cuts) > MAX_RANK + 1 or any(outer % inner for outer, inner in pairwise(cuts)):
        return None
    shape = tuple([outer // inner for outer, inner in pairwise(cuts)])
    return shape if shape[-1] >= _VECTOR or size <= _VECTOR**2 or a[-1] == b[-1] else None


def clusters_of(record: Record, members: Fusibles, joins_siblings: bool) -> list[Cluster]:
    """In an order in which they may run. Siblings are independent, but read the same buffer or are small."""
    is_host = record.backend.device.is_host
    clusters: list[Cluster] = []
    writers: dict[ProgramBuffer, Cluster] = {}
    readers: dict[ProgramBuffer, dict[Cluster, None]] = {}  # since the last write
    floor, seen = 0, {*record.inputs, *record.outputs}
    for entry in record.entries:
        (uses, reports), member = members.describe(entry)
        new, floor = Cluster(entry, member, len(clusters)), max(floor, len(clusters) - _REACH)
        earlier = [writers[use.view.buffer] for use in uses if (use.reads or use.writes) and use.view.buffer in writers]
        earlier += [reader for use in uses if use.writes for reader in readers.pop(use.view.buffer, ())]
        needed = sorted({each for old in earlier if (each := old.current).index >= floor}, key=lambda each: -each.index)
        hosts = needed[:1]
        if joins_siblings and member:
            hosts += _siblings(new, clusters[needed[0].index + 1 if needed else floor :], is_host)
        home = next((host for host in hosts if host.absorb(new, is_host)), new)
        if home is new:
            clusters.append(new)
        for each in needed:
            each.dependents.add(home)
        for each in needed:
            waiting = {dependent.current for dependent in each.dependents} - {each}
            if each is not home and all(dependent.index >= home.index for dependent in waiting):
                if not (_is_apart(each, home, clusters) and _hoards(each, seen)):
                    home.absorb(each, is_host)
        for use in uses:
            if use.writes:
                writers[use.view.buffer] = home
            elif use.reads:
                readers.setdefault(use.view.buffer, {})[home] = None
        if reports:
            floor = len(clusters)
    return [cluster for cluster in clusters if not cluster.merged_into]


def _hoards(cluster: Cluster, seen: set[ProgramBuffer]) -> bool:
    """Whether waiting would keep several more temporaries in memory, as when it adds them up."""
    temporaries = {buffer: own for buffer, own in cluster.accesses.items() if buffer not in seen}
    held = [buffer.nbytes for buffer, own in temporaries.items() if not any(each.operand.writes for each in own)]
    spared = [buffer.nbytes for buffer, own in temporaries.items() if not own[0].operand.reads]
    return sum(held) - max(spared, default=0) > max(held, default=0)


def _is_apart(earlier: Cluster, later: Cluster, clusters: Sequence[Cluster]) -> bool:
    """Whether a launch that fuses with nothing, such as a matrix product, comes between them."""
    return any(not between.members for between in clusters[earlier.index + 1 : later.index])


def _siblings(new: Cluster, others: Sequence[Cluster], is_host: bool) -> list[Cluster]:
    """The best first. A small one goes as far back as it can, so that what depends on it may follow."""
    others = [other for other in others if not other.merged_into]
    sharing = [other for other in reversed(others) if not new.accesses.keys().isdisjoint(other.accesses)]
    return sharing + others if not is_host and math.prod(new.shape) <= SMALL else sharing

"""Merges small independent launches whose ranges differ, such as halo fills."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ka.compiler.fusion.batching import batch
from ka.compiler.fusion.joining import Joint, join
from ka.launch.overloads import Overload
from ka.program.fusion.clusters import MAX_OPS, MAX_SCALARS, Cluster
from ka.program.fusion.derived import overload_of
from ka.program.fusion.launches import MAX_KERNELS, joint_of
from ka.program.fusion.members import SMALL, Fusibles, Member
from ka.program.record import BufferView, Entry, LaunchEntry, Record
from ka.program.regions import meets

_REACH = 32  # launches that are sorted together
_MAX_PASSED = 8  # large launches that a small one waits for, keeping its buffers
_MAX_VIEWS = 32


def batch_small_launches(record: Record, members: Fusibles) -> Record:
    groups = list(_groups(record, members))
    joints = [list(map(_alone, group)) if isinstance(group, list) else [] for group in groups]
    keys = [tuple([joint for joint, _ in parts]) for parts in joints]
    made: dict[tuple[Joint, ...], tuple[Overload, list[list[int]]]] = {}
    for key, _ in Counter(filter(None, keys)).most_common(MAX_KERNELS):
        kernels, extents = zip(*map(join, key))
        kernel = batch([(part, joint.shape) for part, joint in zip(kernels, key)])
        made[key] = overload_of(kernel, record.backend), list(extents)
    entries: list[Entry] = []
    for group, parts, key in zip(groups, joints, keys):
        if not isinstance(group, list):
            entries.append(group)
        elif key in made:
            overload, lengths = made[key]
            scalars = [n for member, own in zip(group, lengths) for n in (*member.launch.scalars, *own)]
            ids = range(max(math.prod(joint.shape) for joint in key))
            entries.append(LaunchEntry(overload, (ids,), [view for _, views in parts for view in views], scalars, ()))
        else:
            entries += [member.entry for member in group]
    return replace(record, entries=entries)


def _alone(member: Member) -> tuple[Joint, list[BufferView]]:
    cluster = Cluster(member.entry, member, 0)
    return joint_of(cluster, cluster.accesses)


def _groups(record: Record, members: Fusibles) -> Iterator[Entry | list[Member]]:
    """Each small launch goes back to the first batch with room after all that it depends on.

    A large one goes before the batches if it can, so that the halo fills of several fields come together.
    """
    batches: list[list[Member]] = []
    passed = 0

    def flush() -> Iterator[Entry | list[Member]]:
        nonlocal passed
        yield from (each if len(each) > 1 else each[0].entry for each in batches)
        batches.clear()
        passed = 0

    for entry in record.entries:
        _, member = members.describe(entry)
        if member is None or math.prod(member.body.shape) > SMALL:
            if not member or passed == _MAX_PASSED or any(_depends(member, b) for each in batches for b in each):
                yield from flush()
            passed += bool(batches)
            yield entry
            continue
        if sum(map(len, batches)) >= _REACH:
            yield from flush()
        free = len(batches)
        while free and not any(_depends(member, other) for other in batches[free - 1]):
            free -= 1
        home = next((each for each in batches[free:] if _fits([*each, member])), None)
        if home is None:
            batches.append([member])
        else:
            home.append(member)
    yield from flush()


def _depends(first: Member, second: Member) -> bool:
    return any(
        a.view.buffer is b.view.buffer and (a.operand.writes or b.operand.writes) and meets(a.region, b.region)
        for a in first.accesses
        for b in second.accesses
    )


def _fits(members: Sequence[Member]) -> bool:
    return (
        len({member.body.kernel.fastmath for member in members}) == 1
        and sum(member.body.size for member in members) <= MAX_OPS
        and sum(len(member.accesses) for member in members) <= _MAX_VIEWS
        and sum(len(member.launch.scalars) for member in members) <= MAX_SCALARS
    )

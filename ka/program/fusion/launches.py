"""Turns each cluster into one launch, which stores only what is seen afterwards."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Container
from dataclasses import replace

from ka.compiler.fusion.bodies import Ints, inner_sizes
from ka.compiler.fusion.joining import Joint, JointSlot, join
from ka.launch.overloads import Overload
from ka.memory.backends import Backend
from ka.program.fusion.clusters import Cluster
from ka.program.fusion.derived import overload_of
from ka.program.fusion.members import Fusibles, OperandView, element_strides, replaces_all
from ka.program.record import BufferView, Entry, LaunchEntry, ProgramBuffer, Record

MAX_KERNELS = 96  # that one pass makes for one record, as each must be compiled


def launch_clusters(record: Record, clusters: list[Cluster], members: Fusibles) -> Record:
    seen = {*record.inputs, *record.outputs}
    live = set(seen)  # the buffers whose contents are used later
    joints: list[tuple[Joint, list[BufferView]] | None] = []
    for cluster in reversed(clusters):
        is_partly_dead = any(
            access.operand.overwrites and buffer not in live
            for buffer, accesses in cluster.accesses.items()
            for access in accesses
        )
        joints.append(joint_of(cluster, live) if len(cluster.members) > 1 or is_partly_dead else None)
        for entry in reversed(_entries(cluster)):
            uses = members.describe(entry)[0].uses
            live -= {use.view.buffer for use in uses if use.covers and replaces_all(use)} - seen
            live |= {use.view.buffer for use in uses if use.reads}
    counts = Counter(found[0] for found in joints if found)
    chosen = sorted(counts, key=lambda joint: -counts[joint] * len(joint.bodies))[:MAX_KERNELS]
    made = {joint: _joined(joint, record.backend) for joint in chosen}
    entries: list[Entry] = []
    for cluster, found in zip(clusters, reversed(joints)):
        if not found or found[0] not in made:
            entries += _entries(cluster)
            continue
        (overload, extents), ranges = made[found[0]], tuple(map(range, cluster.shape))
        if overload.writes:
            scalars = [scalar for member in cluster.members for scalar in member.launch.scalars]
            entries.append(LaunchEntry(overload, ranges, found[1], scalars + extents, ()))
    return replace(record, entries=entries)


@functools.lru_cache(256)
def _joined(joint: Joint, backend: Backend) -> tuple[Overload, list[int]]:
    kernel, extents = join(joint)
    return overload_of(kernel, backend), extents


def _entries(cluster: Cluster) -> list[Entry]:
    return [member.entry for member in cluster.members] or [cluster.entry]


def joint_of(cluster: Cluster, live: Container[ProgramBuffer]) -> tuple[Joint, list[BufferView]]:
    """With the views that its kernel takes."""
    shared: dict[tuple[BufferView, bool], tuple[int, list[OperandView]]] = {}
    bodies, loaded = [], set()
    for member in cluster.members:
        numbers, known = [], len(shared)
        for access in member.accesses:
            number, accesses = shared.setdefault(access[:2], (len(shared), []))
            accesses.append(access)
            numbers.append(number)
            if number >= known and access.operand.reads:  # perhaps by one name, while it is stored by another
                loaded.add(number)
        bodies.append((member.body, tuple(numbers)))
    slots, views = [], []
    for (view, is_cell), (number, accesses) in shared.items():
        in_register = any(access.operand.overwrites for access in accesses)
        is_loaded = not in_register or number in loaded
        is_stored = in_register and view.buffer in live
        if is_cell:
            steps = cell_strides(view, cluster.shape)
            strides = tuple([step // view.dtype.itemsize for step in steps])
            shape = tuple([extent for extent, step in zip(cluster.shape, steps) if step])
            view = view._replace(shape=shape, strides=tuple(filter(None, steps)))
        else:
            strides = element_strides(view)
        slots.append(JointSlot(strides, is_cell, is_loaded, is_stored, in_register))
        views += [view] * (is_loaded or is_stored)
    return Joint(cluster.shape, tuple(bodies), tuple(slots)), views


def cell_strides(cell: BufferView, shape: Ints) -> Ints:
    """Along the axes of a range that splits the cell's."""
    if cell.shape == shape:
        return cell.strides
    axes = list(zip(cell.shape, cell.strides, inner_sizes(cell.shape)))
    return tuple(
        sum(stride * (step // inner) for extent, stride, inner in axes if inner <= step < inner * extent)
        for step in inner_sizes(shape)
    )

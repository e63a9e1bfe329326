"""The text of `ad.inspect`."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from ka.ad.derivatives import adjoint_ir, tangent_ir
from ka.ad.tape_storage import static_trips
from ka.compiler.autodiff.interface import Request, Slot
from ka.compiler.autodiff.reverse import Halves
from ka.compiler.passes.pipeline import lower, prepare
from ka.ir import Kernel
from ka.ir.printer import show
from ka.launch.record import Launch

MODES = ("forward", "augmented_forward", "reverse")
STAGES = ("ir", "source", "asm", "tape")


def describe(launch: Launch, request: Request, mode: str, stage: str) -> str:
    source = launch.overload

    def rendered(kernel: Kernel) -> str:
        prepared = prepare(kernel)
        return show(prepared) if stage == "ir" else source.backend.device.render(lower(prepared)[0], stage)

    if mode == "forward":
        return "forward mode keeps no tape\n" if stage == "tape" else rendered(tangent_ir(source, request).kernel)
    halves = adjoint_ir(source, request, fuse=mode == "reverse")
    if stage == "tape":
        return _tape(halves, launch, mode)
    if mode == "reverse":
        return "\n".join(rendered(part.kernel) for part in (halves.backward, halves.afterwards) if part)
    return rendered(halves.forward.kernel if halves.forward else source.prepared())


def _tape(halves: Halves, launch: Launch, mode: str) -> str:
    """The source lines that take most come first."""
    launch = launch._replace(workgroup=launch.workgroup or launch.overload.loaded().workgroup_for(launch.shape))
    by_line: dict[str, list[Slot]] = defaultdict(list)
    for slot in halves.slots.values():
        at = slot.location
        by_line[f"{at.file}:{at.line}: {at.text.strip()}" if at else "the kernel"].append(slot)
    lines = []
    for place, slots in sorted(by_line.items(), key=lambda entry: _bytes(entry[1], launch), reverse=True):
        kinds: dict[str, list[Slot]] = defaultdict(list)
        for slot in slots:
            kinds[slot.reason].append(slot)
        lines += [place, *(f"    {_size(own, launch)}: {_values(own)} {reason}" for reason, own in kinds.items())]
    interface, arrays = halves.backward.interface, launch.overload.prepared().arrays
    copies = [(extra.number, "as the atomics left it") for extra in interface.extras if extra.kind == "level"]
    if mode != "reverse":
        copies += [(n, "unless overwritten=False") for n in interface.read if n < len(arrays)]
    lines += [f"a copy of {arrays[n].name}, {launch.arrays[n].nbytes:,} bytes, {when}" for n, when in copies]
    return "\n".join(lines or ["nothing is taped"]) + "\n"


def _bytes(slots: Sequence[Slot], launch: Launch) -> tuple[int, int]:
    """For each trip of a loop that the data decides, and else for each item."""
    sizes = [(slot.loop, np.dtype(slot.dtype).itemsize * math.prod(static_trips(slot, launch))) for slot in slots]
    return sum(size for loop, size in sizes if loop is not None), sum(size for loop, size in sizes if loop is None)


def _size(slots: Sequence[Slot], launch: Launch) -> str:
    by_trip, by_item = _bytes(slots, launch)
    fixed = f"{by_item * math.prod(launch.shape):,} bytes, {by_item:,} an item"
    if not by_trip:
        return fixed
    return f"{by_trip:,} bytes an item on each trip" + f", and {fixed}" * bool(by_item)


def _values(slots: Sequence[Slot]) -> str:
    return " and ".join(f"{count} {dtype}" for dtype, count in Counter(slot.dtype for slot in slots).items())

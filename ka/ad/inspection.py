"""The text of `ad.inspect`."""

from __future__ import annotations

from ka.ad.derivatives import adjoint_ir, tangent_ir
from ka.compiler.autodiff.interface import Request, Slot
from ka.compiler.autodiff.reverse import Halves
from ka.compiler.passes.pipeline import lower, prepare
from ka.ir import Kernel
from ka.ir.printer import show
from ka.launch.overloads import Overload

MODES = ("forward", "augmented_forward", "reverse")
STAGES = ("ir", "source", "asm", "tape")


def describe(source: Overload, request: Request, mode: str, stage: str) -> str:
    def rendered(kernel: Kernel) -> str:
        prepared = prepare(kernel)
        return show(prepared) if stage == "ir" else source.backend.device.render(lower(prepared)[0], stage)

    if mode == "forward":
        return "forward mode keeps no tape\n" if stage == "tape" else rendered(tangent_ir(source, request).kernel)
    halves = adjoint_ir(source, request, fuse=mode == "reverse")
    if stage == "tape":
        return _tape(halves, source.prepared(), mode)
    if mode == "reverse":
        return "\n".join(rendered(part.kernel) for part in (halves.backward, halves.afterwards) if part)
    return rendered(halves.forward.kernel if halves.forward else source.prepared())


def _tape(halves: Halves, kernel: Kernel, mode: str) -> str:
    lines = [_slot(slot) for slot in halves.slots.values()]
    interface = halves.backward.interface
    lines += [f"a copy of {kernel.arrays[extra.number].name}" for extra in interface.extras if extra.kind == "level"]
    if mode != "reverse":
        read = [kernel.arrays[n].name for n in interface.read if n < len(kernel.arrays)]
        lines += [f"a copy of {name}, unless overwritten=False" for name in read]
    return "\n".join(lines or ["nothing is taped"]) + "\n"


def _slot(slot: Slot) -> str:
    often = "for each item" if slot.loop is None and not slot.counts else "for each item and trip"
    where = f" at {slot.location.file}:{slot.location.line}: {slot.location.text.strip()}" if slot.location else ""
    return f"a {slot.dtype} {often}{where}"

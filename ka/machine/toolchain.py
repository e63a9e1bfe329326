"""From LLVM IR to an image. Each compile has its own context, so it shares no state with Numba or other threads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import llvmlite.binding as llvm

from ka.machine.image import Image
from ka.machine.linker import link


def _machine(cpu: str = "", features: str = "") -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple = llvm.get_process_triple()
    target = llvm.Target.from_triple(triple)
    if triple.startswith("x86_64") and "linux" in triple:
        return target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")
    return target.create_target_machine(cpu, features, opt=2, jit=True)


@contextmanager
def _optimised(text: str, cpu: str, features: str) -> Iterator[tuple[Any, Any]]:
    """The writer has already shared and lifted what it could, so a few cheap passes do."""
    with ExitStack() as stack:
        own = stack.enter_context
        machine = own(_machine(cpu, features))
        header = f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n'
        module = own(llvm.parse_assembly(header + text, own(llvm.create_context())))
        module.verify()
        passes = own(llvm.create_new_module_pass_manager())
        passes.add_sroa_pass()
        passes.add_aggressive_dce_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, own(llvm.create_pass_builder(machine, own(llvm.create_pipeline_tuning_options(1)))))
        yield machine, module


def build(text: str, exports: Sequence[str], cpu: str = "", features: str = "") -> Image:
    with _optimised(text, cpu, features) as (machine, module):
        return link(machine.emit_object(module), exports)


def assembly(text: str, cpu: str = "", features: str = "") -> str:
    with _optimised(text, cpu, features) as (machine, module):
        return str(machine.emit_assembly(module))


def link_in_memory(image: Image, symbols: dict[str, int]) -> tuple[Any, dict[str, int]]:
    """Load an object file. Gives what owns the code, and the address of each export."""
    for name, address in symbols.items():
        llvm.add_symbol(name, address)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", llvm.create_context()), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(image.code))
    engine.finalize_object()
    return engine, {name: engine.get_function_address(name) for name in image.exports}

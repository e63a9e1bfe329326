"""From LLVM IR to an image. Each compile has its own context, so it shares no state with Numba or other threads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from ka.locks import Lock
from ka.machine.image import Image, keep_for_good, not_executable
from ka.machine.linker import link, unlinked
from ka.machine.system import HAS_OWN_LINKER

_engines_lock = Lock()  # a context serves one thread at a time


def _machine(cpu: str = "", features: str = "") -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    if HAS_OWN_LINKER:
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
        return (link if HAS_OWN_LINKER else unlinked)(machine.emit_object(module), exports)


def assembly(text: str, cpu: str = "", features: str = "") -> str:
    with _optimised(text, cpu, features) as (machine, module):
        return str(machine.emit_assembly(module))


@cache
def _engines_context() -> Any:
    """An engine must be freed before its context, and the collector frees what is in a cycle in any order."""
    try:
        llvm.check_jit_execution()  # an engine ignores a refusal, and its code then crashes
    except OSError as error:
        raise not_executable(error.errno) from None
    return keep_for_good(llvm.create_context())


def link_in_memory(image: Image, imports: dict[str, int]) -> tuple[Any, dict[str, int]]:
    """Load an object file. Gives what owns the code, and the address of each export.

    The engine is told every import. It would leave a missing one at 0, and LLVM's table of symbols is Numba's too.
    """
    with _engines_lock:
        declarations = "\n".join(f'@"{name}" = external global i8' for name in imports)
        module = llvm.parse_assembly(declarations, _engines_context())
        engine = llvm.create_mcjit_compiler(module, _machine())
        for name, address in imports.items():
            engine.add_global_mapping(module.get_global_variable(name), address)
        engine.add_object_file(llvm.ObjectFileRef.from_data(image.code))
        engine.finalize_object()
        return engine, {name: engine.get_function_address(name) for name in image.exports}

"""OpenCL C 1.2, but for a fence that later versions added."""

from __future__ import annotations

from typing import Any

from ka.abi.block import WORD_BYTES
from ka.compiler.gpu.c import ptx
from ka.compiler.gpu.c.dialect import C_TYPES, Dialect, Header
from ka.compiler.gpu.program import PIECE
from ka.ir import F32, Scope, Type
from ka.machine.system import ARCHITECTURE
from ka_opencl import driver
from ka_opencl.driver import is_nvidia, is_pocl
from ka_opencl.memory import OFFSET_MASK

_TYPEDEFS = """typedef char i8; typedef short i16; typedef int i32; typedef long i64;
typedef uchar u8; typedef ushort u16; typedef uint u32; typedef ulong u64;"""
_ATOMICS = {"exchange": "xchg", "cas": "cmpxchg"}
_SCOPED_FENCE = (
    "atomic_work_item_fence(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE, memory_order_acq_rel, memory_scope_device);"
)
_HANDLE_BYTES = 8
_SLACK_BYTES = 64  # for alignment, and parameters that a driver adds


class OpenCL(Dialect):
    function = "static inline __attribute__((always_inline))"
    table = "__constant"
    long_suffix = "L"
    spaces = {Scope.GLOBAL: "__global ", Scope.LOCAL: "__local "}
    thread_ids = ("get_local_id(0)", "get_local_id(1)", "get_local_id(2)")
    group_ids = ("get_group_id(0)", "get_group_id(1)", "get_group_id(2)")
    barrier = "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);"
    fence = "mem_fence(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);"

    def __init__(self, device: Any) -> None:
        offered = driver.extensions(device)
        self.device = device.name.strip()
        self.isolates_regions = is_pocl(device)
        self.has_float64 = "cl_khr_fp64" in offered
        self.has_atomics64 = "cl_khr_int64_base_atomics" in offered
        self.local_bytes = self.static_local_bytes = device.local_mem_size
        self._parameter_bytes: int = device.max_parameter_size - PIECE.size - _HANDLE_BYTES - _SLACK_BYTES
        self._has_extended64 = "cl_khr_int64_extended_atomics" in offered
        wanted = ("cl_khr_fp64", "cl_khr_int64_base_atomics", "cl_khr_int64_extended_atomics")
        pragmas = [f"#pragma OPENCL EXTENSION {name} : enable\n" for name in wanted if name in offered]
        self.preamble = "".join(pragmas) + _TYPEDEFS
        if is_nvidia(device) and device.compute_capability_major_nv >= 7:
            self.ptx_version = 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv
        # `mem_fence` orders only within a group.
        if is_nvidia(device):
            self.fence = 'asm volatile("membar.gl;" : : : "memory");'
        elif driver.is_gpu(device) or ARCHITECTURE != "x86_64":  # there, each atomic is itself a fence for all cores
            if driver.scoped_fence_standard(device):
                self.fence = _SCOPED_FENCE
            else:
                self.fence_spans_groups = False

    def passing(self, words: int, arrays: int) -> tuple[bool, bool]:
        shares_buffer = _HANDLE_BYTES * (arrays + 1) > self._parameter_bytes
        return WORD_BYTES * words + _HANDLE_BYTES * (
            1 if shares_buffer else arrays
        ) > self._parameter_bytes, shares_buffer

    def opening(self, header: Header) -> list[str]:
        parameters = [
            "__global const i64 *restrict block" if header.spills_block else "const ka_block block",
            "const ka_piece piece",
            "__global i64 *reports",
        ]
        lines = [
            "  const i64 first_x = piece.w[0], first_y = piece.w[1], first_z = piece.w[2];",
            "  const int repeats = piece.w[3];",
        ]
        if header.shares_buffer:
            parameters.append("__global u8 *buffer")
        for name, word, element, restrict in header.pointers:
            buffer, const = "buffer", "const " * element.startswith("const ")
            if not header.shares_buffer:
                buffer = f"buffer{word}"
                parameters.append(f"__global {const}u8 *{'restrict ' * restrict}{buffer}")
            offset = f"({self.word(word, header.spills_block)} & {OFFSET_MASK:#x}L)"
            lines.append(f"  __global {element} *const {name} = (__global {element} *)({buffer} + {offset});")
        size = f"__attribute__((reqd_work_group_size({header.items}, 1, 1))) " * header.fixed
        return [
            f"typedef struct {{ i64 w[{header.words}]; }} ka_block;\ntypedef struct {{ i64 w[4]; }} ka_piece;",
            f"__kernel {size}void {header.entry}({', '.join(parameters)}) {{",
            *lines,
        ]

    def word(self, number: int, spilled: bool) -> str:
        return f"block[{number}]" if spilled else f"block.w[{number}]"

    def local_array(self, name: str, element: str, size: int, offset: int | None) -> str:
        return f"__local {element} {name}[{size}] __attribute__((aligned(16)));"

    def math(self, name: str, type: Type) -> str:
        return name

    def popcount(self, type: Type) -> str:
        return "popcount"

    def reinterpret(self, value: str, source: Type, result: Type) -> str:
        name = C_TYPES[result] if result.is_float else "uint" if result.size == 4 else "ulong"
        return f"as_{name}({value})"

    def widen_half(self) -> str:
        return ptx.WIDEN_HALF if self.ptx_version else "return vload_half(0, (const half *)&a);"

    def round_to_half(self, source: Type) -> str:
        if self.ptx_version:
            return ptx.round_to_half(source)
        store = "u16 r; vstore_half_rte({}, 0, (half *)&r); return r;"
        if source is F32:
            return store.format("a")
        # Drivers round twice, through float. Rounding to odd first makes that harmless.
        to_odd = "const float f = (float)a;\nconst u32 odd = (as_uint(f) - (fabs((double)f) > fabs(a))) | (f != a);\n"
        return to_odd + store.format("as_float(odd)")

    def atomic(self, kind: str, type: Type, scope: Scope, used: bool) -> str | None:
        if type.is_float:
            inline = self.ptx_version and kind == "add"
            return ptx.add_float(type, "global" if scope is Scope.GLOBAL else "shared", used) if inline else None
        if type.size == 8 and kind not in ("add", "exchange", "cas") and not self._has_extended64:
            return None
        function = f"{'atom' if type.size == 8 else 'atomic'}_{_ATOMICS.get(kind, kind)}"
        return f"return {function}(p, a{', b' * (kind == 'cas')});"

    def peek(self, type: Type, scope: Scope) -> str:
        if self.ptx_version:
            return super().peek(type, scope)
        return f"{'atom' if type.size == 8 else 'atomic'}_add(({self.spaces[scope]}{type} *)p, ({type})0)"

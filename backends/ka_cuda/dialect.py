"""CUDA C, without any header."""

from __future__ import annotations

import re

from ka.abi.block import WORD_BYTES
from ka.abi.reports import REPORT_WORDS
from ka.compiler.gpu.c import ptx
from ka.compiler.gpu.c.dialect import C_TYPES, Dialect, Header
from ka.compiler.gpu.program import PIECE
from ka.ir import F32, F64, I64, U32, U64, Scope, Type
from ka.location import Location
from ka_cuda.compiler import CudaTarget

_REINTERPRET = {
    F32: "__uint_as_float({})",
    U32: "__float_as_uint({})",
    F64: "__longlong_as_double((i64){})",
    U64: "(u64)__double_as_longlong({})",
}
_ATOMICS = {"exchange": "Exch", "cas": "CAS"}
_UNSPELLABLE = re.compile(r'[^ -~]|["?]')  # the assembler garbles the escapes that these would need in a file's name


class Cuda(Dialect):
    """Each word of the block is a parameter of its own, so that pointers can be `__restrict__`."""

    preamble = """typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32; typedef unsigned long long u64;
extern __shared__ __align__(16) u8 ka_shared[];"""
    function = "static __device__ __forceinline__"
    called_function = "static __device__ __noinline__"
    table = "static __device__ const"  # constant memory would serve a warp one address at a time
    long_suffix = "LL"
    spaces = {Scope.GLOBAL: "", Scope.LOCAL: ""}
    thread_ids = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
    group_ids = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
    barrier = "__syncthreads();"
    fence = "__threadfence();"
    after_report = f"*(volatile u32 *)reports[{REPORT_WORDS}] = 1;"  # a flag in host memory: see `CudaStream`
    static_local_bytes = 48 << 10

    def __init__(self, target: CudaTarget) -> None:
        self.device = target.name
        self.ptx_version = target.capability
        self.local_bytes = target.local_bytes
        self.room_for_copies = max(44, (target.local_bytes >> 10) // 3 - 3) << 10  # three groups stay resident
        self._parameter_bytes = target.parameter_bytes

    def passing(self, words: int, arrays: int) -> tuple[bool, bool]:
        return WORD_BYTES * words + PIECE.size + 8 > self._parameter_bytes, False

    def opening(self, header: Header) -> list[str]:
        parameters, lines = [f"i64 w{word}" for word in range(header.words)], []
        for name, word, element, restrict in header.pointers:
            parameters[word] = f"{element} *{'__restrict__ ' * restrict}{name}"
            if header.spills_block:
                lines.append(f"  {element} *const {name} = ({element} *)block[{word}];")
        if header.spills_block:
            parameters = ["const i64 *__restrict__ block"]
        parameters += ["i64 first_x, i64 first_y, i64 first_z, i64 rounds, i64 *reports"]
        signature = f"void __launch_bounds__({header.items}) {header.entry}({', '.join(parameters)})"
        return [f'extern "C" __global__ {signature} {{', "  const int repeats = rounds;", *lines]

    def located(self, line: str, location: Location | None) -> str:
        if location is None:
            return line
        file = _UNSPELLABLE.sub("_", location.file.replace("\\", "/"))
        return f'#line {max(location.line, 1)} "{file}"\n{line}'

    def word(self, number: int, spilled: bool) -> str:
        return f"block[{number}]" if spilled else f"w{number}"

    def local_array(self, name: str, element: str, size: int, offset: int | None) -> str:
        if offset is None:
            return f"__shared__ __align__(16) {element} {name}[{size}];"
        return f"{element} *const {name} = ({element} *)(ka_shared + {offset});"

    def math(self, name: str, type: Type) -> str:
        return name + "f" * (type is F32)

    def popcount(self, type: Type) -> str:
        return "__popcll" if type.size == 8 else "__popc"

    def reinterpret(self, value: str, source: Type, result: Type) -> str:
        return _REINTERPRET[result].format(value)

    def widen_half(self) -> str:
        return ptx.WIDEN_HALF

    def round_to_half(self, source: Type) -> str:
        return ptx.round_to_half(source)

    def atomic(self, kind: str, type: Type, scope: Scope, used: bool) -> str | None:
        if type.is_float and kind != "add":
            return None
        function = f"atomic{_ATOMICS.get(kind, kind.title())}"
        native = "u64" if type is I64 and kind not in ("min", "max") else C_TYPES[type]
        return f"return {function}(({native} *)p, ({native})a{', b' * (kind == 'cas')});"

    def read_only(self, address: str) -> str:
        return f"__ldg({address})"

"""Copies and clears as a kernel. In a graph that is faster than a node of their own, and can be given any address."""

from __future__ import annotations

from ka.abi.packed import NBYTES
from ka.cache import fetch_uncounted
from ka.compiler.gpu.program import PIECE, Piece
from ka_cuda import compiler
from ka_cuda.driver import PrimaryContext, checked, cu
from ka_cuda.native import LaunchConfiguration

_THREADS, _MAX_GROUPS = 256, 1 << 16
# Its parameters are laid out as any kernel's: the block, the piece and the report buffer.
_SOURCE = """
typedef unsigned long long word;
struct Parameters { word to, from, nbytes, unused[%d]; };

template <class T> __device__ void move(word to, word from, word nbytes) {
    const word step = (word)gridDim.x * blockDim.x;
    for (word i = (word)blockIdx.x * blockDim.x + threadIdx.x; i < nbytes / sizeof(T); i += step) {
        T value = {};
        if (from) value = ((const T *)from)[i];
        ((T *)to)[i] = value;
    }
}

extern "C" __global__ void bulk(const Parameters p) {
    const word width = (p.to | p.from) %% 16 == 0 ? 16 : (p.to | p.from) %% 4 == 0 ? 4 : 1;
    const word whole = p.nbytes & ~(width - 1) & (width > 1 ? ~0ull : 0);
    if (width == 16) move<uint4>(p.to, p.from, whole);
    if (width == 4) move<unsigned>(p.to, p.from, whole);
    move<unsigned char>(p.to + whole, p.from ? p.from + whole : 0, p.nbytes - whole);
}
""" % (PIECE.size // 8 + 1)  # noqa: UP031


def compile_for(target: compiler.CudaTarget) -> bytes:
    return compiler.translate_source("bulk", _SOURCE, "bulk", target)


def load(context: PrimaryContext, target: compiler.CudaTarget, cache_key: str) -> int:
    """The function, which stays loaded."""
    image, _ = fetch_uncounted(f"bulk {cache_key}", lambda: compile_for(target), "ka_cuda")
    with context:
        module = checked(cu.cuModuleLoadData(image), "load its copy kernel")
        return int(checked(cu.cuModuleGetFunction(module, b"bulk"), "load its copy kernel"))


def configure(function: int, block: bytes) -> LaunchConfiguration:
    groups = min(memoryview(block).cast("q")[NBYTES] // (16 * _THREADS) + 1, _MAX_GROUPS)
    return LaunchConfiguration(function, Piece((groups, 1, 1), (_THREADS, 1, 1), bytes(PIECE.size)), 0, {})

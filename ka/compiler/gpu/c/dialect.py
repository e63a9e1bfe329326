"""What differs between CUDA C and OpenCL C."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

from ka.ir import BF16, BOOL, F16, F32, F64, Scope, Type
from ka.location import Location

# Integer types are typedefs that each dialect's preamble makes. A half is held as its bits.
C_TYPES = {type: str(type) for type in Type} | {BOOL: "bool", F16: "u16", BF16: "u16", F32: "float", F64: "double"}
STORED_TYPES = C_TYPES | {BOOL: "u8"}


def unsigned(type: Type) -> Type:
    return Type(f"uint{type.bits}")


class Pointer(NamedTuple):
    """An array argument that the kernel accesses."""

    name: str
    word: int  # of its address in the block
    element: str  # its C type, with any `const` or `volatile`
    restrict: bool


class Header(NamedTuple):
    """All that a kernel's first lines depend on."""

    entry: str
    words: int
    pointers: list[Pointer]
    items: int  # a group has this many, or at most this many if it is not `fixed`
    fixed: bool
    spills_block: bool
    shares_buffer: bool


class Dialect(ABC):
    """In a kernel, `reports` points to the report buffer, and `first_x`, `first_y`, `first_z`, `repeats` are ints."""

    device: str  # its name, for people
    preamble: str
    function: str  # goes before a helper's return type
    called_function = ""  # the same for one that is not to be inlined
    table: str  # goes before the element type of a constant array
    long_suffix: str  # of a 64-bit literal
    spaces: dict[Scope, str]  # goes before a pointer's element type
    thread_ids: tuple[str, str, str]
    group_ids: tuple[str, str, str]
    barrier: str
    fence: str
    fence_spans_groups = True  # else it orders an item's accesses only for its own group
    after_report = ""  # run by an item that has written a record
    ptx_version = 0  # the compute capability, such as 90, where PTX can be inlined and warps are 32 wide
    isolates_regions = False  # its compiler needs the pass of that name
    has_float64 = True
    has_atomics64 = True
    local_bytes: int
    static_local_bytes: int  # more than this comes from one block whose size the launch gives
    room_for_copies = 0  # bytes of that block, for a backend whose launches ask for what `with_copies` says

    @abstractmethod
    def passing(self, words: int, arrays: int) -> tuple[bool, bool]:
        """Whether the block spills to a buffer, and whether the arrays share one."""

    @abstractmethod
    def opening(self, header: Header) -> list[str]:
        """The signature and the opening brace, then what defines the pointers."""

    @abstractmethod
    def word(self, number: int, spilled: bool) -> str:
        """A word of the block, as an i64."""

    @abstractmethod
    def local_array(self, name: str, element: str, size: int, offset: int | None) -> str:
        """Aligned to 16 bytes. `offset` is its place in the block that the launch sizes, if there is one."""

    @abstractmethod
    def math(self, name: str, type: Type) -> str:
        """The function for floats of this type that C calls `name` for doubles."""

    @abstractmethod
    def popcount(self, type: Type) -> str:
        """The function that counts set bits."""

    @abstractmethod
    def reinterpret(self, value: str, source: Type, result: Type) -> str:
        """Between a float32 or float64 and the unsigned type of its size."""

    @abstractmethod
    def widen_half(self) -> str:
        """The body of a function that returns the float16 with the bits `a` as a float."""

    @abstractmethod
    def round_to_half(self, source: Type) -> str:
        """The body of a function that returns the bits of the float16 nearest to the float32 or float64 `a`."""

    @abstractmethod
    def atomic(self, kind: str, type: Type, scope: Scope, used: bool) -> str | None:
        """The body of a function of `p`, `a` and for "cas" `b`, if the device has this atomic on 32 or 64 bits.

        "cas" and "exchange" are asked for on unsigned types only, and must exist.
        """

    def located(self, line: str, location: Location | None) -> str:
        """`line`, marked for profilers. Every line needs a mark, or it counts as the next line of the Python file."""
        return line

    def peek(self, type: Type, scope: Scope) -> str:
        """Reads the unsigned `*p` while other items change it."""
        return f"*(volatile {self.spaces[scope]}{type} *)p"

    def read_only(self, address: str) -> str:
        """A load from an array that nothing in the launch writes."""
        return f"*({address})"

"""The typed, structured SSA form that every pass and backend shares. See docs/architecture.md."""

from ka.ir.builder import Builder
from ka.ir.nodes import Axis, Block, Const, Kernel, Memory, Op, Param, Scope, Value, const
from ka.ir.rewriter import Rewriter
from ka.ir.types import BF16, BOOL, F16, F32, F64, I8, I16, I32, I64, TYPES, U8, U16, U32, U64, Type

__all__ = [
    "BF16", "BOOL", "F16", "F32", "F64", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64", "TYPES", "Type",
    "Axis", "Block", "Builder", "Const", "Kernel", "Memory", "Op", "Param", "Rewriter", "Scope", "Value", "const",
]  # fmt: skip

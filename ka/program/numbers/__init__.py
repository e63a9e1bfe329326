"""The numbers in a jitted function's arguments: what is computed from them, and where Python needed their values."""

from ka.program.numbers.evaluation import Stage
from ka.program.numbers.trace import NumberTrace, fingerprint, is_traceable
from ka.program.numbers.traced import TracedNumber

__all__ = ["NumberTrace", "Stage", "TracedNumber", "fingerprint", "is_traceable"]

"""What is asked of a transform, and what the host must supply to the kernel that it makes. All of it pickles."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, TypeAlias

from ka.location import Location

# A shadow's strides: its array's, contiguous on the last axis, or any.
ShadowLayout = Literal["same", "unit", "strided"]
LOCKS = 4096
FEW = 64  # shares that float32 adds in turn to within a millionth


class Widening(NamedTuple):
    """The shadows that a reverse kernel holds in another type than their arrays. Local and private ones come last."""

    types: tuple[tuple[int, str], ...] = ()  # of real numbers, by position
    compensated: tuple[int, ...] = ()  # these have a residue too
    sparse: tuple[int, ...] = ()  # these are hash tables of the cells that get a share


class Request(NamedTuple):
    """An activity pattern. Numbers are positions in the kernel's arrays and scalars."""

    shadowed: tuple[tuple[int, ShadowLayout], ...]
    scalars: tuple[int, ...]
    write_only: tuple[int, ...]  # arrays in which a stored derivative would be lost
    width: int
    overlaps: tuple[tuple[int, ...], ...]  # counting shadowed arrays as written
    widening: Widening = Widening()


class Extra(NamedTuple):
    """An array that a derivative takes after the kernel's own.

    shadow      of array `number`, in `direction`; zeroed scratch if the user gave none
    residue     zeros beside a compensated shadow, which gather what its sums round away
    keys, sums  zeros: the hash table that stands for a sparse shadow. A key is one more than a cell's rank in C order
    level       a copy of array `number` as the kernel left it
    claims      int64 zeros in the shape of array `number`
    locks       `LOCKS` int32 zeros
    gradients   zeros of shape (shards, scalars, width), to which scalars' gradients are added;
                number 1 is their residue
    slot        tape slot `number`
    base, limit, stride, end
                where each item's records of dynamic loop `number` start, must stop, how far apart they
                are (one a group), and where they did stop
    """

    kind: str
    number: int = 0
    direction: int = 0


class FormulaStep(NamedTuple):
    """One step of a formula: an op on earlier steps, or "const", "axis", "shape", "stride" or "scalar"."""

    name: str
    dtype: str
    operands: tuple[Any, ...]


class Slot(NamedTuple):
    """One taped value: an array (groups, *counts, items), or (*counts, records) within a dynamic loop."""

    dtype: str
    loop: int | None
    counts: tuple[tuple[FormulaStep, ...], ...]  # the trips of the static loops around it, from the arguments
    location: Location | None
    reason: str = ""  # what it is, and why it is not recomputed
    spacing: int = 1  # it is kept once in so many trips of the innermost loop


class Interface(NamedTuple):
    first_extra: int  # the number of arrays before the extras
    extras: tuple[Extra, ...]
    read: tuple[int, ...]
    written: tuple[int, ...]


class Clue(NamedTuple):
    step: int
    most: int | None  # its greatest value; None if all the loads of one cell agree on it


class LoadPattern(NamedTuple):
    """It has no variables if it is known never to repeat a cell."""

    variables: tuple[int, ...]
    clues: tuple[Clue, ...]


Part: TypeAlias = tuple[tuple[LoadPattern, int], ...]  # the loads of cells that no others reach, and how many are alike


class ScratchArray(NamedTuple):
    number: int
    is_local: bool
    size: int
    dtype: str


class LoadSummary(NamedTuple):
    """Arrays are numbered by position, and local and private ones follow."""

    steps: tuple[FormulaStep, ...]
    by_array: dict[int, tuple[Part, ...]]
    scratch: tuple[ScratchArray, ...]

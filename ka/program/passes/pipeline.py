"""The order of the passes over a record."""

from __future__ import annotations

from collections.abc import Callable

from ka import collector
from ka.device import determinism
from ka.program.effects import forget_effects
from ka.program.fusion.pipeline import fuse
from ka.program.passes.dead_work import drop_dead_work
from ka.program.passes.destinations import write_to_destinations
from ka.program.passes.forwarding import forward_contents
from ka.program.passes.gathering import gather_adds
from ka.program.passes.repeats import drop_repeats
from ka.program.passes.templates import Templates
from ka.program.passes.wrapping import unwrap_indices
from ka.program.record import Record, has_unaligned


def _must_stay(record: Record) -> bool:
    """In deterministic mode, replays must round as the first calls did."""
    return has_unaligned(record) or determinism.is_on()


def optimise(record: Record) -> Record:
    """A record with the same inputs, outputs, faults and printing. The given one is left as it is."""
    if _must_stay(record):
        return record
    with collector.paused():
        result = fuse(simplify_record(record))
    forget_effects([*record.entries, *result.entries])
    return result


def optimiser() -> Callable[[Record], Record]:
    """`optimise` for the records of one program. Work that recurs in them is optimised once."""
    templates = Templates(optimise)

    def optimised(record: Record) -> Record:
        with collector.paused():
            return record if _must_stay(record) else templates.optimised(record)

    return optimised


def simplify_record(record: Record) -> Record:
    record = gather_adds(drop_dead_work(forward_contents(record)))
    record = drop_dead_work(forward_contents(record))  # an adjoint is seen to be a copy once it does not clear its seed
    return unwrap_indices(write_to_destinations(drop_repeats(record)))

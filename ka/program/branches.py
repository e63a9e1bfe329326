"""Python's branches on numbers that a host step gave, which a replay meets when some of its work is done.

Note [Catching up]
That work cannot be undone or done twice. So at each such step a replay keeps every buffer that Python still had there.
If the number then leads elsewhere, another recording that began alike takes over those buffers. If there is none, the
function is recorded from its start, but its launches up to that step are not run, and its host steps give what they
gave. Its arrays then get the replay's contents, and it goes on as ever.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping

from ka.abi.contract import Allocation
from ka.device.recording import under
from ka.errors import LaunchError
from ka.location import Location
from ka.memory.views import assign_to
from ka.program.comparison import beginning
from ka.program.inputs import bytes_of
from ka.program.record import ProgramBuffer
from ka.program.segments import HostStep, Places, Program, RunState, Work


def _pairs(old: Work, new: Work, stage: int) -> dict[ProgramBuffer, ProgramBuffer] | None:
    """The old one's buffer for each of the new one's, if they did the same up to that stage."""
    (before, old_names), (now, new_names) = beginning(old, stage), beginning(new, stage)
    if before != now:
        return None
    by_name: dict[Hashable, ProgramBuffer] = {name: buffer for buffer, name in old_names.items()}
    return {buffer: by_name[name] for buffer, name in new_names.items() if name in by_name}


def other_work(location: Location | None) -> LaunchError:
    return LaunchError(
        "a number from ka.eager led the jitted function another way, but its work before that was also not as it was "
        "recorded. Move what uses the number into the function marked with ka.eager.",
        location,
    )


class Takeovers:
    """Which other programs one can take over from, and how."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._pairs: dict[tuple[Program, int], dict[ProgramBuffer, ProgramBuffer] | None] = {}

    def places(self, old: Program, state: RunState) -> Places | None:
        key = old, len(state.results)
        if key not in self._pairs:
            self._pairs[key] = _pairs(old.work, self._program.work, key[1])
        if (pairs := self._pairs[key]) is None:
            return None
        return {new: state.places[each] for new, each in pairs.items() if each in state.places}


class CatchUp:
    """The replay that a recording starts from."""

    def __init__(self, program: Program, state: RunState) -> None:
        self._program, self._places = program, state.places
        self.results = state.results
        self._copies: list[Callable[[], None]] = []

    def hand_over(self, work: Work, live: Mapping[ProgramBuffer, Allocation], step: HostStep) -> None:
        """Give the replay's contents to the function's arrays."""
        pairs = _pairs(self._program.work, work, len(self.results))
        if pairs is None or any(buffer in pairs and pairs[buffer] not in self._places for buffer in live):
            raise other_work(step.location)
        for buffer, allocation in live.items():
            if buffer in pairs and (place := self._places[pairs[buffer]])[1] != buffer.address:
                self._copy(buffer, allocation, place)

    def _copy(self, buffer: ProgramBuffer, allocation: Allocation, place: tuple[Allocation, int]) -> None:
        new = bytes_of(buffer.backend, allocation, buffer.address, buffer.nbytes)
        old = bytes_of(buffer.backend, *place, buffer.nbytes)
        with under(None):
            assign_to(new, old)
        self._copies.append(lambda: assign_to(old, new))

    def finish(self) -> None:
        """A list, or a `ka.eager` function, may have kept one of the replay's arrays."""
        with under(None):
            for copy in self._copies:
                copy()

"""The native handler of `interrupts`. Python never runs this source; see `ka.machine.words`."""

from typing import TYPE_CHECKING

from ka.abi.reports import FAULT_CLAIM

if TYPE_CHECKING:
    from ka.machine.words import set_atomic_word, symbols


def handle(_signal: int) -> None:
    set_atomic_word(symbols.ka_interrupted, 0, 1)
    set_atomic_word(symbols.ka_reports, FAULT_CLAIM, 1)

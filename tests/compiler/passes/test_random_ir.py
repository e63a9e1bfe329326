"""The passes keep the meaning of random kernels, as the IR interpreter gives it. KA_PASS_SEEDS runs more."""

import contextlib
import io
import os

import numpy as np
import pytest
from random_ir import ITEMS, Writer, inputs

from ka import errors
from ka.compiler.passes.check_barriers import check_barriers
from ka.compiler.passes.pipeline import lower, prepare
from ka.compiler.passes.retire_on_fault import retire_on_fault
from ka.ir.printer import show
from ka_debug.direct import interpret

SEEDS = range(*map(int, os.environ.get("KA_PASS_SEEDS", "100").split(":")))
FAULTS = (errors.KernelIndexError, errors.KernelAssertionError)


def outcome(kernel, seed, ordered, sites=None):
    """With collectives, the order of items is not fixed, and so neither is the first fault."""
    arrays, scalars = inputs(seed)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            interpret(kernel, arrays, scalars, ndrange=[range(seed % 3 - 1, seed % 3 - 1 + ITEMS)], sites=sites)
        except FAULTS as fault:
            return (str(fault), printed.getvalue()) if ordered else "fault"
    lines = printed.getvalue().split()
    return np.where(np.isnan(arrays[0]), np.nan, arrays[0]).tobytes(), arrays[1].tolist(), sorted(lines)


@pytest.mark.parametrize("collectives", [False, True])
def test_meaning_is_kept(collectives):
    faults = 0
    for seed in SEEDS:
        kernel = Writer(seed, collectives).kernel
        text = show(kernel, exact=True)
        expected = outcome(kernel, seed, not collectives)
        faults += len(expected) != 3
        prepared = prepare(kernel)
        prepared_text = show(prepared, exact=True)
        lowered, sites = lower(prepared)
        flagged = retire_on_fault(lowered)
        assert (show(kernel, exact=True), show(prepared, exact=True)) == (text, prepared_text), seed
        assert outcome(prepared, seed, not collectives) == expected, seed
        assert outcome(lowered, seed, not collectives, sites) == expected, seed
        assert outcome(flagged, seed, False, sites) == (expected if len(expected) == 3 else "fault"), seed
        for stage in (prepared, lowered, flagged):
            check_barriers(stage)
        assert not {op.name for op in flagged.body.walk()} & {"retire", "check"}
    assert 0.05 < faults / len(SEEDS) < 0.7

"""Random kernels with their launches and data, and a way to cut a failing one down.

KA_RANDOM_KERNELS sets how many each test tries, and KA_RANDOM_SEED picks another series.
"""

import importlib.util
import math
import os
import random
import re
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from kernel_writer import COLUMNS, HALO, ROWS, Writer

pytest.importorskip("hypothesis")
from hypothesis import strategies

hypothesis = pytest.importorskip("hypothesis")

LAYOUTS = [
    lambda a: a,
    lambda a: a,
    np.asfortranarray,
    lambda a: a[::-1].copy()[::-1],
    lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
]
_sources = tempfile.TemporaryDirectory(prefix="ka-random-")


def module_of(source):
    descriptor, path = tempfile.mkstemp(".py", dir=_sources.name)
    os.close(descriptor)
    Path(path).write_text(source)
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def kernel_of(source):
    return module_of(source).kernel


@dataclass(frozen=True)
class Case:
    seed: int
    ndrange: tuple[range, ...]
    workgroup: tuple[int, ...] | None
    source: str
    field_shape: tuple[int, ...]
    overlaps: bool  # `w` is a view of `y`

    def __repr__(self):
        return f"case({self.seed})"

    @property
    def launch(self):
        return {"ndrange": self.ndrange, "workgroup": self.workgroup}

    def kernel(self):
        return kernel_of(self.source)

    def arguments(self):
        """New arrays with the same contents and strides each time."""
        rng = np.random.default_rng(self.seed)
        widths = self.workgroup or (1,) * len(self.ndrange)
        groups = [-(-len(span) // width) for span, width in zip(self.ndrange, widths)]
        rows = math.prod(groups) * math.prod(widths)
        arrays = {
            "x": rng.uniform(-1, 1, (ROWS, COLUMNS)),
            "k": rng.integers(-50, 50, ROWS, np.int32),
            "u": rng.uniform(-1, 1, self.field_shape),
            "o": rng.uniform(-1, 1, self.field_shape),
            "y": rng.uniform(-1, 1, (rows, COLUMNS)),
            "z": rng.uniform(-1, 1, (rows, COLUMNS)).astype(np.float32),
            "m": rng.integers(-(2**31), 2**31, (rows, COLUMNS), np.int32),
            "w": rng.uniform(-1, 1, (rows, COLUMNS)),
            "sums": rng.uniform(-1, 1, COLUMNS),
            "counts": rng.integers(-9, 9, (4, COLUMNS), np.int32),
            **{name: rng.uniform(-1, 1, (*groups, 2)) for name in ("by_group", "for_group")},
            **{name: rng.uniform(-1, 1, 2) for name in ("by_first", "for_first")},
        }
        laid_out = {name: LAYOUTS[rng.integers(len(LAYOUTS))](array) for name, array in arrays.items()}
        if self.overlaps:
            laid_out["w"] = laid_out["y"][:, ::-1]
        return laid_out | {"a": float(rng.uniform(0.3, 0.9)), "n": int(rng.integers(1, 4))}


def case(seed, for_derivatives=False):
    """One for derivatives has no float32, overlap or fault."""
    rng = random.Random(seed)
    groups = rng.random() < 0.6
    shape, workgroup = rng.choice(
        [((rng.randint(1, 70),), (rng.choice([1, 4, 6, 16, 32]),))] * 3
        + [((rng.randint(1, 4), rng.randint(2, 20)), rng.choice([(1, 8), (2, 16), (2, 4), (3, 3), (4, 1)]))] * 2
        + [((2, 3, rng.randint(1, 5)), (1, 2, 4))]
    )
    starts_and_steps = [rng.choice([(0, 1), (0, 1), (-2, 1), (5, 3), (4, -2)]) for _ in shape]
    ndrange = tuple(range(start, start + size * step, step) for size, (start, step) in zip(shape, starts_and_steps))
    masked = rng.choice([True, True, False]) if groups else None
    padded = [(span[0], span[-1] + width * span.step) for span, width in zip(ndrange, workgroup)]
    shifts = [HALO - min(ends) for ends in padded]
    field_shape = tuple(max(ends) + shift + HALO for ends, shift in zip(padded, shifts))
    culprit = rng.randrange(5) if not for_derivatives and rng.random() < 0.35 else None
    writer = Writer(rng, shifts, [span[0] for span in ndrange], groups, masked, not for_derivatives, culprit)
    source = writer.module(math.prod(workgroup))
    overlaps = not (groups or for_derivatives) and rng.random() < 0.3
    return Case(seed, ndrange, workgroup if groups or rng.random() < 0.3 else None, source, field_shape, overlaps)


def for_random_cases(quick, **options):
    """Decorate a test that takes `case`. Seeds do not shrink, so `smallest` does that to the source."""

    def decorate(test):
        settings = hypothesis.settings(
            max_examples=int(os.environ.get("KA_RANDOM_KERNELS", quick)),
            deadline=None,
            database=None,
            phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        cases = strategies.integers(0, 2**32).map(lambda seed: case(seed, **options))
        return hypothesis.seed(int(os.environ.get("KA_RANDOM_SEED", 0)))(settings(hypothesis.given(case=cases)(test)))

    return decorate


def failure_of(check, case):
    try:
        check(case)
    except Exception as error:
        return error
    return None


def smallest(check, case, failure, seconds=30):
    """Drop statements, and unwrap blocks, for as long as `check` fails in the same way."""
    deadline, lines = time.monotonic() + seconds, case.source.splitlines()
    progress = True
    while progress:
        progress, at = False, len(lines)
        while (at := min(at, len(lines)) - 1) > 3 and time.monotonic() < deadline:
            for trial in _without(lines, at):
                found = failure_of(check, replace(case, source="\n".join(trial) + "\n"))
                if type(found) is type(failure) and str(found)[:20] == str(failure)[:20]:
                    lines, progress = trial, True
                    break
    return replace(case, source="\n".join(lines) + "\n")


def _without(lines, at):
    def indent(line):
        return len(line) - len(line.lstrip())

    if re.fullmatch(r" *t\d+ [-+]= 1", lines[at]) or lines[at].startswith(("@", "def kernel")):
        return  # a loop must still end
    end = next((n for n in range(at + 1, len(lines)) if indent(lines[n]) <= indent(lines[at])), len(lines))
    yield lines[:at] + lines[end:]
    if end > at + 1 and indent(lines[at]):
        yield lines[:at] + [line[4:] for line in lines[at + 1 : end]] + lines[end:]


_explained = {}


def require(check, case):
    """Run `check(case)`, and show the smallest kernel that fails as it does."""
    if failure := failure_of(check, case):
        key = (case, type(failure))  # Hypothesis runs a failure twice
        if key not in _explained:
            _explained[key] = smallest(check, case, failure)
        failure.add_note(f"{case!r}, launched with {case.launch}, cut down to:\n{_explained[key].source}")
        raise failure

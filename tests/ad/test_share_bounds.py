"""Which shadows are widened: all whose cells can get many shares, and no stencil's."""

import itertools
import runpy
from collections import Counter

import numpy as np
import pytest

from ka import ad
from ka.ad.shares import FEW


def is_widened(kernel, shape, ndrange, *others, **options):
    """Of `w` in `kernel(y, w, *others)`."""
    y, w = (ad.Duplicated(np.zeros(each, np.float32), np.zeros(each, np.float32)) for each in (ndrange, shape))
    text = ad.inspect(kernel, y, w, *others, ndrange=ndrange, backend="cpu", **options)
    assert "the shadow of w" in text
    return "the shadow of w: f64" in text


def kernel_of(folder, body):
    path = folder / f"kernel{len(list(folder.iterdir()))}.py"
    lines = ["import ka", "@ka.kernel", "def made(y, w, n):", "    j, i = ka.global_id()", *[f"    {x}" for x in body]]
    path.write_text("\n".join([*lines, ""]))
    return runpy.run_path(str(path))["made"]


@pytest.mark.parametrize(
    "read",
    [
        "w[j, i] + w[j + 1, i] + w[j, i + 2] + w[i, j]",
        "w[(j - 1) % n, (i + 1) % n] + w[j, (i - 1) & 127]",
        "w[max(j - 1, 0), min(i + 1, n - 1)]",
        "w[j, i - 1 if i > 0 else n - 1]",
        "(w[j, i - 1] if i > 0 else w[j, n - 1])",
        "(w[0, i] if j == 0 else w[j, i])",
        "w[0, j * n + i]",
        "w[(j * n + i) // n, (j * n + i) % n]",
        "w[j // 2, i // 2]",
        "w[j, 2 * i] + w[j, n - i]",
        "sum(w[j, i + k] for k in range(n // 20))",
    ],
)
def test_stencils_keep_their_type(tmp_path, read):
    assert not is_widened(kernel_of(tmp_path, [f"y[j, i] = {read}"]), (130, 130), (128, 128), 128)


def test_a_tiled_product_keeps_its_types():
    from benchmarks.kernels.core import matmul_tiled

    args = [ad.Duplicated(np.zeros((256, 256), np.float32), np.zeros((256, 256), np.float32)) for _ in range(3)]
    assert "f64" not in ad.inspect(matmul_tiled, *args, ndrange=(256, 256), workgroup=(16, 16), backend="cpu")


def random_index(rng, depth):
    if not depth:
        return rng.choice(["i", "j", "i", "j", "k", "n", "3"])
    a, b = (random_index(rng, rng.integers(depth)) for _ in range(2))
    c = rng.choice(["2", "5", "16", "n"])
    forms = [f"{a} + {b}", f"{a} - {b}", f"{a} * {c} + {b}", f"{a} * {b}", f"{a} // {c}", f"{a} % {c}", f"{a} & 7"]
    forms += [f"min({a}, {c})", f"max({a}, {b})", f"{a} if {b} < {c} else {b}", f"{a} if {b} != {c} else 0"]
    return f"({rng.choice(forms)})"


def test_no_crowded_cell_is_missed(tmp_path):
    rng, outcomes = np.random.default_rng(0), Counter()
    for _ in range(120):
        cell, guard = f"{random_index(rng, 2)}, {random_index(rng, 3)}", f"{random_index(rng, 1)} >= 2"
        loop = ["for k in range(n // 8):", f"    if {guard}:", f"        y[j, i] += w[{cell}] * (k + 1)"]
        n, items = int(rng.integers(16, 32)), tuple(rng.integers(3, 50, 2).tolist())
        read = eval(f"lambda j, i, k, n: ({guard}) and (({cell}), j, i)")
        reads = {read(*ids, n) for ids in itertools.product(*map(range, items), range(n // 8))} - {False}
        if reads:
            is_crowded = max(Counter(each[0] for each in reads).values()) > FEW
            widened = is_widened(kernel_of(tmp_path, loop), (9, 9), items, n)
            assert widened or not is_crowded, (loop, n, items)
            outcomes[is_crowded, widened] += 1
    assert outcomes[True, True] > 15 and outcomes[False, False] > 15

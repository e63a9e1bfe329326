"""Code, and the compiler's work, grow in proportion to a kernel. Work is counted in calls, so nothing is timed."""

import cProfile
import importlib.util
import pstats
import re

import numpy as np
import pytest

import ka
from ka import ad
from ka_cpu.llvm.long_blocks import MAX_BLOCK


def duplicated(*shape):
    return ad.Duplicated(np.ones(shape), np.ones(shape))


def carried(n):
    """Half are sums, and half are products."""
    lines = [f"v{j} = x[i, {j}]" for j in range(n)] + ["for t in range(len(x)):"]
    lines += [f"    v{j} += x[t, {j}]" if j < n // 2 else f"    v{j} *= v{max(j - 1, n // 2)}" for j in range(n)]
    return "x", lines + [f"y[i, {j}] = v{j}" for j in range(n)], [duplicated(4, n), duplicated(4, n)]


def stores(n):
    lines = [f"y[i, {j + 1}] = y[i, {j}] * x[i, {j}]" for j in range(n)]
    return "x", lines, [duplicated(4, n + 1), duplicated(4, n)]


def arrays(n):
    lines = ["total = 0.0", *(f"total += x{j}[i] ** 2" for j in range(n)), "y[i] = total"]
    return ", ".join(f"x{j}" for j in range(n)), lines, [duplicated(4) for _ in range(n + 1)]


def reverse_source(write, n, folder, backend="cpu"):
    parameters, lines, args = write(n)
    path = folder / f"grown{n}.py"
    head = f"import ka\n@ka.kernel\ndef grown(y, {parameters}):\n    i = ka.global_id()\n"
    path.write_text(head + "".join(f"    {line}\n" for line in lines))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    with cProfile.Profile() as profile:
        source = ad.inspect(module.grown, *args, ndrange=4, backend=backend, stage="source")
    return source, pstats.Stats(profile).total_calls


@pytest.mark.parametrize("write", [carried, stores, arrays])
def test_ten_times_the_kernel_is_at_most_fifteen_times_the_work(write, tmp_path):
    reverse_source(write, 2, tmp_path)  # imports the compiler
    (small, few), (large, many) = (reverse_source(write, n, tmp_path) for n in (8, 80))
    assert len(large) <= 15 * len(small) and many <= 15 * few
    assert max(block.count("\n") for block in re.split(r"(?m)^\S+:|= phi |= alloca ", large)) < 1.1 * MAX_BLOCK


@pytest.mark.parametrize("write", [carried, stores, arrays])
def test_the_gpus_passes_grow_no_faster(write, tmp_path, device):
    _, few, many = (reverse_source(write, n, tmp_path, device)[1] for n in (2, 8, 80))
    assert many <= 15 * few


def test_a_large_triangle_of_loops_is_not_unrolled():
    def size(d):
        @ka.kernel
        def triangle(y, x, lower):
            i, own = ka.global_id(), ka.private_array(d, x.dtype)
            for r in range(d):
                own[r] = x[i, r] ** 2
            for r in range(d):
                row = 0.0
                for s in range(r):
                    row += lower[r, s] * own[s]
                y[i] += row * row

        args = duplicated(4), duplicated(4, d), duplicated(d, d)
        assert ad.inspect(triangle, *args, ndrange=4, stage="tape") == "nothing is taped\n"
        text = ad.inspect(triangle, *args, ndrange=4)
        return text.count("\n"), "private" in text

    assert not size(6)[1]
    assert size(64)[0] < 200

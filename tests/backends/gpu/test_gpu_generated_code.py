"""What the GPU passes make of kernels as users write them. None of this needs a device."""

import math
import re
import runpy

import numpy as np
import pytest
from gpu_support import lowered, zeros

import ka
from ka.compiler.gpu.program import MAX_GRID_YZ, PIECE, VariantChooser, pieces, shape_workgroup


@pytest.fixture
def generate(nvrtc):
    return lambda *args, **options: nvrtc.generate_for(lowered(*args, **options), nvrtc.CudaTarget())


@pytest.fixture
def ptx(nvrtc):
    return lambda program: nvrtc.translate(program, program.fast, nvrtc.CudaTarget(), as_ptx=True).decode()


def block(ndrange, shapes, scalars=(), workgroup=16):
    """For C-order arrays of these shapes."""
    words = [0]
    for span in ndrange:
        span = span if isinstance(span, range) else range(span)
        words += [len(span), span.start, span.step, workgroup, -(-len(span) // workgroup)]
    for shape in shapes:
        words += [0, *shape, *(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))]
    return np.array([*words, *scalars], np.int64).tobytes()


def is_fast(program, *launch):
    return VariantChooser(program).is_fast(block(*launch))


def triad(a, b, c, s):
    i = ka.global_id()
    a[i] = b[i] + s * c[i]


def stencil(out, u):
    j, i = ka.global_id()
    out[j, i] = u[j, i + 1] + u[j + 1, i] + u[j + 2, i + 1] + u[j + 1, i + 2]


def guarded(out, u):
    j, i = ka.global_id()
    if 0 < i < u.shape[1] - 1 and j >= 1:
        out[j, i] = u[j - 1, i] + u[j, i - 1] + u[j, i + 1]


def wrapped(out, u):
    j, i = ka.global_id()
    out[j, i] = u[(j - 1) % u.shape[0], max(i - 1, 0)] + u[j, min(i + 1, u.shape[1] - 1)]


def products(out, u):
    j, i = ka.global_id()
    for k in range(u.shape[1]):
        out[j, i] += u[j, k] * u[k, i]


def triangle(out, u):
    j, i = ka.global_id()
    for k in range(i + 1, u.shape[1]):
        out[j, i] += u[j, k]


def flattened(out, u):
    n = ka.global_id(0) * u.shape[1] + ka.global_id(1)
    out[n // u.shape[1], n % u.shape[1]] = 1


@pytest.mark.parametrize("function", [guarded, wrapped, products, triangle, flattened])
def test_checks_move_to_the_launch(generate, function):
    program = generate(function, zeros(2), zeros(2), rank=2)
    assert not program.fast.reports and program.general.reports
    assert is_fast(program, (40, 40), [(40, 40), (40, 40)])
    assert not is_fast(program, (40, 40), [(38, 40), (40, 40)])


def test_the_launch_test_is_exact_for_a_stencil(generate):
    program = generate(stencil, zeros(2), zeros(2), rank=2)
    assert is_fast(program, (30, 50), [(30, 50), (32, 52)])
    assert not is_fast(program, (30, 50), [(30, 50), (31, 52)])
    assert not is_fast(program, (30, 50), [(30, 50), (32, 51)])
    assert not is_fast(program, (range(-1, 29), 50), [(30, 50), (32, 52)])
    assert not is_fast(program, (2, 2), [(2, 2), (1 << 16, 1 << 15)])


def test_one_test_covers_the_steps_of_a_time_loop(generate):
    def advance(history, step):
        history[step, ka.global_id()] = history[step - 1, ka.global_id()] + 1

    launches = VariantChooser(generate(advance, zeros(2), 1))
    for step in (1, 600, 999):
        lows, highs = launches.neighbours(block((8,), [(1000, 8)], [step]))
        assert lows[:-1] == highs[:-1]
        assert 1 <= lows[-1] <= step <= highs[-1] <= 999 and highs[-1] - lows[-1] > 500
    lows, highs = launches.neighbours(block((8,), [(1000, 8)], [1000]))
    assert lows == highs


def test_loads_go_ahead_of_checks_and_stores(generate, ptx):
    def count(bins, x, seeds):
        i = ka.global_id()
        for k in range(x.shape[0]):
            ka.atomic_add(bins, x[k, i], 1)
        seed, seeds[i] = seeds[i], 0
        bins[i] += seed

    code = ptx(generate(count, zeros(1, np.int32), zeros(2, np.int32), zeros(1, np.int32)))
    accesses = re.findall(r"\b(ld\.global|st\.global|(?:red|atom)\.global\.add)", code)
    assert accesses[:8] == ["ld.global"] * 8
    assert "ld.global ld.global st.global st.global" in " ".join(accesses)


def test_a_check_that_data_may_excuse_stays_in_the_item(generate):
    def gather(out, u, index, inner):
        i = ka.global_id()
        out[i] = u[index[i]]
        if inner[i]:
            out[i] += u[i - 1]

    program = generate(gather, zeros(), zeros(), zeros(1, np.int32), zeros(1, bool))
    assert program.fast.reports
    assert is_fast(program, (8,), [(8,), (3,), (8,), (8,)])


def test_a_mask_does_not_ask_for_an_array_as_long_as_the_range(generate):
    def periodic(out, u, mask):
        out[ka.global_id()] = u[ka.group_id() & mask]

    assert is_fast(generate(periodic, zeros(), zeros(), 3), (4000,), [(4000,), (4,)], [3])


def test_a_streaming_kernel_issues_its_loads_together(generate, ptx):
    code = ptx(generate(triad, zeros(), zeros(), zeros(), 1.5))
    accesses = " ".join(re.findall(r"\b(ld\.global\.nc|st\.global)", code))
    assert " ".join(["ld.global.nc"] * 8 + ["st.global"] * 4) in accesses
    assert not re.search(r"(mul\.lo|mad\.lo|setp\.\w+)\.[su]64", code)


def test_an_array_that_overlaps_a_written_one_is_not_read_only(nvrtc):
    kernel = lowered(triad, zeros(), zeros(), zeros(), np.float32(1.5))
    kernel.overlaps = ((0, 1),)
    source = nvrtc.generate_for(kernel, nvrtc.CudaTarget()).general.source
    assert source.count("__ldg") == source.count("__restrict__") == 1
    assert "double" not in source


def test_a_while_loop_counts_in_32_bits(generate, ptx):
    def escape(out, limit):
        i = ka.global_id()
        x, n = out[i], 0
        while n < limit and x < 4:
            x, n = x * x + 1, n + 1
        out[i] = n

    program = generate(escape, zeros(), 7)
    assert not re.search(r"setp\.\w+\.[su]64", ptx(program))
    assert is_fast(program, (8,), [(8,)], [1000]) and not is_fast(program, (8,), [(8,)], [1 << 31])


def test_adds_to_one_cell_become_one_atomic_a_group(generate, ptx):
    def total(out, x):
        i = ka.global_id()
        for k in range(3):
            if x[i] > k:
                ka.atomic_add(out, 0, x[i])

    code = ptx(generate(total, zeros(), zeros()))
    assert len(re.findall(r"\b(red|atom)\.global\.add", code)) == 1 and "shfl" in code


def test_adds_in_a_uniform_loop_are_summed_over_the_warp(generate, ptx):
    def spread(out, x):
        for j in range(len(out)):
            ka.atomic_add(out, j, x[ka.global_id()])

    def scatter(out, x):
        ka.atomic_add(out, ka.global_id() // 2, x[ka.global_id()])

    assert "shfl" in ptx(generate(spread, zeros(), zeros()))
    assert "shfl" not in ptx(generate(scatter, zeros(), zeros()))


def test_colliding_adds_share_shuffles_unless_the_kernel_could_tell(generate):
    def blind(a, b, x):
        for j in range(len(a)):
            ka.atomic_add(a, j, x[ka.global_id()])
            ka.atomic_add(b, j, x[ka.global_id()])

    def seeing(a, b, x):
        for j in range(len(a)):
            ka.atomic_add(a, j, x[ka.global_id()])
            ka.atomic_add(b, j, a[j])

    assert "ka_colliding_adds2_" in generate(blind, zeros(), zeros(), zeros()).fast.source
    assert "ka_colliding_adds2_" not in generate(seeing, zeros(), zeros(), zeros()).fast.source


ROW_SUMS = """\
import ka


def row_sums(y, x, n):
    i = ka.global_id()
    total = x[i]
    for k in range(n):

        total += x[i + k]

    y[i] = total
"""


@pytest.mark.parametrize("variant", ["fast", "general"])
def test_a_kernel_keeps_its_name_and_lines(generate, nvrtc, tmp_path, variant):
    path = tmp_path / "a+b (1).py"
    path.write_text(ROW_SUMS)
    program = generate(runpy.run_path(str(path))["row_sums"], zeros(), zeros(), 3)
    code = nvrtc.translate(program, getattr(program, variant), nvrtc.CudaTarget(), as_ptx=True).decode()
    assert f".entry row_sums_{variant}(" in code
    (file,) = re.findall(rf'\.file\s+(\d+) "{re.escape(path.as_posix())}"', code)
    by_line = {}
    for number, line, instructions in re.findall(r"(?s)\.loc\s+(\d+) (\d+) (.*?)(?=\.loc\s|$)", code):
        if number == file:
            by_line[int(line)] = by_line.get(int(line), "") + instructions
        else:
            assert "inlined_at" in instructions.splitlines()[0]
    assert by_line.keys() <= {0, 4, 5, 6, 7, 9, 11}  # 0 is for instructions that several lines share
    assert "bra" in by_line[7]
    assert "add.f32" in by_line[9]
    assert "st.global.f32" in by_line[11]


@pytest.mark.parametrize("groups", [(1 << 32,), (1 << 20, 2), (70000, 70000, 3), (300, 300, 2, 2)])
def test_pieces_cover_the_grid_once(generate, groups):
    program = generate(triad, zeros(), zeros(), zeros(), 1.5)
    parts = list(pieces(program, program.general, groups, (1,) * len(groups), 132))
    assert sum(math.prod(part.grid) for part in parts) == math.prod(groups)
    assert len({PIECE.unpack(part.arguments) for part in parts}) == len(parts)
    assert all(part.grid[0] < 1 << 31 and max(part.grid[1:]) <= MAX_GRID_YZ for part in parts)


@pytest.mark.parametrize(
    "shape", [(1 << 24,), (10**6, 3), (3, 10**6), (130, 130, 130), (10**6, 1, 1), (10**5, 2, 2, 2)]
)
def test_chosen_workgroups_are_full_and_waste_little(shape):
    workgroup = shape_workgroup(shape, 256, 132)
    padded = math.prod(-(-extent // width) * width for extent, width in zip(shape, workgroup))
    assert 64 <= math.prod(workgroup) <= 256 and math.prod(workgroup[:-2]) <= 64
    assert padded < 1.3 * math.prod(shape)


def test_runs_within_a_warp_use_shuffles_and_no_barrier(generate, ptx):
    def in_runs(a):
        i = ka.global_id()
        total = ka.group_reduce(max, ka.group_sum(a[i], width=8), width=32)
        a[i] = ka.group_broadcast(ka.group_scan(total, width=4), i % 3, width=16)

    code = ptx(generate(in_runs, zeros()))
    assert "shfl.sync.idx" in code and "bar.sync" not in code


def test_fields_that_are_not_aligned_move_as_smaller_words(nvrtc, ptx):
    from ka.compiler.passes.pipeline import lower
    from ka.compiler.passes.unaligned import split_words
    from ka.launch.dispatch import resolve_call

    def double(p):
        p[ka.global_id()]["m"] *= 2

    launch = resolve_call(ka.kernel(double), (np.zeros(2, [("m", "f8"), ("k", "i4")]),), {"ndrange": 2}).launch
    kernel = lower(split_words(launch.overload.prepared(), {0: 4}))[0]
    accesses = re.findall(r"(?:ld|st)\.global\S*", ptx(nvrtc.generate_for(kernel, nvrtc.CudaTarget())))
    assert len(accesses) >= 4 and not any(access.endswith("64") or ".v2" in access for access in accesses)

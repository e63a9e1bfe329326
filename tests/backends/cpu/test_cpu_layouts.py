"""The order in which a launch walks memory, and how periodic scatters are shared out."""

import itertools
import re

import numpy as np
import pytest
from cpu_support import backend_for, run_script

import ka
from ka_cpu.binary import ArrayArgument, AtomicArray, Traits
from ka_cpu.runtime import tiling
from ka_cpu.runtime.structs import PhaseWords


def source(kernel, *args, **options):
    return kernel.inspect(*args, stage="source", backend=backend_for("avx2"), **options)


def function(text, name):
    return re.search(rf"define[^\n]*@{name}\(.*?\n}}", text, re.DOTALL)[0]


@ka.kernel
def differences(out, u):
    i, j, k = ka.global_id()
    out[i, j, k] = u[(i + 1) % len(u), j, k] - 2 * u[i, j + 1, k] + 3 * u[i, j, k + 2]


def test_fortran_order_is_read_as_vectors():
    text = source(differences, np.zeros((4, 4, 4), order="F"), np.zeros((4, 5, 6), order="F"), ndrange=(4, 4, 4))
    assert len(re.findall(r"= load <16 x double>", function(text, "transposed"))) >= 3
    assert "@transposed" not in source(differences, np.zeros((4, 4, 4)), np.zeros((4, 5, 6)), ndrange=(4, 4, 4))


LAYOUTS = {
    "fortran": np.asfortranarray,
    "stepped": lambda a: np.repeat(a, 2, axis=2)[..., ::2],
    "reversed": lambda a: np.asfortranarray(a[::-1])[::-1],
}


@pytest.mark.parametrize("shape", [(2, 5, 3), (37, 3, 4), (150, 40, 30)])
@pytest.mark.parametrize("out_layout, layout", list(itertools.product(LAYOUTS, repeat=2)))
def test_one_compiled_kernel_suits_all_strides(shape, out_layout, layout):
    u = np.random.default_rng(0).integers(0, 99, np.add(shape, (0, 1, 2))).astype(float)
    out = LAYOUTS[out_layout](np.zeros(shape))
    differences(out, LAYOUTS[layout](u), ndrange=shape, backend="cpu")
    np.testing.assert_array_equal(out, np.roll(u, -1, 0)[:, :-1, :-2] - 2 * u[:, 1:, :-2] + 3 * u[:, :-1, 2:])


@ka.kernel
def column_sums(out, u):
    i, j = ka.global_id()
    for k in range(len(u)):
        ka.atomic_add(out, (j, i), u[k, j, i])


def test_lanes_follow_the_id_that_indexes_the_last_axis():
    u, out = np.random.default_rng(0).integers(0, 99, (5, 7, 600)).astype(float), np.zeros((7, 600))
    column_sums(out, u, ndrange=(600, 7), backend="cpu")
    np.testing.assert_array_equal(out, u.sum(0))
    text = source(column_sums, out, u, ndrange=(600, 7))
    assert "masked.load" in text and not re.search(r"insertelement <\d+ x double> %", text)


@ka.kernel
def cancelling(out, a, m):
    i = ka.global_id()
    for j in range(i, len(out), max(m, 1)):
        if a[j * m - i * m] > 4:
            out[i] += 1


def test_strides_that_cancel_make_a_scalar_load():
    a, out = np.arange(200) % 9, np.zeros(35, int)
    cancelling(out, a, 3, ndrange=35, backend="cpu")
    assert out.tolist() == [sum(a[(j - i) * 3] > 4 for j in range(i, 35, 3)) for i in range(35)]


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_tiles_on_a_ring_never_meet(threads):
    update = AtomicArray(ArrayArgument(0, 0, "float64", False), 2, None, {}, 1.0)
    traits = Traits(1, False, False, 0, (8, 4), 1e6, True, (), 0, (update,), ())
    coloured = 0
    for extent, reach in itertools.product(range(1, 600, 7), (1, 6, 11)):
        made = tiling.cut(traits, [extent], [1], threads, [tiling.Footprint(1, 8, {0: reach})])
        coloured += not made.flags and len(made.phases) == 2
        for phase in () if made.flags else made.phases:
            first, pitch, length, count, _ = phase[PhaseWords.AXES :]
            starts = range(first, first + count * pitch, pitch)
            cells = [{n % extent for n in range(start, min(start + length, extent) + reach)} for start in starts]
            assert sum(map(len, cells)) == len(set().union(*cells))
    assert coloured > 5


@pytest.mark.parametrize(("shape", "is_copied"), [((1024, 1024), True), ((4, 1024), False), ((64, 1 << 17), False)])
def test_threads_copy_the_sums_of_columns_rather_than_take_short_rows(shape, is_copied):
    update = AtomicArray(ArrayArgument(0, 0, "float64", False), 2, "add", {1: 0}, 1.0)
    traits = Traits(2, False, False, 1, (8, 4), 100.0, True, (), 0, (update,), ())
    made = tiling.cut(traits, shape, [1, 1], 2, [tiling.Footprint(shape[1], 8 * shape[1])])
    assert not made.flags and bool(made.copied) == is_copied


def test_a_periodic_scatter_needs_no_locks_unless_it_goes_round_twice(tmp_path):
    script = """
        import numba
        from ka_cpu.runtime import tiling
        numba.get_num_threads()
        cut = tiling.cut
        def spy(traits, *args):
            made = cut(traits, *args)
            if traits.updates:
                print(not made.flags and not made.copied)
            return made
        tiling.cut = spy

        @ka.kernel
        def spread(out, x, n):
            i = ka.global_id()
            ka.atomic_add(out, (i - 2) % n, x[i])
            ka.atomic_add(out, (i + 1) % n, 2 * x[i])

        x = np.arange(300_000.0)
        for n in (300_000, 100_000):
            out = np.zeros(300_000)
            spread(out, x, n, ndrange=len(x))
            folded = x.reshape(-1, n).sum(0)
            assert (out[:n] == np.roll(folded, -2) + 2 * np.roll(folded, 1)).all()
    """
    assert run_script(tmp_path, script) == ["True", "False"]


@ka.kernel
def flat_ids(out, u, ny, nx):
    n = ka.global_id()
    if n < len(out):
        k, rest = divmod(n, ny * nx)
        j, i = divmod(rest, nx)
        out[n] = u[k, j, i] - 2 * u[k, j, (i + 1) % nx]


@ka.kernel
def quotients(out, first, by):
    n = ka.global_id()
    out[n] = (n + first) // by * 1000 + (n + first) % by


def test_a_flat_id_is_split_once_for_a_vector():
    text = source(flat_ids, np.zeros(8), np.zeros((2, 2, 2)), 2, 2, ndrange=8)
    assert re.search(r"masked.load.v(8|16)f64", text)


@pytest.mark.parametrize("shape", [(3, 4, 1), (2, 5, 7), (3, 2, 16), (2, 3, 101)])
def test_flat_ids_cross_rows(shape):
    u = np.random.default_rng(0).integers(0, 99, shape).astype(float)
    out = np.zeros(u.size)
    flat_ids(out, u, *shape[1:], ndrange=u.size + 9, backend="cpu")
    np.testing.assert_array_equal(out, (u - 2 * np.roll(u, -1, 2)).ravel())


@pytest.mark.parametrize("first, by", list(itertools.product([0, -150, 2**50], [1, 40, -40, 2**62, -1])))
def test_quotients_of_ids_floor(first, by):
    out, n = np.zeros(300, int), np.arange(300) + first
    quotients(out, first, by, ndrange=300, backend="cpu")
    np.testing.assert_array_equal(out, n // by * 1000 + n % by)


def along_row(out, u, j, shift):
    for i in range(1, out.shape[1] - 1):
        out[j, i] += u[j, i - 1] + u[j, 0]
    for i in range(1, out.shape[1]):
        out[j, i] += out[j, i - 1]
    for i in range(out.shape[1] - shift):
        out[j, i + shift] = out[j, i] + 1


@ka.kernel
def rows(out, u, shift):
    along_row(out, u, ka.global_id(), shift)


def test_independent_trips_along_a_row_are_vectors():
    text = source(rows, np.zeros((4, 4)), np.zeros((4, 4)), 1, ndrange=4)
    assert text.count("store <8 x double>") == 1


@pytest.mark.parametrize("length", [1, 2, 9, 10, 11, 45])
@pytest.mark.parametrize("in_place", [False, True])
def test_trips_that_depend_on_each_other_keep_their_order(length, in_place):
    got, u = np.random.default_rng(0).integers(0, 9, (2, 5, length)).astype(float)
    want = got.copy()
    rows(got, got if in_place else u, 3, ndrange=5, backend="cpu")
    for j in range(5):
        along_row(want, want if in_place else u, j, 3)
    np.testing.assert_array_equal(got, want)

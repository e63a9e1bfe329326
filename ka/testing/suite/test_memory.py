"""Layouts, overlap, private arrays and atomics."""

# mypy: allow-untyped-defs, allow-untyped-calls
import numpy as np
import pytest

import ka
from ka.testing.suite.support import COMPLEX, FLOATS, REALS, SIGNED, UNSIGNED, supported, supported_by_atomics


class TestArrays:
    def test_views_of_any_strides_are_read_and_written(self, ka_backend):
        @ka.kernel
        def add(y, x):
            at = ka.global_id()
            y[at] += x[at]

        views = [
            lambda a: a[:5, :4].T,
            lambda a: a[3::-1, 9::-2],
            lambda a: a[1:9:2, 1::2],
            lambda a: a.T[2:6, 8:3:-1],
        ]
        sources = [view(np.arange(100, dtype=np.float32).reshape(10, 10)) for view in views[1:]]
        for view, x in zip(views, [*sources, np.broadcast_to(np.float32(3), (4, 5))]):
            parent, expected = np.ones((10, 10), np.float32), np.ones((10, 10), np.float32)
            view(expected)[...] += x
            add(view(parent), x, ndrange=(4, 5), backend=ka_backend)
            np.testing.assert_array_equal(parent, expected)

    def test_every_type_is_gathered_and_scattered(self, ka_backend):
        @ka.kernel
        def permute(cases, order):
            i = ka.global_id()
            for out, a in cases:
                if i % 3:
                    out[0, i] = a[order[i]]
                    out[1, order[i]] = a[i]

        order = np.random.default_rng(0).permutation(37)
        dtypes = supported(ka_backend, REALS + COMPLEX)
        cases = tuple((np.zeros((2, 37), t), (np.arange(37) % 11).astype(t)) for t in dtypes)
        permute(cases, order, ndrange=37, backend=ka_backend)
        taken = np.arange(37) % 3 != 0
        for out, a in cases:
            np.testing.assert_array_equal(out[0], a[order] * taken)
            np.testing.assert_array_equal(out[1, order], a * taken)

    def test_an_items_accesses_through_overlapping_arguments_keep_their_order(self, ka_backend):
        @ka.kernel
        def shuffle(a, b, bits):
            i = ka.global_id()
            before = b[i]
            a[i] = 2
            a[i] = before + b[i]
            bits[i] ^= 1 << 31
            b[i] = a[i] * 2

        a = np.arange(20, dtype=np.float32)
        shuffle(a, a, a.view(np.uint32), ndrange=20, backend=ka_backend)
        np.testing.assert_array_equal(a, -2 * (np.arange(20) + 2))

    def test_offsets_views_and_negative_literals(self, ka_backend):
        @ka.kernel
        def pick(out, halo, a, scalar):
            i = ka.global_id()
            row, column = a[i], a[:, i]
            out[i] = halo[i - 2] + halo[-1] + 10 * row[-1] + 100 * column[1] + scalar[()]

        halo, a, out = np.arange(6), np.arange(9).reshape(3, 3), np.zeros(3, int)
        pick(out, ka.offset(halo, (-2,)), a, np.array(1000), ndrange=3, backend=ka_backend)
        np.testing.assert_array_equal(out, halo[:3] + halo[1] + 10 * a[:, -1] + 100 * a[1] + 1000)

    def test_private_arrays_belong_to_one_item(self, ka_backend):
        @ka.kernel
        def count_digits(out, digits):
            i = ka.global_id()
            counts = ka.private_array((2, 5), np.int32, fill=1)
            for digit in digits[i]:
                counts[digit // 5, digit % 5] += 1
            for digit in range(10):
                out[i, digit] = counts[digit // 5, digit % 5]

        digits, out = np.random.default_rng(1).integers(10, size=(21, 12)), np.zeros((21, 10), np.int32)
        count_digits(out, digits, ndrange=21, backend=ka_backend)
        np.testing.assert_array_equal(out, [np.bincount(row, minlength=10) + 1 for row in digits])

    def test_device_arrays_keep_their_contents_between_launches(self, ka_backend):
        @ka.kernel
        def step(a):
            i = ka.global_id()
            a[i] = 2 * a[i] + i

        a = ka_backend.zeros(10, np.int32)
        for _ in range(3):
            step(a[2:], ndrange=8)
        kept = a.copy()
        a.fill(1)
        assert kept.numpy().tolist() == [0, 0, *range(0, 56, 7)]
        assert a.numpy().tolist() == [1] * 10

    def test_a_record_of_150_arrays(self, ka_backend):
        @ka.kernel
        def total(out, fields):
            at = ka.global_id()
            out[at] = sum(field[at] for field in fields)

        out = np.zeros((2, 3, 4), np.float32)
        total(out, tuple(np.ones_like(out) for _ in range(150)), ndrange=out.shape, backend=ka_backend)
        assert (out == 150).all()


ARITHMETIC = {ka.atomic_add: np.add, ka.atomic_sub: np.subtract, ka.atomic_min: np.minimum, ka.atomic_max: np.maximum}
BITWISE = {ka.atomic_and: np.bitwise_and, ka.atomic_or: np.bitwise_or, ka.atomic_xor: np.bitwise_xor}


@ka.kernel
def contend(atomics, cases):
    """Many items update each of three cells, in global and in local memory."""
    i, lane = ka.global_id(), ka.local_id()
    for cells, of_groups, values in cases:
        shared = ka.local_array((len(atomics), 3), cells.dtype, fill=5)
        for row, atomic in enumerate(atomics):
            atomic(cells, (row, i % 3), values[i])
            atomic(shared, (row, i % 3), values[i])
        ka.barrier()
        if lane < len(atomics):
            for cell in range(3):
                of_groups[ka.group_id(), lane, cell] = shared[lane, cell]


class TestAtomics:
    @pytest.mark.parametrize("dtypes", [SIGNED, UNSIGNED, FLOATS], ids=["signed", "unsigned", "floats"])
    def test_every_update_counts(self, ka_backend, dtypes):
        table = ARITHMETIC if dtypes is FLOATS else ARITHMETIC | BITWISE
        numbers = np.random.default_rng(2).integers(-40, 40, 48)
        cases = tuple(
            (np.full((len(table), 3), 5, t), np.zeros((3, len(table), 3), t), numbers.astype(t))
            for t in supported_by_atomics(ka_backend, dtypes)
        )
        contend(tuple(table), cases, ndrange=48, workgroup=16, backend=ka_backend)
        for cells, of_groups, values in cases:
            for row, ufunc in enumerate(table.values()):
                for found, items in zip([cells, *of_groups], [np.arange(48), *np.arange(48).reshape(3, 16)]):
                    expected = np.full(3, 5, values.dtype)
                    ufunc.at(expected, items % 3, values[items])
                    np.testing.assert_array_equal(found[row], expected, f"{ufunc.__name__} on {values.dtype}")

    def test_old_values_form_one_history(self, ka_backend):
        @ka.kernel
        def take_turns(cases):
            i = ka.global_id()
            for old, cells in cases:
                old[0, i] = ka.atomic_add(cells, 0, 1)
                old[1, i] = ka.atomic_exchange(cells, 1, i + 1)
                old[2, i] = ka.atomic_cas(cells, 2, 0, i + 1)

        dtypes = supported_by_atomics(ka_backend, (np.int8, np.uint16, np.int32, np.int64, *FLOATS))
        cases = tuple((np.zeros((3, 100), t), np.zeros(3, t)) for t in dtypes)
        take_turns(cases, ndrange=100, backend=ka_backend)
        for (tickets, swapped, compared), cells in cases:
            assert sorted([*tickets, cells[0]]) == sorted([*swapped, cells[1]]) == list(range(101))
            assert compared.tolist() == [0 if i + 1 == cells[2] else cells[2] for i in range(100)]

    def test_extremes_give_the_old_value_and_propagate_nan(self, ka_backend):
        @ka.kernel
        def extremes(old, cells, values):
            i = ka.global_id()
            old[0, i] = ka.atomic_min(cells, (0, i), values[i])
            old[1, i] = ka.atomic_max(cells, (1, i), values[i])

        before, values = (
            np.array([5, -5, np.nan, 1, -np.inf], np.float32),
            np.array([3, -3, 1, np.nan, np.inf], np.float32),
        )
        old, cells = np.zeros((2, 5), np.float32), np.stack([before, before])
        extremes(old, cells, values, ndrange=5, backend=ka_backend)
        np.testing.assert_array_equal(old, [before, before])
        np.testing.assert_array_equal(cells, [np.minimum(before, values), np.maximum(before, values)])

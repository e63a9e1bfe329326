import threading

import numpy as np
import pytest

import ka


def race_of(kernel, *args, **launch):
    with pytest.raises(ka.RaceError) as caught:
        kernel(*args, backend="debug", **launch)
    return str(caught.value)


def test_a_missing_barrier_names_both_items_and_both_lines():
    def fetch(tile, lane):
        return tile[3 - lane]

    @ka.kernel
    def reverse(a):
        tile, lane = ka.local_array(4, a.dtype), ka.local_id()
        tile[lane] = a[lane]
        a[lane] = fetch(tile, lane)

    text = race_of(reverse, np.arange(4.0), ndrange=4, workgroup=4)
    assert "work-item 1 reads tile[2] and work-item 2 writes tile[2], with no barrier between them" in text
    lines = ["a[lane] = fetch(tile, lane)", "return tile[3 - lane]", "tile[lane] = a[lane]"]
    assert sorted(lines, key=text.index) == lines
    assert f'File "{__file__}", line {fetch.__code__.co_firstlineno + 1}, in fetch' in text


def test_a_barrier_orders_a_group_but_not_two_groups():
    @ka.kernel
    def shift(a):
        i = ka.global_id()
        right = a[i + 1]
        ka.barrier()
        a[i] = right

    a = np.arange(9)
    shift(a, ndrange=8, workgroup=8, backend="debug")
    assert a.tolist() == [1, 2, 3, 4, 5, 6, 7, 8, 8]
    assert "work-item 3 reads a[4] and work-item 4 writes a[4], in different" in race_of(
        shift, a, ndrange=8, workgroup=4
    )


def test_a_write_conflicts_with_any_of_many_readers():
    @ka.kernel
    def late_write(a, writer):
        total = ka.group_sum(a[0])
        if ka.global_id() == writer:
            a[0] = total

    for writer in range(4):
        assert f"work-item {writer} writes a[0]" in race_of(late_write, np.ones(1), writer, ndrange=4, workgroup=4)


def test_overlapping_arguments_race_where_their_bytes_meet():
    @ka.kernel
    def copy(y, x):
        i = ka.global_id()
        y[i] = x[i]

    a = np.arange(16)
    copy(a, a, ndrange=16, backend="debug")
    copy(a[::2], a[1::2], ndrange=8, backend="debug")
    assert a.tolist() == [1, 1, 3, 3, 5, 5, 7, 7, 9, 9, 11, 11, 13, 13, 15, 15]
    assert "x and y overlap" in race_of(copy, a, a[1:], ndrange=8)
    assert "y and x overlap" in race_of(copy, a, a.view(np.uint8), ndrange=2)


def test_atomics_race_only_with_plain_accesses():
    @ka.kernel
    def count(a, peek):
        ka.atomic_add(a, 0, 1)
        if peek and ka.global_id() == 2:
            a[1] = a[0]

    a = np.zeros(2, np.int32)
    count(a, False, ndrange=100, backend="debug")
    assert a[0] == 100
    assert "atomically updates a[0] and work-item 2 reads a[0]" in race_of(count, a, True, ndrange=3)


@pytest.mark.parametrize("make", [ka.local_array, ka.private_array])
def test_reading_unfilled_memory_is_reported(make):
    @ka.kernel
    def read(out, at):
        scratch = make(2, np.float32, fill=None)
        scratch[0] = 7
        out[0] = scratch[at]

    out = np.zeros(1)
    read(out, 0, ndrange=1, workgroup=1, backend="debug")
    assert out[0] == 7
    text = race_of(read, out, 1, ndrange=1, workgroup=1)
    assert "reads scratch[1], which is unfilled" in text and "out[0] = scratch[at]" in text


def test_a_divergent_barrier_is_reported():
    @ka.kernel
    def diverge(a):
        if ka.local_id() < 2:
            ka.barrier()
        a[ka.global_id()] = 1

    with pytest.raises(ka.CompileError, match=r"(?s)barrier.*ka\.barrier\(\)"):
        diverge(np.zeros(4), ndrange=4, workgroup=4, backend="debug")


def test_any_return_lets_the_group_go_on():
    def mark(a, i):
        a[i] = -1

    @ka.kernel
    def leave(a):
        i = ka.global_id()
        if i == 1:
            return mark(a, i)
        a[i] = ka.group_sum(1)

    a = np.zeros(4)
    leave(a, ndrange=4, workgroup=4, backend="debug")
    assert a.tolist() == [3, -1, 3, 3]


@pytest.mark.parametrize("culprit", [0, 3, 7])
def test_a_fault_among_waiting_items_leaves_no_thread(culprit):
    @ka.kernel
    def fail(culprit):
        ka.barrier()
        assert ka.global_id() != culprit
        ka.barrier()

    before = threading.active_count()
    with pytest.raises(ka.KernelAssertionError, match=f"work-item {culprit} "):
        fail(culprit, ndrange=8, workgroup=8, backend="debug")
    assert threading.active_count() == before

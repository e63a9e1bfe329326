import pickle

import numpy as np
import pytest

from ka import errors
from ka.ir import F64, I64, Axis, Builder, Kernel, Memory, Scope, const
from ka.ir.sites import check_index
from ka.ir.verifier import verify
from ka_debug.direct import interpret
from ka_debug.flat_kernel import flatten


def start(workgroup=4, arrays="a"):
    kernel = Kernel("probe", [Axis.make(0, True, workgroup)])
    kernel.arrays += [Memory.argument(name, np.dtype(float), 1, False) for name in arrays]
    builder = Builder(kernel)
    return kernel, builder, builder.global_id(0), *kernel.arrays


def reversal(barrier):
    kernel, b, i, a = start()
    tile = Memory.scratch("tile", Scope.LOCAL, F64, [4], fill=[const(0, F64)])
    b.store(tile, [b.id("local_id", 0)], b.load(a, [i]))
    if barrier:
        b.emit("barrier")
    b.store(a, [i], b.load(tile, [b.op("sub", 3, b.id("local_id", 0))]))
    return verify(kernel)


def test_items_meet_at_a_barrier_on_a_reversed_view():
    a = np.arange(8.0)
    interpret(reversal(barrier=True), [a[::-1]], ndrange=8)
    assert a.tolist() == [3, 2, 1, 0, 7, 6, 5, 4]


def test_a_missing_barrier_is_a_race():
    with pytest.raises(errors.RaceError, match=r"work-item 1 reads tile\[2\] and work-item 2 writes tile\[2\]"):
        interpret(reversal(barrier=False), [np.arange(8.0)], ndrange=8)


def test_atomics_race_with_loads_but_not_with_atomics():
    kernel, b, _, a = start(workgroup=1)
    b.atomic("add", a, [const(0)], const(1, F64))
    total = np.zeros(1)
    interpret(kernel, [total], ndrange=5)
    assert total[0] == 5
    b.load(a, [const(0)])
    with pytest.raises(errors.RaceError, match="different workgroups"):
        interpret(kernel, [total], ndrange=5)


def test_retired_and_padding_items_count_as_the_identity():
    kernel, b, i, a = start()
    b.when(b.op("eq", i, 1), lambda: b.emit("retire"))
    (total,) = b.for_(const(2), [b.load(a, [i])], lambda _, x: b.emit("group_reduce", [x], [F64], attr="add"))
    b.store(a, [i], total)
    a = np.arange(6.0)
    interpret(verify(kernel), [a], ndrange=6)
    assert a.tolist() == [15, 1, 15, 15, 18, 18]


def test_a_check_reports_and_an_unchecked_access_is_refused():
    for checked in (True, False):
        kernel, b, i, a = start()
        if checked:
            check_index(b, "a", [i], list(a.shape))
        b.store(a, [i], const(1, F64))
        data = np.zeros(4)
        with pytest.raises(errors.KernelIndexError, match=r"index 3 .* a with shape \(3,\), in work-item 3") as caught:
            interpret(kernel, [data[:3]], ndrange=4)
        assert ("no check guards" in str(caught.value)) is not checked
        assert data[3] == 0


def test_one_barrier_reached_on_different_trips_is_refused():
    kernel, b, i, _ = start(workgroup=2)
    b.for_(const(2), [], lambda trip: b.when(b.op("eq", trip, i), lambda: b.emit("barrier")))
    with pytest.raises(errors.InternalError, match="work-item 0 reaches `barrier` without work-item 1"):
        interpret(kernel, [np.zeros(2)], ndrange=2)


def test_assume_uniform_is_checked_within_each_group():
    kernel, b, i, _ = start()
    b.for_(const(3), [], lambda trip: b.emit("assume_uniform", [b.op("add", trip, b.id("group_id", 0))], [I64])[:0])
    interpret(kernel, [np.zeros(8)], ndrange=8)
    b.emit("assume_uniform", [i], [I64])
    with pytest.raises(errors.InternalError, match="assumed uniform is 0 in work-item 0 but 1 in work-item 1"):
        interpret(kernel, [np.zeros(8)], ndrange=8)


def test_a_long_chain_of_ops_pickles():
    kernel, b, value, _ = start()
    for _ in range(5000):
        value = b.op("add", value, 1)
    program = flatten(kernel)
    assert pickle.loads(pickle.dumps(program)) == program

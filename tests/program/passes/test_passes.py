"""Each program is recorded, and its optimised record must do what the record does as it stands."""

import numpy as np
import pytest

import ka
from ka import ad
from ka import array as xp
from ka.device import recording
from ka.memory.views import allocation_of, array_at, current_queue
from ka.program.effects import effects
from ka.program.graphs import Capture
from ka.program.passes.listing import show
from ka.program.passes.pipeline import simplify_record
from ka.program.record import CopyEntry, FillEntry, Record
from ka.program.replay import Replay

N = 12
CPU = ka.backend("cpu")


@ka.kernel
def add(y, x, a):
    i = ka.global_id()
    y[i] += a * x[i]


@ka.kernel
def put(y, a):
    y[ka.global_id()] = a


@ka.kernel
def smooth(y, x):
    i = ka.global_id()
    y[i] = x[(i - 1) % len(x)] * x[(i + 1) % len(x)]


@ka.kernel
def split(y, z, x):
    i = ka.global_id()
    y[i], z[i] = x[i], 2 * x[i]


@ka.kernel
def pick(y, x):
    i = ka.global_id()
    y[i] = x[int(x[i])]


@ka.kernel
def spread(y, x):
    i = ka.global_id()
    y[(i + 1) % len(y)] += x[i]
    y[(i - 2) % len(y)] -= 2 * x[i]
    y[i] += 3 * x[i]


def clear(array):
    current_queue(CPU).clear(allocation_of(array), array._address, array.nbytes)
    return array


def copy(target, source):
    current_queue(CPU).copy(
        allocation_of(target), target._address, allocation_of(source), source._address, source.nbytes
    )
    return target


def new():
    return CPU.empty(N)


def record_of(program, inputs):
    capture = Capture(CPU)
    buffers = [capture._buffer(allocation_of(CPU.empty(N))) for _ in range(inputs)]
    arrays = [
        array_at(CPU, each := capture.bindings[buffer], each.address, (N,), (8,), np.dtype(float)) for buffer in buffers
    ]
    recording.put_at_bottom(capture)
    try:
        results = program(*arrays) or ()
    finally:
        recording.remove(capture)
    return Record(CPU, capture.entries, buffers, [capture._buffer(allocation_of(each)) for each in results])


def outcome(record, values):
    inputs = [CPU.asarray(each, copy=True) for each in values]
    try:
        outputs = Replay(record).run([allocation_of(each) for each in inputs], [], current_queue(CPU))
    except ka.Error as error:
        return [each.tolist() for each in inputs], str(error)
    arrays = [array_at(CPU, each, each.address, (N,), (8,), np.dtype(float)) for each in outputs]
    return [each.tolist() for each in inputs + arrays], None


def optimised(program, inputs=2, scale=1.0):
    record = record_of(program, inputs)
    result, values = simplify_record(record), scale * np.random.default_rng(0).random((inputs, N))
    (found, fault), (expected, expected_fault) = outcome(result, values), outcome(record, values)
    np.testing.assert_allclose(found, expected, rtol=1e-13, atol=1e-13, err_msg=f"{show(record)}\n\n{show(result)}")
    assert fault == expected_fault
    return result


def kinds(record):
    names = {CopyEntry: "copy", FillEntry: "clear"}
    return [names.get(type(entry)) or entry.overload.name for entry in record.entries]


def test_work_that_nobody_reads_is_dropped():
    def program(y, x):
        smooth(unread := clear(new()), x, ndrange=N)
        copy(new(), unread)
        put(y, 3.0, ndrange=N)
        split(y, new(), x, ndrange=N)

    (entry,) = optimised(program).entries
    assert len(entry.views) == 2


def test_a_write_of_a_part_leaves_earlier_work_needed():
    def program(y, x):
        smooth(y, x, ndrange=N)
        put(y, 3.0, ndrange=range(1, N))
        put(y[::2], 4.0, ndrange=N // 2)

    assert kinds(optimised(program)) == ["smooth", "put", "put"]


@pytest.mark.parametrize("scale", [1, 100])
def test_a_launch_that_may_fault_stays_and_sees_all_that_went_before(scale):
    def program(y, x):
        put(y, 3.0, ndrange=N)
        pick(new(), x, ndrange=N)
        put(y, 4.0, ndrange=N)

    assert kinds(optimised(program, scale=scale)) == ["put", "pick", "put"]


def test_whether_a_launch_may_fault_depends_on_its_range():
    def program(y, x):
        put(new(), 3.0, ndrange=N)
        put(new(), 3.0, ndrange=N + 1)

    assert [effects(entry).reports for entry in record_of(program, 2).entries] == [False, True]
    assert kinds(optimised(program)) == ["put"]


def test_a_clear_and_an_add_become_a_store():
    def program(y, x):
        add(clear(y), x, 2.0, ndrange=N)

    (entry,) = optimised(program).entries
    assert not effects(entry).uses[0].reads


def test_zero_plus_minus_zero_is_zero():
    record = simplify_record(record_of(lambda y, x: add(clear(y), x, 1.0, ndrange=N), 2))
    (y, _), _ = outcome(record, np.full((2, N), -0.0))
    assert not np.signbit(y).any()


def test_an_array_of_one_number_is_read_as_a_scalar_and_shares_its_code():
    def program(y, x):
        for number in (2.0, 3.0):
            put(ones := new(), number, ndrange=N)
            add(y, ones, 0.5, ndrange=N)

    first, second = optimised(program).entries
    assert first.overload is second.overload and len(first.views) == 1


def test_a_saved_copy_is_the_old_buffer_of_an_update():
    def program(y, x):
        state, saved = copy(new(), x), []
        for _ in range(4):
            saved.append(copy(new(), state))
            add(state, x, 0.5, ndrange=N)
        for each in [state, *saved]:
            add(y, each, 2.0, ndrange=N)

    record = optimised(program)
    assert kinds(record) == ["add"] * 9
    assert len({entry.overload for entry in record.entries[1:4]}) == 1


def test_a_copy_stays_if_its_source_is_an_input_that_changes():
    def program(y, x):
        saved = copy(new(), x)
        put(x, 1.0, ndrange=N)
        smooth(y, saved, ndrange=N)

    assert kinds(optimised(program)) == ["copy", "put", "smooth"]


def test_a_result_is_written_where_it_is_copied_unless_that_is_still_read():
    def program(y, x):
        smooth(first := new(), x, ndrange=N)
        copy(y, first)
        smooth(second := new(), x, ndrange=N)
        copy(x, second)

    assert kinds(optimised(program)) == ["smooth", "smooth", "copy"]


def test_a_gradient_keeps_no_copy_and_clears_no_seed():
    def loop(dy, dx, y, x):
        y, dy, dx = copy(new(), y), copy(new(), dy), clear(dx)
        for _ in range(3):
            ad.reverse(add, ad.Duplicated(y, dy), ad.Duplicated(x, dx), 0.5, ndrange=N)

    record = optimised(loop, inputs=4)
    assert set(kinds(record)) == {"add"}
    assert all(
        use.view.buffer is record.inputs[1] for each in record.entries for use in effects(each).uses if use.writes
    )


def has_atomics(record):
    launches = [entry for entry in record.entries if not isinstance(entry, CopyEntry | FillEntry)]
    return any("atomic" in entry.overload.prepared().body.op_names() for entry in launches)


@pytest.mark.parametrize("size", [N, N - 1])
def test_a_periodic_scatter_becomes_a_gather_if_it_goes_all_the_way_round(size):
    record = optimised(lambda y, x: spread(y, x, ndrange=size))
    assert has_atomics(record) == (size < N)


def test_adds_to_shifted_slices_are_gathered_before_they_are_read():
    def program(y, x):
        total = clear(new()).reshape(3, 4)
        for j, i in [(0, 0), (1, 1), (0, 1), (1, 0), (0, 1)]:
            window = total[j : j + 2, i : i + 3]
            window += x[:6].reshape(2, 3)
        smooth(y, total.reshape(N), ndrange=N)

    assert kinds(optimised(program))[-2:] == ["gather", "smooth"]


@pytest.mark.parametrize("start", [0, N, 2 * N])
def test_a_periodic_index_loses_its_division_if_it_is_near_its_period(start):
    @ka.kernel
    def turn(y, x):
        i = ka.global_id()
        y[i - start] = x[(i - 2) % len(x)] - 2 * x[(i + 1) % len(x)]

    (entry,) = optimised(lambda y, x: turn(y, x, ndrange=range(start, start + N))).entries
    assert ("mod" in entry.overload.prepared().body.op_names()) == (start > N)


def test_an_update_after_a_stencil_goes_to_a_new_buffer():
    def program(y, x):
        state = copy(new(), x)
        for _ in range(3):
            smooth(y, state, ndrange=N)
            add(state, y, 0.5, ndrange=N)
        smooth(y, state, ndrange=N)

    assert len({entry.views[1].buffer for entry in optimised(program).entries[::2]}) == 4


@pytest.mark.parametrize("shape", [(9000,), (100, 90), (40, 30, 50)])
def test_a_large_array_takes_its_halo_to_a_new_buffer(shape):
    inner, shifted = (slice(1, -1),) * len(shape), (slice(2, None),) * len(shape)

    def program(start):
        field = start * 2
        for _ in range(2):
            field[inner] += 0.5 * field[shifted]
        return field * 3

    start, jitted = np.random.default_rng(0).random(shape), ka.jit(program)
    for _ in range(3):
        np.testing.assert_allclose(jitted(CPU.asarray(start)).numpy(), program(start), rtol=1e-14)
    assert "copy" in str(jitted.inspect(CPU.asarray(start)))


def test_the_listing_names_launches_and_buffers():
    text = show(optimised(lambda x: [xp.sin(x[::-1])], inputs=1))
    assert text.splitlines() == [
        "launch elementwise(output0, input0) over [12]",
        "buffer input0: 96 bytes",
        "buffer output0: 96 bytes",
    ]


@pytest.mark.parametrize("seed", range(150))
def test_random_programs(seed):
    def program(*inputs):
        rng = np.random.default_rng(seed)
        arrays = [*inputs, *[copy(new(), inputs[0]) for _ in range(3)]]
        for kind in rng.integers(9, size=14):
            part = [slice(None), slice(None), slice(None), slice(0, N // 2), slice(N // 2, N)][rng.integers(5)]
            y, x = (arrays[n][part] for n in rng.permutation(len(arrays))[:2])
            size = len(y) - (rng.random() < 0.1)
            if kind == 0:
                clear(y)
            elif kind <= 2:
                copy(y, x)
            elif kind <= 4:
                add(y, x, 0.5, ndrange=size)
            elif kind == 5:
                smooth(y, x, ndrange=size)
            elif kind == 6:
                spread(y, x, ndrange=size)
            elif kind == 7:
                for start in rng.integers(3, size=3):
                    add(y[start : len(y) - 2 + start], x[1:-1], 0.5, ndrange=len(y) - 2)
            else:
                put(y, float(rng.integers(2)), ndrange=size)
        return [copy(new(), arrays[-1]), arrays[-2]]

    optimised(program)


@pytest.mark.parametrize(
    ("by_group", "by_item", "by_trip", "is_once"),
    [(6, 1, 2, True), (6, 3, -1, True), (6, 1, 0, False), (0, 1, 2, False), (6, 1, 1, False), (4, 1, -2, False)],
)
def test_a_seed_that_a_strided_loop_takes_once_is_neither_copied_nor_cleared(by_group, by_item, by_trip, is_once):
    last = 2 * max(-by_trip, 0)

    @ka.kernel
    def take(y, seeds):
        total = 0.0
        for trip in range(len(seeds) // 4):
            j = by_group * ka.group_id() + by_item * ka.local_id() + by_trip * trip + last
            total += seeds[j]
            seeds[j] = 0
        y[ka.global_id()] = total

    def program(y, x):
        take(y, copy(new(), x), ndrange=4, workgroup=2)

    record = optimised(program) if is_once else simplify_record(record_of(program, 2))  # else its items may race
    assert kinds(record) == ["copy"] * (not is_once) + ["take"]

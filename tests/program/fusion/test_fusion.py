"""Fused records against NumPy. The debug backend interprets the fused IR, and reports any race in it."""

import numpy as np
import pytest

import ka
from ka import ad
from ka import array as xp
from ka.array import mapping
from ka.device import recording
from ka.launch.record import Launch, submit
from ka.memory.views import allocation_of, array_at, current_queue, is_contiguous
from ka.program.fusion.derived import overload_of
from ka.program.fusion.pipeline import fuse
from ka.program.graphs import Capture
from ka.program.record import LaunchEntry, Record
from ka.program.replay import submit_all


class Launches(Capture):
    """Records assignments as launches, as `ka.jit` does."""

    def assign(self, target, value):
        if np.isscalar(value):
            mapping.store(target, target.dtype.type(value))
        elif value.shape == target.shape and is_contiguous(value) and is_contiguous(target):
            return False
        else:
            mapping.copy(value, target)
        return True


def run_fused(program, *values, interpreted=True):
    """The arrays afterwards, and the fused entries. All other memory is temporary."""
    backend = ka.backend("cpu")
    arrays = [backend.asarray(value.copy()) for value in values]
    capture = Launches(backend)
    with recording.under(capture):
        program(*arrays)
    seen = [buffer for buffer, memory in capture.bindings.items() if memory in map(allocation_of, arrays)]
    entries = fuse(Record(backend, capture.entries, seen, [])).entries
    for entry in entries:
        if interpreted and isinstance(entry, LaunchEntry):
            interpret(entry, capture.bindings)
        else:
            submit_all([entry], capture.bindings, current_queue(backend))
    return [array.numpy() for array in arrays], entries


def interpret(entry, bindings):
    debug = ka.backend("debug")
    arrays = [array_at(debug, *view.place(bindings), *view[2:]) for view in entry.views]
    overload = overload_of(entry.overload.prepared(), debug)
    submit(Launch(overload, current_queue(debug), entry.ranges, arrays, entry.scalars, entry.workgroup))
    debug.synchronize()


def check(program, *values, launches=None):
    """`program(lib, *arrays)` writes its results to its arguments."""
    found, entries = run_fused(lambda *arrays: program(xp, *arrays), *values)
    expected = [value.copy() for value in values]
    program(np, *expected)
    for a, b in zip(found, expected):
        np.testing.assert_allclose(a, b, rtol=1e-12, atol=1e-12)
    assert launches in (None, len(entries))
    return entries


def random(*shapes):
    rng = np.random.default_rng(0)
    return [rng.random(shape) for shape in shapes]


@ka.kernel
def kick(v, u):
    j, i = ka.global_id()
    v[j, i] += u[(j - 1) % u.shape[0], i] - u[j, (i + 1) % u.shape[1]]


@ka.kernel
def clip(u):
    i = ka.global_id()
    if u[i] > 0.5:
        u[i] = 0.5


@ka.kernel
def pick(out, table, where):
    i = ka.global_id()
    out[i] = table[int(where[i])]


def test_a_chain_with_broadcasts_is_one_launch_without_temporaries():
    def program(lib, out, x, row):
        out[...] = lib.tanh(x * x + 0.5) * row - lib.exp(-x)

    (entry,) = check(program, *random((3, 5), (3, 5), 5), launches=1)
    assert len(entry.views) == 3


def test_a_sum_takes_in_its_producers():
    def program(lib, out, x, y):
        out[...] = lib.sum(lib.sqrt(x * y + 1), axis=1)

    entries = check(program, *random(2, (2, 40), (2, 40)))
    assert all(view.buffer.nbytes < 640 for entry in entries for view in entry.writes)


def test_an_update_waits_for_the_stencil_that_reads_its_neighbours():
    def program(lib, u):
        u[1:-1] += 0.25 * (u[2:] + u[:-2])

    check(program, *random(9), launches=2)


def test_a_formula_is_not_moved_past_a_change_to_its_input():
    def program(lib, out, x):
        doubled = 2 * x
        x[:3] = 7
        out[...] = doubled[1:] + doubled[:-1]

    check(program, *random(7, 8))


def test_the_opposite_sides_of_a_halo_are_filled_together():
    def program(lib, u):
        u[:, 0] = u[:, -2]
        u[:, -1] = u[:, 1]

    check(program, *random((5, 6)), launches=1)


def test_complex_chains_fuse():
    def program(lib, out, z):
        out[...] = z * z + z

    check(program, *[x + 2j * x[::-1] for x in random(4, 4)], launches=1)


def test_a_conditional_store_keeps_the_other_elements():
    def program(out, x):
        t = x * x
        clip(t, ndrange=8)
        out[...] = t

    out, x = random(8, 8)
    (found, _), entries = run_fused(program, out, x)
    np.testing.assert_array_equal(found, np.minimum(x * x, 0.5))
    assert len(entries) == 1


def test_like_steps_of_a_loop_share_one_kernel():
    def program(out, start):
        u, v = start * 2, start * 3
        for _ in range(6):
            kick(v, u, ndrange=u.shape)
            u = u + 0.1 * v
        out[...] = u

    out, start = random((3, 4), (3, 4))
    u, v = start * 2, start * 3
    for _ in range(6):
        v += np.roll(u, 1, 0) - np.roll(u, -1, 1)
        u += 0.1 * v
    (found, _), entries = run_fused(program, out, start)
    np.testing.assert_allclose(found, u, rtol=1e-12)
    assert len(entries) <= 7
    assert len({entry.overload for entry in entries[1:-1]}) == 1
    assert entries[1].overload.name == "kick+elementwise"


def test_nothing_crosses_a_launch_that_may_fault():
    def program(a, b, where):
        a += 1
        pick(b, where, where, ndrange=2)
        a += 1

    _, entries = run_fused(program, np.zeros(2), np.zeros(2), np.zeros(2))
    assert [entry.overload.name for entry in entries] == ["elementwise", "pick", "elementwise"]


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_on_overlapping_views(seed):
    cuts = [np.s_[1:, 1:], np.s_[:-1, :-1], np.s_[1:, :-1], np.s_[:0:-1, 1:], np.s_[:1, 1:], np.s_[1:, 2:3]]

    def program(lib, *arrays):
        rng, pool = np.random.default_rng(seed), list(arrays)

        def choose(options):
            return options[rng.integers(len(options))]

        def part(options=cuts):
            array = choose(pool[-4:])
            return (array.T if rng.random() < 0.15 else array)[choose(options)]

        for _ in range(10):
            match rng.integers(7):
                case 0:
                    part(cuts[:4])[...] = part() * part() - 0.5
                case 1:
                    target = part(cuts[:4])
                    target += part() + 1
                case 2:
                    pool.append(choose(pool).copy() if rng.random() < 0.7 else lib.zeros_like(pool[0]))
                case 3:
                    pool.append(choose(pool) - lib.sum(choose(pool[-2:]), axis=int(rng.integers(2)), keepdims=True))
                case 4:
                    choose(pool[-2:])[...] = choose(pool) * 0.5
                case _:
                    pool.append(lib.sin(choose(pool[-2:])) * choose(pool))
        arrays[0][...] += pool[-1] + choose(pool)

    check(program, *random((4, 4), (4, 4)))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_temporaries_are_rounded_as_in_memory(dtype):
    def program(out, x, y):
        out[...] = x * y - out

    x, y = [each.astype(dtype) for each in random(64, 64)]
    (found, *_), entries = run_fused(program, x * y, x, y, interpreted=False)
    assert len(entries) == 1 and isinstance(entries[0], LaunchEntry)
    assert not found.any()


def test_the_gradient_of_a_chain_and_a_mean(ka_backend):
    gradient = ka.jit(ad.value_and_grad(lambda x, y: xp.mean(xp.tanh(x * y + 0.5) * x), (0, 1)))
    for scale in (1, 2, 3):
        x, y = [scale * each.astype(np.float32) for each in random(50, 50)]
        value, (dx, dy) = gradient(ka_backend.asarray(x), ka_backend.asarray(y))
    t = np.tanh(x.astype(float) * y + 0.5)
    np.testing.assert_allclose(float(value), np.mean(t * x), rtol=1e-5)
    np.testing.assert_allclose(dx.numpy(), (t + x * y * (1 - t * t)) / 50, rtol=1e-5)
    np.testing.assert_allclose(dy.numpy(), x * x * (1 - t * t) / 50, rtol=1e-5)


def test_sums_along_axes_have_first_and_second_derivatives():
    def cost(x):
        return xp.sum(xp.sum(x, axis=0) ** 2) + xp.sum(x)

    slopes = ka.jit(ad.value_and_grad(lambda x: xp.sum(ad.grad(cost)(x) * x)))
    (x,) = random((2, 3))
    for _ in range(3):
        value, gradient = slopes(ka.backend("cpu").asarray(x))
    np.testing.assert_allclose(float(value), 2 * np.sum(x.sum(0) ** 2) + x.sum())
    np.testing.assert_allclose(gradient.numpy(), np.broadcast_to(4 * x.sum(0) + 1, x.shape))


def launches(jitted, *args):
    return [line for line in jitted.inspect(*args).splitlines() if not line.startswith("buffer")]


def test_a_seed_costs_no_launch():
    gradient = ka.jit(ad.grad(lambda x: xp.sum(xp.sin(x) * x)))
    assert len(launches(gradient, ka.backend("cpu").zeros(100))) == 1


def test_small_independent_launches_of_different_shapes_are_one(ka_backend):
    if ka_backend.device.is_host:
        pytest.skip("a host's launches are nearly free")

    def fill(u, v):
        for f in (u, v):
            f[:2, :], f[-2:, :] = f[-4:-2, :], f[2:4, :]
            f[:, 0], f[:, -1] = f[:, -2], f[:, 1]

    jitted = ka.jit(fill)
    for scale in (1, 2, 3):
        expected = [scale * each for each in random((9, 7), (8, 300))]
        arrays = [ka_backend.asarray(each, copy=True) for each in expected]
        jitted(*arrays)
        fill(*expected)
    for found, right in zip(arrays, expected):
        np.testing.assert_array_equal(found.numpy(), right)
    assert len(launches(jitted, *arrays)) == 2


def test_halo_fills_wait_for_the_large_launches_of_other_fields(device):
    def advance(u, v, w):
        for f in (u, v):
            f[1:-1, 1:-1] *= 0.5
            f[0] = f[-2]
            f[:, 0] = f[:, -2]
        w += v[:530, :530]

    jitted, expected = ka.jit(advance), random((520, 540), (550, 560), (530, 530))
    arrays = [device.asarray(each, copy=True) for each in expected]
    for _ in range(3):
        jitted(*arrays)
        advance(*expected)
    for found, right in zip(arrays, expected):
        np.testing.assert_array_equal(found.numpy(), right)
    assert len(launches(jitted, *arrays)) == 5


def test_rolls_and_their_adjoints_fuse_with_a_step():
    def step(lib, u):
        return u * lib.roll(u, 1, 0) - lib.roll(u, (-1, 2), (0, 1))

    def cost(u):
        return xp.sum(step(xp, step(xp, step(xp, u))))

    jitted, (u,) = ka.jit(ad.value_and_grad(cost)), random((4, 6))
    for _ in range(3):
        value, gradient = jitted(ka.backend("cpu").asarray(u, copy=True))
    nudged = [u + 1e-30j * nudge.reshape(u.shape) for nudge in np.eye(u.size)]
    totals = np.array([step(np, step(np, step(np, each))).sum() for each in nudged])
    np.testing.assert_allclose(float(value), totals[0].real)
    np.testing.assert_allclose(gradient.numpy().ravel(), 1e30 * totals.imag, atol=1e-12)
    assert len(launches(jitted, ka.backend("cpu").asarray(u, copy=True))) <= 8

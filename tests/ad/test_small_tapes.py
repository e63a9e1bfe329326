"""Kernels whose tapes are kept small by refilling tiles, checkpointing loops and copying rows."""

import math

import numpy as np
import pytest

import ka
from ka import ad
from ka.memory.backends import Backend
from ka_cpu.device import CpuDevice

STEP = 1e-30


def check(backend, kernel, reference, out, inputs, *others, **launch):
    """Holds a kept tape's gradient to complex steps of the reference, and returns the tape's size."""
    rng = np.random.default_rng(0)
    seed = rng.uniform(0.5, 1, out)
    y, xs = ad.Duplicated(np.zeros(out), seed.copy()), [ad.Duplicated(x.copy(), np.zeros_like(x)) for x in inputs]
    tape = ad.augmented_forward(kernel, y, *xs, *others, overwritten=False, backend=backend, **launch)
    tape.reverse()
    np.testing.assert_allclose(y.value, reference(*inputs, *others), rtol=1e-10, atol=1e-12)
    for n, x in enumerate(xs):
        direction = rng.uniform(0.5, 1, x.value.shape) * rng.choice([-1, 1], x.value.shape)
        moved = [other + 1j * STEP * (direction if m == n else 0) for m, other in enumerate(inputs)]
        slope = np.sum(reference(*moved, *others).imag / STEP * seed)
        assert np.sum(x.shadow * direction) == pytest.approx(slope, rel=1e-9, abs=1e-12)
    return tape.nbytes


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


@ka.kernel
def tiled_pairs(y, x, width):
    """Four ways to load a tile. The last two leave cells of the ragged tile stale, and those are read."""
    i, me, n = ka.global_id(), ka.local_id(), len(x)
    strided, long = ka.local_array(8, x.dtype), ka.local_array((4, 32), x.dtype)
    guarded, short = ka.local_array(4, x.dtype), ka.local_array(8, x.dtype)
    total = 0.0
    for start in range(0, n, 4):
        for e in range(me, width, 4):
            strided[e] = x[(start + e) % n]
        for e in range(32):
            long[me, e] = x[(start + me * e) % n]
        if start + me < n:
            guarded[me] = x[start + me] ** 2
        for e in range(me, min(8, n - start), 4):
            short[e] = x[start + e] ** 3
        ka.barrier()
        for j in range(width):
            total += math.sin(x[i] * strided[j] + long[j % 4, 3 * j] * guarded[j % 4] * short[j])
        ka.barrier()
    y[i] = total


def test_tiles_are_filled_again_however_they_were_loaded(ka_backend):
    n = 13

    def reference(x, width):
        total, guarded, short, j = 0, np.zeros(4, x.dtype), np.zeros(8, x.dtype), np.arange(width)
        for start in range(0, n, 4):
            guarded[: n - start], short[: n - start] = x[start : start + 4] ** 2, x[start : start + 8] ** 3
            product = x[(start + j % 4 * 3 * j) % n] * guarded[j % 4] * short[j]
            total += np.sin(x[:4, None] * x[(start + j) % n] + product).sum(1)
        return total

    assert check(ka_backend, tiled_pairs, reference, 4, [normal(n)], 7, ndrange=4, workgroup=4) == 0


def test_a_tile_of_an_array_that_is_updated_is_taped_once(ka_backend):
    @ka.kernel
    def smooth(y, x, width):
        me, tile = ka.local_id(), ka.local_array(64, x.dtype)
        for e in range(me, width, 4):
            y[e] = x[e] ** 2
        ka.barrier()
        for e in range(me, 64, 4):
            tile[e] = y[e % width]
        ka.barrier()
        for e in range(me, width, 4):
            y[e] = sum(math.sin(tile[j] * tile[e]) for j in range(width))

    def reference(x, width):
        return np.sin(np.outer(x**2, x**2)).sum(1)

    assert check(ka_backend, smooth, reference, 20, [normal(20)], 20, ndrange=4, workgroup=4) < 2 * 64 * 8


@ka.kernel
def attention(out, q, k, v):
    i, me, n = ka.global_id(), ka.local_id(), len(k)
    keys, values = ka.local_array((2, 2), q.dtype), ka.local_array((2, 2), q.dtype)
    acc, largest, total = np.zeros(2), -math.inf, 0.0
    for start in range(0, n, 2):
        if start + me < n:
            keys[me], values[me] = k[start + me], v[start + me]
        ka.barrier()
        for j in range(min(2, n - start)):
            score = q[i] @ keys[j]
            new_largest = max(largest, score)
            rescale, p = math.exp(largest - new_largest), math.exp(score - new_largest)
            total, largest = total * rescale + p, new_largest
            acc[:] = acc * rescale + p * values[j]
        ka.barrier()
    out[i] = acc / total


def test_the_tape_of_attention_does_not_grow_with_its_keys(ka_backend):
    def reference(q, k, v):
        weights = np.exp(q @ k.T)
        return weights @ v / weights.sum(1, keepdims=True)

    lengths = (5, 11) if ka_backend.name == "debug" else (5, 131, 2101)
    inputs = [[normal(4, 2), normal(n, 2), normal(n, 2) ** 2] for n in lengths]
    sizes = {check(ka_backend, attention, reference, (4, 2), qkv, ndrange=4, workgroup=2) for qkv in inputs}
    assert len(sizes) == 1 and sizes.pop() <= 4 * 32


@ka.kernel
def pendulums(y, x, steps):
    i = ka.global_id()
    angle, speed = x[i, 0], x[i, 1]
    for step in range(steps if isinstance(steps, int) else steps[i]):
        speed -= 1e-3 * math.sin(angle + 1e-3 * step)
        angle += 1e-3 * speed
    y[i] = angle * speed


def swing(x, steps):
    (angle, speed), steps = x.T, np.asarray(steps)
    for step in range(steps.max()):
        speed = speed - 1e-3 * np.sin(angle + 1e-3 * step) * (step < steps)
        angle = angle + 1e-3 * speed * (step < steps)
    return angle * speed


@pytest.mark.parametrize("steps", [0, 1, 32, 33, 200])
def test_an_ode_is_taped_once_in_32_steps(ka_backend, steps):
    size = check(ka_backend, pendulums, swing, 2, [normal(2, 2)], steps, ndrange=2, workgroup=2)
    assert size == 2 * 16 * (math.ceil(steps / 32) + 1)


def test_steps_that_the_data_decides_need_no_tape(ka_backend):
    """The counts lie on both sides of each change in the number of rungs."""
    steps = np.array([0, 1, 32, 33, 97] + [2048, 2049, 3300, 32768, 32800] * (ka_backend.name != "debug"))
    assert check(ka_backend, pendulums, swing, len(steps), [normal(len(steps), 2)], steps, ndrange=len(steps)) == 0


def test_checkpoints_leave_most_of_a_devices_private_memory_free():
    class Cramped(CpuDevice):
        def cache_key(self):
            return f"{super().cache_key()} with little private memory"

    device, steps = Cramped(), np.array([70, 3])
    device.limits = device.limits._replace(private_bytes=4096)  # the checkpoints would take 1,536 bytes
    assert check(Backend("cramped", device), pendulums, swing, 2, [normal(2, 2)], steps, ndrange=2) >= 73 * 8


def implicit_step(n):
    @ka.kernel
    def step(y, x):
        i = ka.global_id()
        a, b = ka.private_array((n, n), x.dtype), ka.private_array(n, x.dtype)
        for r in range(n):
            b[r] = x[i, r]
            for c in range(n):
                a[r, c] = (r == c) + 0.01 * x[i, r] * x[i, (r + 2 * c) % n]
        for k in range(n):
            for r in range(k + 1, n):
                a[r, k] /= a[k, k]
                for c in range(k + 1, n):
                    a[r, c] -= a[r, k] * a[k, c]
                b[r] -= a[r, k] * b[k]
        for r in range(n - 1, -1, -1):
            for c in range(r + 1, n):
                b[r] -= a[r, c] * b[c]
            b[r] /= a[r, r]
            y[i, r] = b[r]

    return step


def test_elimination_tapes_each_pivot_row_once(ka_backend):
    if ka_backend.name == "debug":
        pytest.skip("too slow to interpret")
    n = 53
    r, c = np.indices((n, n))

    def reference(x):
        return np.linalg.solve(np.eye(n) + 0.01 * x[:, r] * x[:, (r + 2 * c) % n], x[..., None])[..., 0]

    assert check(ka_backend, implicit_step(n), reference, (1, n), [normal(1, n)], ndrange=1) < 4 * 8 * n * n


def test_inspect_gives_each_line_its_bytes_and_its_reason():
    @ka.kernel
    def shuffle(y, x):
        me = ka.local_id()
        tile = ka.local_array(8, x.dtype)
        for j in range(len(x)):
            tile[me] += x[j]
            ka.barrier()
            y[me] += sum(tile[k] ** 2 for k in ka.unroll(range(8)))
            ka.barrier()

    y, x = ad.Duplicated(np.zeros(8), np.ones(8)), ad.Duplicated(np.ones(5), np.ones(5))
    place, entry = ad.inspect(shuffle, y, x, ndrange=8, workgroup=8, stage="tape").splitlines()
    assert place.endswith("y[me] += sum(tile[k] ** 2 for k in ka.unroll(range(8)))")
    assert entry.strip().startswith("2,560 bytes, 320 an item: 8 float64 read from tile, which cannot be filled again")
    assert ad.augmented_forward(shuffle, y, x, ndrange=8, workgroup=8).nbytes == 2560


def test_an_array_that_is_filled_from_one_in_a_branch(ka_backend):
    @ka.kernel
    def chained(y, x, n):
        outer = ka.private_array(70, x.dtype)
        if n > 0:
            inner = ka.private_array(70, x.dtype)
            for e in range(n):
                inner[e] = x[e] ** 2
            for e in range(n):
                outer[e] = inner[n - 1 - e] * x[e]
        for e in range(n):
            y[e] = math.sin(outer[e])

    check(ka_backend, chained, lambda x, n: np.sin(x[::-1] ** 2 * x), 5, [normal(5)], 5, ndrange=1)

"""What a tape holds, and how big it gets."""

import math

import numpy as np
import pytest

import ka
from ka import ad


def duplicated(array, seed=0.0):
    return ad.Duplicated(array, np.full_like(array, seed))


@ka.kernel
def product(y, x, lengths):
    i = ka.global_id()
    p = 1.0
    for k in range(x.shape[1] if lengths is None else lengths[i]):
        p *= x[i, k]
    y[i] = p


def test_sums_of_unchanged_inputs_need_no_tape(ka_backend):
    @ka.kernel
    def sums(y, x, following):
        i = ka.global_id()
        total, k, node = 0.0, 0, i
        for j in range(i):
            total += math.sin(x[j] * x[i])
        while x[k] < x[i]:
            if k % 2:
                total -= x[k] ** 2
            k += 1
        while node >= 0:
            total += x[node] ** 3
            node = following[node]
        y[i] = total * total

    x, following = np.linspace(0.1, 1, 6), np.array([-1, 0, 0, 1, 3, 2])
    args = duplicated(np.zeros(6), 1), duplicated(x), following
    assert ad.augmented_forward(sums, *args, ndrange=6, overwritten=False, backend=ka_backend).nbytes == 0
    assert ad.augmented_forward(sums, *args, ndrange=6, backend=ka_backend).nbytes == x.nbytes + following.nbytes
    ka.testing.check_gradients(sums, np.zeros(6), x**3 + 1e-3, following, ndrange=1, backend=ka_backend)


@pytest.mark.parametrize("uneven", [False, True])
def test_running_product_keeps_one_value_a_trip(ka_backend, uneven):
    random = np.random.default_rng(0)
    x = duplicated(random.uniform(0.9, 1.1, (1000, 50)))
    lengths = random.integers(1, 51, 1000) if uneven else None
    y = duplicated(np.zeros(1000), 1)
    tape = ad.augmented_forward(product, y, x, lengths, ndrange=1000, overwritten=False, backend=ka_backend)
    used = np.arange(50) < (lengths if uneven else np.full(1000, 50))[:, None]
    assert 8 * used.sum() <= tape.nbytes <= 1.5 * 8 * used.sum()
    for repeat in (1, 2):
        y.shadow[:] = 1
        assert tape.reverse() == (None, None, None)
        np.testing.assert_allclose(x.shadow, repeat * used * np.prod(x.value, 1, where=used)[:, None] / x.value)
        assert not y.shadow.any()


def test_one_long_item_among_a_million(ka_backend):
    @ka.kernel
    def power(y, x, trips):
        i = ka.global_id()
        p = 1.0
        for _ in range(trips if i == 77 else 1):
            p *= x[i]
        y[i] = p

    n = 10**6 if ka_backend.name != "debug" else 100
    x = duplicated(np.full(n, 1 + 1 / n))
    tape = ad.augmented_forward(power, duplicated(np.zeros(n), 1), x, n, ndrange=n, backend=ka_backend)
    tape.reverse()
    assert tape.nbytes < 40 * n
    assert x.shadow[77] == pytest.approx(n * (1 + 1 / n) ** (n - 1)) and (np.delete(x.shadow, 77) == 1).all()


def test_one_part_for_each_workgroup(ka_backend):
    @ka.kernel
    def square(a):
        a[ka.global_id()] **= 2

    values = np.random.default_rng(0).random((64, 64, 8))
    a = duplicated(values.copy(), 1)
    tape = ad.augmented_forward(square, a, ndrange=(64, 64, 8), workgroup=(16, 16, 1), backend=ka_backend)
    tape.reverse()
    assert (tape.groups, tape.nbytes) == ((4, 4, 8), values.nbytes)
    np.testing.assert_allclose(a.shadow, 2 * values)


def test_a_tape_that_cannot_fit(ka_backend):
    @ka.kernel
    def spin(y, n):
        i = ka.global_id()
        for _ in range(n):
            y[i] = math.sin(y[i])

    y = duplicated(np.ones(256), 1)
    with pytest.raises(ka.DifferentiationError, match=rf"(?s){8 * 256 * 10**13} bytes.*y\[i\] = math.sin"):
        ad.augmented_forward(spin, y, 10**13, ndrange=256, workgroup=256, backend=ka_backend)
    assert (y.value == 1).all()
    ad.reverse(spin, y, 1, ndrange=256, workgroup=256, backend=ka_backend)
    np.testing.assert_allclose(y.shadow, math.cos(1))


def test_counting_run_leaves_no_trace(ka_backend, capsys):
    @ka.kernel
    def halve(y, calls):
        i = ka.global_id()
        ka.atomic_add(calls, 0, 1)
        print("item", i)
        while y[i] > 1:
            y[i] = math.sqrt(y[i]) - 1

    y, calls = duplicated(np.array([25.0]), 1), np.zeros(1, np.int32)
    ad.reverse(halve, y, calls, ndrange=1, backend=ka_backend)
    assert (y.value[0], y.shadow[0], calls[0], capsys.readouterr().out) == (1, 0.025, 1, "item 0\n")


def test_work_that_atomics_hand_out(ka_backend):
    @ka.kernel
    def workers(y, x, next_task):
        while (task := ka.atomic_add(next_task, 0, 1)) < len(x):
            y[task] = x[task] ** 3

    x = duplicated(np.linspace(1, 2, 5000))
    ad.reverse(workers, duplicated(np.zeros(5000), 1), x, np.zeros(1, np.int32), ndrange=600, backend=ka_backend)
    np.testing.assert_allclose(x.shadow, 3 * x.value**2)


def test_faults_are_raised_and_reverse_stays_in_bounds(ka_backend):
    @ka.kernel
    def gather(y, x, index):
        i = ka.global_id()
        y[i] = x[index[i]] ** 2

    y, x = (ad.Duplicated(ka_backend.ones(2), ka_backend.ones(2)) for _ in "yx")
    index = ka_backend.asarray([0, 1 << 40])
    with pytest.raises(ka.KernelIndexError):
        ad.reverse(gather, y, x, index, ndrange=2)
        ka_backend.synchronize()
    index.fill(0)
    tape = ad.augmented_forward(gather, y, x, index, ndrange=2, overwritten=False)
    index.fill(1 << 40)  # against the promise
    with pytest.raises(ka.KernelIndexError):
        tape.reverse()
        ka_backend.synchronize()


def test_inspect():
    args = duplicated(np.zeros(2)), duplicated(np.ones((2, 3))), None
    kept = ad.inspect(product, *args, ndrange=2, mode="augmented_forward", stage="tape").splitlines()
    assert len(kept) == 3 and "48 bytes, 24 an item: 1 float64 carried" in kept[1] and "a copy of x, 48" in kept[2]
    assert "the shadow of x" in ad.inspect(product, *args, ndrange=2, mode="forward")
    assert "atomic" not in ad.inspect(product, *args, ndrange=2)  # each item owns its row


def test_a_trip_count_that_the_host_would_round_otherwise(ka_backend):
    @ka.kernel
    def power(y, x, a, b):
        v = 1.0
        for _ in range(2 + int((a * b - 1) * 1e18)):  # 2, or 57 if the multiply-add fuses
            v *= x[ka.global_id()]
        y[ka.global_id()] = v

    y, dx = np.zeros(8), np.zeros(8)
    arguments = ad.Duplicated(y, np.ones(8)), ad.Duplicated(np.full(8, 2.0), dx), 0.1, 10.0
    tape = ad.augmented_forward(power, *arguments, ndrange=8, backend=ka_backend)
    tape.reverse()
    assert tape.nbytes >= 8 * len(y)  # the count itself
    np.testing.assert_allclose(dx, np.log2(y) * y / 2)


def test_a_kernel_shows_its_derivative_for_annotated_arguments():
    @ka.kernel
    def square(x):
        x[0] *= x[0]

    x = ad.Duplicated(np.ones(1), np.ones(1))
    for stage in ("ir", "source", "tape"):
        assert square.inspect(x=x, ndrange=1, stage=stage) == ad.inspect(square, x, ndrange=1, stage=stage)
    assert "shadow" in square.inspect(x, ndrange=1)


def test_a_chosen_workgroup_does_not_pad_the_tape(ka_backend):
    @ka.kernel
    def power(y, x, n):
        for _ in range(n):
            y[ka.global_id()] *= x

    for shape in ((1, 1), (33, 5), (2, 65)):
        y = ad.Duplicated(np.ones(shape), np.ones(shape))
        tape = ad.augmented_forward(power, y, ad.Active(2.0), 4, ndrange=shape, backend=ka_backend)
        assert tape.nbytes <= 1.5 * 4 * y.value.nbytes
        assert tape.reverse()[1] == 4 * 2**3 * y.value.size

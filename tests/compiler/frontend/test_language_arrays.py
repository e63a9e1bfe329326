"""Arrays, views, ids, scratch arrays, group operations and atomics."""

import numpy as np
import pytest

import ka


def test_views_read_what_numpy_reads(ka_backend):
    def read(a, point, scalar, i, small):
        row = a[i]
        x, y, z = point
        return (
            row[-1] + a[i, :][1] + a[:, 2][i] + a.T[3, i] + a[..., 0][i] + a[(i, 1)] + a[-2, small],
            sum(a[i, 1:]) + sum(a[::-1, i]) + sum(row[i - 1 : 4 : 2]) + sum(row[-2::-1]) + sum(row[9:]),
            len(a[i:]) + a[1:, ::2].size + a.T.shape[0] + row.ndim,
            sum(n * v * w for n, (v, w) in enumerate(zip(row, a[0, 1:]))),
            scalar[()] + scalar * 2 + x * y - z,
            a[i:].sum() + max(row) + np.min(a[:, i]) + np.dot(row, a[1]) + row.mean(),
        )

    @ka.kernel
    def gather(out, a, point, scalar, small):
        i = ka.global_id()
        for n, value in enumerate(read(a, point, scalar, i, small)):
            out[i, n] = value

    out, args = np.zeros((3, 6)), (np.arange(15.0).reshape(3, 5) ** 2, np.array([2.0, 3, 4]), np.array(1.5))
    gather(out, *args, np.uint8(2), ndrange=3, backend=ka_backend)
    np.testing.assert_allclose(out, [read(*args, i, 2) for i in range(3)], rtol=1e-14)


def test_views_write_through(ka_backend):
    def write(a, z, i, scratch):
        a[i, 1:][0] = 7
        a[i, 2:4] = i, -i
        scratch[1] += 1
        a[i, 4:6] = scratch
        a.T[6:, i].fill(9)
        z[i] *= 1j

    @ka.kernel
    def scatter(a, z):
        write(a, z, ka.global_id(), ka.private_array(2, a.dtype, fill=ka.global_id()))

    a, z = np.zeros((2, 8)), np.array([1 + 2j, 3], "c8")
    expected = a.copy(), z.copy()
    scatter(a, z, ndrange=2, backend=ka_backend)
    for i in range(2):
        write(*expected, i, np.full(2, i))
    np.testing.assert_equal((a, z), expected)


def test_arrays_are_chosen_and_swapped_at_run_time(ka_backend):
    def relax(out, a, b, i):
        source, target = a[i], b[i]
        for _ in range(i):
            for j in range(len(source)):
                target[j] = source[j] * 2 + 1
            source, target = target, source
        other = a if i % 2 else b
        out[i] = source[1] + other[i, 0] * other.shape[1] + (a, b)[i // 2][i, 1]

    @ka.kernel
    def kernel(out, a, b):
        relax(out, a, b, ka.global_id())

    args = np.zeros(4), np.arange(8.0).reshape(4, 2), np.ones((4, 2))
    expected = [array.copy() for array in args]
    kernel(*args, ndrange=4, backend=ka_backend)
    for i in range(4):
        relax(*expected, i)
    np.testing.assert_equal(args, expected)


def test_offset_indices_start_at_the_origin_and_never_wrap(ka_backend):
    @ka.kernel
    def read(out, u):
        j = ka.global_id()
        out[j] = u[-1, j] + 100 * u[0][j - 2] + sum(u[1, -2:0]) / 100

    out, u = np.zeros(2), np.arange(12.0).reshape(3, 4)
    read(out, ka.offset(u, (-1, -2)), ndrange=2, backend=ka_backend)
    np.testing.assert_allclose(out, u[0, 2:] + 100 * u[1, :2] + 0.17)


def test_ids(ka_backend):
    @ka.kernel
    def ids(out):
        row = out[ka.global_linear_id()]
        sizes = (*ka.global_size(), *ka.group_size(), ka.num_groups(-1))
        linear = ka.local_linear_id(), ka.group_linear_id(), ka.in_range()
        for n, value in enumerate((*ka.global_id(), *ka.local_id(), *ka.group_id(), *sizes, *linear)):
            row[n] = value

    out = np.zeros((15, 14), int)
    ids(out, ndrange=(range(1, 4), range(-2, 8, 2)), workgroup=(2, 4), backend=ka_backend)
    expected = [
        [p + 1, 2 * q - 2, p % 2, q % 4, p // 2, q // 4, 3, 5, 2, 4, 2, p % 2 * 4 + q % 4, p // 2 * 2 + q // 4, 1]
        for p, q in np.ndindex(3, 5)
    ]
    assert out.tolist() == expected


def test_scratch_arrays_and_group_operations(ka_backend):
    def tile(fill):
        return ka.local_array(ka.group_size() + 1, np.int32, fill)

    @ka.kernel
    def cooperate(out, z):
        i, me = ka.global_id(), ka.local_id()
        first, second = tile(0), tile(fill=5)
        pair = [ka.local_array(4, np.int32) for _ in range(2)]
        first[me], pair[0][me] = i, 1
        ka.barrier()
        total = 0
        for _ in range(out.shape[0]):
            fresh = ka.private_array((2, 2), np.int32, fill=1)
            fresh[1, 1] += 1
            total += fresh[1, 1]
        out[i, 0] = first[3 - me] + second[me] + pair[1][me] + total
        out[i, 1] = ka.group_sum(i % 2 == 0) + 10 * ka.group_scan(me) + 100 * ka.group_broadcast(i, 2)
        out[i, 2] = ka.group_min(i) + 10 * ka.group_max(i) + 100 * ka.group_max(i == 5)
        z[i] = ka.group_sum(z[i])

    out, z = np.zeros((8, 3), int), np.arange(8) * (1 + 2j)
    cooperate(out, z, ndrange=8, workgroup=4, backend=ka_backend)
    assert out[:, 0].tolist() == [24, 23, 22, 21, 28, 27, 26, 25]
    assert out[:, 1].tolist() == [202, 212, 232, 262, 602, 612, 632, 662]
    assert out[:, 2].tolist() == [30] * 4 + [174] * 4
    assert z.tolist() == [6 + 12j] * 4 + [22 + 44j] * 4


def test_a_return_in_the_last_helper_may_precede_a_barrier(ka_backend):
    def body(out):
        if ka.global_id() >= 3:
            return
        ka.barrier()
        out[ka.global_id()] = ka.group_sum(1)

    out = np.zeros(4)
    ka.kernel(lambda out: body(out))(out, ndrange=4, workgroup=4, backend=ka_backend)
    assert out.tolist() == [3, 3, 3, 0]


def test_atomics(ka_backend):
    @ka.kernel
    def update(counts, cells, z, old):
        i = ka.global_id()
        ka.atomic_add(counts, (0, 0), 1)
        ka.atomic_sub(counts[1], 0, i)
        ka.atomic_or(counts[:, 1], 0, 1 << i % 3)
        ka.atomic_add(z, (), 1 - 2j)
        if i == 0:
            old[0] = ka.atomic_min(cells, 0, 3)
            old[1] = ka.atomic_cas(cells, 1, 5, 8)
            old[2] = ka.atomic_exchange(cells, 2, 9)

    counts, cells, z, old = np.zeros((2, 2), int), np.full(3, 5, "i4"), np.zeros((), "c8"), np.zeros(3)
    update(counts, cells, z, old, ndrange=1024, backend=ka_backend)
    assert counts.tolist() == [[1024, 7], [-1023 * 512, 0]] and z == 1024 - 2048j
    assert cells.tolist() == [3, 8, 9] and old.tolist() == [5, 5, 5]


@ka.kernel
def faulty(a, case, n):
    if case == 0:
        j = 0
        while a[0, j] != 42:
            j += 1
    elif case == 1:
        a[0, 0] = a[1, 1:3][n + 2]
    elif case == 2:
        a[0, 0] = a[n - 1, 0]
    elif case == 3:
        a[0, 0] = a[-3, 0]
    elif case == 4:
        a[0, 0] = a[0, np.uint64(n - 1)]
    elif case == 5:
        a[0, 0] = (1, 2)[n + 2]
    elif case == 6:
        a[0, 0] = 7 % n
    elif case == 7:
        for _ in range(0, 4, n):
            pass
    elif case == 8:
        assert n > 0, f"100% of '{n}' and {a[1, 1]:.2f}\\"
    elif case == 9:
        raise ValueError(f"bad {n}")
    i = ka.global_id() + 6
    a[1, 0] = i < 4 and a[0, i] > 0


def test_faults_name_the_line_and_short_circuits_avoid_them(ka_backend):
    expected = [
        (ka.KernelIndexError, r"\(0, 4\).* a with shape \(2, 4\)(?s:.*)while a\[0, j\]"),
        (ka.KernelIndexError, r"index 2 .*a with shape \(2,\)"),
        (ka.KernelIndexError, r"\(-1, 0\).*negative literal"),
        (ka.KernelIndexError, r"\(-3, 0\)"),
        (ka.KernelIndexError, "out of bounds"),
        (ka.KernelIndexError, "index 2"),
        (ka.KernelZeroDivisionError, "7 % n"),
        (ka.KernelZeroDivisionError, "step"),
        (ka.KernelAssertionError, r"100% of '0' and 1\.00\\ "),
        (ka.KernelAssertionError, "ValueError: bad 0"),
    ]
    a = np.ones((2, 4))
    for case, (error, pattern) in enumerate(expected):
        with pytest.raises(error, match=pattern):
            faulty(a, case, 0, ndrange=1, backend=ka_backend)
    faulty(a, -1, 0, ndrange=1, backend=ka_backend)
    assert a[1, 0] == 0


def test_print_shows_what_python_shows(ka_backend, capsys):
    def show(x, i):
        print("%s %d", 'q"\\', x[0], i, i > 0, x[0] * 1j, (i, x[0]), None, sep="|")
        print(f"θ={x[0]:7.2f} {i:03d} {i!r} {x.shape} {1.5}", end=";\n")
        print("yes" if i else "no")

    x = np.array([0.1], "f4")
    show(x, 0)
    expected = capsys.readouterr().out
    ka.kernel(lambda x: show(x, ka.global_id()))(x, ndrange=1, backend=ka_backend)
    assert capsys.readouterr().out == expected

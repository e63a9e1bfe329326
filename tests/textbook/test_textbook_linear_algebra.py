import math

import numpy as np

import ka

BLOCK, DEPTH, THREAD = 128, 16, 8  # a group makes 128 x 128 of the product, and an item 8 x 8


@ka.kernel
def register_tiled_matmul(c, a, b, alpha, beta):
    M, K = a.shape
    N = b.shape[1]
    ty, tx = ka.local_id()
    row0, col0 = ka.group_id(0) * BLOCK, ka.group_id(1) * BLOCK
    a_tile = ka.local_array((DEPTH, BLOCK), a.dtype)
    b_tile = ka.local_array((DEPTH, BLOCK), b.dtype)
    acc = [[a.dtype.type(0)] * THREAD for _ in range(THREAD)]
    for k0 in range(0, K, DEPTH):
        for at in range(ka.local_linear_id(), BLOCK * DEPTH, 256):
            r, k = divmod(at, DEPTH)
            a_tile[k, r] = a[row0 + r, k0 + k] if row0 + r < M and k0 + k < K else 0
            k, r = divmod(at, BLOCK)
            b_tile[k, r] = b[k0 + k, col0 + r] if k0 + k < K and col0 + r < N else 0
        ka.barrier()
        for k in range(DEPTH):
            a_reg = [a_tile[k, ty * THREAD + i] for i in range(THREAD)]
            b_reg = [b_tile[k, tx * THREAD + j] for j in range(THREAD)]
            for i in ka.unroll(range(THREAD)):
                for j in ka.unroll(range(THREAD)):
                    acc[i][j] += a_reg[i] * b_reg[j]
        ka.barrier()
    for i in ka.unroll(range(THREAD)):
        for j in ka.unroll(range(THREAD)):
            row, col = row0 + ty * THREAD + i, col0 + tx * THREAD + j
            if row < M and col < N:
                c[row, col] = alpha * acc[i][j] + beta * c[row, col]


def test_register_tiled_matmul(verify, rng):
    a, b, c = (rng.standard_normal(shape, np.float32) for shape in [(150, 70), (70, 135), (150, 135)])
    verify(
        register_tiled_matmul,
        lambda c, a, b, alpha, beta: {"c": alpha * a @ b + beta * c},
        {"c": c, "a": a, "b": b, "alpha": 0.75, "beta": 0.5},
        ["a", "b", "alpha"],
        ndrange=(32, 32),
        workgroup=(16, 16),
    )


@ka.kernel
def double_buffered_matmul(c, a, b):
    """An item makes 4 x 4 in a private array, while the next tiles load into the other buffer."""
    M, K = a.shape
    N = b.shape[1]
    ty, tx = ka.local_id()
    row0, col0 = ka.group_id(0) * 64, ka.group_id(1) * 64
    a_tiles = ka.local_array((2, 64, 16), a.dtype)
    b_tiles = ka.local_array((2, 16, 64), b.dtype)
    acc = ka.private_array((4, 4), a.dtype)

    def load(t):
        for w in range(4):
            row, col = row0 + ty + 16 * w, col0 + tx + 16 * w
            a_tiles[t % 2, ty + 16 * w, tx] = a[row, 16 * t + tx] if row < M and 16 * t + tx < K else 0
            b_tiles[t % 2, ty, tx + 16 * w] = b[16 * t + ty, col] if col < N and 16 * t + ty < K else 0

    tiles = -(-K // 16)
    load(0)
    for t in range(tiles):
        ka.barrier()
        if t + 1 < tiles:
            load(t + 1)
        for k in range(16):
            for i in range(4):
                for j in range(4):
                    acc[i, j] += a_tiles[t % 2, ty + 16 * i, k] * b_tiles[t % 2, k, tx + 16 * j]
    for i in range(4):
        for j in range(4):
            if row0 + ty + 16 * i < M and col0 + tx + 16 * j < N:
                c[row0 + ty + 16 * i, col0 + tx + 16 * j] = acc[i, j]


def test_double_buffered_matmul(verify, rng):
    a, b, c = (rng.standard_normal(shape) for shape in [(70, 53), (53, 90), (70, 90)])
    arguments = {"c": c.astype(np.float32), "a": a.astype(np.float32), "b": b.astype(np.float32)}
    verify(double_buffered_matmul, lambda c, a, b: {"c": a @ b}, arguments, "ab", ndrange=(32, 32), workgroup=(16, 16))


@ka.kernel
def half_precision_matmul(c, a, b):
    """Stored in float16 and summed in float32. An item makes 4 x 8, and no loop is marked for unrolling."""
    (ty, tx), (M, K), N = ka.local_id(), a.shape, b.shape[1]
    row0, col0 = ka.group_id(0) * 32, ka.group_id(1) * 64
    a_tile, b_tile = ka.local_array((32, 32), np.float32), ka.local_array((32, 64), np.float32)
    acc = [[np.float32(0) for j in range(8)] for i in range(4)]
    for t in range((K + 31) // 32):
        for k in range(32):
            me = 8 * ty + tx
            if me < 32:
                a_tile[me, k] = a[row0 + me, 32 * t + k] if row0 + me < M and 32 * t + k < K else 0
            b_tile[k, me] = b[32 * t + k, col0 + me] if col0 + me < N and 32 * t + k < K else 0
        ka.barrier()
        for k in range(32):
            for i in range(4):
                for j in range(8):
                    acc[i][j] += a_tile[4 * ty + i, k] * b_tile[k, 8 * tx + j]
        ka.barrier()
    for i in range(4):
        for j in range(8):
            if row0 + 4 * ty + i < M and col0 + 8 * tx + j < N:
                c[row0 + 4 * ty + i, col0 + 8 * tx + j] = acc[i][j]


def test_half_precision_matmul(verify, rng):
    shapes = {"c": (50, 70), "a": (50, 100), "b": (100, 70)}
    arguments = {name: rng.standard_normal(shape).astype(np.float16) for name, shape in shapes.items()}
    verify(half_precision_matmul, lambda c, a, b: {"c": a @ b}, arguments, "ab", ndrange=(16, 16), workgroup=(8, 8))


@ka.kernel
def transpose(out, a):
    tile = ka.local_array((32, 33), a.dtype)
    ty, tx = ka.local_id()
    y0, x0 = ka.group_id(0) * 32, ka.group_id(1) * 32
    for j in range(0, 32, 8):
        if y0 + ty + j < a.shape[0] and x0 + tx < a.shape[1]:
            tile[ty + j, tx] = a[y0 + ty + j, x0 + tx]
    ka.barrier()
    for j in range(0, 32, 8):
        if x0 + ty + j < a.shape[1] and y0 + tx < a.shape[0]:
            out[x0 + ty + j, y0 + tx] = tile[tx, ty + j]


def test_transpose(verify, rng):
    arguments = {"out": np.zeros((75, 100), np.float32), "a": rng.standard_normal((100, 75), np.float32)}
    verify(transpose, lambda out, a: {"out": a.T}, arguments, "a", ndrange=(4 * 8, 3 * 32), workgroup=(8, 32))


@ka.kernel
def cholesky_solve(x, a, b, n):
    """An item factors a matrix of its own, in registers."""
    m = ka.global_id()
    L = [[a[m, i, j] for j in range(i + 1)] for i in range(n)]
    for j in ka.unroll(range(n)):
        L[j][j] = math.sqrt(L[j][j] - sum(L[j][k] ** 2 for k in range(j)))
        for i in ka.unroll(range(j + 1, n)):
            L[i][j] = (L[i][j] - sum(L[i][k] * L[j][k] for k in range(j))) / L[j][j]
    for column in range(b.shape[2]):
        y = [b[m, i, column] for i in range(n)]
        for i in ka.unroll(range(n)):
            y[i] = (y[i] - sum(L[i][k] * y[k] for k in range(i))) / L[i][i]
        for i in ka.unroll(range(n - 1, -1, -1)):
            y[i] = (y[i] - sum(L[k][i] * y[k] for k in range(i + 1, n))) / L[i][i]
            x[m, i, column] = y[i]


def positive_definite(rng, count, n):
    root = rng.standard_normal((count, n, n))
    return root @ root.mT + n * np.eye(n)


def test_batched_cholesky_solve(verify, rng):
    def reference(x, a, b, n):
        return {"x": np.linalg.solve(np.tril(a) + np.tril(a, -1).mT, b)}

    a, b = positive_definite(rng, 70, 8), rng.standard_normal((70, 8, 3))
    verify(cholesky_solve, reference, {"x": np.zeros_like(b), "a": a, "b": b, "n": ka.Static(8)}, "ab", ndrange=70)


@ka.kernel
def lu_in_place(a):
    """A group factors a matrix of up to 32 x 32 in local memory, right-looking, with an item for each row."""
    m, i, n = ka.group_id(), ka.local_id(), a.shape[1]
    s = ka.local_array((32, 33), a.dtype)
    if i < n:
        for row in range(n):
            s[row, i] = a[m, row, i]
    for k in range(n - 1):
        ka.barrier()
        if k < i < n:
            s[i, k] /= s[k, k]
            for j in range(k + 1, n):
                s[i, j] -= s[i, k] * s[k, j]
    ka.barrier()
    if i < n:
        for row in range(n):
            a[m, row, i] = s[row, i]


def test_batched_lu(verify, rng):
    def reference(a):
        for k in range(a.shape[1] - 1):
            a[:, k + 1 :, k] /= a[:, k, k, None]
            a[:, k + 1 :, k + 1 :] -= a[:, k + 1 :, k, None] * a[:, k, None, k + 1 :]
        return {"a": a}

    verify(lu_in_place, reference, {"a": positive_definite(rng, 3, 27)}, "a", ndrange=3 * 32, workgroup=32)


@ka.kernel
def parallel_cyclic_reduction(x, lower, diagonal, upper, rhs):
    system, i, n = ka.group_id(), ka.local_id(), x.shape[1]
    a, b, c, d = (ka.local_array(128, x.dtype) for _ in range(4))
    if i < n:
        a[i], b[i], c[i], d[i] = lower[system, i], diagonal[system, i], upper[system, i], rhs[system, i]
    stride = 1
    while stride < n:
        ka.barrier()
        new_a, new_b, new_c, new_d = 0.0, b[i], 0.0, d[i]
        if stride <= i < n:
            k = a[i] / b[i - stride]
            new_a, new_b, new_d = -k * a[i - stride], new_b - k * c[i - stride], new_d - k * d[i - stride]
        if i + stride < n:
            k = c[i] / b[i + stride]
            new_c, new_b, new_d = -k * c[i + stride], new_b - k * a[i + stride], new_d - k * d[i + stride]
        ka.barrier()
        a[i], b[i], c[i], d[i] = new_a, new_b, new_c, new_d
        stride *= 2
    if i < n:
        x[system, i] = d[i] / b[i]


def test_parallel_cyclic_reduction(verify, rng):
    def reference(x, lower, diagonal, upper, rhs):
        bands = zip((lower, diagonal, upper), (-1, 0, 1))
        matrix = sum(band[:, :, None] * np.eye(100, k=k) for band, k in bands)
        return {"x": np.linalg.solve(matrix, rhs[:, :, None])[:, :, 0]}

    arguments = {name: rng.uniform(-1, 1, (3, 100)) for name in ("x", "lower", "diagonal", "upper", "rhs")}
    arguments["diagonal"] += 3
    verify(parallel_cyclic_reduction, reference, arguments, list(arguments)[1:], ndrange=3 * 128, workgroup=128)


@ka.kernel
def csr_matvec(y, starts, columns, values, x):
    """Each row has 32 items."""
    me = ka.local_id()
    row, lane = divmod(ka.global_id(), 32)
    partial = ka.local_array(128, x.dtype)
    if row < len(y):
        for at in range(starts[row] + lane, starts[row + 1], 32):
            partial[me] += values[at] * x[columns[at]]
    for offset in (16, 8, 4, 2, 1):
        ka.barrier()
        if lane < offset:
            partial[me] += partial[me + offset]
    if lane == 0 and row < len(y):
        y[row] = partial[me]


def test_sparse_matvec(verify, rng):
    def reference(y, starts, columns, values, x):
        return {"y": np.array([values[lo:hi] @ x[columns[lo:hi]] for lo, hi in zip(starts, starts[1:])])}

    starts = np.cumsum([0, 0, *rng.integers(0, 150, 29)], dtype=np.int32)
    columns, values = rng.integers(0, 200, starts[-1], np.int32), rng.standard_normal(starts[-1])
    arguments = {"y": np.ones(30), "starts": starts, "columns": columns, "values": values, "x": rng.random(200)}
    verify(csr_matvec, reference, arguments, ["values", "x"], ndrange=8 * 128, workgroup=128)

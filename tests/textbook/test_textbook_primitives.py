import cmath
import math

import numpy as np

import ka


@ka.kernel
def blelloch_scan(out, x):
    """Exclusive. A group takes a row, 512 elements at a time, and carries the total."""
    row, me, n = ka.group_id(), ka.local_id(), x.shape[1]
    tree = ka.local_array(512, x.dtype)
    carry = 0.0
    for start in range(0, n, 512):
        for at in (me, me + 256):
            tree[at] = x[row, start + at] if start + at < n else 0
        for level in range(9):
            ka.barrier()
            if me < 256 >> level:
                tree[((2 * me + 2) << level) - 1] += tree[((2 * me + 1) << level) - 1]
        ka.barrier()
        total = tree[511]
        ka.barrier()
        if me == 0:
            tree[511] = 0
        for level in reversed(range(9)):
            ka.barrier()
            if me < 256 >> level:
                left, right = ((2 * me + 1) << level) - 1, ((2 * me + 2) << level) - 1
                tree[left], tree[right] = tree[right], tree[left] + tree[right]
        ka.barrier()
        for at in (me, me + 256):
            if start + at < n:
                out[row, start + at] = carry + tree[at]
        carry += total


def test_blelloch_scan(verify, rng):
    arguments = {"out": np.ones((2, 1300), np.float32), "x": rng.standard_normal((2, 1300), np.float32)}
    verify(blelloch_scan, lambda out, x: {"out": x.cumsum(1) - x}, arguments, "x", ndrange=512, workgroup=256)


@ka.kernel
def hillis_steele_recurrence(h, a, b):
    """h[t] = a[t] h[t - 1] + b[t], as a scan of affine maps between two buffers."""
    row, me, n = ka.group_id(), ka.local_id(), h.shape[1]
    source, target = ka.local_array((256, 2), h.dtype), ka.local_array((256, 2), h.dtype)
    source[me] = (a[row, me], b[row, me]) if me < n else (1, 0)
    offset = 1
    while offset < n:
        ka.barrier()
        slope, shift = source[me]
        if me >= offset:
            slope, shift = slope * source[me - offset, 0], slope * source[me - offset, 1] + shift
        target[me] = slope, shift
        source, target = target, source
        offset <<= 1
    if me < n:
        h[row, me] = source[me, 1]


def test_hillis_steele_scan(verify, rng):
    def reference(h, a, b):
        products = a.cumprod(1)
        return {"h": products * (b / products).cumsum(1)}

    arguments = {"h": np.ones((3, 200)), "a": rng.uniform(0.9, 1.1, (3, 200)), "b": rng.standard_normal((3, 200))}
    verify(hillis_steele_recurrence, reference, arguments, "ab", ndrange=3 * 256, workgroup=256)


@ka.kernel
def dot_product(result, x, y):
    """A grid-stride loop, a tree in local memory, and one atomic for each group."""
    me = ka.local_id()
    partial = ka.local_array(256, x.dtype)
    for i in range(ka.global_id(), len(x), ka.global_size()):
        partial[me] += x[i] * y[i]
    stride = 128
    while stride:
        ka.barrier()
        if me < stride:
            partial[me] += partial[me + stride]
        stride >>= 1
    if me == 0:
        ka.atomic_add(result, 0, partial[0])


def test_tree_reduction(verify, rng):
    arguments = {"result": np.ones(1), "x": rng.random(5000), "y": rng.random(5000)}
    verify(dot_product, lambda result, x, y: {"result": result + x @ y}, arguments, "xy", ndrange=768, workgroup=256)


@ka.kernel
def bitonic_sort(keys, order):
    row, me, n = ka.group_id(), ka.local_id(), keys.shape[1]
    key, index = ka.local_array(512, keys.dtype), ka.local_array(512, np.int32)
    for at in range(me, 512, 256):
        key[at], index[at] = keys[row, at] if at < n else math.inf, at
    size = 2
    while size <= 512:
        stride = size // 2
        while stride > 0:
            ka.barrier()
            low = 2 * me - (me & (stride - 1))
            high = low + stride
            if (key[low] > key[high]) == (low & size == 0):
                key[low], key[high] = key[high], key[low]
                index[low], index[high] = index[high], index[low]
            stride //= 2
        size *= 2
    ka.barrier()
    for at in range(me, n, 256):
        keys[row, at], order[row, at] = key[at], index[at]


def test_bitonic_sort(verify, rng):
    def reference(keys, order):
        order = keys.real.argsort(1)
        return {"keys": np.take_along_axis(keys, order, 1), "order": order}

    arguments = {"keys": rng.permutation(900).reshape(2, 450).astype(np.float32), "order": np.zeros((2, 450), np.int32)}
    verify(bitonic_sort, reference, arguments, ["keys"], ndrange=512, workgroup=256)


@ka.kernel
def radix_sort_pass(sorted_keys, sorted_values, keys, values, shift):
    """A stable pass over four bits. Each item counts a run of keys, and the counts are scanned digit by digit."""
    row, me, n = ka.group_id(), ka.local_id(), keys.shape[1]
    counts = ka.local_array((16, 128), np.int32)
    run = -(-n // 128)
    mine = range(me * run, min(n, (me + 1) * run))
    for i in mine:
        counts[(keys[row, i] >> shift) & 15, me] += 1
    base = 0
    for digit in range(16):
        count = counts[digit, me]
        inclusive = ka.group_scan(count)
        counts[digit, me] = base + inclusive - count
        base += ka.group_broadcast(inclusive, 127)
    for i in mine:
        digit = (keys[row, i] >> shift) & 15
        place = counts[digit, me]
        counts[digit, me] = place + 1
        sorted_keys[row, place], sorted_values[row, place] = keys[row, i], values[row, i]


def test_radix_sort_pass(verify, rng):
    def reference(sorted_keys, sorted_values, keys, values, shift):
        order = ((keys >> shift) & 15).argsort(1, stable=True)
        return {
            "sorted_keys": np.take_along_axis(keys, order, 1),
            "sorted_values": np.take_along_axis(values, order, 1),
        }

    keys, values = rng.integers(0, 2**32, (2, 1000), np.uint32), rng.standard_normal((2, 1000), np.float32)
    arguments = {"sorted_keys": 0 * keys, "sorted_values": 0 * values, "keys": keys, "values": values, "shift": 28}
    verify(radix_sort_pass, reference, arguments, ["values"], ndrange=256, workgroup=128)


@ka.kernel
def weighted_histogram(totals, pixels, weights):
    """Each group fills a histogram of its own in local memory, and then merges it."""
    bins = ka.local_array(256, totals.dtype)
    for i in range(ka.global_id(), len(pixels), ka.global_size()):
        ka.atomic_add(bins, pixels[i], weights[i])
    ka.barrier()
    for b in range(ka.local_id(), 256, ka.group_size()):
        ka.atomic_add(totals, b, bins[b])


def test_privatised_histogram(verify, rng):
    def reference(totals, pixels, weights):
        return {"totals": totals + weights @ np.eye(256)[pixels]}

    pixels, weights = rng.integers(0, 256, 3000, np.uint8), rng.random(3000, np.float32)
    arguments = {"totals": np.zeros(256, np.float32), "pixels": pixels, "weights": weights}
    verify(weighted_histogram, reference, arguments, ["weights"], ndrange=3 * 96, workgroup=96)


def fourier(out, x):
    """The last axis holds real and imaginary parts, which leaves complex numbers to the complex step."""
    matrix = np.fft.fft(np.eye(x.shape[1]))
    re, im = x[..., 0], x[..., 1]
    return {"out": np.stack([re @ matrix.real - im @ matrix.imag, re @ matrix.imag + im @ matrix.real], -1)}


@ka.kernel
def cooley_tukey(out, x, bits):
    """Radix 2, in place, after a bit reversal."""
    row, me = ka.group_id(), ka.local_id()
    data = ka.local_array(2 * ka.group_size(), np.complex128)
    for i in range(me, 1 << bits, ka.group_size()):
        flipped = 0
        for bit in range(bits):
            flipped |= (i >> bit & 1) << (bits - 1 - bit)
        data[flipped] = complex(x[row, i, 0], x[row, i, 1])
    for stage in range(bits):
        ka.barrier()
        half = 1 << stage
        k = me & (half - 1)
        top = (me >> stage << (stage + 1)) + k
        even, odd = data[top], data[top + half] * cmath.exp(-1j * math.pi * k / half)
        data[top], data[top + half] = even + odd, even - odd
    ka.barrier()
    for i in range(me, 1 << bits, ka.group_size()):
        out[row, i] = data[i].real, data[i].imag


def test_cooley_tukey_fft(verify, rng):
    arguments = {"out": np.ones((2, 256, 2)), "x": rng.standard_normal((2, 256, 2)), "bits": 8}
    verify(cooley_tukey, lambda out, x, bits: fourier(out, x), arguments, "x", ndrange=256, workgroup=128)


def butterflies(v):
    """The transform of a short list, in registers."""
    n = len(v)
    if n == 1:
        return v
    even, odd = butterflies(v[::2]), butterflies(v[1::2])
    odd = [cmath.exp(-2j * math.pi * k / n) * odd[k] for k in range(n // 2)]
    return [e + o for e, o in zip(even, odd)] + [e - o for e, o in zip(even, odd)]


@ka.kernel
def stockham(out, x, radix):
    row, j, items = ka.group_id(), ka.local_id(), ka.group_size()
    exchange = ka.local_array(radix * items, np.complex64)
    v = [np.complex64(complex(x[row, j + r * items, 0], x[row, j + r * items, 1])) for r in range(radix)]
    span = 1
    while span < x.shape[1]:
        angle = -2 * math.pi * (j % span) / (span * radix)
        v = butterflies([v[r] * complex(math.cos(r * angle), math.sin(r * angle)) for r in range(radix)])
        ka.barrier()
        for r in ka.unroll(range(radix)):
            exchange[j // span * span * radix + j % span + r * span] = v[r]
        ka.barrier()
        v = [exchange[j + r * items] for r in range(radix)]
        span *= radix
    for r in ka.unroll(range(radix)):
        out[row, j + r * items] = v[r].real, v[r].imag


def test_stockham_fft(verify, rng):
    x = rng.standard_normal((2, 512, 2), np.float32)
    arguments = {"out": np.ones_like(x), "x": x, "radix": ka.Static(8)}
    verify(stockham, lambda out, x, radix: fourier(out, x), arguments, "x", ndrange=128, workgroup=64)


@ka.kernel
def soft_time_warp(table, cost, gamma):
    """Soft dynamic time warping: a wavefront over the anti-diagonals of a table in global memory."""
    pair, i = ka.group_id(), ka.local_id()
    _, rows, columns = cost.shape
    for diagonal in range(rows + columns - 1):
        j = diagonal - i
        if i < rows and 0 <= j < columns:
            before = table[pair, i, j], table[pair, i, j + 1], table[pair, i + 1, j]
            least = min(before)
            softened = least - gamma * math.log(sum(math.exp((least - r) / gamma) for r in before))
            table[pair, i + 1, j + 1] = cost[pair, i, j] + softened
        ka.barrier()


def test_wavefront(verify, rng):
    def reference(table, cost, gamma):
        table = table + 0 * (cost.sum() + gamma)  # complex if they are
        for i, j in np.ndindex(cost.shape[1:]):
            before = np.array([table[:, i, j], table[:, i, j + 1], table[:, i + 1, j]])
            table[:, i + 1, j + 1] = cost[:, i, j] - gamma * np.log(np.exp(-before / gamma).sum(0))
        return {"table": table}

    arguments = {"table": rng.random((2, 41, 26)), "cost": rng.random((2, 40, 25)), "gamma": 0.5}
    verify(soft_time_warp, reference, arguments, ["cost", "gamma"], ndrange=128, workgroup=64)

import math

import numpy as np

import ka


def softmax(scores):
    weights = np.exp(scores - scores.real.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@ka.kernel
def flash_attention(out, q, k, v, D):
    """Causal. An item keeps a query and its output in registers, and the softmax is rescaled at each key."""
    head, i = ka.global_id()
    me, n = ka.local_id(1), q.shape[1]
    keys, values = ka.local_array((32, D), q.dtype), ka.local_array((32, D), q.dtype)
    query = [q[head, min(i, n - 1), d] / math.sqrt(D) for d in range(D)]
    acc, largest, total = [0.0] * D, -math.inf, 0.0
    for j0 in range(0, min(n, (ka.group_id(1) + 1) * 32), 32):
        if j0 + me < n:
            for d in range(D):
                keys[me, d], values[me, d] = k[head, j0 + me, d], v[head, j0 + me, d]
        ka.barrier()
        for j in range(min(32, n - j0)):
            if j0 + j <= i:
                score = sum(query[d] * keys[j, d] for d in range(D))
                new_largest = max(largest, score)
                rescale, p = math.exp(largest - new_largest), math.exp(score - new_largest)
                total = total * rescale + p
                for d in ka.unroll(range(D)):
                    acc[d] = acc[d] * rescale + p * values[j, d]
                largest = new_largest
        ka.barrier()
    if i < n:
        for d in ka.unroll(range(D)):
            out[head, i, d] = acc[d] / total


def test_causal_flash_attention(verify, rng):
    def reference(out, q, k, v, D):
        return {"out": softmax(np.where(np.tri(75, dtype=bool), q @ k.mT / math.sqrt(32), -1e4)) @ v}

    arguments = {name: rng.standard_normal((2, 75, 32), np.float32) for name in ("out", "q", "k", "v")}
    verify(flash_attention, reference, arguments | {"D": ka.Static(32)}, "qkv", ndrange=(2, 96), workgroup=(1, 32))


@ka.kernel
def blocked_attention(out, logsumexp, q, k, v, scale):
    """As FlashAttention-2 has it: a block of scores at a time, with one rescaling for the block."""
    i, me, n = ka.global_id(), ka.local_id(), k.shape[0]
    keys, values = ka.local_array((16, 64), q.dtype), ka.local_array((16, 64), q.dtype)
    query, acc, scores = ka.private_array(64, q.dtype), ka.private_array(64, q.dtype), ka.private_array(16, q.dtype)
    if i < len(q):
        query[:] = q[i, :]
    largest, total = np.float32(-np.inf), np.float32(0)
    for j0 in range(0, n, 16):
        for j in range(16):
            keys[j, me] = k[j0 + j, me] if j0 + j < n else 0
            values[j, me] = v[j0 + j, me] if j0 + j < n else 0
        ka.barrier()
        for j in range(16):
            scores[j] = scale * (query @ keys[j]) if j0 + j < n else -np.inf
        new_largest = max(largest, scores.max())
        rescale = math.exp(largest - new_largest)
        total *= rescale
        for d in range(64):
            acc[d] *= rescale
        for j in range(16):
            p = math.exp(scores[j] - new_largest)
            total += p
            for d in range(64):
                acc[d] += p * values[j, d]
        largest = new_largest
        ka.barrier()
    if i < len(q):
        logsumexp[i] = largest + math.log(total)
        for d in range(64):
            out[i, d] = acc[d] / total


def test_blocked_attention(verify, rng):
    def reference(out, logsumexp, q, k, v, scale):
        return {"out": softmax(scale * q @ k.T) @ v, "logsumexp": np.log(np.exp(scale * q @ k.T).sum(1))}

    shapes = {"out": (70, 64), "logsumexp": 70, "q": (70, 64), "k": (55, 64), "v": (55, 64)}
    arguments = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    verify(blocked_attention, reference, arguments | {"scale": 0.125}, [*"qkv", "scale"], ndrange=128, workgroup=64)


@ka.kernel
def layer_norm(y, x, gain, bias, eps):
    row, n = ka.group_id(), x.shape[1]
    mine = range(ka.local_id(), n, ka.group_size())
    mean = ka.group_sum(sum(x[row, j] for j in mine)) / n
    variance = ka.group_sum(sum((x[row, j] - mean) ** 2 for j in mine)) / n
    scale = 1 / math.sqrt(variance + eps)
    for j in mine:
        y[row, j] = (x[row, j] - mean) * scale * gain[j] + bias[j]


def test_layer_norm(verify, rng):
    def reference(y, x, gain, bias, eps):
        centred = x - x.mean(1, keepdims=True)
        return {"y": centred / np.sqrt((centred**2).mean(1, keepdims=True) + eps) * gain + bias}

    shapes = {"y": (6, 1000), "x": (6, 1000), "gain": 1000, "bias": 1000}
    arguments = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()} | {"eps": 1e-5}
    verify(layer_norm, reference, arguments, ["x", "gain", "bias"], ndrange=6 * 256, workgroup=256)


@ka.kernel
def cross_entropy(loss, logits, labels):
    row, me, classes = ka.group_id(), ka.local_id(), logits.shape[1]
    largest, total = -math.inf, 0.0
    for j in range(me, classes, 128):
        new_largest = max(largest, logits[row, j])
        total = total * math.exp(largest - new_largest) + math.exp(logits[row, j] - new_largest)
        largest = new_largest
    row_largest = ka.group_max(largest)
    row_total = ka.group_sum(total * math.exp(largest - row_largest))
    if me == 0:
        ka.atomic_add(loss, 0, (row_largest + math.log(row_total) - logits[row, labels[row]]) / len(labels))


def test_softmax_cross_entropy(verify, rng):
    def reference(loss, logits, labels):
        return {"loss": loss - np.log(softmax(logits)[np.arange(9), labels]).mean()}

    arguments = {"loss": np.zeros(1), "logits": 3 * rng.standard_normal((9, 1000)), "labels": rng.integers(0, 1000, 9)}
    verify(cross_entropy, reference, arguments, ["logits"], ndrange=9 * 128, workgroup=128)


@ka.kernel
def convolution(out, image, weights, bias):
    """5 x 5 with zero padding. An item makes one pixel of 16 channels, from tiles of 4 channels with their halos."""
    channels, height, width = image.shape
    (y, x), (ty, tx) = ka.global_id(), ka.local_id()
    tile = ka.local_array((4, 20, 20), image.dtype)
    acc = [bias[f] for f in range(16)]
    for c0 in range(0, channels, 4):
        for c in range(min(4, channels - c0)):
            for j in range(ty, 20, 16):
                for i in range(tx, 20, 16):
                    row, col = y - ty + j - 2, x - tx + i - 2
                    tile[c, j, i] = image[c0 + c, row, col] if 0 <= row < height and 0 <= col < width else 0
        ka.barrier()
        for c in range(min(4, channels - c0)):
            for j in range(5):
                for i in range(5):
                    pixel = tile[c, ty + j, tx + i]
                    for f in ka.unroll(range(16)):
                        acc[f] += weights[f, c0 + c, j, i] * pixel
        ka.barrier()
    if y < height and x < width:
        for f in ka.unroll(range(16)):
            out[f, y, x] = acc[f]


def test_tiled_convolution(verify, rng):
    def reference(out, image, weights, bias):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, [(0, 0), (2, 2), (2, 2)]), (5, 5), (1, 2))
        return {"out": np.einsum("cyxji,fcji->fyx", windows, weights, optimize=True) + bias[:, None, None]}

    shapes = {"out": (16, 21, 27), "image": (10, 21, 27), "weights": (16, 10, 5, 5), "bias": 16}
    arguments = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    verify(convolution, reference, arguments, list(shapes)[1:], ndrange=(32, 32), workgroup=(16, 16))


@ka.kernel
def selective_scan(y, x, step, a, b, c):
    """Mamba's recurrence. An item keeps the 16 states of one channel, and the group shares chunks of `b` and `c`."""
    channel, me, length = ka.global_id(), ka.local_id(), x.shape[0]
    b_chunk, c_chunk = ka.local_array((32, 16), x.dtype), ka.local_array((32, 16), x.dtype)
    rates, state = [a[channel, s] for s in range(16)], [0.0] * 16
    for chunk in range((length + 31) // 32):
        t = 32 * chunk + me
        if t < length:
            b_chunk[me, :], c_chunk[me, :] = b[t, :], c[t, :]
        ka.barrier()
        for t in range(32 * chunk, min(length, 32 * chunk + 32)):
            dt = math.log1p(math.exp(step[t, channel]))
            for s in ka.unroll(range(16)):
                state[s] = math.exp(dt * rates[s]) * state[s] + dt * b_chunk[t % 32, s] * x[t, channel]
            y[t, channel] = sum(state[s] * c_chunk[t % 32, s] for s in range(16))
        ka.barrier()


def test_selective_scan(verify, rng):
    def reference(y, x, step, a, b, c):
        state, rows = 0, []
        for t, dt in enumerate(np.log(1 + np.exp(step))[:, :, None]):
            state = np.exp(dt * a) * state + dt * b[t] * x[t, :, None]
            rows.append(state @ c[t])
        return {"y": np.array(rows)}

    shapes = {"y": (75, 64), "x": (75, 64), "step": (75, 64), "a": (64, 16), "b": (75, 16), "c": (75, 16)}
    arguments = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    arguments["a"] = -abs(arguments["a"])
    verify(selective_scan, reference, arguments, list(shapes)[1:], ndrange=64, workgroup=32)


@ka.kernel
def splat(image, centres, conics, opacities, colours):
    """Gaussians, sorted by depth, are fetched 256 at a time and blended from the front until the pixel is opaque."""
    (y, x), me, count = ka.global_id(), ka.local_linear_id(), len(centres)
    shapes, tints = ka.local_array((256, 6), image.dtype), ka.local_array((256, 3), image.dtype)
    inside = y < image.shape[0] and x < image.shape[1]
    done, transmittance, colour = not inside, np.float32(1), [0.0, 0.0, 0.0]
    for first in range(0, count, 256):
        if ka.group_sum(int(done)) == 256:
            break
        if (g := first + me) < count:
            shapes[me] = centres[g, 0], centres[g, 1], conics[g, 0], conics[g, 1], conics[g, 2], opacities[g]
            tints[me, :] = colours[g, :]
        ka.barrier()
        j = 0
        while not done and j < min(256, count - first):
            cx, cy, a, b, c, opacity = shapes[j]
            dx, dy = cx - x, cy - y
            alpha = min(0.99, opacity * math.exp(-0.5 * (a * dx * dx + c * dy * dy) - b * dx * dy))
            if alpha >= 1 / 255:
                for channel in range(3):
                    colour[channel] += tints[j, channel] * alpha * transmittance
                transmittance *= 1 - alpha
                done = transmittance < 1e-4
            j += 1
        ka.barrier()
    if inside:
        image[y, x] = colour


def test_gaussian_splatting(verify, rng):
    def reference(image, centres, conics, opacities, colours):
        y, x = np.indices(image.shape[:2])[..., None]
        dx, dy, (a, b, c) = centres[:, 0] - x, centres[:, 1] - y, conics.T
        alpha = opacities * np.exp(-0.5 * (a * dx * dx + c * dy * dy) - b * dx * dy)
        alpha = np.where(alpha.real < 1 / 255, 0, np.where(alpha.real > 0.99, 0.99, alpha))
        before = np.cumprod(1 - alpha, -1) / (1 - alpha)
        return {"image": np.where(before.real < 1e-4, 0, alpha * before) @ colours}

    arguments = {
        "image": np.zeros((20, 27, 3)),
        "centres": rng.uniform(-6, 24, (600, 2)),
        "conics": rng.uniform([0.08, -0.05, 0.08], [0.3, 0.05, 0.3], (600, 3)),
        "opacities": rng.uniform(0.2, 1.1, 600),
        "colours": rng.random((600, 3)),
    }
    verify(splat, reference, arguments, list(arguments)[1:], ndrange=(32, 32), workgroup=(16, 16))


@ka.kernel
def nearest_neighbours(distances, indices, queries, points):
    """An item keeps its 8 nearest in a sorted list, while tiles of points pass through local memory."""
    i, me = ka.global_id(), ka.local_id()
    tile = ka.local_array((64, 32), points.dtype)
    query = [queries[min(i, len(queries) - 1), d] for d in range(32)]
    best, where = [float("inf")] * 8, [-1] * 8
    for start in range(0, len(points), 64):
        if start + me < len(points):
            tile[me] = points[start + me]
        ka.barrier()
        for j in range(min(64, len(points) - start)):
            distance = sum((q - tile[j, d]) ** 2 for d, q in enumerate(query))
            if distance < best[-1]:
                slot = 7
                while slot > 0 and best[slot - 1] > distance:
                    best[slot], where[slot] = best[slot - 1], where[slot - 1]
                    slot -= 1
                best[slot], where[slot] = distance, start + j
        ka.barrier()
    if i < len(queries):
        distances[i], indices[i] = best, where


def test_nearest_neighbours(verify, rng):
    def reference(distances, indices, queries, points):
        squares = ((queries[:, None] - points) ** 2).sum(-1)
        indices = squares.real.argsort(1)[:, :8]
        return {"distances": np.take_along_axis(squares, indices, 1), "indices": indices}

    arguments = {"distances": np.zeros((70, 8)), "indices": np.zeros((70, 8), np.int32)}
    arguments |= {"queries": rng.random((70, 32)), "points": rng.random((150, 32))}
    verify(nearest_neighbours, reference, arguments, ["queries", "points"], ndrange=128, workgroup=64)

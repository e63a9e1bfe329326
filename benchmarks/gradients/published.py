"""Workloads on which other tools' gradients have been published. Each pairs ka's kernels with a JAX function."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import ka
from benchmarks.gradients.cases import kernel_case, program_case

F32 = np.float32


def gmm(backend, rng, n, d, k=25):
    """ADBench's Gaussian mixture log-posterior with a Wishart prior (gamma = 1, m = 0), less its constant terms."""

    @ka.kernel
    def components(total, offset, diagonal, alpha, q, lower):
        c = ka.global_id()
        top = alpha.max()
        norm = squares = 0.0
        for a in alpha:
            norm += math.exp(a - top)
        offset[c] = alpha[c] - top - math.log(norm) + q[c].sum()
        for r in range(q.shape[1]):
            e = math.exp(q[c, r])
            diagonal[c, r] = e
            squares += e * e
        ka.atomic_add(total, 0, -0.5 * (squares + lower[c] @ lower[c]))

    @ka.kernel
    def points(total, x, offset, mu, diagonal, lower):
        i = ka.global_id()
        centred, terms = ka.private_array(d, x.dtype), ka.private_array(k, x.dtype)
        for c in range(k):
            for r in range(d):
                centred[r] = x[i, r] - mu[c, r]
            distance = 0.0
            for r in range(d):
                row = diagonal[c, r] * centred[r]
                for s in range(r):
                    row += lower[c, r * (r - 1) // 2 + s] * centred[s]
                distance += row * row
            terms[c] = offset[c] - 0.5 * distance
        top, norm = terms.max(), 0.0
        for c in range(k):
            norm += math.exp(terms[c] - top)
        ka.atomic_add(total, 0, top + math.log(norm))

    def program(alpha, mu, q, lower, x):
        total, offset, diagonal = backend.zeros(1), backend.empty(k), backend.empty((k, d))
        components(total, offset, diagonal, alpha, q, lower, ndrange=k)
        points(total, x, offset, mu, diagonal, lower, ndrange=len(x))
        return total[0]

    def peer(alpha, mu, q, lower, x):
        rows, columns = np.tril_indices(d, -1)
        factor = jax.vmap(jnp.diag)(jnp.exp(q)).at[:, rows, columns].set(lower)
        scaled = jnp.einsum("krs,kns->knr", factor, x - mu[:, None])
        terms = (jax.nn.log_softmax(alpha) + q.sum(1))[:, None] - 0.5 * (scaled**2).sum(2)
        return jax.nn.logsumexp(terms, axis=0).sum() - 0.5 * (factor**2).sum()

    inputs = [rng.normal(0, 0.1, shape) for shape in (k, (k, d), (k, d), (k, d * (d - 1) // 2))]
    return program_case(backend, program, peer, inputs=inputs, constants=[rng.normal(size=(n, d))])


def ba(backend, rng, cameras, points, observations):
    """ADBench's bundle adjustment residuals. A camera is a rotation, centre, focal length, offset and distortion."""

    def dot(a, b):
        return sum(p * q for p, q in zip(a, b))

    def rotate(r, p):
        cross = r[1] * p[2] - r[2] * p[1], r[2] * p[0] - r[0] * p[2], r[0] * p[1] - r[1] * p[0]
        angle = math.sqrt(dot(r, r))
        if angle == 0:
            return [p[a] + cross[a] for a in range(3)]
        cos, sin = math.cos(angle), math.sin(angle)
        along = dot(r, p) * (1 - cos) / angle**2
        return [p[a] * cos + cross[a] * sin / angle + r[a] * along for a in range(3)]

    @ka.kernel
    def residuals(error, weight_error, cams, xyz, weights, pairs, features):
        i = ka.global_id()
        cam, point = cams[pairs[i, 0]], xyz[pairs[i, 1]]
        x, y, z = rotate([cam[a] for a in range(3)], [point[a] - cam[3 + a] for a in range(3)])
        u, v = x / z, y / z
        r2 = u * u + v * v
        scale = cam[6] * (1 + cam[9] * r2 + cam[10] * r2 * r2)
        error[i, 0] = weights[i] * (u * scale + cam[7] - features[i, 0])
        error[i, 1] = weights[i] * (v * scale + cam[8] - features[i, 1])
        weight_error[i] = 1 - weights[i] ** 2

    def one(cam, point, weight, feature):
        r, p = cam[:3], point - cam[3:6]
        squared = (r * r).sum()
        angle = jnp.sqrt(jnp.where(squared == 0, 1, squared))
        cos, cross = jnp.cos(angle), jnp.cross(r, p)
        turned = p * cos + cross * (jnp.sin(angle) / angle) + r * ((r * p).sum() * (1 - cos) / angle**2)
        turned = jnp.where(squared == 0, p + cross, turned)
        uv = turned[:2] / turned[2]
        r2 = (uv * uv).sum()
        return weight * (uv * cam[6] * (1 + cam[9] * r2 + cam[10] * r2 * r2) + cam[7:9] - feature), 1 - weight**2

    def peer(cams, xyz, weights, pairs, features):
        return jax.vmap(one)(cams[pairs[:, 0]], xyz[pairs[:, 1]], weights, features)

    cams = rng.normal(0, 0.1, (cameras, 11)) + [0, 0, 0, 0, 0, -10, 5, 0, 0, 0, 0]
    pairs = (np.arange(observations)[:, None] % [cameras, points]).astype(np.int32)
    return kernel_case(
        backend,
        residuals,
        peer,
        outputs=[(observations, 2), (observations,)],
        inputs=[cams, rng.random((points, 3)), rng.random(observations)],
        constants=[pairs, rng.random((observations, 2))],
        ndrange=observations,
    )


def mpm(backend, rng, cells):
    """Particle-to-grid of the material point method: momentum and mass go to 27 nodes. Eight particles a cell."""

    def spline(f):
        return 0.5 * (1.5 - f) ** 2, 0.75 - (f - 1) ** 2, 0.5 * (f - 0.5) ** 2

    @ka.kernel
    def to_grid(grid, x, v, affine):
        p = ka.global_id()
        base = [int(x[p, a] - 0.5) for a in range(3)]
        f = [x[p, a] - base[a] for a in range(3)]
        wx, wy, wz = [spline(fa) for fa in f]
        for i, j, k in itertools.product(range(3), repeat=3):
            weight, arm = wx[i] * wy[j] * wz[k], (i - f[0], j - f[1], k - f[2])
            node = grid[base[0] + i, base[1] + j, base[2] + k]
            for a in range(3):
                ka.atomic_add(node, a, weight * (v[p, a] + sum(affine[p, a, b] * arm[b] for b in range(3))))
            ka.atomic_add(node, 3, weight)

    def peer(x, v, affine):
        offsets = np.int32(list(itertools.product(range(3), repeat=3)))
        base = (x - 0.5).astype(jnp.int32)
        f = x - base
        w = jnp.stack(spline(f), axis=2)
        weight = (w[:, 0, :, None, None] * w[:, 1, None, :, None] * w[:, 2, None, None, :]).reshape(-1, 27, 1)
        momentum = v[:, None] + (affine[:, None] * (offsets - f[:, None])[:, :, None]).sum(3)
        i, j, k = jnp.unstack(base[:, None] + offsets, axis=2)
        return jnp.zeros(shape, x.dtype).at[i, j, k].add(jnp.concatenate([weight * momentum, weight], axis=2))

    shape, n = (cells + 3,) * 3 + (4,), 8 * cells**3
    x = np.indices((cells,) * 3).reshape(3, -1).T.repeat(8, axis=0) + 1 + rng.random((n, 3))
    inputs = [np.ascontiguousarray(x, F32), rng.random((n, 3), F32), rng.random((n, 3, 3), F32)]
    return kernel_case(backend, to_grid, peer, outputs=[shape], inputs=inputs, ndrange=n, accumulates=True)


def conv(backend, rng, batch, n):
    """A 5x5 convolution from 16 channels to 16. JAX calls its vendor library, in full float32."""

    @ka.kernel
    def convolve(out, image, weights):
        b, o, y, x = ka.global_id()
        total = 0.0
        for c in range(weights.shape[1]):
            for j in range(5):
                for i in range(5):
                    total += weights[o, c, j, i] * image[b, c, y + j, x + i]
        out[b, o, y, x] = total

    def peer(image, weights):
        return lax.conv(image, weights, (1, 1), "VALID", precision=lax.Precision.HIGHEST)

    shape = (batch, 16, n, n)
    inputs = [rng.standard_normal((batch, 16, n + 4, n + 4), F32), rng.standard_normal((16, 16, 5, 5), F32)]
    return kernel_case(backend, convolve, peer, outputs=[shape], inputs=inputs, ndrange=shape)


def thomas(backend, rng, rows, columns):
    """A tridiagonal solve in each column, differentiated in its three diagonals and its right-hand side."""

    @ka.kernel
    def solve(x, lower, diagonal, upper, rhs, ratio):
        i, n = ka.global_id(), len(x)
        r = value = 0.0
        for k in range(n):
            pivot = diagonal[k, i] - lower[k, i] * r
            r, value = upper[k, i] / pivot, (rhs[k, i] - lower[k, i] * value) / pivot
            ratio[k, i], x[k, i] = r, value
        for k in range(n - 2, -1, -1):
            x[k, i] -= ratio[k, i] * x[k + 1, i]

    def peer(*system):
        def down(last, row):
            lower, diagonal, upper, rhs = row
            pivot = diagonal - lower * last[0]
            return ((upper / pivot, (rhs - lower * last[1]) / pivot),) * 2

        def up(below, row):
            return (row[1] - row[0] * below,) * 2

        zero = jnp.zeros(columns)
        return lax.scan(up, zero, lax.scan(down, (zero, zero), system)[1], reverse=True)[1]

    shape = (rows, columns)
    inputs = [rng.random(shape) + shift for shift in (0, 3, 0, 0)]
    return kernel_case(backend, solve, peer, outputs=[shape], inputs=inputs, scratch=[shape], ndrange=columns)

"""A 2-D nonhydrostatic ocean on a staggered grid, periodic in x and closed in z, with RK3 and a pressure projection.

`peer` defines the problem. ka's pressure solve multiplies by transform matrices; the convection row has FFTs.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import jax.scipy.fft
import numpy as np
import scipy.fft

import ka
from benchmarks.jit.cases import Case
from ka import ad
from ka import array as xp

VISCOSITY, SURFACE_GRADIENT = 1e-3, 0.1
STAGES = ((8 / 15, 0.0), (5 / 12, -17 / 60), (3 / 4, -5 / 12))


@dataclass
class Field:
    data: ka.Array  # with a halo of one

    def __getitem__(self, cell):
        return self.data[cell[0] + 1, cell[1] + 1]

    def __setitem__(self, cell, value):
        self.data[cell[0] + 1, cell[1] + 1] = value


@ka.kernel
def fill_z(u, w, b, n):
    i = ka.global_id()
    u[-1, i], u[n, i] = -u[0, i], u[n - 1, i]
    w[0, i] = w[n, i] = 0.0
    b[-1, i], b[n, i] = b[0, i], b[n - 1, i] + SURFACE_GRADIENT / n


@ka.kernel
def fill_x(f, n):
    k = ka.global_id()
    f[k, -1], f[k, n] = f[k, n - 1], f[k, 0]


def fill_halos(fields, n):
    fill_z(*fields, n, ndrange=n)
    for f in fields:
        fill_x(f, n, ndrange=range(-1, n + 1))


@ka.kernel
def tendencies(g, u, w, b, n):
    k, i = ka.global_id()

    def rate(f, flux_x, flux_z):
        laplacian = f[k, i + 1] + f[k, i - 1] + f[k + 1, i] + f[k - 1, i] - 4 * f[k, i]
        return VISCOSITY * n * n * laplacian - n * (flux_x(k, i + 1) - flux_x(k, i) + flux_z(k + 1, i) - flux_z(k, i))

    def mean_x(f, k, i):
        return 0.5 * (f[k, i - 1] + f[k, i])

    def mean_z(f, k, i):
        return 0.5 * (f[k - 1, i] + f[k, i])

    def uw(k, i):
        return mean_z(u, k, i) * mean_x(w, k, i)

    g[0, k, i] = rate(u, lambda k, i: mean_x(u, k, i) ** 2, uw)
    g[1, k, i] = rate(w, uw, lambda k, i: mean_z(w, k, i) ** 2) + mean_z(b, k, i) if k > 0 else 0.0
    g[2, k, i] = rate(b, lambda k, i: u[k, i] * mean_x(b, k, i), lambda k, i: w[k, i] * mean_z(b, k, i))


@ka.kernel
def advance(fields, g, g_before, now, before):
    k, i = ka.global_id()
    for m, f in enumerate(fields):
        f[k, i] += now * g[m, k, i] + before * g_before[m, k, i]
        g_before[m, k, i] = g[m, k, i]


@ka.kernel
def divergence(d, u, w, n):
    k, i = ka.global_id()
    d[k, i] = n * (u[k, i + 1] - u[k, i] + w[k + 1, i] - w[k, i])


@ka.kernel
def project(u, w, p, n):
    k, i = ka.global_id()
    u[k, i] -= n * (p[k, i] - p[k, (i - 1) % n])
    if k > 0:
        w[k, i] -= n * (p[k, i] - p[k - 1, i])


def ocean(device, rng, n, steps):
    """The mean square of the three fields after the last step, differentiated in the initial u and buoyancy."""
    dt, modes = 0.064 / max(n, 32), np.arange(n)
    eigenvalues = -4 * n * n * (np.sin(np.pi * modes / (2 * n))[:, None] ** 2 + np.sin(np.pi * modes / n) ** 2)
    eigenvalues[0, 0] = np.inf
    fourier = np.fft.fft(np.eye(n), norm="ortho")
    matrices = scipy.fft.dct(np.eye(n), axis=0, norm="ortho"), fourier.real - fourier.imag, 1 / eigenvalues
    cosine, hartley, inverse = (device.asarray(m, copy=True) for m in matrices)

    def program(u0, b0):
        u, w, b = fields = tuple(Field(device.zeros((n + 2, n + 2))) for _ in range(3))
        u.data[1:-1, 1:-1], b.data[1:-1, 1:-1] = u0, b0

        def step(fields, _):
            g, g_before, d = device.zeros((3, n, n)), device.zeros((3, n, n)), device.zeros((n, n))
            for now, before in STAGES:
                fill_halos(fields, n)
                tendencies(g, u, w, b, n, ndrange=(n, n))
                advance(fields, g, g_before, now * dt, before * dt, ndrange=(n, n))
                fill_halos(fields, n)
                divergence(d, u, w, n, ndrange=(n, n))
                project(u, w, cosine.T @ ((cosine @ d @ hartley) * inverse) @ hartley, n, ndrange=(n, n))

        ad.checkpointed(step, fields, steps)
        return sum(xp.mean(f.data[1:-1, 1:-1] ** 2) for f in fields)

    def peer(u0, b0):
        def dx(f):
            return n * (jnp.roll(f, -1, 1) - f)

        def dz(f):
            return n * (f[1:] - f[:-1])

        def mean_x(f):
            return 0.5 * (f + jnp.roll(f, 1, 1))

        def mean_z(f):
            return 0.5 * (f[1:] + f[:-1])

        def friction(f):
            inner = f[1:-1]
            return VISCOSITY * n * n * (jnp.roll(inner, 1, 1) + jnp.roll(inner, -1, 1) + f[2:] + f[:-2] - 4 * inner)

        def step(state, _):
            (u, w, b), g_before = state, (0, 0, 0)
            for now, before in STAGES:
                uh = jnp.concatenate([-u[:1], u, u[-1:]])
                wh = jnp.pad(w, ((1, 1), (0, 0)))
                bh = jnp.concatenate([b[:1], b, b[-1:] + SURFACE_GRADIENT / n])
                uw = mean_z(uh) * mean_x(wh[1:])
                g = (
                    friction(uh) - dx(mean_x(u) ** 2) - dz(uw),
                    (friction(wh) - dx(uw[:-1]) - dz(mean_z(wh) ** 2) + mean_z(bh)[:-1]).at[0].set(0),
                    friction(bh) - dx(u * mean_x(b)) - dz(wh[1:] * mean_z(bh)),
                )
                u, w, b = (f + dt * (now * a + before * c) for f, a, c in zip((u, w, b), g, g_before))
                d = jax.scipy.fft.dct(dx(u) + dz(jnp.pad(w, ((0, 1), (0, 0)))), axis=0, norm="ortho")
                solved = jnp.fft.irfft(jnp.fft.rfft(d) / eigenvalues[:, : n // 2 + 1])
                p = jax.scipy.fft.idct(solved, axis=0, norm="ortho")
                u, w, g_before = u - n * (p - jnp.roll(p, 1, 1)), w.at[1:].add(-dz(p)), g
            return (u, w, b), None

        fields, _ = jax.lax.scan(jax.checkpoint(step), (u0, 0 * u0, b0), length=steps)
        return sum(jnp.mean(f**2) for f in fields)

    z, x = np.meshgrid((modes + 0.5) / n, (modes + 0.5) / n, indexing="ij")
    u0 = 0.3 * np.sin(2 * np.pi * x) * np.cos(np.pi * z) + 0.1 * z
    b0 = np.exp(-((x - 0.5) ** 2 + (z - 0.4) ** 2) / 0.02)
    return Case(program, peer, [u0, b0])

"""The 3-D ocean of examples/convection.py, beside a JAX version on whole arrays that shares no code with it."""

import runpy

import jax
import jax.numpy as jnp
import jax.scipy.fft
import numpy as np

from benchmarks import ROOT
from benchmarks.jit.cases import Case

NU, G_ALPHA, F, RHO_CP, LAPSE = 0.02, 9.81 * 2e-4, 1e-4, 4.1e6, 0.001
STAGES = (8 / 15, 0.0), (5 / 12, -17 / 60), (3 / 4, -5 / 12)


def final_temperature(heat_flux, shape, steps, dt, unroll):
    """There are no halos. `w` has only the faces between levels, and vertical fluxes are padded with their walls'."""
    nz, ny, nx = shape
    dz, dy, dx = 64 / nz, 128 / ny, 128 / nx
    m, l, k = np.ix_(np.arange(nz), np.arange(ny), np.arange(nx // 2 + 1))  # noqa: E741
    symbol = (2 * np.cos(np.pi * m / nz) - 2) / dz**2 + (2 * np.cos(2 * np.pi * l / ny) - 2) / dy**2
    symbol = symbol + (2 * np.cos(2 * np.pi * k / nx) - 2) / dx**2
    inverse = np.divide(1, symbol, out=np.zeros_like(symbol), where=symbol != 0)

    def west(f):
        return jnp.roll(f, 1, 2)

    def south(f):
        return jnp.roll(f, 1, 1)

    def walled(f):
        return jnp.pad(f, ((1, 1), (0, 0), (0, 0)))

    def between(f):
        return (f[1:] + f[:-1]) / 2

    def divergence(x, y, z):
        return (jnp.roll(x, -1, 2) - x) / dx + (jnp.roll(y, -1, 1) - y) / dy + jnp.diff(z, axis=0) / dz

    def transport(f, u, v, w, pad=walled):
        """The convergence of the fluxes of `f`, given the velocity on the sides of its cells."""
        x = u * (f + west(f)) / 2 - NU * (f - west(f)) / dx
        y = v * (f + south(f)) / 2 - NU * (f - south(f)) / dy
        tall = f if pad else walled(f)
        z = w * between(tall) - NU * jnp.diff(tall, axis=0) / dz
        return -divergence(x, y, pad(z) if pad else z)

    def rates(u, v, w, t):
        v_at_u, u_at_v = (v + west(v)) / 2, (u + south(u)) / 2
        return (
            transport(u, (u + west(u)) / 2, v_at_u, (w + west(w)) / 2) + F * (v_at_u + jnp.roll(v_at_u, -1, 1)) / 2,
            transport(v, u_at_v, (v + south(v)) / 2, (w + south(w)) / 2) - F * (u_at_v + jnp.roll(u_at_v, -1, 2)) / 2,
            transport(w, between(u), between(v), between(walled(w)), pad=None) + G_ALPHA * between(t),
            transport(t, u, v, w).at[-1].add(-heat_flux / (RHO_CP * dz)),
        )

    def stage(carry, weights):
        (state, before), (gamma, zeta) = carry, weights
        now = rates(*state)
        u, v, w, t = (f + dt * (gamma * a + zeta * b) for f, a, b in zip(state, now, before))
        modes = jnp.fft.rfft2(jax.scipy.fft.dct(divergence(u, v, walled(w)), axis=0, norm="ortho"))
        p = jax.scipy.fft.idct(jnp.fft.irfft2(modes * inverse, s=(ny, nx)), axis=0, norm="ortho")
        return ((u - (p - west(p)) / dx, v - (p - south(p)) / dy, w - jnp.diff(p, axis=0) / dz, t), now), None

    def step(state, _):
        carry = state, tuple(map(jnp.zeros_like, state))
        return jax.lax.scan(stage, carry, np.array(STAGES), unroll=unroll)[0][0], None

    rest = jnp.zeros(shape)
    start = rest, rest, rest[1:], rest + LAPSE * dz * (m + 0.5 - nz)
    return jax.lax.scan(jax.checkpoint(step), start, length=steps)[0][-1]


def convection(device, rng, shape, steps, solver="fft"):
    """The example's misfit, differentiated in the surface heat flux."""
    example = runpy.run_path(str(ROOT / "examples" / "convection.py"))
    experiment = example["Experiment"](device, tuple(shape), steps, solver)
    observed, scale = experiment.observed.numpy().copy(), RHO_CP * 64 / shape[0] / (steps * experiment.dt)
    unroll = device.device.is_gpu  # on a CPU, JAX is faster with the stages as a loop

    def peer(heat_flux):
        temperature = final_temperature(heat_flux, shape, steps, experiment.dt, unroll)
        return jnp.sum((scale * (temperature - observed)) ** 2)

    guess = 0.7 * example["true_heat_flux"](experiment.grid) + 100 * rng.standard_normal(shape[1:])
    return Case(experiment.misfit, peer, [guess])

"""The programs, each as a user would write it for ka and for JAX."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import ka
from benchmarks.jit.cases import Case
from ka import ad
from ka import array as xp

F32 = np.float32


def wave(device, rng, n, steps, checkpointed, dt=0.2):
    """The periodic 2-D wave equation, two launches a step, differentiated in the initial field and the wave speed.

    With checkpoints, ka takes its default schedule, and JAX recomputes blocks of about sqrt(steps) steps.
    """

    @ka.kernel
    def kick(v, u, speed):
        j, i = ka.global_id()
        ny, nx = u.shape
        laplacian = u[(j - 1) % ny, i] + u[(j + 1) % ny, i] + u[j, (i - 1) % nx] + u[j, (i + 1) % nx] - 4 * u[j, i]
        v[j, i] += dt * speed[j, i] ** 2 * laplacian

    @ka.kernel
    def drift(u, v):
        j, i = ka.global_id()
        u[j, i] += dt * v[j, i]

    def program(start, speed):
        def step(state, _):
            u, v = state
            kick(v, u, speed, ndrange=u.shape)
            drift(u, v, ndrange=u.shape)

        state = start.copy(), xp.zeros_like(start)
        if checkpointed:
            state = ad.checkpointed(step, state, steps=steps)
        else:
            for number in range(steps):
                step(state, number)
        return xp.sum(state[0] * state[0])

    def peer(start, speed):
        def step(state, _):
            u, v = state
            laplacian = sum(jnp.roll(u, shift, axis) for axis in (0, 1) for shift in (1, -1)) - 4 * u
            v = v + dt * speed**2 * laplacian
            return (u + dt * v, v), None

        state = start, jnp.zeros_like(start)
        if checkpointed:
            inner = math.isqrt(steps)
            block = jax.checkpoint(lambda state, _: lax.scan(step, state, length=inner), prevent_cse=False)
            (u, _), _ = lax.scan(block, state, length=steps // inner)
        else:
            (u, _), _ = lax.scan(step, state, length=steps)
        return jnp.sum(u * u)

    inputs = [rng.standard_normal((n, n), F32), 1 + 0.1 * rng.random((n, n), F32)]
    return Case(program, peer, inputs)


def chain(device, rng, n):
    """Ten element-wise array operations, then a sum."""

    def expression(lib, x, y):
        return lib.sum(lib.tanh(x * y + 0.5) * lib.exp(-x) + lib.sqrt(y * y + 1))

    inputs = [rng.random(n, F32), rng.random(n, F32)]
    return Case(lambda *a: expression(xp, *a), lambda *a: expression(jnp, *a), inputs)


def reaction(device, rng, n, steps, feed=0.04, kill=0.06):
    """Gray and Scott's reaction and diffusion in array operations, with periodic halos that slices fill."""

    def laplacian(f):
        return f[:-2, 1:-1] + f[2:, 1:-1] + f[1:-1, :-2] + f[1:-1, 2:] - 4 * f[1:-1, 1:-1]

    def rates(u, v):
        a, b = u[1:-1, 1:-1], v[1:-1, 1:-1]
        reacting = a * b * b
        return 0.16 * laplacian(u) - reacting + feed * (1 - a), 0.08 * laplacian(v) + reacting - (feed + kill) * b

    def program(u0, v0):
        u, v = device.zeros((n + 2, n + 2), F32), device.zeros((n + 2, n + 2), F32)
        u[1:-1, 1:-1], v[1:-1, 1:-1] = u0, v0
        for _ in range(steps):
            for f in (u, v):
                f[0, :], f[-1, :] = f[-2, :], f[1, :]
                f[:, 0], f[:, -1] = f[:, -2], f[:, 1]
            du, dv = rates(u, v)
            u[1:-1, 1:-1] += du
            v[1:-1, 1:-1] += dv
        return xp.sum(v[1:-1, 1:-1] ** 2)

    def peer(u0, v0):
        def step(state, _):
            du, dv = rates(*(jnp.pad(f, 1, mode="wrap") for f in state))
            return (state[0] + du, state[1] + dv), None

        (_, v), _ = lax.scan(step, (u0, v0), length=steps)
        return jnp.sum(v**2)

    return Case(program, peer, [1 - 0.5 * rng.random((n, n), F32), 0.25 * rng.random((n, n), F32)])


def recurrent(device, rng, batch, width, steps):
    """A recurrent layer in array operations, differentiated in its weights, its bias and its inputs."""

    def program(xs, wx, wh, bias):
        h = device.zeros((batch, width), F32)
        for t in range(steps):
            h = xp.tanh(xs[t] @ wx + h @ wh + bias)
        return xp.sum(h * h)

    def peer(xs, wx, wh, bias):
        h, _ = lax.scan(lambda h, x: (jnp.tanh(x @ wx + h @ wh + bias), None), jnp.zeros((batch, width), F32), xs)
        return jnp.sum(h * h)

    weights = [rng.standard_normal((width, width), F32) / F32(math.sqrt(width)) for _ in range(2)]
    return Case(program, peer, [rng.standard_normal((steps, batch, width), F32), *weights, rng.random(width, F32)])

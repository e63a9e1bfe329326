"""Workloads of other kinds: a periodic stencil, a table, a neighbour list, a loop in time, shared weights, and
two kernels that are bound by memory.
"""

import itertools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax

import ka
from benchmarks.gradients.cases import kernel_case
from benchmarks.kernels import core, further
from benchmarks.peers import with_jax

F32 = np.float32


def lbm(backend, rng, n):
    """One periodic stream-and-collide step of lattice Boltzmann, differentiated in its relaxation rate too."""

    @ka.kernel
    def step(out, f, omega):
        further.lbm.__wrapped__(out, f, omega[0])

    def peer(f, omega):
        pulled = [jnp.roll(f[q], (ey, ex), (0, 1)) for q, (ey, ex, _) in enumerate(further.D2Q9)]
        rho = sum(pulled)
        uy, ux = (sum(e[a] * each for e, each in zip(further.D2Q9, pulled) if e[a]) / rho for a in range(2))
        rest, out = 1 - 1.5 * (ux * ux + uy * uy), []
        for each, (ey, ex, weight) in zip(pulled, further.D2Q9):
            along = ex * ux + ey * uy
            out.append(each + omega[0] * (weight * rho * (rest + along * (3 + 4.5 * along)) - each))
        return jnp.stack(out)

    inputs = [0.1 + 0.01 * rng.random((9, n, n), F32), F32([1.2])]
    return kernel_case(backend, step, peer, outputs=[(9, n, n)], inputs=inputs, ndrange=(n, n))


def lookup(backend, rng, n, knots):
    """Bilinear interpolation in a small table at random points, as in an equation of state."""

    def between(table, i, j, fy, fx):
        return (1 - fy) * ((1 - fx) * table[i, j] + fx * table[i, j + 1]) + fy * (
            (1 - fx) * table[i + 1, j] + fx * table[i + 1, j + 1]
        )

    @ka.kernel
    def interpolate(out, table, y, x):
        p = ka.global_id()
        i, j = int(y[p]), int(x[p])
        out[p] = between(table, i, j, y[p] - i, x[p] - j)

    def peer(table, y, x):
        i, j = y.astype(jnp.int32), x.astype(jnp.int32)
        return between(table, i, j, y - i, x - j)

    inputs = [rng.random((knots, knots), F32), *(rng.random((2, n), F32) * F32(knots - 1.01))]
    return kernel_case(backend, interpolate, peer, outputs=[(n,)], inputs=inputs, ndrange=n)


def neighbours(backend, rng, cells):
    """Each atom's Lennard-Jones energy over a list of 26 neighbours, in the positions and the two parameters."""

    @ka.kernel
    def energies(energy, x, parameters, listed):
        i, total = ka.global_id(), 0.0
        for k in range(len(listed)):
            j = listed[k, i]
            r2 = sum((x[i, a] - x[j, a]) ** 2 for a in range(3))
            s6 = (parameters[1] ** 2 / r2) ** 3
            total += 2 * parameters[0] * (s6 * s6 - s6)
        energy[i] = total

    def peer(x, parameters, listed):
        s6 = (parameters[1] ** 2 / ((x - x[listed]) ** 2).sum(2)) ** 3
        return (2 * parameters[0] * (s6 * s6 - s6)).sum(0)

    sites = np.indices((cells,) * 3).reshape(3, -1)
    shifts = [shift for shift in itertools.product((-1, 0, 1), repeat=3) if any(shift)]
    listed = np.int32([np.ravel_multi_index(sites + np.c_[list(s)], (cells,) * 3, mode="wrap") for s in shifts])
    inputs = [np.ascontiguousarray(sites.T + 0.1 * rng.random(sites.T.shape)), np.array([1.0, 0.9])]
    n = cells**3
    return kernel_case(backend, energies, peer, outputs=[(n,)], inputs=inputs, constants=[listed], ndrange=n)


def ensemble(backend, rng, n, steps):
    """Runge-Kutta steps of the Lorenz system from many starts, in those and in the three shared parameters."""

    def slope(u, p):
        return p[0] * (u[1] - u[0]), u[0] * (p[1] - u[2]) - u[1], u[0] * u[1] - p[2] * u[2]

    def advance(u, p, h=0.005):
        k1 = slope(u, p)
        k2 = slope([u[a] + h / 2 * k1[a] for a in range(3)], p)
        k3 = slope([u[a] + h / 2 * k2[a] for a in range(3)], p)
        k4 = slope([u[a] + h * k3[a] for a in range(3)], p)
        return tuple([u[a] + h / 6 * (k1[a] + 2 * (k2[a] + k3[a]) + k4[a]) for a in range(3)])

    @ka.kernel
    def integrate(end, start, parameters):
        i = ka.global_id()
        u = start[0, i], start[1, i], start[2, i]
        for _ in range(steps):
            u = advance(u, parameters)
        end[0, i], end[1, i], end[2, i] = u

    def peer(start, parameters):
        return jnp.stack(lax.scan(lambda u, _: (advance(u, parameters), None), tuple(start), length=steps)[0])

    inputs = [rng.normal(size=(3, n)), np.array([10, 28, 8 / 3])]
    return kernel_case(backend, integrate, peer, outputs=[(3, n)], inputs=inputs, ndrange=n)


def norm(backend, rng, rows, width, group=256):
    """Layer normalisation with a group for each row, in the input, the weights and the biases."""

    @ka.kernel
    def normalise(out, x, weight, bias):
        row, me = ka.group_id(), ka.local_id()
        total = squares = 0.0
        for j in range(me, x.shape[1], group):
            total += x[row, j]
        mean = ka.group_sum(total) / x.shape[1]
        for j in range(me, x.shape[1], group):
            squares += (x[row, j] - mean) ** 2
        scale = 1 / math.sqrt(ka.group_sum(squares) / x.shape[1] + 1e-5)
        for j in range(me, x.shape[1], group):
            out[row, j] = (x[row, j] - mean) * scale * weight[j] + bias[j]

    def peer(x, weight, bias):
        return (x - x.mean(1, keepdims=True)) * lax.rsqrt(x.var(1, keepdims=True) + 1e-5) * weight + bias

    inputs = [rng.standard_normal(shape, F32) for shape in ((rows, width), width, width)]
    launch = {"ndrange": rows * group, "workgroup": group}
    return kernel_case(backend, normalise, peer, outputs=[(rows, width)], inputs=inputs, **launch)


def layer(backend, rng, rows, width):
    """An activation with a weight and a bias for each column."""

    @ka.kernel
    def activate(out, x, weight, bias):
        j, i = ka.global_id()
        out[j, i] = np.tanh(x[j, i] * weight[i] + bias[i])

    def peer(x, weight, bias):
        return jnp.tanh(x * weight + bias)

    inputs = [rng.standard_normal(shape, F32) for shape in ((rows, width), width, width)]
    return kernel_case(backend, activate, peer, outputs=[(rows, width)], inputs=inputs, ndrange=(rows, width))


def heat3d(backend, rng, n):
    arrays = {"outputs": [(n,) * 3], "inputs": [rng.random((n + 2,) * 3)]}
    return kernel_case(backend, core.heat3d, with_jax.heat3d, **arrays, scalars=[0.1], ndrange=(n,) * 3)


def blackscholes(backend, rng, n):
    inputs = [low + (high - low) * rng.random(n, F32) for low, high in ((5, 30), (1, 100), (0.25, 10))]
    arrays = {"outputs": [(n,)] * 2, "inputs": inputs}
    return kernel_case(backend, core.blackscholes, with_jax.blackscholes, **arrays, scalars=[0.02, 0.3], ndrange=n)

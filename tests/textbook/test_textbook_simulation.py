import itertools
import math

import numpy as np

import ka


@ka.kernel
def n_body(acceleration, bodies, softening):
    i, me, n = ka.global_id(), ka.local_id(), len(bodies)
    tile = ka.local_array((128, 4), bodies.dtype)
    x, y, z, _ = bodies[min(i, n - 1)]
    ax = ay = az = 0.0
    for start in range(0, n, 128):
        if start + me < n:
            tile[me, :] = bodies[start + me, :]
        ka.barrier()
        for j in range(min(128, n - start)):
            dx, dy, dz = tile[j, 0] - x, tile[j, 1] - y, tile[j, 2] - z
            pull = tile[j, 3] / math.sqrt(dx * dx + dy * dy + dz * dz + softening) ** 3
            ax, ay, az = ax + pull * dx, ay + pull * dy, az + pull * dz
        ka.barrier()
    if i < n:
        acceleration[i] = ax, ay, az


def test_tiled_n_body(verify, rng):
    def reference(acceleration, bodies, softening):
        apart = bodies[None, :, :3] - bodies[:, None, :3]
        pull = bodies[:, 3] * ((apart**2).sum(-1) + softening) ** -1.5
        return {"acceleration": (pull[..., None] * apart).sum(1)}

    bodies = rng.random((300, 4), np.float32)
    arguments = {"acceleration": np.zeros((300, 3), np.float32), "bodies": bodies, "softening": 0.01}
    verify(n_body, reference, arguments, ["bodies", "softening"], ndrange=384, workgroup=128)


EIGHTH_ORDER = (-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560)
R = 4


@ka.kernel
def wave_step(previous, u, speed):
    """2.5-D blocking: a plane with its halo is in local memory, and each item's column moves through registers."""
    (y, x), (ty, tx) = ka.global_id(), ka.local_id()
    nz, ny, nx = speed.shape
    plane = ka.local_array((16 + 2 * R, 16 + 2 * R), u.dtype)
    inside = y < ny and x < nx
    column = [0.0] + [u[z, y + R, x + R] if inside else 0.0 for z in range(2 * R)]
    for z in range(nz):
        column = [*column[1:], u[z + 2 * R, y + R, x + R] if inside else 0.0]
        ka.barrier()
        for j in range(ty, min(16, ny - (y - ty)) + 2 * R, 16):
            for i in range(tx, min(16, nx - (x - tx)) + 2 * R, 16):
                plane[j, i] = u[z + R, y - ty + j, x - tx + i]
        ka.barrier()
        if inside:
            laplacian = 3 * EIGHTH_ORDER[0] * column[R]
            for r in range(1, R + 1):
                across = plane[ty + R - r, tx + R] + plane[ty + R + r, tx + R]
                along = plane[ty + R, tx + R - r] + plane[ty + R, tx + R + r]
                laplacian += EIGHTH_ORDER[r] * (column[R - r] + column[R + r] + across + along)
            previous[z, y, x] = 2 * column[R] - previous[z, y, x] + speed[z, y, x] ** 2 * laplacian


def test_high_order_stencil(verify, rng):
    def reference(previous, u, speed):
        core = (slice(R, -R),) * 3
        laplacian = sum(EIGHTH_ORDER[abs(r)] * np.roll(u, r, axis) for axis in range(3) for r in range(-R, R + 1))
        return {"previous": 2 * u[core] - previous + speed**2 * laplacian[core]}

    shapes = {"previous": (11, 21, 27), "u": (19, 29, 35), "speed": (11, 21, 27)}
    arguments = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    verify(wave_step, reference, arguments, list(shapes), ndrange=(32, 32), workgroup=(16, 16))


D3Q19 = tuple(c for c in itertools.product((-1, 0, 1), repeat=3) if sum(map(abs, c)) < 3)
WEIGHTS = tuple((1 / 3, 1 / 18, 1 / 36)[sum(map(abs, c))] for c in D3Q19)


@ka.kernel
def stream_and_collide(new, old, solid, omega):
    """Lattice Boltzmann with the BGK operator, periodic, with bounce-back at solid cells."""
    z, y, x = ka.global_id()
    nz, ny, nx = solid.shape
    f = [old[q, (z - cz) % nz, (y - cy) % ny, (x - cx) % nx] for q, (cz, cy, cx) in enumerate(D3Q19)]
    if solid[z, y, x]:
        new[:, z, y, x] = f[::-1]
        return
    density = sum(f)
    velocity = [sum(c[axis] * fq for c, fq in zip(D3Q19, f)) / density for axis in range(3)]
    speed2 = sum(v * v for v in velocity)
    for q, c in enumerate(D3Q19):
        cu = sum(ci * v for ci, v in zip(c, velocity))
        equilibrium = WEIGHTS[q] * density * (1 + 3 * cu + 4.5 * cu * cu - 1.5 * speed2)
        new[q, z, y, x] = f[q] + omega * (equilibrium - f[q])


def test_lattice_boltzmann(verify, rng):
    def reference(new, old, solid, omega):
        f = np.array([np.roll(plane, c, (0, 1, 2)) for plane, c in zip(old, D3Q19)])
        velocity = np.tensordot(np.transpose(D3Q19), f, 1) / f.sum(0)
        cu = np.tensordot(D3Q19, velocity, 1)
        shape = 1 + 3 * cu + 4.5 * cu**2 - 1.5 * (velocity**2).sum(0)
        return {"new": np.where(solid, f[::-1], f + omega * (np.multiply.outer(WEIGHTS, f.sum(0)) * shape - f))}

    old = np.multiply.outer(WEIGHTS, np.ones((5, 6, 37))) * rng.uniform(0.8, 1.2, (19, 5, 6, 37))
    arguments = {"new": 0 * old, "old": old, "solid": rng.random((5, 6, 37)) < 0.2, "omega": 1.7}
    verify(stream_and_collide, reference, arguments, ["old", "omega"], ndrange=(5, 6, 37))


NODES = 5


def euler_flux(state, normal):
    density, *momentum, energy = state
    pressure = 0.4 * (energy - sum(m * m for m in momentum) / (2 * density))
    speed = sum(m * n for m, n in zip(momentum, normal)) / density
    return [density * speed, *(m * speed + pressure * n for m, n in zip(momentum, normal)), (energy + pressure) * speed]


@ka.kernel
def galerkin_volume_term(rhs, state, metric, derivative):
    """The Euler equations on curved hexahedra. An item sweeps a pencil of nodes, and keeps its 25 sums in registers."""
    e, (_, j, i) = ka.group_id(0), ka.local_id()
    D = ka.local_array((NODES, NODES), rhs.dtype)
    flux = ka.local_array((2, 5, NODES, NODES), rhs.dtype)
    D[j, i] = derivative[j, i]
    pencil = ka.private_array((NODES, 5), rhs.dtype)
    for k in range(NODES):
        q = [state[e, s, k, j, i] for s in range(5)]
        f, g, h = (euler_flux(q, [metric[e, a, b, k, j, i] for b in range(3)]) for a in range(3))
        ka.barrier()
        flux[0, :, j, i], flux[1, :, j, i] = f, g
        ka.barrier()
        for n in range(NODES):
            for s in range(5):
                pencil[k, s] += D[n, i] * flux[0, s, j, n] + D[n, j] * flux[1, s, n, i]
                pencil[n, s] += D[k, n] * h[s]
    for k in range(NODES):
        for s in range(5):
            rhs[e, s, k, j, i] += pencil[k, s]


def test_discontinuous_galerkin_volume_term(verify, rng):
    def reference(rhs, state, metric, derivative):
        density, momentum, energy = state[:, :1], state[:, 1:4], state[:, 4:]
        pressure = 0.4 * (energy - (momentum**2).sum(1, keepdims=True) / (2 * density))
        for a, sums in enumerate(["ni,eskjn->eskji", "nj,eskni->eskji", "nk,esnji->eskji"]):
            speed = (metric[:, a] * momentum).sum(1, keepdims=True) / density
            flux = state * speed + pressure * np.concatenate([0 * speed, metric[:, a], speed], 1)
            rhs = rhs + np.einsum(sums, derivative, flux)
        return {"rhs": rhs}

    nodes = (NODES,) * 3
    shapes = {"rhs": (4, 5, *nodes), "state": (4, 5, *nodes), "metric": (4, 3, 3, *nodes), "derivative": nodes[1:]}
    arguments = {name: rng.uniform(0.5, 1.5, shape) for name, shape in shapes.items()}
    verify(galerkin_volume_term, reference, arguments, list(shapes), ndrange=(4, 5, 5), workgroup=(1, 5, 5))


def quadratic_spline(position):
    """The nearest node, and the weights of it and its two neighbours."""
    node = math.floor(position + 0.5)
    d = position - node
    return node, (0.5 * (0.5 - d) ** 2, 0.75 - d * d, 0.5 * (0.5 + d) ** 2)


@ka.kernel
def deposit(grid, positions, charges):
    """Particle-in-cell, on a periodic grid."""
    nz, ny, nx = grid.shape
    for p in range(ka.global_id(), len(charges), ka.global_size()):
        (z, wz), (y, wy), (x, wx) = (quadratic_spline(positions[p, axis]) for axis in range(3))
        for k, j, i in itertools.product(range(3), repeat=3):
            cell = (z + k - 1) % nz, (y + j - 1) % ny, (x + i - 1) % nx
            ka.atomic_add(grid, cell, charges[p] * wz[k] * wy[j] * wx[i])


def test_particle_in_cell_deposit(verify, rng):
    def reference(grid, positions, charges):
        weights = []
        for position, n in zip(positions.T, grid.shape):
            d = position[:, None] - np.arange(n)
            d = d - n * np.round(d.real / n)
            d = d * np.sign(d.real)
            weights.append(np.select([d.real < 0.5, d.real < 1.5], [0.75 - d**2, 0.5 * (1.5 - d) ** 2]))
        return {"grid": grid + np.einsum("p,pz,py,px->zyx", charges, *weights)}

    arguments = {"grid": np.ones((6, 7, 9)), "positions": rng.uniform(-9, 9, (700, 3)), "charges": rng.random(700)}
    verify(deposit, reference, arguments, ["positions", "charges"], ndrange=256)


@ka.kernel
def binomial_option(price, spot, strike, volatility, steps):
    """An American put. A group walks one tree back from expiry, in local memory."""
    option, me = ka.group_id(), ka.local_id()
    now, later = ka.local_array(257, price.dtype), ka.local_array(257, price.dtype)
    jump, growth = volatility[option] / math.sqrt(steps), math.exp(0.05 / steps)
    up = (growth - math.exp(-jump)) / (math.exp(jump) - math.exp(-jump))

    def exercised(step, node):
        return strike[option] - spot[option] * math.exp(jump * (2 * node - step))

    for node in range(me, steps + 1, 64):
        later[node] = max(exercised(steps, node), 0)
    for step in range(steps - 1, -1, -1):
        ka.barrier()
        for node in range(me, step + 1, 64):
            now[node] = max(exercised(step, node), (up * later[node + 1] + (1 - up) * later[node]) / growth)
        now, later = later, now
    if me == 0:
        price[option] = later[0]


def test_binomial_tree(verify, rng):
    def reference(price, spot, strike, volatility, steps):
        jump, growth = volatility / math.sqrt(steps), math.exp(0.05 / steps)
        up, value = (growth - np.exp(-jump)) / (2 * np.sinh(jump)), np.zeros((steps + 2, 3))
        for step in range(steps, -1, -1):
            held = (up * value[1:] + (1 - up) * value[:-1]) / growth
            exercised = strike - spot * np.exp(jump * np.arange(-step, step + 1, 2)[:, None])
            value = np.where(exercised.real > held.real, exercised, held)
        return {"price": value[0]}

    arguments = {"price": np.ones(3), "spot": rng.uniform(95, 110, 3), "strike": rng.uniform(90, 105, 3)}
    arguments |= {"volatility": rng.uniform(0.2, 0.4, 3), "steps": 150}
    verify(binomial_option, reference, arguments, ["spot", "strike", "volatility"], ndrange=3 * 64, workgroup=64)


def weno5(a, b, c, d, e):
    """The value at the right face of cell `c`. It serves for numbers and for arrays."""
    candidates = (2 * a - 7 * b + 11 * c) / 6, (-b + 5 * c + 2 * d) / 6, (2 * c + 5 * d - e) / 6
    roughness = (
        13 / 12 * (a - 2 * b + c) ** 2 + (a - 4 * b + 3 * c) ** 2 / 4,
        13 / 12 * (b - 2 * c + d) ** 2 + (b - d) ** 2 / 4,
        13 / 12 * (c - 2 * d + e) ** 2 + (3 * c - 4 * d + e) ** 2 / 4,
    )
    weights = [ideal / (1e-6 + beta) ** 2 for ideal, beta in zip((0.1, 0.6, 0.3), roughness)]
    return sum(w * value for w, value in zip(weights, candidates)) / sum(weights)


@ka.kernel
def burgers_step(new, u, ratio):
    """Finite volumes with Rusanov's flux, periodic. A group walks along its row, a tile at a time."""
    row, me, n = ka.group_id(), ka.local_id(), u.shape[1]
    cells, fluxes = ka.local_array(128 + 6, u.dtype), ka.local_array(128 + 1, u.dtype)
    for tile in range(math.ceil(n / 128)):
        for at in range(me, len(cells), 128):
            cells[at] = u[row, (128 * tile + at - 3) % n]
        ka.barrier()
        for face in range(me, len(fluxes), 128):
            near = [cells[face + k] for k in range(6)]
            left, right = weno5(*near[:5]), weno5(*reversed(near[1:]))
            fluxes[face] = (left**2 + right**2) / 4 - max(abs(left), abs(right)) * (right - left) / 2
        ka.barrier()
        if (i := 128 * tile + me) < n:
            new[row, i] = u[row, i] - ratio * (fluxes[me + 1] - fluxes[me])


def test_weno_finite_volumes(verify, rng):
    def reference(new, u, ratio):
        near = [np.roll(u, 3 - k, 1) for k in range(6)]
        left, right = weno5(*near[:5]), weno5(*near[:0:-1])
        faster = np.where(abs(left.real) > abs(right.real), left, right)
        flux = (left**2 + right**2) / 4 - faster * np.sign(faster.real) * (right - left) / 2
        return {"new": u - ratio * (np.roll(flux, -1, 1) - flux)}

    arguments = {"new": np.zeros((2, 300)), "u": rng.standard_normal((2, 300)), "ratio": 0.2}
    verify(burgers_step, reference, arguments, ["u", "ratio"], ndrange=256, workgroup=128)


@ka.kernel
def line_integrals(sums, volume, origins, directions, lengths):
    """Rays march through a periodic volume, which is interpolated trilinearly."""
    ray = ka.global_id()
    t, total = 0.25, 0.0
    while t < abs(lengths[ray]):
        point = [origins[ray, a] + t * directions[ray, a] for a in range(3)]
        for corner in range(8):
            weight, cell = 1.0, []
            for axis in range(3):
                low, is_high = math.floor(point[axis]), corner >> axis & 1
                weight *= point[axis] - low if is_high else low + 1 - point[axis]
                cell.append((low + is_high) % volume.shape[axis])
            total += weight * volume[tuple(cell)]
        t += 0.5
    sums[ray] = 0.5 * total


def test_ray_marching(verify, rng):
    def reference(sums, volume, origins, directions, lengths):
        t = np.arange(0.25, 12, 0.5)
        points, hats = origins[:, None] + t[:, None] * directions[:, None], []
        for axis, n in enumerate(volume.shape):
            d = points[..., axis, None] - np.arange(n)
            d = d - n * np.round(d.real / n)
            hats.append(np.where(abs(d.real) < 1, 1 - d * np.sign(d.real), 0))
        samples = np.einsum("zyx,rtz,rty,rtx->rt", volume, *hats, optimize=True)
        return {"sums": 0.5 * (samples * (t < abs(lengths)[:, None])).sum(1)}

    shapes = {"sums": 100, "volume": (5, 6, 7), "origins": (100, 3), "directions": (100, 3)}
    arguments = {name: rng.uniform(-1, 1, shape) for name, shape in shapes.items()}
    arguments["lengths"] = rng.uniform(-12, 12, 100)
    verify(line_integrals, reference, arguments, list(shapes)[1:], ndrange=100)

"""The step in Warp's vector types, with every array allocated once and the tape recorded once."""

import warp as wp

from benchmarks.vectors import DT, GRAVITY, LAMBDA, MARGIN, MU

vectors, matrices = wp.array(dtype=wp.vec3), wp.array(dtype=wp.mat33)


@wp.func
def corner(x: wp.vec3):
    return wp.vec3i(int(x[0] - 0.5), int(x[1] - 0.5), int(x[2] - 0.5))


@wp.func
def spline(f: wp.vec3):
    a, b, c = wp.vec3(1.5) - f, f - wp.vec3(1.0), f - wp.vec3(0.5)
    return wp.matrix_from_rows(0.5 * wp.cw_mul(a, a), wp.vec3(0.75) - wp.cw_mul(b, b), 0.5 * wp.cw_mul(c, c))


@wp.kernel
def to_grid(grid: wp.array3d(dtype=wp.vec4), new_F: matrices, x: vectors, v: vectors, C: matrices, F: matrices):
    p, one = wp.tid(), wp.identity(3, float)
    G = (one + DT * C[p]) @ F[p]
    new_F[p] = G
    U, _, V = wp.svd3(G)
    J = wp.determinant(G)
    stress = 2.0 * MU * (G - U @ wp.transpose(V)) @ wp.transpose(G) + LAMBDA * J * (J - 1.0) * one
    affine, velocity, base = C[p] - 4.0 * DT * stress, v[p], corner(x[p])
    f = x[p] - wp.vec3(base)
    w = spline(f)
    for i in range(3):
        for j in range(3):
            for k in range(3):
                share = velocity + affine @ (wp.vec3(float(i), float(j), float(k)) - f)
                weight = w[i, 0] * w[j, 1] * w[k, 2]
                wp.atomic_add(
                    grid, base[0] + i, base[1] + j, base[2] + k, weight * wp.vec4(share[0], share[1], share[2], 1.0)
                )


@wp.kernel
def on_grid(velocity: wp.array3d(dtype=wp.vec3), grid: wp.array3d(dtype=wp.vec4)):
    i, j, k = wp.tid()
    node = grid[i, j, k]
    mass = wp.where(node[3] > 0.0, node[3], 1.0)
    velocity[i, j, k] = wp.vec3(node[0], node[1], node[2]) / mass + wp.vec3(0.0, 0.0, DT * GRAVITY)


@wp.kernel
def to_particles(new_x: vectors, new_v: vectors, new_C: matrices, x: vectors, velocity: wp.array3d(dtype=wp.vec3)):
    p = wp.tid()
    v, C, base = wp.vec3(), wp.mat33(), corner(x[p])
    f = x[p] - wp.vec3(base)
    w = spline(f)
    for i in range(3):
        for j in range(3):
            for k in range(3):
                share = w[i, 0] * w[j, 1] * w[k, 2] * velocity[base[0] + i, base[1] + j, base[2] + k]
                v = v + share
                C = C + wp.outer(share, wp.vec3(float(i), float(j), float(k)) - f)
    new_x[p] = x[p] + DT * v
    new_v[p] = v
    new_C[p] = 4.0 * C


class Model:
    version = f"Warp {wp.__version__}"
    wait = staticmethod(wp.synchronize)

    def __init__(self, state, weights, width, gpu):
        wp.set_device("cuda" if gpu else "cpu")
        types, nodes = (wp.vec3, wp.vec3, wp.mat33, wp.mat33), (width + 2 * MARGIN,) * 3
        self.state = [wp.array(a, dtype, requires_grad=True) for a, dtype in zip(state, types)]
        self.new = [wp.zeros_like(a) for a in self.state]
        self.seeds = {out: wp.array(a, out.dtype) for out, a in zip(self.new, weights)}
        self.grid, self.velocity = (wp.zeros(nodes, dtype, requires_grad=True) for dtype in (wp.vec4, wp.vec3))
        self.tape = None

    def step(self):
        x, new = self.state[0], self.new
        self.grid.zero_()
        wp.launch(to_grid, len(x), [self.grid, new[3], *self.state])
        wp.launch(on_grid, self.grid.shape, [self.velocity, self.grid])
        wp.launch(to_particles, len(x), [*new[:3], x, self.velocity])
        return new

    def gradient(self):
        if self.tape:
            self.tape.zero()
            self.step()
        else:
            with wp.Tape() as self.tape:
                self.step()
        self.tape.backward(grads=self.seeds)
        return [a.grad for a in self.state]

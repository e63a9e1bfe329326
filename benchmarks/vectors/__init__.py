"""Small arrays: NumPy's style against scalars, and a step of the material point method against Warp's.

The step is that of MLS-MPM with a fixed corotated solid, in float32. Lengths are in cells, and masses in particles.
"""

import numpy as np

DT, GRAVITY, MU, LAMBDA = 0.05, -0.1, 4.0, 6.0
MARGIN = 4  # cells between the block and each side of the grid


def block(width):
    """The state (x, v, C, F) of a deformed cube with eight particles a cell, and a weight for each number of it."""
    rng = np.random.default_rng(0)
    lattice = np.indices((2 * width,) * 3).reshape(3, -1).T
    x = MARGIN + (lattice + rng.uniform(0.1, 0.9, lattice.shape)) / 2
    v, (C, strain) = rng.standard_normal(x.shape), 0.1 * rng.standard_normal((2, len(x), 3, 3))
    state = [array.astype(np.float32, order="C") for array in (x, v, C, np.eye(3) + strain)]
    return state, [rng.standard_normal(array.shape, np.float32) for array in state]

"""`verify` holds a kernel and its derivatives to a NumPy version of it.

The reference takes the kernel's arguments in float64 and returns what the launch leaves in the arrays that it writes.
Its derivatives come from a complex step, so it must be analytic: it compares and rounds only real parts.
"""

import numpy as np
import pytest

from ka import ad

# Relative to the largest element, or to the norm of a sum's terms.
TOLERANCES = {"float16": 2e-3, "float32": 2e-5, "float64": 1e-12}
STEP = 1e-30
DIRECTIONS = 2  # for each input. One wrong element of a gradient shows in any random direction.


def is_float(value):
    return np.asarray(value).dtype.kind == "f"


class Trial:
    def __init__(self, kernel, reference, arguments, inputs, launch):
        self.kernel, self.reference, self.launch = kernel, reference, launch
        self.arguments, self.inputs = arguments, inputs
        self.rng = np.random.default_rng(1)
        self.expected = reference(**self.in_float64())
        self.outputs = [name for name in self.expected if is_float(arguments[name])]
        arrays = [value for value in arguments.values() if isinstance(value, np.ndarray)]
        self.tolerance = max(TOLERANCES.get(array.dtype.name, 0) for array in arrays)

    def in_float64(self):
        return {name: np.array(v, np.float64) if is_float(v) else v for name, v in self.copies().items()}

    def copies(self):
        return {name: v.copy() if isinstance(v, np.ndarray) else v for name, v in self.arguments.items()}

    def random(self, names):
        """Elements of size 0.5 to 1, so that none is hidden."""
        drawn = {}
        for name in names:
            like = np.asarray(self.arguments[name])
            value = np.asarray(self.rng.uniform(0.5, 1, like.shape) * self.rng.choice([-1, 1], like.shape), like.dtype)
            drawn[name] = value if like.ndim else float(value)
        return drawn

    def slopes(self, directions):
        arguments = self.in_float64()
        for name, direction in directions.items():
            arguments[name] = arguments[name] + 1j * STEP * np.asarray(direction, np.float64)
        return {name: np.imag(value) / STEP for name, value in self.reference(**arguments).items()}

    def compare(self, what, found, expected):
        tolerance = self.tolerance * np.abs(expected).max() if is_float(found) else 0
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, equal_nan=False, err_msg=what)

    def run(self, launcher, annotate):
        arguments = self.copies()
        result = launcher(self.kernel, *(annotate(name, value) for name, value in arguments.items()), **self.launch)
        for name, expected in self.expected.items():
            self.compare(f"the value of {name}", arguments[name], expected)
        return result

    def value(self):
        self.run(lambda kernel, *arguments, **launch: kernel(*arguments, **launch), lambda name, value: value)

    def forward(self):
        tangents = self.random(dict.fromkeys([*self.inputs, *self.outputs]))
        expected = self.slopes(tangents)
        self.run(ad.forward, lambda name, v: ad.Duplicated(v, tangents[name]) if name in tangents else v)
        for name in self.outputs:
            self.compare(f"the tangent of {name}", tangents[name], expected[name])

    def reverse(self, taped=False):
        seeds = self.random(self.outputs)
        arrays = [name for name in self.inputs if isinstance(self.arguments[name], np.ndarray)]
        shadows = {name: np.zeros_like(self.arguments[name]) for name in arrays}
        shadows |= {name: seed.copy() for name, seed in seeds.items()}

        def annotate(name, value):
            if name in shadows:
                return ad.Duplicated(value, shadows[name])
            return ad.Active(value) if name in self.inputs else value

        returned = self.run(ad.augmented_forward, annotate).reverse() if taped else self.run(ad.reverse, annotate)
        gradients = dict(zip(self.arguments, returned)) | shadows
        for name in [*dict.fromkeys([*self.inputs, *self.outputs])] * DIRECTIONS:
            direction = self.random([name])
            slopes = self.slopes(direction)
            terms = np.concatenate([(slopes[output] * seeds[output]).ravel() for output in self.outputs])
            found = np.sum(np.asarray(gradients[name], np.float64) * direction[name])
            tolerance = self.tolerance * np.linalg.norm(terms)
            np.testing.assert_allclose(found, terms.sum(), rtol=0, atol=tolerance, err_msg=f"the gradient of {name}")

    def taped(self):
        self.reverse(taped=True)


@pytest.fixture(params=["value", "forward", "reverse", "taped"])
def mode(request):
    return request.param


@pytest.fixture
def verify(mode, ka_backend, pytestconfig):
    """Call it with the kernel, its reference, its arguments by name, the names to differentiate, and launch options."""
    is_pocl = ka_backend.name.startswith("opencl") and not ka_backend.device.is_gpu
    if is_pocl and mode in ("forward", "taped") and not pytestconfig.getoption("ka_backend"):
        pytest.skip("OpenCL on a CPU compiles slowly: --ka-backend=opencl runs these modes too")

    def check(kernel, reference, arguments, inputs, **launch):
        trial = Trial(kernel, reference, arguments, inputs, launch | {"backend": ka_backend})
        getattr(trial, mode)()

    return check


@pytest.fixture
def rng():
    return np.random.default_rng(0)

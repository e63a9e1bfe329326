"""However PyTorch's transforms nest, a derivative is that of the function as it first ran, or is refused."""

import itertools

import numpy as np
import pytest

import ka

torch = pytest.importorskip("torch")
from torch.utils.checkpoint import checkpoint  # noqa: E402

CHANGED = "has changed since the forward pass"
X, W = torch.tensor([1.0, 2.0], dtype=torch.float64), torch.tensor([3.0, 5.0], dtype=torch.float64)


def backward(f):
    def gradient(x, w):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(f(x, w).sum(), x)[0]

    return gradient


def vjp(f):
    return lambda x, w: torch.func.vjp(lambda x: f(x, w), x)[1](w)[0]


TRANSFORMS = {
    "vmap": lambda f: lambda x, w: torch.func.vmap(f, (0, None))(torch.stack([x, 2 * x]), w).sum(0),
    "grad": lambda f: torch.func.grad(lambda x, w: f(x, w).sum()),
    "grad_w": lambda f: torch.func.grad(lambda x, w: f(x, w).sum(), 1),
    "jvp": lambda f: lambda x, w: torch.func.jvp(lambda x: f(x, w), (x,), (torch.ones_like(x),))[1],
    "vjp": vjp,
    "backward": backward,
}
NESTINGS = [  # from the outside in
    *itertools.product(TRANSFORMS, ["vmap", "grad", "jvp", "vjp"]),
    *[names for names in itertools.product(["vmap", "grad", "jvp"], repeat=3) if names.count("jvp") < 2],
]


@pytest.mark.parametrize("names", NESTINGS, ids="-".join)
def test_a_value_that_changes_after_the_call(names):
    factor = [2.0]

    def product(x, w):
        return x * x * x * w * factor[0]

    def derivative(operation, later):
        def f(x, w):
            factor[0] = 2.0
            y = operation(x, w)
            factor[0] = later
            return y

        for name in reversed(names):
            f = TRANSFORMS[name](f)
        return f(X, W)

    expected = derivative(product, 3.0)
    torch.testing.assert_close(derivative(ka.torch.function(product), 2.0), expected)
    try:
        found = derivative(ka.torch.function(product), 3.0)
    except ka.DifferentiationError as error:
        assert CHANGED in str(error) and "test_torch_reruns.py" in str(error)
    else:
        torch.testing.assert_close(found, expected)


def test_forward_mode_of_a_function_that_changes_what_it_captures():
    counter = itertools.count(2)
    operation = ka.torch.function(lambda x: x * float(next(counter)))
    with pytest.raises(ka.DifferentiationError, match=CHANGED):
        torch.func.jvp(operation, (X,), (W,))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ka.DifferentiationError, match=CHANGED):
        operation(torch.autograd.forward_ad.make_dual(X, W))


def offloaded(operation, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        return operation(x)


@pytest.mark.parametrize("call", [offloaded, lambda operation, x: checkpoint(operation, x, use_reentrant=False)])
def test_hooks_that_drop_the_tape(call):
    factor, x = np.full(2, 2.0), X.clone().requires_grad_()
    y = call(ka.torch.function(lambda x: x * x * factor), x).sum()
    assert torch.autograd.grad(y, x, retain_graph=True)[0].tolist() == [4, 8]
    factor += 1
    with pytest.raises(ka.DifferentiationError, match=CHANGED):
        y.backward()


def test_a_pullback_that_is_differentiated_later():
    _, pullback = torch.func.vjp(ka.torch.function(lambda x: x * x * x), X)
    for jacobian in torch.func.jacfwd, torch.func.jacrev:
        assert jacobian(lambda seed: pullback(seed)[0])(W).tolist() == [[3, 0], [0, 12]]


@pytest.mark.parametrize("kind", [np.array, ka.backend("cpu").asarray])
def test_an_array_argument_that_the_function_updates_is_no_change(kind):
    @ka.torch.function
    def scaled(x, weights):
        weights += 1
        return x * x * weights

    slopes = torch.func.vmap(torch.func.grad(lambda x: scaled(x, kind([2.0, 4.0])).sum()))(torch.stack([X, W]))
    assert slopes.tolist() == [[6, 20], [18, 50]]

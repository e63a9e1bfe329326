"""From its third call on, the operation of a jitted function is two replays. Each test runs well past that."""

from functools import partial
from types import SimpleNamespace

import bridge_models as models
import numpy as np
import pytest

import ka
from ka import array as xp
from ka.ad.tracing.pure_replays import PureReplay
from ka.program.record import LaunchEntry

torch = pytest.importorskip("torch")
close = torch.testing.assert_close
CALLS = range(4)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def random(request):
    torch.manual_seed(0)
    return lambda *shape, dtype=torch.float64: torch.rand(shape, dtype=dtype, device=request.param, requires_grad=True)


@pytest.fixture
def replays(monkeypatch):
    """Those whose forward pass has run."""
    seen, forward = [], PureReplay.forward
    monkeypatch.setattr(PureReplay, "forward", lambda self, *args: seen.append(self) or forward(self, *args))
    return seen


def gradients(outputs, inputs, **options):
    return torch.autograd.grad(sum((y * y.conj()).real.sum() for y in outputs), inputs, **options)


def test_strides_numbers_repeats_and_no_grad(random, replays):
    operation = ka.torch.function(ka.jit(models.bent))
    for a in CALLS:
        wide, row = random(6, 2), random(3)
        x, w = wide.T[:, ::2], row.expand(2, 3)
        for inputs in (x, w, a + 0.5), (*[x.contiguous()] * 2, 2.0):
            got, want = operation(*inputs), models.bent_in(torch, *inputs)
            close(got, want)
            for _ in range(2):
                close(
                    *[
                        torch.autograd.grad(y.sum(), (wide, row), retain_graph=True, allow_unused=True)
                        for y in (got, want)
                    ]
                )
        with torch.inference_mode():
            close(operation(x, w, 2.0), models.bent_in(torch, x, w, 2.0))
    assert len(replays) >= 4


def test_nested_results_and_an_argument_that_is_updated(random, replays):
    operation = ka.torch.function(ka.jit(models.nested))
    for _ in CALLS:
        x, w = random(2, 3), random(2, 3)
        before, fields = x.detach().clone(), {"x": x, "rest": [w, torch.arange(6, device=x.device).reshape(2, 3)]}
        got, want = operation(fields, 2, scale=0.7), models.nested_in(torch, fields, 2, scale=0.7)
        close((got, x), (want, before))
        close(*[gradients([r["x"], *r["more"][:2]], (x, w), retain_graph=True) for r in (got, want)])
        close(*[gradients([r["more"][1]], (x, w)) for r in (got, want)])
    assert len(replays) == 2


def test_complex_half_unused_and_returned_arguments(random, replays):
    def f(z, h, unused):
        y = z * z
        return y, y, z, h * h

    operation = ka.torch.function(ka.jit(f))
    for _ in CALLS:
        inputs = random(3, dtype=torch.complex128), random(3, dtype=torch.float16), random(2)
        got = operation(*inputs)
        assert len({y.data_ptr() for y in (*got, *inputs)}) == 7
        close(*[(y, gradients(y, inputs, materialize_grads=True)) for y in (got, f(*inputs))], rtol=2e-3, atol=0)
    assert len(replays) == 2


def test_whatever_changes_before_the_backward_pass(random, replays):
    x = random(3)
    state = SimpleNamespace(weights=ka.get_backend(x.detach()).zeros(3))
    operation = ka.torch.function(ka.jit(lambda x: xp.exp(x * x * state.weights)))
    for n in CALLS:
        state.weights[...], want = n, (2 * n * x * (n * x * x).exp()).detach()
        y = operation(x)
        state.weights[...] = 9
        x.data.mul_(0.5)
        close(torch.autograd.grad(y.mul_(2).sum(), x)[0], 2 * want)
    assert len(replays) == 2
    y = operation(x)
    state.weights[...] = 1
    with pytest.raises(ka.DifferentiationError, match="has changed since the forward pass"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_second_derivatives_and_checkpointing(random, replays):
    operation = ka.torch.function(ka.jit(models.bent))
    for _ in CALLS:
        x, w = random(2, 3), random(2, 3)

        def derivatives(f, x=x, w=w):
            again = torch.utils.checkpoint.checkpoint(f, x, w, 2.0, use_reentrant=False)
            return gradients([again], x), gradients(gradients([f(x, w, 2.0)], (x, w), create_graph=True), (x, w))

        close(derivatives(operation), derivatives(partial(models.bent_in, torch)))
    assert replays


def test_a_seed_may_have_a_tangent_or_a_batch(random, replays):
    operation, dual = ka.torch.function(ka.jit(lambda x: x[::-1] * 1)), torch.autograd.forward_ad
    for _ in CALLS:
        x, seeds = random(3), random(2, 3).detach()
        y = operation(x)

        def pull(seed, x=x, y=y):
            return torch.autograd.grad(y, x, seed, retain_graph=True)[0]

        with dual.dual_level():
            close(tuple(dual.unpack_dual(pull(dual.make_dual(*seeds)))), tuple(seeds.flip(1)))
        close(torch.func.vmap(pull)(seeds), seeds.flip(1))
    assert len(replays) == 2


def test_a_function_that_keeps_its_argument_or_writes_what_it_captures_is_not_replayed(random, replays):
    x = random(3)
    state = SimpleNamespace(last=None, total=ka.get_backend(x.detach()).zeros(3))

    def keeping(x):
        state.last = x
        return x * x

    def adding(x):
        state.total[...] += ka.ad.stop_gradient(x)
        return x * x

    for operation in map(ka.torch.function, map(ka.jit, (keeping, adding))):
        for _ in range(5):
            close(torch.autograd.grad(operation(x).sum(), x)[0], 2 * x)
    np.testing.assert_allclose(state.total.numpy(), 5 * np.array(x.tolist()))
    assert state.last._address != x.data_ptr() and not replays


@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no CUDA device")
def test_a_large_tensor_is_neither_copied_nor_its_gradient_cleared(replays):
    operation = ka.torch.function(ka.jit(lambda x: xp.sin(x)))
    x = torch.rand(200_000, dtype=torch.float64, device="cuda", requires_grad=True)
    for _ in CALLS:
        close(gradients([operation(x)], x), gradients([x.sin()], x))
    forward, backward = replays[-1].records
    assert [type(entry) for entry in (*forward.entries, *backward.entries)] == [LaunchEntry] * 2 and not forward.outputs
    y = operation(x)
    x.data = x.data[:5]
    with pytest.raises(ka.DifferentiationError, match=r"\.data of a tensor was replaced"):
        y.sum().backward()


def test_numpy_may_change_a_large_tensor_before_the_backward_pass(replays):
    operation = ka.torch.function(ka.jit(lambda x: xp.sin(x)))
    for _ in CALLS:
        x = torch.ones(200_000, dtype=torch.float64, requires_grad=True)
        y = operation(x)
        x.detach().numpy()[:] = 2
        close(torch.autograd.grad(y.sum(), x)[0], torch.ones_like(x).cos())
    assert len(replays) == 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no CUDA device")
def test_a_stream_of_torchs_is_followed(replays):
    operation, x = ka.torch.function(ka.jit(lambda x: xp.sin(x))), torch.rand(1 << 22, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for n in range(6):
            torch.cuda._sleep(10_000_000)
            leaf = (x + n).requires_grad_()
            y = operation(leaf)
            close((y, torch.autograd.grad(y.sum(), leaf)[0]), ((x + n).sin(), (x + n).cos()))
    assert len(replays) == 4

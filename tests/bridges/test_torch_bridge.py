import gc
import weakref
from functools import partial

import bridge_models as models
import numpy as np
import pytest

import ka
from ka import ad

torch = pytest.importorskip("torch")
close = torch.testing.assert_close


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def random(request):
    torch.manual_seed(0)

    def make(*shape, dtype=torch.float64, requires_grad=True):
        return (0.5 * torch.rand(shape, dtype=dtype, device=request.param)).requires_grad_(requires_grad)

    return make


def gradients(outputs, inputs, **options):
    return torch.autograd.grad(sum((output * output).sum() for output in outputs), inputs, **options)


@pytest.mark.parametrize("name", ["bent", "stepped"])
def test_gradcheck_in_both_modes_and_at_second_order(name, random):
    operation, inputs = ka.torch.function(getattr(models, name)), (random(2, 3), random(2, 3), random())
    close(operation(*inputs), getattr(models, f"{name}_in")(torch, *inputs))
    assert torch.autograd.gradcheck(operation, inputs, check_forward_ad=True)
    if name == "bent":
        assert torch.autograd.gradgradcheck(operation, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_nested_and_plain_arguments_and_results(random):
    x, w = random(2, 3), random(2, 3)
    before, counts = x.detach().clone(), torch.arange(6, device=x.device).reshape(2, 3)
    fields = {"x": x, "rest": [w, counts]}
    got = ka.torch.function(models.nested)(fields, 2, scale=0.7)
    want = models.nested_in(torch, fields, 2, scale=0.7)
    close(got, want)
    close(x, before)
    assert not got["more"][2].requires_grad
    close(*[gradients([r["x"], *r["more"][:2]], (x, w), retain_graph=True) for r in (got, want)])
    close(*[gradients([r["more"][1]], (x, w)) for r in (got, want)])


@pytest.mark.parametrize("copy", [True, False])
def test_strided_expanded_repeated_and_float32_tensors(copy, random):
    operation = ka.torch.function(models.bent, copy=copy)
    wide, row = random(6, 2, dtype=torch.float32), random(3, dtype=torch.float32)
    x, w = wide.T[:, ::2], row.expand(2, 3)
    for inputs in (x, w, 2.0), (x, x, 2.0), (x, w.detach(), 2.0):
        got, want = operation(*inputs), models.bent_in(torch, *inputs)
        close(got, want)
        close(*[torch.autograd.grad(y.sum(), (wide, row), retain_graph=True, allow_unused=True) for y in (got, want)])


def test_complex_gradients_follow_torch(random):
    inputs = random(3, dtype=torch.complex128), random(3)
    operation = ka.torch.function(lambda z, r: (z * z * r, ka.array.real(z) * r))
    assert torch.autograd.gradcheck(lambda z, r: operation(z.conj(), r), inputs, check_forward_ad=True)


def test_repeated_backward_and_torchs_own_guards(random):
    operation, x, w = ka.torch.function(models.bent), random(2, 3), random(2, 3, requires_grad=False)
    want = gradients([models.bent_in(torch, x, w, 2.0)], x)
    y = operation(x, w, 2.0)
    for retain in True, True, False:
        close(gradients([y], x, retain_graph=retain), want)
    with pytest.raises(RuntimeError, match="second time"):
        gradients([y], x)
    y = operation(x, w, 2.0)
    w += 1
    with pytest.raises(RuntimeError, match="inplace"):
        gradients([y], x)


def test_the_tape_is_used_once_recorded_and_freed_by_backward(random):
    seen = []

    def f(x):
        seen.append(weakref.ref(x._allocation))
        return ka.array.sin(x)

    x = random(3)
    y = ka.torch.function(f)(x)
    assert seen[0]() is not None
    y.sum().backward()
    gc.collect()
    close(x.grad, x.detach().cos())
    assert len(seen) == 1 and seen[0]() is None


def test_an_output_may_be_changed_before_backward(random):
    x = random(3)
    y = ka.torch.function(ka.array.exp)(x)
    y.mul_(2)
    close(torch.autograd.grad(y.sum(), x)[0], 2 * x.exp())


def test_no_grad_inference_and_recomputation(random):
    operation, x = ka.torch.function(models.squared_in_place), random(4)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            y = operation(x)
        assert not y.requires_grad
        close(y, x.detach() ** 2)
    y = torch.utils.checkpoint.checkpoint(operation, x, use_reentrant=False)
    close(torch.autograd.grad(y.sum(), x)[0], 2 * x)


def test_torch_func(random):
    x, w = random(2, 3, requires_grad=False), random(2, 3, requires_grad=False)
    func = torch.func
    for transform in (
        lambda f: func.jacrev(f)(x, w, 2.0),
        lambda f: func.jacfwd(f)(x, w, 2.0),
        lambda f: func.vmap(f, (2, None, None))(torch.stack([x, w], 2), w, 2.0),
        lambda f: func.hessian(lambda x: f(x, w, 2.0).sum())(x),
    ):
        close(transform(ka.torch.function(models.bent)), transform(partial(models.bent_in, torch)))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_results_share_memory_only_when_nothing_else_can_reach_it(requires_grad, random):
    x, addresses = random(2, 3, requires_grad=requires_grad), []
    kept = ka.get_backend(x.detach()).zeros((2, 3))

    def f(x):
        kept[...] = x
        fresh, twice = models.bent(x, x, 1.0), x + 1
        addresses[:] = fresh._address, x._address
        return fresh, kept, twice, twice, x

    outputs = ka.torch.function(f, copy=False)(x)
    assert outputs[0].data_ptr() == addresses[0]
    assert (addresses[1] == x.data_ptr()) != requires_grad
    assert len({kept._address, x.data_ptr(), *[output.data_ptr() for output in outputs]}) == 7


def test_a_view_of_an_input_is_not_written(random):
    with pytest.raises(ka.LaunchError, match="read-only"):
        ka.torch.function(models.squared_in_place, copy=False)(random(3, requires_grad=False))


def test_empty_tensors_and_python_numbers(random):
    x, empty = random(3), random(0, 2)
    y, number, nothing = ka.torch.function(lambda x, e: (e * 2, 1.5, None))(x, empty)
    assert (y.shape, y.device, number.item(), nothing) == ((0, 2), x.device, 1.5, None)
    close(torch.autograd.grad(y.sum() + number, x)[0], torch.zeros_like(x))


def test_what_cannot_be_passed_or_returned(random):
    x = random(2, 3)
    with pytest.raises(ka.LaunchError, match="(?i)float8|dtype"):
        ka.torch.function(ka.array.exp)(x.detach().to(torch.float8_e5m2))
    with pytest.raises(ka.LaunchError, match="dense"):
        ka.torch.function(ka.array.exp)(x.detach().to_sparse())
    with pytest.raises(ka.DifferentiationError, match="returned a str"):
        ka.torch.function(lambda x: "done")(x)
    with pytest.raises(ka.DifferentiationError, match="lose its derivative"):
        ka.torch.function(lambda x: x.numpy())(x)
    with pytest.raises(ka.LaunchError, match="requires grad"):
        ka.torch.function(lambda w: models.bent(w, x, 1.0))(x.detach())


def test_a_plain_launch_works_on_the_tensors_memory(random):
    parent = random(4, 3, requires_grad=False)
    want = parent.clone()
    want[::2] **= 2
    models.square(parent[::2].T, ndrange=(3, 2))
    close(parent, want)


def test_a_plain_launch_refuses_to_lose_a_derivative(random):
    x = random(3)
    want = x.detach() ** 4
    with pytest.raises(ka.LaunchError, match=r"(?s)argument x.*ka\.torch\.function.*\.detach\(\).*test_torch_bridge"):
        models.square(x, ndrange=3)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ka.LaunchError, match="tangent"):
        models.square(torch.autograd.forward_ad.make_dual(x.detach(), want), ndrange=3)
    with pytest.raises(ka.LaunchError, match="sign"):
        models.square(random(3, dtype=torch.complex128, requires_grad=False).conj().imag, ndrange=3)
    models.square(x.detach(), ndrange=3)
    with torch.no_grad():
        models.square(x, ndrange=3)
    close(x.detach(), want)


@ka.kernel
def triple(y, x):
    y[ka.global_id()] = 3 * x[ka.global_id()]


def fault_under_reverse_mode(y, x):
    with pytest.raises(IndexError):
        ad.reverse(triple, ad.Duplicated(y, x * 0), ad.Duplicated(x[:2], x[:2] * 0), ndrange=3)
        ka.get_backend(y).synchronize()


WRITES = {
    "plain": lambda y, x: triple(y, x, ndrange=3),
    "offset": lambda y, x: triple(ka.offset(y, 0), x, ndrange=3),
    "forward": lambda y, x: ad.forward(triple, ad.Duplicated(y, x * 0), ad.Duplicated(x, x * 0), ndrange=3),
    "tangent": lambda y, x: ad.forward(triple, ad.Duplicated(x * 0, y), ad.Duplicated(x * 0, x), ndrange=3),
    "reverse": lambda y, x: ad.reverse(triple, ad.Duplicated(y, x * 0), ad.Duplicated(x, x * 0), ndrange=3),
    "gradient": lambda y, x: ad.reverse(triple, ad.Duplicated(x * 0, x * 1), ad.Duplicated(x, y), ndrange=3),
    "fault": fault_under_reverse_mode,
    "elementwise": lambda y, x: ka.array.add(x, x, out=y),
    "map": lambda y, x: ka.array.map(abs, x, out=y),
    "reduction": lambda y, x: ka.array.sum(x[None], axis=0, out=y),
    "scan": lambda y, x: ka.array.cumulative_sum(x, out=y),
    "copy": lambda y, x: ka.get_backend(y).default_stream.copy(y, x),
    "zero": lambda y, x: ad.remake_zero({"y": y}),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_torch_refuses_a_backward_pass_whose_tensor_a_launch_overwrote(write, random):
    x, scratch = random(3), random(3, requires_grad=False)
    for _ in range(6):  # the later ones would take the native path
        y = x.exp()  # saved for the backward pass
        write(scratch, y.detach())
        triple(y.detach(), scratch, ndrange=0)
        close(torch.autograd.grad(y.sum(), x, retain_graph=True)[0], x.exp())
        write(y.detach(), scratch)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_torch_compile_runs_plain_launches_between_its_graphs(random):
    class Tripled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = torch.empty_like(x)
            triple(y, x, ndrange=3)
            return y

    @torch.compile(backend="aot_eager")
    def compiled(x):
        y = torch.empty_like(x)
        triple(y, x.sin(), ndrange=3)
        return y + Tripled.apply(x)

    for _ in range(6):
        x = random(3, requires_grad=False)
        close(compiled(x), 3 * x.sin() + 3 * x)


@pytest.mark.parametrize("name", ["offset", "reverse", "elementwise", "copy"])
def test_torch_compile_is_refused_other_uses_of_tensors(name, random):
    x, y = random(3, requires_grad=False), random(3, requires_grad=False)
    with pytest.raises(ka.LaunchError, match=r"(?s)torch\.compiler\.disable.*test_torch_bridge"):
        torch.compile(WRITES[name], backend="eager")(y, x)


def test_a_launch_writes_tensors_made_for_inference(random):
    with torch.inference_mode():
        x, y = random(3, requires_grad=False), random(3, requires_grad=False)
        triple(y, x, ndrange=3)
    close(y, 3 * x)


def test_a_tangent_passes_through_a_backward_pass_that_makes_no_graph(random):
    dual, x, w, along = torch.autograd.forward_ad, random(2, 3), random(2, 3), random(2, 3, requires_grad=False)

    def curvatures(f):
        with dual.dual_level():
            moving = dual.make_dual(x, along)
            found = [dual.unpack_dual(g).tangent for g in gradients([f(moving, w, 2.0)], (moving, w))]
        with torch.no_grad():
            return found, torch.func.jvp(lambda x: torch.func.vjp(lambda x: f(x, w, 2.0), x)[1](w), (x,), (along,))

    close(curvatures(ka.torch.function(models.bent)), curvatures(partial(models.bent_in, torch)))


def test_captured_and_transformed_tensors_are_refused(random):
    dual, x = torch.autograd.forward_ad, random(2, 3, requires_grad=False)

    def capturing(w):
        return ka.torch.function(lambda x: models.bent(x, w, 1.0))(x)

    with dual.dual_level(), pytest.raises(ka.LaunchError, match="tangent"):
        capturing(dual.make_dual(x, x))
    for transformed in torch.func.jacfwd(capturing), torch.func.vmap(partial(models.square, ndrange=3)):
        with pytest.raises(ka.LaunchError, match=r"torch\.func,.*ka\.torch\.function"):
            transformed(x)


def test_torch_compile_calls_it_between_its_graphs(random):
    operation, x, w = ka.torch.function(models.bent), random(2, 3), random(2, 3)
    compiled = torch.compile(lambda x, w: operation(2 * x, w, 2.0).cos(), backend="eager")
    close(gradients([compiled(x, w)], (x, w)), gradients([models.bent_in(torch, 2 * x, w, 2.0).cos()], (x, w)))


@pytest.mark.parametrize("kind", [np.array, lambda values: ka.backend("cpu").asarray(np.array(values))])
def test_a_function_that_runs_again_sees_its_plain_arrays_as_they_were(kind):
    def scaled(x, weights):
        weights += 1
        return x * x * x.backend.asarray(weights)

    x, weights = torch.tensor([1.0, 2.0], dtype=torch.float64, requires_grad=True), kind([2.0, 4.0])
    total = ka.torch.function(scaled)(x, weights).sum()
    weights *= 10
    (slopes,) = torch.autograd.grad(total, x, create_graph=True)
    assert slopes.tolist() == [6, 20] and torch.autograd.grad(slopes.sum(), x)[0].tolist() == [6, 10]
    assert weights.tolist() == [30, 50]


@pytest.mark.parametrize("captured", ["number", "array"])
def test_a_captured_value_that_changes_before_the_backward_pass(random, captured):
    x = random(3)
    state = {"number": 2.0, "array": np.full(3, 2.0)}
    operation = ka.torch.function(lambda x: x * x * x * state[captured])
    y = operation(x).sum()
    (slope,) = torch.autograd.grad(operation(x).sum(), x, create_graph=True)
    _, pullback = torch.func.vjp(operation, x.detach())
    state[captured] += 0.001
    close(torch.autograd.grad(y, x, retain_graph=True)[0], 6 * x**2)  # from the tapes
    close(torch.autograd.grad(slope.sum(), x, retain_graph=True)[0], 12 * x)
    for runs_again in (
        lambda: torch.autograd.grad(y, x, create_graph=True),
        lambda: torch.autograd.grad(slope.sum(), x, create_graph=True),
        lambda: pullback(torch.ones_like(x)),
    ):
        with pytest.raises(ka.DifferentiationError, match="has changed since the forward pass"):
            runs_again()


def test_bfloat16_crosses_both_ways(random):
    x = random(5).detach().bfloat16().requires_grad_()
    y = ka.torch.function(lambda x: x * x)(x)
    torch.testing.assert_close((y, torch.autograd.grad(y.sum(), x)[0]), (x * x, 2 * x), rtol=0, atol=0)


def test_a_gradient_under_the_deterministic_switch(random):
    x, w = random(3000, 3).detach().float(), random(3).detach().float().requires_grad_()
    operation = ka.torch.function(lambda x, w: (x * w).sum())
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (torch.autograd.grad(operation(x, w), w)[0] for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(first, second)
    torch.testing.assert_close(first, x.double().sum(0).float())

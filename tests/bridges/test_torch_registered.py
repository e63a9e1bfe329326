"""With `out_shapes`, torch can trace the operation. Expected values come from the same function in torch."""

import copy
import dataclasses
import gc
import io
from functools import partial
from types import SimpleNamespace

import bridge_models as models
import numpy as np
import pytest

import ka

torch = pytest.importorskip("torch")
from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")
close = torch.testing.assert_close
bent, reference = ka.torch.function(models.bent, lambda x, w, a: x), partial(models.bent_in, torch)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def random(request):
    torch.manual_seed(0)
    torch.compiler.reset()
    return lambda *shape, dtype=torch.float64: torch.rand(shape, dtype=dtype, device=request.param, requires_grad=True)


def with_gradients(f, *inputs):
    y = f(*inputs)
    return y, torch.autograd.grad((y * y).sum(), [x for x in inputs if isinstance(x, torch.Tensor)])


class Layer(torch.nn.Module):
    def __init__(self, operation):
        super().__init__()
        self.operation = operation

    def forward(self, x, w):
        return self.operation(2 * x, w, 1.5).cos()


def test_opcheck(random):
    results = torch.library.opcheck(*bent.resolve(random(2, 3), random(2, 3), 2.0))
    assert set(results.values()) == {"SUCCESS"} and len(results) == 4


@pytest.mark.parametrize("is_jitted", [False, True])
def test_one_graph_for_each_pass_as_shapes_and_numbers_change(random, is_jitted):
    operation = ka.jit(bent) if is_jitted else bent
    compiled = torch.compile(lambda x, w, a: operation(2 * x, w, a).cos(), fullgraph=True, backend="aot_eager")
    for rows, a in [(2, 2.0)] * 4 + [(3, 0.5), (4, 0.5)]:
        inputs = random(rows, 3), random(rows, 3), a
        close(with_gradients(compiled, *inputs), with_gradients(lambda x, w, a: reference(2 * x, w, a).cos(), *inputs))


def exported(layer, inputs, **options):
    torch.export.save(torch.export.export(layer, inputs, **options), stream := io.BytesIO())
    return torch.export.load(io.BytesIO(stream.getvalue())).module()


TRACERS = {
    "export": exported,
    "strict export": partial(exported, strict=True),
    "jit.trace": lambda layer, inputs: torch.jit.trace(layer, inputs, check_trace=False),
    "make_fx": lambda layer, inputs: make_fx(layer)(*inputs),
    "make_fx of symbols": lambda layer, inputs: make_fx(layer, tracing_mode="symbolic")(*inputs),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_serves_other_values_and_their_gradients(random, tracer):
    graph = TRACERS[tracer](Layer(bent), (random(2, 3).detach(), random(2, 3).detach()))
    assert "ka.bent" in graph.code
    inputs = random(2, 3), random(2, 3)
    close(with_gradients(graph, *inputs), with_gradients(Layer(reference), *inputs))
    dual = torch.autograd.forward_ad
    with dual.dual_level(), pytest.raises(Exception, match="cannot take a tangent"):
        graph(dual.make_dual(inputs[0].detach(), inputs[1].detach()), inputs[1].detach())


def test_traces_of_derivatives(random):
    x, w, other = (random(2, 3).detach() for _ in range(3))
    func = torch.func
    for transform in (
        lambda f: func.linearize(lambda x: f(x, w, 2.0), x)[1](other),
        lambda f: make_fx(func.hessian(lambda x: f(x, w, 2.0).sum()))(x)(other),
        lambda f: func.vmap(make_fx(lambda x: f(x, w, 2.0))(x))(torch.stack([x, other])),
    ):
        close(transform(bent), transform(reference))


def test_meta_and_fake_tensors_run_nothing():
    operation = ka.torch.function(lambda x: 1 / 0, lambda x: {"sum": (), "rows": [x.T, None, x.int()]})
    for scope in torch.device("meta"), FakeTensorMode():
        with scope:
            found = operation(x := torch.empty(2, 3, requires_grad=True))
            described = [(y.shape, y.dtype, y.device) for y in (found["sum"], *found["rows"][::2])]
            assert described == [(y.shape, y.dtype, y.device) for y in (x.sum(), x.T, x.int())]
            assert torch.autograd.grad(found["sum"], x)[0].shape == (2, 3)


@dataclasses.dataclass
class Fields:
    x: object
    scale: float


class Model(torch.nn.Module):
    offset = 2.0

    @partial(ka.torch.function, out_shapes=lambda self, fields, *rest, **named: {"b": (), "a": fields.x})
    def forward(self, fields, times, *, mode, settings):
        y = fields.x * fields.scale * times * settings.gain + self.offset
        return {"a": y, "b": ka.array.sum(y) if mode == "sum" else ka.array.max(y)}


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="torch.compile cannot pass objects on")
def test_nested_and_plain_arguments_in_a_graph(random):
    model, x = Model(), random(3)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def compiled(x, times, settings):
        found = model(Fields(x, 0.5), times, mode="sum", settings=settings)
        return found["a"] * found["b"]

    for times, gain in (2, 1.0), (3, 1.0), (4, 3.0):
        y = lambda x: x * 0.5 * times * gain + 2  # noqa: E731, B023
        got = with_gradients(compiled, x, times, SimpleNamespace(gain=gain))
        close(got, with_gradients(lambda x: y(x) * y(x).sum(), x))  # noqa: B023


@pytest.mark.parametrize("wrap", [lambda f: f, ka.jit], ids=["plain", "jitted"])
def test_a_compiled_backward_pass_refuses_a_changed_value(random, wrap):
    state = SimpleNamespace(factor=2.0)
    operation = ka.torch.function(wrap(lambda x: x * state.factor), lambda x: x)
    compiled, x = torch.compile(operation, fullgraph=True, backend="aot_eager"), random(3)
    for state.factor in [3.0] * 3 + [2.0] * 3:
        close(torch.autograd.grad(compiled(x).sum(), x)[0], torch.full_like(x, state.factor))
    y = compiled(x)
    state.factor = 3.0
    with pytest.raises(ka.DifferentiationError, match="has changed since the forward pass"):
        y.sum().backward()


class Settings:
    gain = 1.0

    def __init__(self, gain, x):
        self.gain, self.x = gain, x


def test_an_object_that_the_compiled_code_makes_or_changes(random):
    operation = ka.torch.function(lambda a, b: a.x * a.gain * b.gain, lambda a, b: a.x)

    @torch.compile(fullgraph=torch.__version__ >= (2, 13), backend="eager")
    def compiled(x, outer):
        outer.gain = 5.0
        return operation(Settings(3.0, x), outer)

    x = random(3)
    close(with_gradients(compiled, x, Settings(2.0, None)), with_gradients(lambda x: 15 * x, x))


def test_a_compiled_module_holds_one_operation_and_has_another_as_a_method(random, monkeypatch):
    monkeypatch.setattr("ka.torch.structures.COMPILES_OBJECTS", False)

    class Doubled(Layer):
        @partial(ka.torch.function, out_shapes=lambda self, x: x)
        def twice(self, x):
            return 2 * x

    layer, inputs = Doubled(ka.torch.function(models.bent, lambda x, w, a: x)), (random(2, 3), random(2, 3))
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    close(with_gradients(compiled, *inputs), with_gradients(Layer(reference), *inputs))
    close(layer.twice(inputs[0]), 2 * inputs[0])


def test_out_shapes_may_hold_numpy_arrays(random):
    x = random(3)
    operation = ka.torch.function(lambda x: (x * x, ka.array.sum(x)), (np.zeros(3), ()))
    close(torch.compile(operation, fullgraph=True, backend="eager")(x), (x * x, x.sum()))


def test_autocast_gives_it_float32(random):
    x, w = random(2, 3, dtype=torch.float32), random(3, 3, dtype=torch.float32)

    def run(f, cast):
        with torch.autocast(x.device.type, torch.bfloat16):
            y = f(x, w, cast)
        return y, torch.autograd.grad(y.sum(), (x, w))

    want = run(lambda x, w, cast: reference(cast(x @ w), x, 2.0), torch.Tensor.float)
    layer = lambda x, w, _: bent(x @ w, x, 2.0)  # noqa: E731
    for f in layer, torch.compile(layer, fullgraph=True, backend="aot_eager"):
        close(run(f, None), want)


def test_the_profiler_shows_its_name(random):
    x = random(2, 3)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        bent(x, x, 2.0).sum().backward()
    names = {event.name for event in profile.events()}
    assert f"ka::{bent._name}" in names and f"ka::{bent._name}Backward" in names and bent._name.startswith("bent")


def test_it_is_saved_and_copied_with_its_options(random):
    torch.save(Layer(bent), stream := io.BytesIO())
    inputs = random(2, 3), random(2, 3)
    for layer in torch.load(io.BytesIO(stream.getvalue()), weights_only=False), copy.deepcopy(Layer(bent)):
        close(make_fx(layer)(*inputs)(*inputs), Layer(reference)(*inputs))


def test_functions_of_one_name_stay_apart_and_outlive_their_wrappers(random):
    x = random(3).detach()
    graphs = [make_fx(Layer(ka.torch.function(lambda x, w, a, n=n: n * x, x)))(x, x) for n in (1, 2)]
    gc.collect()
    ka.torch.function(lambda x, w, a: 0 * x, x)
    close([graph(x, x) for graph in graphs], [(2 * x).cos(), (4 * x).cos()])


@pytest.mark.parametrize(
    ("out_shapes", "message"),
    [
        ((4,), r"shape \(3,\) where out_shapes has float64 of shape \(4,\)"),
        (torch.empty(3), "returned float64.*has float32"),
        ([(3,), (3,)], "where out_shapes has 2 members"),
        (3, "Give a shape"),
    ],
)
def test_mistakes_are_named(random, out_shapes, message):
    operation = ka.torch.function(ka.array.exp, out_shapes)
    for f in operation, make_fx(lambda x: operation(x)):
        with pytest.raises(ka.LaunchError, match=message):
            f(random(3))


@pytest.mark.parametrize("out_shapes", [None, lambda x, w: x])
def test_a_batched_function_is_called_once(random, out_shapes):
    shapes, func = [], torch.func

    def f(x, w):
        shapes.append((x.shape, w.shape))
        return x * x * w

    operation = ka.torch.function(f, out_shapes, batched=True)
    x, w = random(3, 4, 2).detach(), random(3).detach()
    twice = lambda f: func.vmap(func.vmap(f, (1, None)), (1, None))  # noqa: E731
    close(twice(operation)(x, w), x.permute(1, 2, 0) ** 2 * w)
    assert shapes == [((4, 2, 3), (4, 2, 3))]
    for transform in (
        lambda f: twice(func.grad(lambda x, w: f(x, w).sum(), (0, 1)))(x, w),
        lambda f: func.grad(lambda w: twice(f)(x, w).sum())(w),
        lambda f: func.vmap(func.hessian(lambda x: f(x, w).sum()), 1)(x[..., 0]),
    ):
        shapes.clear()
        close(transform(operation), transform(lambda x, w: x * x * w))
        assert all(shape[0] == 4 for shape, _ in shapes)
    with pytest.raises(ka.LaunchError, match="Keep those axes"):
        func.vmap(ka.torch.function(ka.array.sum, batched=True))(x)

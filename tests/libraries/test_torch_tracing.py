"""Whatever torch records of a program that uses ka is right, or is refused."""

import copy
import io

import numpy as np
import pytest

import ka
import ka.array as xp

torch = pytest.importorskip("torch")
from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import ka.torch  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")


@pytest.fixture
def x(ka_backend):
    if not ka_backend.device.is_host and not (ka_backend.name == "cuda" and torch.cuda.is_available()):
        pytest.skip("torch has no tensors on this backend")
    return torch.tensor([1.0, 2.0, 3.0], device="cpu" if ka_backend.device.is_host else "cuda")


@ka.kernel
def square(y, x):
    y[ka.global_id()] = x[ka.global_id()] ** 2


def squared(x):
    y = x.backend.empty(x.shape, x.dtype)
    square(y, x, ndrange=3)
    return y


op = ka.torch.function(squared)


@ka.torch.function
def decorated(x):
    return squared(x)


def launched(x):
    y = torch.empty_like(x)
    square(y, x, ndrange=3)
    return y


def by_assignment(x):
    y = xp.zeros(3, np.float32)
    y[...] = x
    return torch.tensor((y * y).tolist(), device=x.device)


USES = {
    "op": op,
    "launch": launched,
    "ka.array": lambda x: torch.from_dlpack(xp.square(x)),
    "assignment": by_assignment,
}


class Holder(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def with_fakes(f, x):
    with FakeTensorMode() as mode:
        f(mode.from_tensor(x))


TRACERS = {
    "make_fx": lambda f, x: make_fx(Holder(f))(x),
    "make_fx before dispatch": lambda f, x: make_fx(Holder(f), pre_dispatch=True)(x),
    "make_fx of fakes": lambda f, x: make_fx(Holder(f), tracing_mode="fake")(x),
    "make_fx of symbols": lambda f, x: make_fx(Holder(f), tracing_mode="symbolic")(x),
    "jit.trace": lambda f, x: torch.jit.trace(Holder(f), x, check_trace=False),
    "export": lambda f, x: torch.export.export(Holder(f), (x,), strict=False).module(),
    "symbolic_trace": lambda f, x: torch.fx.symbolic_trace(Holder(f)),
    "fake mode": with_fakes,
    "fake tensor": lambda f, x: f(FakeTensorMode().from_tensor(x)),
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("use", USES)
def test_tracing_is_refused_at_the_users_line(x, use, tracer):
    for _ in range(8):  # warm
        assert USES[use](x).tolist() == [1, 4, 9]
    with pytest.raises(ka.LaunchError, match="cannot see.*custom_op") as caught:
        TRACERS[tracer](USES[use], x)
    assert caught.value.location.file == __file__
    assert USES[use](10 * x).tolist() == [100, 400, 900]


def test_tensors_that_numpy_would_convert_are_refused_too():
    table = xp.asarray([1.0, 2.0], device="cpu")
    for use in (lambda t: xp.asarray([t[0], t[1]]), lambda t: xp.take(table, t), lambda t: table[[t[0]]]):
        with pytest.raises(ka.LaunchError, match="make_fx"):
            make_fx(use)(torch.tensor([1, 0]))


def test_tracing_a_derivative_is_refused(x):
    with pytest.raises(ka.LaunchError, match="linearize"):
        torch.func.linearize(op, x)
    y = op(x.requires_grad_())
    with pytest.raises(ka.LaunchError, match="make_fx"):
        make_fx(lambda seed: torch.autograd.grad(y, x, seed))(torch.ones_like(x))


custom = torch.library.custom_op("ka_tests::square", launched, mutates_args=(), schema="(Tensor x) -> Tensor")
custom.register_fake(torch.empty_like)


@pytest.mark.parametrize("tracer", ["make_fx", "make_fx before dispatch", "make_fx of fakes", "jit.trace", "export"])
def test_the_remedy_works(x, tracer):
    assert TRACERS[tracer](custom, x)(10 * x).tolist() == [100, 400, 900]


def test_a_mode_that_only_watches_is_no_tracer(x):
    with FlopCounterMode(display=False):
        assert op(x).tolist() == launched(x).tolist() == [1, 4, 9]


def test_a_masked_tensor_is_refused(x):
    for use in (op, xp.square):
        with pytest.raises(ka.LaunchError, match="MaskedTensor.*plain tensor"):
            use(torch.masked.masked_tensor(x, x > 1))


@pytest.mark.parametrize("saved", [op, decorated, ka.torch.function(lambda x: squared(x), copy=False)], ids=repr)
def test_an_op_and_a_module_that_holds_one_are_saved(x, saved):
    torch.save([saved, Holder(saved)], stream := io.BytesIO())
    for loaded in (*torch.load(io.BytesIO(stream.getvalue()), weights_only=False), copy.deepcopy(Holder(saved))):
        assert torch.autograd.grad(loaded(x.requires_grad_()).sum(), x)[0].tolist() == [2, 4, 6]


class Scaled(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale
        self.bound = ka.torch.function(self.times)

    def times(self, x):
        return self.scale * x

    @ka.torch.function
    def forward(self, x):
        return self.scale * x


def test_an_op_of_a_method_follows_its_module(x):
    torch.save(Scaled(2.0), stream := io.BytesIO())
    for other in (torch.load(io.BytesIO(stream.getvalue()), weights_only=False), copy.deepcopy(Scaled(2.0))):
        other.scale = 3.0
        assert other(x).tolist() == other.bound(x).tolist() == [3, 6, 9]


def test_a_backward_pass_runs_the_function_under_the_default_that_it_was_called_with():
    defaults = []

    @ka.torch.function
    def noting(x):
        defaults.append(ka.backend().name)
        return x * x

    x = torch.ones(2, requires_grad=True)
    with ka.backend("debug"):
        y = noting(x)
    torch.autograd.grad(y.sum(), x, create_graph=True)
    assert defaults == ["debug", "debug"]

"""Each test repeats a call until it is no longer resolved in Python, then changes one thing."""

import gc
import math
import threading
import weakref
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ka
from ka import ad
from ka.device import recording
from ka.launch import calls
from ka.launch.native import offsets, plans, sites, switch
from ka.memory.views import allocation_of, queue_behind


@pytest.fixture
def backend(ka_backend):
    return pytest.skip("it runs Python") if ka_backend.device.runs_python else ka_backend


@pytest.fixture
def warm(monkeypatch):
    """`warm.resolved` counts the calls that took the Python path, and `warm.handed` those handed to `submit`."""

    def counted(name, function, *args):
        setattr(repeat, name, getattr(repeat, name) + 1)
        return function(*args)

    def repeat(call):
        for _ in range(50):
            repeat.resolved = repeat.handed = 0
            call()
            if not repeat.resolved:
                return
        pytest.fail(f"the call never became warm: {sites.why_off() or 'the launcher is on'}")

    repeat.resolved = repeat.handed = 0
    monkeypatch.setattr(calls, "resolve", partial(counted, "resolved", calls.resolve))
    monkeypatch.setattr(plans, "submit", partial(counted, "handed", plans.submit))
    return repeat


@pytest.fixture
def scale():
    @ka.kernel
    def scale(y, x, a):
        i = ka.global_id()
        y[i] = a * math.sin(x[i])

    return scale


@contextmanager
def idle_in_grad(x):
    """Another thread waits inside `ad.grad`. Gives an array that it differentiates."""
    found, entered, leave = [], threading.Event(), threading.Event()

    def function(x):
        found.append(x * 2)
        entered.set()
        leave.wait(60)
        return ka.array.sum(found[0])

    thread = threading.Thread(target=ad.grad(function), args=(x,))
    thread.start()
    try:
        assert entered.wait(60)
        yield found[0]
    finally:
        leave.set()
        thread.join()


def test_a_thread_in_grad_slows_no_other_but_keeps_its_data(warm, scale):
    cpu = ka.backend("cpu")
    y, x, host = cpu.zeros(4), cpu.ones(4), np.zeros(4)
    warm(lambda: (scale(y, x, 1.0, ndrange=4), scale(host, np.ones(4), 1.0, ndrange=4)))
    with idle_in_grad(cpu.ones(4)) as theirs:
        warm.resolved = warm.handed = 0
        scale(y, x, 2.0, ndrange=4)
        scale(host, np.ones(4), 3.0, ndrange=4)
        assert (warm.resolved, warm.handed) == (0, 0)
        for arguments in ((y, theirs), (theirs, x)):
            with pytest.raises(ka.DifferentiationError, match="another thread"):
                scale(*arguments, 1.0, ndrange=4)
    assert_allclose([y.numpy(), host], np.outer([2, 3], np.full(4, math.sin(1))))


def test_a_numpy_alias_of_another_threads_data_is_refused(warm, scale):
    cpu = ka.backend("cpu")
    shared, y, errors = cpu.zeros(4), np.zeros(4), []
    alias = np.asarray(shared)
    warm(lambda: scale(y, alias, 1.0, ndrange=4))

    def elsewhere():
        try:
            scale(y, alias, 1.0, ndrange=4)
        except ka.DifferentiationError as error:
            errors.append(error.message)

    def function(x):
        shared[...] = x
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        return ka.array.sum(shared)

    ad.grad(function)(cpu.ones(4))
    assert len(errors) == 1 and "another thread" in errors[0]


@pytest.mark.parametrize(
    "number", [1.5, 3, True, np.float32(1.5), np.uint64(7), 1 + 2j, np.complex64(2 - 1j)], ids=repr
)
def test_a_recorder_gets_the_same_record_warm_as_cold(warm, number):
    @ka.kernel
    def put(y, pair):
        y[ka.global_id()] = pair[0] + pair[1][0]

    class Keeper(recording.Recorder):
        def launch(self, launch):
            seen.append((launch.overload, launch.queue, launch.ranges, [(type(s), s) for s in launch.scalars]))
            return False

    y, seen = np.zeros(9, complex), []
    with recording.under(Keeper()):
        warm(lambda: put(y, (number, ka.offset(np.ones(2), -1)), ndrange=range(8, 1, -3)))
    assert all(record == seen[0] for record in seen) and len(seen) > 1
    assert y.tolist() == [number + 1 if n in (8, 5, 2) else 0 for n in range(9)]


def test_launches_with_differentiated_floats_are_warm_under_grad(warm, scale, backend):
    def function(x, a):
        y = backend.zeros(4, np.float32)
        warm(lambda: scale(y, x, a, ndrange=4))
        return y

    values = np.arange(4, dtype=np.float32)
    for a in (0.5, 3.0):
        dx, da = ad.grad(lambda x, a: ka.array.sum(function(x, a)), (0, 1))(backend.asarray(values), a)
        assert_allclose(dx.numpy(), a * np.cos(values), rtol=1e-5)
        assert_allclose(da, np.sin(values).sum(), rtol=1e-5)
    warm(lambda: scale(backend.zeros(4, np.float32), backend.asarray(values), 1.0, ndrange=4))
    assert scale.overloads


@pytest.mark.parametrize("is_named", [True, False])
def test_a_warm_launch_goes_to_its_stream(warm, scale, backend, is_named):
    y, x = backend.zeros(4, np.float32), backend.ones(4, np.float32)

    def launch(stream, y, a, count):
        with nullcontext() if is_named else stream:
            scale(y, x, a, ndrange=count, **{"stream": stream} if is_named else {})

    warm(lambda: launch(backend.default_stream, y, 1.0, 4))
    for a in range(20):
        side = backend.stream()
        launch(side, y, float(a), 4)
        assert queue_behind(side).is_busy == queue_behind(side).is_side
        side.synchronize()
        assert_allclose(y.numpy(), a * math.sin(1), rtol=1e-6)
    assert not warm.resolved
    with pytest.raises(ka.KernelIndexError):
        launch(side, y, 1.0, 5)
        side.synchronize()
    with pytest.raises(ka.LaunchError, match="belongs to debug"):
        scale(y, x, 1.0, ndrange=4, stream=ka.backend("debug").stream(), backend=backend)


def test_a_side_queue_keeps_what_a_native_launch_used(backend):
    queue = queue_behind(stream := backend.stream())
    if not queue.is_side:
        pytest.skip("it has no side streams")
    references = []
    for _ in range(1000):
        allocation = allocation_of(backend.empty(4))
        queue.keep([allocation], lambda kept: kept.nbytes)
        assert queue in allocation.queues and queue.is_busy
        references.append(weakref.ref(allocation))
    del allocation
    assert references[-1]() and not references[0]()
    stream.synchronize()
    assert not any(reference() for reference in references)


def test_warm_derivatives_follow_new_values_sizes_and_layouts(warm, scale, backend):
    def check(n, step, a):
        values = np.linspace(0, 1, n, dtype=np.float32)
        x, y, dy = backend.asarray(values), backend.zeros(n, np.float32), backend.zeros(n, np.float32)
        dx = backend.ones(n * step, np.float32)[::step]
        ad.forward(scale, ad.Duplicated(y, dy), ad.Duplicated(x, dx), ad.Duplicated(a, 2.0), ndrange=n)
        assert_allclose(dy.numpy(), a * np.cos(values) + 2 * np.sin(values), rtol=1e-5)
        dy[...] = 1
        gradients = ad.reverse(scale, ad.Duplicated(y, dy), ad.Duplicated(x, dx), ad.Active(a), ndrange=n)
        assert gradients == (None, None, pytest.approx(np.sin(values).sum(), rel=1e-5))
        assert_allclose(dx.numpy(), 1 + a * np.cos(values), rtol=1e-5)
        assert_allclose(y.numpy(), a * np.sin(values), rtol=1e-5)
        assert not dy.numpy().any()

    warm(lambda: check(4, 1, 0.5))
    check(37, 1, 3.0)
    assert not warm.resolved
    check(5, 2, 2.0)


@pytest.mark.parametrize("mode", [ad.forward, ad.reverse])
def test_warm_derivatives_still_check_their_shadows(warm, scale, mode):
    y, dy, x, dx = np.ones((4, 4))

    def launch(dy=dy, dx=dx, count=4):
        return mode(scale, ad.Duplicated(y, dy), ad.Duplicated(x, dx), 2.0, ndrange=count)

    warm(launch)
    assert launch() == (None if mode is ad.forward else (None, None, None))
    frozen = np.ones(4)
    frozen.flags.writeable = False
    for wrong in (np.ones(5), np.ones(4, np.float32), x, y, dx, frozen, np.broadcast_to(np.ones(1), 4)):
        with pytest.raises(ka.DifferentiationError, match="shadow"):
            launch(dy=wrong)
    with pytest.raises(ka.DifferentiationError, match="overlaps the argument"):
        launch(dx=x)
    with pytest.raises(ka.KernelIndexError):
        launch(count=5)


def test_warm_batches_keep_their_directions_and_no_array(warm, scale):
    def launch():
        x, y, dy = np.arange(3.0), np.zeros(3), (np.zeros(3), np.zeros(3))
        shadows = np.ones(3), np.full(3, 5.0)
        ad.forward(scale, ad.BatchDuplicated(y, dy), ad.BatchDuplicated(x, shadows), ad.Const(2.0), ndrange=3)
        assert_allclose(dy, np.outer([2, 10], np.cos(x)))
        ad.reverse(scale, ad.Duplicated(y, dy[0]), ad.Duplicated(x, shadows[0]), ad.Active(2.0), ndrange=3)
        references.extend(map(weakref.ref, (x, y, *dy, *shadows)))

    references = []
    warm(launch)
    gc.collect()
    assert not any(reference() for reference in references)


def test_a_warm_reverse_pass_widens_sums_once_they_are_long(warm):
    @ka.kernel
    def spread(y, x, period):
        i = ka.global_id()
        y[i] = x[i % period]

    n = 1 << 18

    def launch(period):
        y, dy, x, dx = (np.full(n, value, np.float32) for value in (0, 0.1, 1, 0))
        ad.reverse(spread, ad.Duplicated(y, dy), ad.Duplicated(x, dx), period, ndrange=n)
        assert_allclose(dx[:period], float(np.float32(0.1)) * n / period, rtol=1e-6)

    warm(lambda: launch(n))
    launch(1)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_warm_tensors_are_written_in_place_and_torch_is_told(warm, scale, torch):
    y, x = torch.zeros(4), torch.ones(4)
    warm(lambda: scale(y, x, 1.0, ndrange=4))
    y, x = torch.zeros(9)[2:], torch.arange(7.0)
    scale(y, x, 2.0, ndrange=7)
    assert (warm.resolved, warm.handed, y._version, x._version) == (0, 0, 1, 0)
    with ka.profile():
        scale(y, x, 3.0, ndrange=7)
    assert (warm.resolved, warm.handed, y._version, x._version) == (0, 1, 2, 0)
    assert_allclose(y.numpy(), 3 * np.sin(np.arange(7.0)), rtol=1e-6)
    for other in (torch.arange(14.0)[::2], torch.arange(7.0).double(), torch.ones(1).expand(7)):
        scale(y, other, 1.0, ndrange=7)
        assert_allclose(y.numpy(), np.sin(other.numpy()), rtol=1e-6)
    with torch.no_grad():
        scale(y, x.requires_grad_(), 1.0, ndrange=7)


@pytest.mark.filterwarnings("ignore")
def test_warm_tensors_meet_every_refusal(warm, scale, torch):
    from torch.autograd import forward_ad
    from torch.fx.experimental.proxy_tensor import make_fx

    y, x = torch.zeros(4), torch.ones(4)

    def launch(x, y=y):
        scale(y, x, 1.0, ndrange=4)
        return y

    def dual():
        with forward_ad.dual_level():
            launch(forward_ad.make_dual(x, x))

    warm(lambda: launch(x))
    for problem, attempt in (
        ("requires grad", lambda: launch(x.clone().requires_grad_())),
        ("forward-mode tangent", dual),
        ("lacks a sign", lambda: launch(torch._neg_view(x))),
        ("torch.func", lambda: torch.func.vmap(launch)(torch.ones(2, 4))),
        ("torch.jit.trace", lambda: torch.jit.trace(launch, (x,))),
        ("make_fx", lambda: make_fx(lambda x: launch(x))(x)),
        ("make_fx", lambda: make_fx(lambda x: launch(x), pre_dispatch=True)(x)),
        ("DLPack", lambda: launch(x.to_sparse())),
        ("DLPack", lambda: launch(x.to("meta"))),
        ("overlap each other", lambda: launch(x, torch.ones(1).expand(4))),
    ):
        with pytest.raises(ka.LaunchError, match=problem):
            attempt()


def test_warm_tensors_under_torch_compile(warm, scale, torch):
    def function(x):
        y = torch.zeros(4)
        scale(y, x + 1, 2.0, ndrange=4)
        return y * 3

    warm(lambda: function(torch.ones(4)))
    compiled = torch.compile(function, backend="eager")
    for value in range(5):
        assert_allclose(compiled(torch.full((4,), value + 0.0)).numpy(), 6 * math.sin(value + 1), rtol=1e-5)


def test_an_unknown_layout_turns_the_launcher_off_with_a_reason(monkeypatch):
    class Site(sites.CallSite):
        pass

    assert sites.why_off() is None
    monkeypatch.setattr(offsets, "array_at", lambda *members: object())
    assert "not understood" in switch.install(Site) and "__call__" not in vars(Site)
    monkeypatch.setenv("KA_NATIVE_LAUNCH", "0")
    assert sites.why_off() == "KA_NATIVE_LAUNCH is 0"

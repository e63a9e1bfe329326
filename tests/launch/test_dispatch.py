import gc
import pickle
import threading
import traceback
import tracemalloc
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ka

params = SimpleNamespace(g=1.0)


def scale_function(y, x, a=2.0):
    i = ka.global_id()
    y[i] = a * x[i]


@ka.kernel
def add_one(y):
    y[ka.global_id()] += 1


@pytest.fixture
def scale():
    return ka.kernel(scale_function)


def builds():
    return sum(ka.stats())


def test_keywords_defaults_and_variadics(ka_backend):
    @ka.kernel
    def mix(out, ndrange, /, a, b=20, *rest, c=300, **more):
        out[0] = ndrange + a + b + sum(rest) + c + more["d"]

    out = np.zeros(1, int)
    mix(out, 1, d=4000, a=2, ndrange=1, backend=ka_backend)
    assert out[0] == 4323
    mix(out, 1, 2, 3, 4, 5, c=6, d=7, ndrange=1, backend=ka_backend)
    assert out[0] == 28


@pytest.mark.parametrize("name", ["ndrange", "workgroup", "backend", "stream", "stage", "overwritten"])
def test_a_parameter_named_like_an_option_must_be_positional_only(name):
    with pytest.raises(ka.CompileError, match="positional-only"):
        ka.kernel(eval(f"lambda x, {name}: None"))


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((), {}, "no value for 'x'"),
        ((1, 2, 3), {}, "takes 3 positional"),
        ((1,), {"x": 1}, "two values"),
        ((1,), {"work_group": 1}, "Did you mean 'workgroup'"),
        ((1,), {"ndrange": None}, "needs a range"),
        ((1,), {"ndrange": -1}, "negative"),
        ((1,), {"ndrange": 4.0}, "float"),
        ((1,), {"workgroup": (2, 2)}, "2 axes"),
        ((1,), {"ndrange": ka.NDRange(4, 2), "workgroup": 4}, "differs"),
        ((1,), {"workgroup": 1 << 70}, "smaller workgroup"),
        ((1,), {"stream": 0}, "stream"),
        (({1.0},), {}, "x is a set"),
        ((1 << 64,), {}, "65 bits"),
        ((np.ma.zeros(4),), {}, "mask"),
        ((np.zeros(4, object),), {}, "dtype object"),
        ((np.zeros(4, "M8[s]"),), {}, "datetime64"),
        ((np.timedelta64(1, "s"),), {}, "timedelta64"),
    ],
)
def test_bad_launches_name_the_calling_line(scale, args, options, message):
    with pytest.raises(ka.LaunchError, match=message) as caught:
        scale(np.zeros(4), *args, **{"ndrange": 4} | options)
    assert caught.value.location.file == __file__ and "scale(np.zeros(4), *args" in str(caught.value)


def test_compile_errors_show_no_internals():
    @ka.kernel
    def broken(y):
        y[0] = missing  # noqa: F821

    with pytest.raises(ka.CompileError) as caught:
        broken(np.zeros(1), ndrange=1)
    shown = "".join(traceback.format_exception(caught.value))
    assert "y[0] = missing" in shown and "frontend" not in shown


def test_scalars_arrive_exactly(ka_backend):
    @ka.kernel
    def store(outs, values):
        for out, value in zip(outs, values):
            out[0] = value

    values = (True, -(1 << 63), (1 << 64) - 1, 0.1, 1 - 2j, np.int8(-3), np.float16(0.1), np.complex64(0.1 + 2j))
    outs = tuple(np.zeros(1, np.asarray(value).dtype) for value in values)
    store(outs, values, ndrange=1, backend=ka_backend)
    assert [out[0] for out in outs] == list(values)


def test_ranges_with_offsets_and_steps(ka_backend):
    out, expected = np.zeros((6, 9)), np.zeros((6, 9))
    add_one(ka.offset(out, (0, -2)), ndrange=(range(4, 0, -1), range(-2, 7, 2)), backend=ka_backend)
    expected[1:5, ::2] = 1
    for empty in ((4, 0), (0, 4), (range(3, 3), 1)):
        add_one(out, ndrange=empty, backend=ka_backend)
    assert_array_equal(out, expected)


def test_all_forms_share_one_compile(scale, ka_backend):
    y, x = ka_backend.zeros(8), ka_backend.asarray(np.arange(8.0))
    fixed = scale.specialize(y, x, 1.0, ndrange=8)
    assert not y.numpy().any() and len(scale.overloads) == 1
    before = builds()
    fixed(y, x, 3.0)
    assert_array_equal(y.numpy(), 3 * np.arange(8.0))
    scale(y[:5], x, ndrange=5)
    scale.forall(1)(y[::2][:1], x[3:], a=4.0)
    scale.bind(backend=ka_backend.name)(np.zeros(0), np.zeros((1, 3)).T[0], ndrange=0)
    assert y.tolist() == [12, 2, 4, 6, 8, 15, 18, 21]
    assert builds() == before and len(scale.overloads) == 1 and fixed.overloads is scale.overloads


def test_a_specialised_kernel_keeps_its_types_and_notices_the_rest(scale):
    y, x = np.zeros(4), np.arange(8.0)
    fixed = scale.specialize(y, x, ndrange=4)
    for args in ((y, x.astype("f4")), (y, x, 2), (y, x, np.float64(2)), (y, x[None])):
        with pytest.raises(ka.LaunchError, match="specialised for"):
            fixed(*args)
    with pytest.raises(ka.LaunchError, match="ndrange is fixed"):
        fixed(y, x, ndrange=3)
    fixed(y, x[::2], ndrange=range(4))
    fixed(y, y)
    assert y.tolist() == [0, 8, 16, 24] and len(scale.overloads) == 3


def test_changed_globals_are_used_and_old_code_is_kept(monkeypatch):
    @ka.kernel
    def gravity(y):
        y[0] = params.g

    y = np.zeros(1)
    fixed = gravity.specialize(y, ndrange=1)
    before = builds()
    for g in (9.8, 1.0, 9.8):
        monkeypatch.setattr(params, "g", g)
        fixed(y)
        assert y[0] == g
    assert builds() == before + 1 and len(gravity.overloads) == 1


def test_inspect_launches_nothing(scale, ka_backend):
    y = ka_backend.zeros(4)
    texts = [scale.inspect(y, np.ones(4), stage=stage, ndrange=4, backend=ka_backend) for stage in ("ir", "source")]
    assert "store" in texts[0] and texts[1].strip() and not y.numpy().any()
    with pytest.raises(ka.LaunchError, match="'asm'"):
        scale.inspect(y, y, stage="ptx", ndrange=4)


def test_a_fault_is_raised_once_and_the_backend_goes_on(ka_backend):
    y = ka_backend.zeros(4)
    with pytest.raises(ka.KernelIndexError, match="index 4"):
        add_one(y, ndrange=5)
        y.numpy()
    y.fill(0)
    add_one(y, ndrange=4)
    assert y.tolist() == [1] * 4


def test_four_threads_compile_once(scale, ka_backend):
    outs, start, before = [np.zeros(50) for _ in range(4)], threading.Barrier(4), builds()

    def work(n):
        start.wait()
        for _ in range(8):
            scale(outs[n], np.ones(50), float(n), ndrange=50, backend=ka_backend)

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert [set(out) for out in outs] == [{0}, {1}, {2}, {3}] and builds() - before == (ka_backend.name != "debug")


def test_arguments_are_not_kept_alive(scale, ka_backend):
    y, x = ka_backend.zeros(4), np.ones(4)
    fixed = scale.specialize(y, x, ndrange=4, backend=ka_backend)
    for _ in range(10):
        fixed(y, x)
    ka_backend.synchronize()
    references = [weakref.ref(y), weakref.ref(x)]
    del y, x
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_defining_and_dropping_kernels_keeps_memory_flat():
    def rounds(count):
        for _ in range(count):

            @ka.kernel
            def fresh(y):
                y[0] = 1

            for _ in range(5):
                fresh(np.zeros(1), ndrange=1)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    rounds(5)
    tracemalloc.start()
    try:
        first = rounds(20)
        assert rounds(100) - first < 50_000
    finally:
        tracemalloc.stop()


def test_kernels_pickle(scale):
    step = 3

    @ka.kernel(boundscheck=False)
    def local(y, f):
        y[ka.global_id()] += f(step)

    y = np.zeros(2)
    assert pickle.loads(pickle.dumps(add_one)) is add_one
    forms = [add_one.forall(2), scale.bind("cpu", 2, 2), local.specialize(y, abs, ndrange=2)]
    bound, by_function, specialised = pickle.loads(pickle.dumps(forms))
    bound(y)
    by_function(y, y)
    specialised(y, abs)
    assert y.tolist() == [5, 5] and not specialised.options.boundscheck
    with pytest.raises(ka.LaunchError, match="specialised"):
        specialised(y, round)


def test_a_kernel_can_be_a_method():
    @dataclass
    class Model:
        state: np.ndarray

        @ka.kernel
        def step(self, by):
            self.state[ka.global_id()] += by

    model = Model(np.zeros(2))
    model.step(2, ndrange=2)
    assert model.state.tolist() == [2, 2]

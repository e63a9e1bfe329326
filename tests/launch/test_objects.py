"""A kernel sees in an object what Python sees, at the first launch and once launches are native."""

import enum
import gc
import threading
import weakref
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, replace
from functools import cached_property
from types import SimpleNamespace
from typing import ClassVar, NamedTuple

import numpy as np
import pytest

import ka
from ka.launch import calls
from ka.launch.native import plans

attrs = pytest.importorskip("attrs")


@pytest.fixture
def agree(ka_backend, monkeypatch):
    """`agree(f, *args)` launches `f` until it is warm, and gives a check to call after each change."""
    run, in_python = calls.run, []
    monkeypatch.setattr(calls, "run", lambda call: in_python.append(run(call)))
    submit = plans.submit
    monkeypatch.setattr(plans, "submit", lambda launch: in_python.append(submit(launch)))
    out = ka_backend.zeros(1)
    has_native_entry = ka_backend.name.startswith(("cpu", "cuda"))

    def start(f, *args, native=True):
        @ka.kernel
        def evaluate(out, *args):
            out[0] = f(*args)

        def check(*others):
            given = others or args
            for launch in range(200 if has_native_entry and native else 2):
                in_python.clear()
                evaluate(out, *given, ndrange=1)
                assert out.numpy()[0] == pytest.approx(float(f(*given)), rel=1e-14)
                if launch >= 40 and not in_python:
                    break
            assert not (has_native_entry and native and in_python), "the launch never became native"
            return out.numpy()[0]

        check()
        check.kernel = evaluate
        return check

    return start


class Plain:
    def __init__(self, **members):
        for name, value in members.items():
            setattr(self, name, value)


class Slotted:
    __slots__ = ("a", "b")
    __init__ = Plain.__init__


@attrs.define
class Defined:
    a: float
    b: object


@dataclass
class Data:
    a: float
    b: object = None


class AttrDict(dict):
    def __getattr__(self, name):
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    __setattr__ = dict.__setitem__


@pytest.mark.parametrize("cls", [Plain, Slotted, SimpleNamespace, Defined, Data, AttrDict])
def test_numbers_in_members_are_run_time_values(agree, cls):
    p = cls(a=1.5, b=[cls(a=2, b=None), {"k": (3.0, 4.0)}])
    check = agree(lambda p: p.a * p.b[0].a + p.b[-1]["k"][1] + len(p.b), p)
    builds = sum(ka.stats())
    p.a, p.b[0].a, p.b[1] = 2.5, 7, {"other": 0, "k": (0.0, 1.0)}
    assert check() == 20.5
    assert sum(ka.stats()) == builds and len(check.kernel.overloads) == 1
    p.b.insert(1, None)
    assert check() == 21.5


@pytest.mark.parametrize("cls", [Plain, Data])
def test_members_that_are_not_read_may_be_anything(agree, cls):
    p = cls(a=2.0)
    with open(__file__) as file:
        p.others = [file, threading.Lock(), np.array([None]), np.ma.ones(2), 1 << 80, {1, 2}, list(range(100_000))]
        p.elsewhere = [backend.zeros(1) for backend in ka.backends()]
        p.b = Plain(parent=p, mixed=(5.0, file, np.array([None])))
        assert agree(lambda p: p.b.parent.b.parent.a + p.b.mixed[0] + p.others[-1][7], p)() == 14


def test_a_kernel_is_a_method_of_any_class(ka_backend):
    class Model:
        def __init__(self):
            self.u, self.new, self.rate = ka_backend.ones(4), ka_backend.zeros(4), 2.0
            self.me = self

        @property
        def inner(self):
            return self.u[1:]

        def grown(self, x):
            return self.rate * x

        @ka.kernel
        def step(self):
            i = ka.global_id()
            self.me.new[i] = self.grown(self.inner[i % 3])

    model = Model()
    for _ in range(45):
        model.step(ndrange=4)
        model.u, model.new = model.new, model.u
    assert model.u.tolist() == [2.0**45] * 4


def test_bound_methods_and_callable_objects(agree):
    class Line(Plain):
        def __call__(self, x):
            return self.slope * x

        def twice(self, x):
            return 2 * self(x)

    line = Line(slope=2.0)
    check = agree(lambda f, g: f(3.0) + g(1.0), line, line.twice)
    line.slope = 3.0
    assert check() == 15 and len(check.kernel.overloads) == 1


def test_a_callable_may_need_its_members_at_compile_time(agree):
    class Head(Plain):
        def __call__(self, values):
            return sum(values[: self.count])

    head = Head(count=2)
    check = agree(lambda f: f((1, 2, 4)), head)
    head.count = 3
    assert check() == 7


@pytest.mark.parametrize("decorate", [dataclass, lambda cls: cls])
def test_instance_before_class(agree, decorate):
    @decorate
    class Forces:
        drag = None
        weights = (1.0, 2.0)

        def total(self):
            return sum(self.weights) + (0 if self.drag is None else self.drag.a)

    p = Forces()
    check = agree(lambda p: p.total(), p)
    p.drag = Data(10.0)
    assert check() == 13
    p.weights = [5.0]
    assert check() == 15
    del p.drag
    assert check() == 5
    p.total = lambda: 99
    assert check() == 99


def test_attributes_of_a_named_tuple(agree):
    class Pair(namedtuple("Pair", "a b")):
        scale = 1.0

    p = Pair(2.0, 3.0)
    check = agree(lambda p: p.scale * p.a + p[1] + sum(p), p)
    p.scale = 10.0
    assert check() == 28


def test_cached_properties(agree):
    @dataclass
    class Grid:
        dx: float

        @cached_property
        def inverse(self):
            return 1 / self.dx

    grid = Grid(0.5)
    check = agree(lambda grid: grid.inverse, grid)  # Python stores it after the first launch
    grid.dx = 0.25
    assert check() == 2
    del grid.inverse
    assert check() == 4
    grid.inverse = 7.0
    assert check() == 7


def test_python_runs_a_lookup_that_cannot_be_compiled(agree):
    class Solver(Plain):
        @property
        def determinant(self):
            with self.lock:
                return float(np.linalg.det(np.array(self.rows)))

        def __getitem__(self, name):
            try:
                return self.table[name]
            except KeyError:
                return -1.0

    p = Solver(rows=[[2.0, 0], [0, 3.0]], lock=threading.Lock(), table={"a": 1.0})
    check = agree(lambda p: p.determinant + p["a"] + p["b"], p)
    p.rows[0][0], p.table["b"] = 4.0, 5.0
    assert check() == pytest.approx(18) and len(check.kernel.overloads) == 1


def test_getattr_hooks_and_descriptors(agree):
    class Doubled:
        def __get__(self, instance, owner):
            return 2 * instance.inner.a

    class Wrapper(Plain):
        doubled = Doubled()

        def __getattr__(self, name):
            return getattr(self.inner, name)

    class Shouting(Plain):
        def __getattribute__(self, name):
            return object.__getattribute__(self, name.upper() if name == "a" else name)

    p = Wrapper(inner=Data(3.0))
    check = agree(lambda p, q: p.a + p.doubled + getattr(p, "z", 100) + q.a, p, Shouting(a=0.0, A=1000.0))
    p.inner.z = 0
    assert check() == 1009
    p.a = 4.0
    assert check() == 1010


@pytest.mark.parametrize("cls", [Data, Plain, Slotted, AttrDict])
def test_a_default_yields_to_an_attribute_that_appears(agree, cls):
    p, name = cls(a=1.0), "b" if cls is Slotted else "scale"
    check = agree(lambda p: getattr(p, name, 1.0) + 10 * hasattr(p, name), p)
    setattr(p, name, 5.0)
    assert check() == 15


def test_changes_to_a_class(agree):
    class Base(Plain):
        g: ClassVar = 1

        def f(self):
            return 10

        @property
        def h(self):
            return 100

    class Model(Base):
        pass

    check = agree(lambda p: p.g + p.f() + p.h + getattr(p, "extra", 0) + (1000 if p else 0), Model())
    changes = {"g": 2, "f": lambda self: 20, "h": property(lambda self: 200), "extra": 0.5, "__bool__": lambda p: False}
    for (name, value), expected in zip(changes.items(), (1112, 1122, 1222, 1222.5, 222.5)):
        setattr(Model, name, value)
        assert check() == expected


def test_changes_to_the_class_of_a_tuple_or_of_what_a_kernel_builds(agree):
    class Pair(NamedTuple):
        a: float

    @dataclass
    class Made:
        a: float

    check = agree(lambda p: getattr(p, "k", 1) + getattr(Made(p.a), "k", 10), Pair(1.0))
    Pair.k = 2
    assert check() == 12
    Made.k = 20
    assert check() == 22


def test_a_class_keeps_constants_and_shares_arrays(ka_backend, agree):
    class Stencil:
        width = 2
        weights = ka_backend.ones(2)

    assert agree(lambda p: sum((1, 2, 4)[: p.width]) + len(p.weights), Stencil())() == 5


def test_changed_defaults(ka_backend):
    def helper(a=1.0, *, b=10.0):
        return a + b

    @ka.kernel
    def total(out, c=100.0, *, d=1000.0):
        out[0] = helper() + c + d

    out = ka_backend.zeros(1)
    for change, expected in [
        (lambda: None, 1111),
        (lambda: setattr(helper, "__defaults__", (2.0,)), 1112),
        (lambda: setattr(helper, "__kwdefaults__", {"b": 20.0}), 1122),
        (lambda: helper.__kwdefaults__.update(b=30.0), 1132),
        (lambda: setattr(total.function, "__defaults__", (200.0,)), 1232),
        (lambda: setattr(total.function, "__kwdefaults__", {"d": 2000.0}), 2232),
        (lambda: total.function.__kwdefaults__.update(d=3000.0), 3232),
        (lambda: setattr(total, "__defaults__", (300.0,)), 3332),
    ]:
        change()
        for _ in range(45):
            total(out, ndrange=1)
            assert out.numpy()[0] == expected


class Doubling(dict):
    def __getitem__(self, key):
        return 2 * super().__getitem__(key)


class Falling(dict):
    def __missing__(self, key):
        return self["a"] + 1

    def get(self, key, default=None):
        return -1.0


class OneBased(list):
    def __getitem__(self, index):
        return list.__getitem__(self, index - 1)


class Periodic(tuple):
    def __getitem__(self, index):
        return super().__getitem__(index % len(self))

    def __iter__(self):
        return iter((self[1], self[2]))


class Grid(NamedTuple):
    values: tuple
    shift: int

    def __getitem__(self, index):
        return self.values[index + self.shift]


@pytest.mark.parametrize(
    ("f", "p"),
    [
        (lambda p: p["a"] + p.get("a") + sum(p.values()) + ("a" in p), Doubling(a=3.0)),
        (lambda p: p["z"] + p.get("a") + isinstance(p, Falling), Falling(a=3.0)),
        (lambda p: p[1] + len(p) + sum(p), OneBased([3.0, 4.0])),
        (lambda p: p[7] + 10 * list(p)[0] + len(p), Periodic((3.0, 4.0))),
        (lambda p: p[0] + p.shift, Grid((3.0, 4.0), 1)),
        (lambda p: p["z"] + p[1], defaultdict(lambda: 5.0, {1: 2.0})),
        (lambda p: sum(n * p[key] for n, key in enumerate(p)), OrderedDict(b=1.0, a=2.0)),
        (lambda p: p["a"] + len(p) + ("b" in p) + sum(p[key] for key in p), UserDict(a=2.0)),
    ],
)
def test_subclasses_of_containers(agree, f, p):
    agree(f, p)
    if not isinstance(p, defaultdict | UserDict):
        agree(lambda: f(p), native=False)


class Mode(enum.IntEnum):
    SLOW = 1
    FAST = 2

    def doubled(self):
        return 2 * self


class Angle(float):
    def __add__(self, other):
        return (float(self) + other) % 360

    def __rmul__(self, other):
        return -super().__mul__(other)


def test_subclasses_of_numbers(agree):
    check = agree(lambda m: isinstance(m, Mode) + 10 * (m is Mode.FAST) + 100 * m.value + m.doubled(), Mode.SLOW)
    assert check(Mode.FAST) == 215 and len(check.kernel.overloads) == 1
    check = agree(lambda m: isinstance(m, Mode) + 2 * isinstance(m, int) + 4 * (type(m) is int), Mode.SLOW)
    assert check(1) == 6
    assert agree(lambda m: m.name == "FAST", Mode.SLOW)(Mode.FAST) == 1
    assert agree(lambda m, c: isinstance(m if c else Mode.FAST, Mode), Mode.SLOW, True)() == 1
    assert agree(lambda a: (a + 20) + 2.0 * a + a * 3 + isinstance(a, Angle), Angle(350))() == 361


def test_identity_and_equality(agree):
    closed, a = Plain(), Plain(x=1.0)
    check = agree(
        lambda p, q: (p.edge is closed) + 2 * (p.grid is q) + 4 * (p.grid == q), Plain(edge=closed, grid=a), a
    )
    assert check(Plain(edge=Plain(), grid=a), Plain(x=1.0)) == 0
    assert (
        agree(lambda p, q: p == q, SimpleNamespace(x=1), SimpleNamespace(x=1))(*[SimpleNamespace(x=x) for x in (1, 2)])
        == 0
    )


@pytest.mark.parametrize("cls", [Plain, Data])
def test_objects_chosen_at_run_time(agree, cls):
    class Body(cls):
        def energy(self):
            return self.a**2

        @property
        def half(self):
            return self.a / 2

    bodies = [Body(a=float(n), b=n) for n in range(60)]
    check = agree(lambda bodies, k: bodies[k].energy() + bodies[k - 1].b + bodies[k].half, bodies, 4)
    assert check(bodies, 50) == 2574


def test_an_argument_is_carried_round_a_loop(agree):
    class Vector:
        def __init__(self, x):
            self.x = x

        def __add__(self, other):
            return Vector(self.x + other.x)

    def added(v, p, n):
        total = v
        for _ in range(n):
            total, p = total + v, replace(p, a=p.a * 2)
        return total.x + p.a

    assert agree(added, Vector(2.0), Data(1.0), 3)() == 16


def test_arrays_that_are_read_decide_the_backend(ka_backend):
    @ka.kernel
    def fill(p):
        p.u[0] = 2

    p = Plain(**{backend.name: backend.zeros(1) for backend in ka.backends()}, u=ka_backend.zeros(1))
    fill(p, ndrange=1)
    assert p.u.tolist() == [2] and {signature.backend for signature in fill.overloads} == {ka_backend.name}


def test_a_launch_keeps_no_argument_alive():
    @ka.kernel
    def fill(p):
        p.u[0] = 1

    gc.disable()
    try:
        for _ in range(10):
            p = Plain(u=np.zeros(1))
            alive = weakref.ref(p.u)
            fill(p, ndrange=1)
            del p
            assert alive() is None
    finally:
        gc.enable()


class Metres(float):
    units = "m"


class Broken:
    @property
    def a(self):
        with threading.Lock():
            raise OSError


@pytest.mark.parametrize(
    ("p", "error", "message"),
    [
        (Plain(a=np.array([None])), ka.LaunchError, r"argument p\.a cannot be passed.*dtype object"),
        (Plain(a=np.ma.ones(1)), ka.LaunchError, "mask"),
        (Plain(a=Metres(2)), ka.LaunchError, r"units \(m\)"),
        (Plain(a=1 << 70), ka.LaunchError, "71 bits"),
        (Plain(aa=1), ka.CompileError, "no attribute 'a'.*Did you mean 'aa'"),
        (Plain(a=threading.Lock()), ka.CompileError, "lock"),
        (Plain(a=[1.0] * 5000), ka.CompileError, r"5,000 members of p\.a.*np\.array"),
        (Broken(), ka.CompileError, "`with` is not supported.*OSError"),
    ],
)
def test_a_bad_member_is_named_where_it_is_used(p, error, message):
    @ka.kernel
    def use(out, p):
        out[0] = p.a[ka.global_id()]

    with pytest.raises(error, match=message) as caught:
        use(np.zeros(1), p, ndrange=1)
    assert "out[0] = p.a[" in str(caught.value)


def test_a_kernel_cannot_change_an_object():
    @ka.kernel
    def advance(p):
        p.time += 1

    with pytest.raises(ka.CompileError, match="it is an argument"):
        advance(Plain(time=0.0), ndrange=1, backend="cpu")


def test_a_specialised_kernel_checks_the_members_that_it_reads():
    @ka.kernel
    def copy(out, p):
        out[0] = p.a

    out = np.zeros(1)
    fixed = copy.specialize(out, Plain(a=1.0), ndrange=1)
    fixed(out, Plain(a=2.0, unread="x"))
    assert out[0] == 2
    with pytest.raises(ka.LaunchError, match=r"p\.a is a Python int, but .* a Python float"):
        fixed(out, Plain(a=2))


def test_autoreload_follows_edits(python):
    pytest.importorskip("IPython")
    script = """
    import os, pathlib
    from IPython.core.interactiveshell import InteractiveShell

    TEXT = '''
    import ka

    def rate():
        return {rate}

    @ka.kernel
    def grow(y{more}):
        y[ka.global_id()] = rate() + {term}

    class Model:
        @ka.kernel
        def fill(self, y):
            y[0] = {rate}
    '''
    shell = InteractiveShell.instance()
    cell = lambda text: shell.run_cell(text).raise_error()
    edits = [(1, "", 10), (1, "", 20), (2, "", 20), (2, ", c=30", "c"), (3, "", 40)]
    for n, (rate, more, term) in enumerate(edits):
        pathlib.Path("model.py").write_text(TEXT.format(rate=rate, more=more, term=term))
        os.utime("model.py", (2e9 + 10 * n,) * 2)
        if not n:
            cell("%load_ext autoreload\\n%autoreload 2")
            cell("import ka, numpy as np\\nfrom model import grow, Model\\ny = np.zeros(3); one = grow.forall(1)")
            cell("model = Model()\\n@ka.kernel\\ndef outer(y):\\n    grow(y)")
        cell("for _ in range(45): one(y); outer(y[1:], ndrange=1); model.fill(y[2:], ndrange=1)")
        cell("print(*y.astype(int))")
    """
    lines = python(script, IPYTHONDIR="ipython").stdout.splitlines()
    assert lines == ["11 11 1", "21 21 1", "22 22 2", "32 32 2", "43 43 3"]


def test_an_object_that_passes_on_dlpack_is_an_array():
    class Forwards:
        def __init__(self, array):
            self.array = array

        def __getattr__(self, name):
            if "dlpack" not in name:
                raise AttributeError(name)
            return getattr(self.array, name)

    @ka.kernel
    def increment(x):
        x[ka.global_id()] += 1

    x = np.zeros(3)
    increment(Forwards(x), ndrange=3)
    increment(SimpleNamespace(__dlpack__=x.__dlpack__, __dlpack_device__=x.__dlpack_device__), ndrange=3)
    assert x.tolist() == [2, 2, 2]


@pytest.mark.parametrize("off", [False, np.False_])
@pytest.mark.parametrize("unused", [{}, {"forcing": None}])
def test_a_flag_may_turn_off_a_branch_that_could_not_be_compiled(agree, ka_backend, off, unused):
    model = Plain(is_forced=off, **unused)
    check = agree(lambda m: m.forcing[1] if m.is_forced else 5.0, model)
    model.is_forced = True
    with pytest.raises(ka.CompileError, match="forcing|None"):
        check()
    model.forcing = (1.0, 2.0)
    assert check() == 2
    model.is_forced, model.forcing = off, None
    assert check() == 5


def test_the_error_is_not_about_a_branch_that_a_flag_turns_off(agree):
    with pytest.raises(ka.CompileError, match="no attribute 'typo'"):
        agree(lambda m: (m.forcing[1] if m.is_forced else 5.0) + m.typo, Plain(is_forced=False, forcing=None))


@attrs.frozen
class Frozen:
    x: float
    _y: float = attrs.field(default=1.0, converter=float)

    def __add__(self, other):
        return Frozen(self.x + other.x, self._y * other._y)


def test_a_kernel_makes_frozen_attrs_instances_and_namespaces(agree):
    assert agree(lambda a, b: (a + b).x + (a + b)._y, Frozen(1.0, 2), Frozen(3.0, 4))() == 12
    assert agree(lambda a: attrs.evolve(a, y=7)._y + attrs.evolve(a, y=7).x, Frozen(1.0))() == 8
    assert agree(lambda a: SimpleNamespace(t=2 * a.x).t, Frozen(3.0))() == 6


def test_a_deque_is_read_at_each_launch(agree):
    levels = deque([1.0], maxlen=2)
    check = agree(lambda m: 10 * m.levels[-1] + sum(x for x in m.levels) + len(m.levels), Plain(levels=levels))
    levels.append(2.0)
    assert check() == 25
    levels.append(4.0)
    assert check() == 48


def test_a_kernel_method_calls_the_one_that_it_overrides(ka_backend):
    class Base(Plain):
        @ka.kernel
        def step(self):
            self.u[ka.global_id()] *= 2

    class Forced(Base):
        @ka.kernel
        def step(self):
            super().step()
            self.u[ka.global_id()] += 1

    model = Forced(u=ka_backend.ones(2))
    model.step(ndrange=2)
    assert model.u.tolist() == [3, 3]
    with pytest.raises(ka.LaunchError, match="give it to any other form"):
        model.step.forall(2)()
    model.step.forall(2)(model)
    assert model.u.tolist() == [7, 7]

"""Source as people write it, and what a kernel reads from outside itself."""

import importlib
import linecache
import math
import os
import subprocess
import sys
import types

import numpy as np
import pytest

import ka
from ka.compiler.frontend import static_key, trace
from ka.signature import ArraySpec, Options, Space


def result(kernel, backend):
    out = np.zeros(1)
    kernel(out, ndrange=1, backend=backend)
    return out[0]


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def load(name, text):
        (tmp_path / f"{name}.py").write_bytes(text.encode())
        importlib.invalidate_caches()
        names.append(name)
        return importlib.import_module(name)

    yield load
    for name in names:
        del sys.modules[name]


ODD_SOURCE = '''\ufefffrom __future__ import annotations
import ka
from ka import language as lang
one, two = (lambda x: x + 1), (
\tlambda x: x + 2); three = lambda x: (lambda y: y * 3)(x)
if True:
\tclass Holder:
\t\t@staticmethod
\t\t@ka.kernel(
\t\t\tboundscheck=True,
\t\t)
\t\tdef noyau(résultat: Undefined) -> None:
\t\t\t"""Docstring
at the margin."""
# a comment at the margin
\t\t\tdef inner(ρ: Undefined): return ρ
\t\t\thalf: float = 0.5; kernel = local = lang.global_id()
\t\t\trésultat[local] = inner(half) + kernel + \\
one(0) + 10 * two(0) + 100 * three(1)
'''.replace("\n", "\r\n")


def test_tabs_crlf_bom_accents_keywords_and_lambdas(load, ka_backend):
    assert result(load("odd_source", ODD_SOURCE).Holder.noyau, ka_backend) == 321.5


def test_a_lambda_is_told_from_those_around_it(interpreter):
    kernel = (lambda: ka.kernel(lambda out, f=lambda out: 3: ka.atomic_add(out, 0, 2)))()
    assert result(kernel, interpreter) == 2


def test_an_edited_file_never_changes_what_runs(load, tmp_path, interpreter):
    load("edited_helpers", "def value():\n    return 1\n\ndef other():\n    return 3\n")
    passed = load("edited_passed", "def value():\n    return 1\n").value
    text = "import ka, edited_helpers\n@ka.kernel\ndef k(out):\n    out[0] = edited_helpers.value() + 10\n"
    module = load("edited_kernels", text)
    unseen = load("edited_unseen", "def value():\n    return 1\n").value
    for name in ("edited_helpers", "edited_kernels", "edited_passed", "edited_unseen"):
        path = tmp_path / f"{name}.py"
        path.write_text(path.read_text().replace("1", "2"))
    assert result(module.k, interpreter) == 11
    assert result(ka.kernel(lambda out: out.fill(passed())), interpreter) == 1

    @ka.kernel
    def late(out):
        out[0] = unseen()

    with pytest.raises(ka.CompileError, match="changed since it was imported"):
        result(late, interpreter)


CELL = "import ka\n@ka.kernel\ndef k(out):\n    out[ka.global_id()] = 7\n"


def test_a_notebook_cell_and_a_function_without_source(interpreter, monkeypatch):
    scope = {}
    exec(CELL, scope)
    with pytest.raises(ka.CompileError, match="no source.*Define it in a file"):
        result(scope["k"], interpreter)
    monkeypatch.setitem(linecache.cache, "<cell-1>", (len(CELL), None, CELL.splitlines(True), "<cell-1>"))
    exec(compile(CELL.replace("import ka", ""), "<cell-1>", "exec"), scope)  # as IPython does: one statement alone
    assert result(scope["k"], interpreter) == 7


def test_python_dash_c():
    script = CELL + "import numpy\nout = numpy.zeros(1)\nk(out, ndrange=1, backend='cpu')\nprint(out[0])"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-Bc", script], env=environment, text=True) == "7.0\n"


def test_a_users_module_may_have_a_standard_name(load, interpreter, monkeypatch):
    monkeypatch.delitem(sys.modules, "wave", raising=False)
    wave = load("wave", "SPEED = 1\ndef speed():\n    return SPEED\n")

    @ka.kernel
    def read(out):
        out[ka.global_id()] = wave.speed() + wave.SPEED + ka.global_id()

    assert result(read, interpreter) == 2
    wave.SPEED = 5
    assert result(read, interpreter) == 10


GAIN = 1


def test_each_launch_sees_changed_globals_attributes_and_items(interpreter, monkeypatch):
    class Parameters:
        g = 1

        @property
        def doubled(self):
            return 2 * self.g

    def helper(default=0):
        return default

    params, weights, named, shift = Parameters(), [0], {"x": 0}, 0

    @ka.kernel
    def read(out):
        out[0] = GAIN + params.doubled + sum(weights) + named["x"] + shift + helper() + abs(-1)

    assert result(read, interpreter) == 4
    monkeypatch.setitem(globals(), "GAIN", 2)
    assert result(read, interpreter) == 5
    params.g = 9.5
    assert result(read, interpreter) == 22
    weights.append(1)
    assert result(read, interpreter) == 23
    named["x"] = 1
    assert result(read, interpreter) == 24
    shift = 1
    assert result(read, interpreter) == 25
    helper.__defaults__ = (1,)
    assert result(read, interpreter) == 26
    helper = lambda: 2  # noqa: E731
    assert result(read, interpreter) == 27
    monkeypatch.setitem(globals(), "abs", lambda x: 2)
    assert result(read, interpreter) == 28


def test_guards_hold_for_equal_values_and_nan():
    params = types.SimpleNamespace(missing=math.nan, scale=float("2.5"), unread=1)

    def kernel(a):
        a[0] = params.missing + params.scale

    guards = trace(kernel, {"a": ArraySpec(np.dtype("f4"), 1, True)}, Space(1, True, (1,), False), Options()).guards
    params.missing, params.scale, params.unread = float("nan"), float("2.5"), 2
    assert guards.hold()
    params.scale = np.float64(2.5)
    assert not guards.hold()


def test_static_keys():
    def scaler(factor):
        return lambda x: factor * x

    def recursive():
        return recursive()

    assert static_key(scaler(2.0)) == static_key(scaler(2.0)) and static_key(math.nan) == static_key(float("nan"))
    different = [1, 1.0, True, np.int64(1), 0.0, -0.0, (1,), (1.0,), [1], "1", scaler(1), scaler(1.0), recursive]
    assert len({static_key(value) for value in different}) == len(different)

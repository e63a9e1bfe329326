import itertools
import math
import operator
import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

import ka


def test_a_breakpoint_stops_in_the_users_frame(monkeypatch):
    stops = []

    def hook():
        frame = sys._getframe(1)
        stops.append((frame.f_code.co_filename, frame.f_lineno, dict(frame.f_locals), threading.current_thread()))

    def body(a):
        i = ka.global_id()
        doubled = 2 * a[i]
        breakpoint()
        a[i] = doubled

    monkeypatch.setattr(sys, "breakpointhook", hook)
    ka.kernel(body)(np.float32([1, 2]), ndrange=2, backend="debug")
    assert [(names["i"], names["doubled"]) for _, _, names, _ in stops] == [(0, 2), (1, 4)]
    file, line, names, thread = stops[0]
    assert (file, line, set(names)) == (__file__, body.__code__.co_firstlineno + 3, {"a", "i", "doubled"})
    assert thread is threading.current_thread()


def test_pdb_works_after_a_barrier(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        textwrap.dedent("""
        import numpy as np, ka

        @ka.kernel
        def swap(a):
            i = ka.global_id()
            other = a[1 - i]
            ka.barrier()
            if i == 1:
                breakpoint()
            a[i] = other

        a = np.array([10, 20])
        swap(a, ndrange=2, workgroup=2, backend="debug")
        print(a)
        """)
    )
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONBREAKPOINT": ""}
    commands = "p 'seen', i, int(other), int(a[0])\ncontinue\n"
    done = subprocess.run([sys.executable, script], input=commands, env=env, capture_output=True, text=True, timeout=60)
    assert "('seen', 1, 10, 20)" in done.stdout and "[20 10]" in done.stdout, done.stdout + done.stderr


@dataclass(frozen=True)
class Ratio:
    top: float
    bottom: float

    @property
    def value(self):
        return self.__divide()

    def __divide(self):
        return self.top / self.bottom

    def __mul__(self, factor):
        return Ratio(self.top / factor, self.bottom)

    def __call__(self):
        return math.sqrt(-self.top)


def test_kernel_rules_hold_in_everything_that_a_kernel_reaches():
    import numba

    @numba.njit
    def inverse(x):
        return 1 / x

    @ka.kernel
    def reach(out, ratio, zero):
        out[0] = ratio.value
        out[1] = (ratio * zero).top
        out[2] = ratio()
        out[3] = inverse(-zero)
        out[4] = (lambda x: math.log(x))(zero)
        out[5] = sum(top / zero for top in (1, 2))

    out = np.zeros(6)
    reach(out, Ratio(1.0, 0.0), 0.0, ndrange=1, backend="debug")
    np.testing.assert_array_equal(out, [np.inf, np.inf, np.nan, -np.inf, -np.inf, np.inf])


def test_run_time_integers_wrap_and_constants_do_not():
    @ka.kernel
    def integers(out, scaled, small, n):
        h = 1
        for _ in range(n):
            h = h * 31 + 7
        out[0] = h
        out[1] = small[0] + n
        bits = 64
        for k in ka.unroll(range(25, 26)):
            scaled[0] = float(n) / (1 << bits) / (10**k // 5**k)

    out, scaled = np.zeros(2, np.int64), np.zeros(1)
    integers(out, scaled, np.int8([100]), 300, ndrange=1, backend="debug")
    exact = 31**300 + 7 * (31**300 - 1) // 30
    assert out.tolist() == [(exact + 2**63) % 2**64 - 2**63, 400 - 512]
    assert scaled[0] == 300 / 2**89


def test_math_keeps_its_operands_type():
    @ka.kernel
    def root(out, x):
        out[0] = math.sqrt(x[0]) * x[1]

    out = np.zeros(1)
    root(out, np.float32([2, 1]), ndrange=1, backend="debug")
    assert out[0] == float(np.sqrt(np.float32(2))) != math.sqrt(2)


def test_a_local_array_is_one_for_each_place_in_the_unrolled_code():
    def counter():
        cell = ka.local_array(1, np.int32)
        cell[0] += 1
        return cell[0]

    @ka.kernel
    def count(out, n):
        for k in range(n):
            out[0, k] = counter()
        for k in ka.unroll(range(3)):
            out[1, k] = counter()

    out = np.zeros((2, 3), np.int32)
    count(out, 3, ndrange=1, workgroup=1, backend="debug")
    assert out.tolist() == [[1, 2, 3], [1, 1, 1]]


def test_bounds_are_checked_even_when_the_kernel_says_not_to():
    @ka.kernel(boundscheck=False)
    def previous(a):
        i = ka.global_id()
        a[i] = a[-1] + a[i - 1]

    with pytest.raises(ka.KernelIndexError, match="index -1 .* Only a negative literal counts from the end"):
        previous(np.zeros(4), ndrange=1, backend="debug")


def unpack(a, n):
    x, y, z = a
    a[0] = x + y + z


def use_none(a, n):
    a[0] = (None if n else 1.0) + 1


def raise_own(a, n):
    if n:
        raise IndexError(f"no row {n}")


def empty_maximum(a, n):
    a[0] = a[:-n].max()


def through_view(a, n):
    a[1:][n] = 0


def zero_step(a, n):
    for k in range(0, 2, n - 2):
        a[k] = 1


def unassigned(a, n):
    for k in range(n - 2):
        last = k
    a[0] = last


def divide_ints(a, n):
    a[0] = 1 / (n - 2)


@pytest.mark.parametrize(
    "body", [unpack, use_none, raise_own, empty_maximum, through_view, zero_step, unassigned, divide_ints]
)
def test_faults_have_the_type_and_line_of_compiled_code(interpreter, body):
    faults = []
    for backend in ("debug", interpreter):
        with pytest.raises(ka.Error, match="work-item 0") as caught:
            ka.kernel(body)(np.zeros(2), 2, ndrange=1, backend=backend)
        faults.append((caught.type, caught.value.location.line))
    assert faults[0] == faults[1]


@pytest.mark.parametrize("name", ["add", "mul", "floordiv", "mod", "pow", "lshift", "rshift"])
def test_a_python_int_that_does_not_fit_acts_as_in_compiled_code(interpreter, name):
    @ka.kernel
    def mix(out, function, a, n):
        out[0], out[1] = function(a, n), function(n, a)

    def outcome(backend, a, n):
        out = np.zeros(2, a.dtype)
        try:
            mix(out, getattr(operator, name), a, n, ndrange=1, backend=backend)
        except (ka.KernelZeroDivisionError, ka.KernelAssertionError) as fault:
            return fault.message
        return out.tolist()

    for a, n in itertools.product([np.int8(-7), np.int8(3), np.uint8(200), np.uint64(5)], [0, -3, 2, 256, 2**63 - 1]):
        assert outcome("debug", a, n) == outcome(interpreter, a, n), (a, n)


def test_launches_from_several_threads_do_not_mix():
    @ka.kernel
    def total(out, k):
        out[ka.global_id()] = ka.group_sum(k) + 1 / (k * 0.0 + 1)

    def launch(k):
        out = np.zeros(16)
        total(out, k, ndrange=16, workgroup=4, backend="debug")
        return set(out)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(launch, range(8))) == [{4 * k + 1} for k in range(8)]
    with pytest.raises(ka.Error, match="only inside a kernel"):
        ka.global_id()

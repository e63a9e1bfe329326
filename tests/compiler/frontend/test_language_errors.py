import math
import traceback
from typing import NamedTuple

import numpy as np
import pytest

import ka
from ka.compiler.frontend import trace
from ka.signature import ArraySpec, Options, ScalarSpec, Space

WRITABLE = np.zeros(3)


class Grid(NamedTuple):
    spacing: float


def factorial(n):
    return 1 if n < 2 else n * factorial(n - 1)


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def deleted_on_one_path(a, n):
    t = 1
    if n:
        del t
    a[0] = t


def aliases_a_list(a, n):
    state, last = [0], [0]
    for _ in range(n):
        state[0] += 1
        a[0], last = last[0], state


def updates_ints_with_floats(a, n):
    counts = ka.private_array(2, int)
    counts += 0.5


def misspelt_in_a_loop(a, n):
    best = None
    for k in range(n):
        if k:
            a[k] = bets  # noqa: F821
        best = k  # noqa: F841


def returns_a_value(a, n):
    return a[0]


def uses_try(a, n):
    try:
        a[0] = 1
    finally:
        pass


def grows_a_list(a, n):
    found = []
    for k in range(n):
        found.append(k)


def grows_what_it_walks(a, n):
    pending = [2]
    for k in pending:
        if k:
            pending.append(k - 1)


def grows_a_tuple(a, n):
    found = ()
    for k in range(n):
        found += (k,)
    a[0] = len(found)


def keeps_a_private_array(a, n):
    old = ka.private_array(2, a.dtype)
    for _ in range(n):
        new = ka.private_array(2, a.dtype)
        new[0] = old[1]
        old = new


def runaway(a, n):
    for _ in ka.unroll(range(10**9)):
        pass


def nested_runaway(a, n):
    for _ in ka.unroll(range(5000)):
        for _ in ka.unroll(range(5000)):
            pass


async def generates(n):
    yield n


def stores_too_much(a, n):
    ka.private_array(1, np.uint8)[0] = 256


REFUSED = [
    (lambda a, n: factorail(n), "'factorail' is not defined. Did you mean 'factorial'"),  # noqa: F821
    (lambda a, n: ka.globl_id(), "Did you mean 'global_id'"),
    (lambda a, n: Grid(1).spaceing, "Did you mean 'spacing'"),
    (lambda a, n: a.shap, "Did you mean 'shape'"),
    (lambda a, n: Grid(spacng=1), "Did you mean 'spacing'"),
    (lambda a, n: factorial(n), "recursive"),
    (lambda a, n: fibonacci(n), "recursive"),
    (lambda a, n: factorial(), "missing the argument 'n'"),
    (lambda a, n: WRITABLE[n], "writable array 'WRITABLE'.*Pass it"),
    (lambda a, n: a[n / 2], "must be an integer"),
    (lambda a, n: a[n, n], "too many indices"),
    (lambda a, n: 1 if a + 1 else 0, "one element at a time"),
    (lambda a, n: a[0] & 1, "needs integers"),
    (lambda a, n: np.int8(n) + 300, "300 does not fit int8"),
    (lambda a, n: np.uint32(n) * -1, "-1 does not fit uint32"),
    (lambda a, n: n * 2**64, "does not fit"),
    (lambda a, n: 10**10**10, "too large"),
    (lambda a, n: np.int32(n) ** -1, "negative integer power"),
    (lambda a, n: math.sin(1j * n), "cmath"),
    (lambda a, n: math.sin(n, n), "math.sin"),
    (lambda a, n: (1, 2)[2], "out of range"),
    (lambda a, n: [k for k in range(n)], "known at compile time"),  # noqa: C416
    (lambda a, n: ka.local_array(ka.global_id(), a.dtype), "compile-time constant.*differ between items"),
    (lambda a, n: ka.local_array(4, a.dtype, n), "fill"),
    (lambda a, n: ka.local_array(4, str), "dtype"),
    (lambda a, n: ka.private_array(10**6, a.dtype), "limit"),
    (lambda a, n: ka.global_id(1), "no axis 1"),
    (lambda a, n: ka.barrier(1), "ka.barrier cannot be called with 1 argument"),
    (lambda a, n: ka.atomic_and(a, 0, 1), "float32"),
    (lambda a, n: ka.atomic_add(a[0], 0, 1), "an array and an index"),
    (lambda a, n: np.random.rand(), "ka.random_uniform"),
    (lambda a, n: np.zeros(n * 1000), "Write a loop"),
    (lambda a, n: open("x"), "open cannot be called"),
    (lambda a, n: generates(n), "async"),
    (lambda a, n: print("%c" % n), "f-string"),  # noqa: UP031
    (lambda a, n: ka.random_bits(1, 0.5), "must be integers"),
    (deleted_on_one_path, "'t' may have no value"),
    (aliases_a_list, "Keep a copy"),
    (updates_ints_with_floats, "float64 results"),
    (misspelt_in_a_loop, "Did you mean 'best'"),
    (returns_a_value, "cannot return a value"),
    (uses_try, "`try`"),
    (grows_a_list, "run-time loop"),
    (grows_what_it_walks, "over a copy"),
    (grows_a_tuple, "changes its length"),
    (keeps_a_private_array, "before the loop"),
    (runaway, "unroll"),
    (nested_runaway, "statements long"),
    (stores_too_much, "256 does not fit uint8"),
]


@pytest.mark.parametrize(("function", "pattern"), REFUSED, ids=[pattern for _, pattern in REFUSED])
def test_refusals_name_the_line_and_the_remedy(function, pattern):
    with pytest.raises(ka.CompileError, match=pattern) as caught:
        ka.kernel(function)(np.zeros(4, "f4"), 3, ndrange=1, backend="cpu")
    assert {place.file for place in caught.value.location.chain()} == {__file__}


def test_an_error_shows_the_calls_and_a_caret_but_not_the_compiler():
    def helper(θ):
        return θ + "é" * 2 + unknown  # noqa: F821

    @ka.kernel
    def outer(a):
        a[0] = 1 + helper("ü")

    with pytest.raises(ka.CompileError) as caught:
        outer(np.zeros(1), ndrange=1, backend="cpu")
    lines = [line[4:] for line in str(caught.value).splitlines()]
    assert lines[2:4] == ['a[0] = 1 + helper("ü")', "           ^^^^^^^^^^^"]
    assert lines[4].endswith("in helper") and lines[6] == " " * 21 + "^" * 7
    assert "frontend" not in "".join(traceback.format_exception(caught.value)).replace(__file__, "")


def test_a_variable_that_a_loop_never_assigned_is_a_fault(interpreter):
    @ka.kernel
    def last(a, n):
        for k in range(n):
            a[k] = 0
        a[0] = k

    with pytest.raises(ka.KernelAssertionError, match="'k' has no value"):
        last(np.zeros(1), 0, ndrange=1, backend=interpreter)


def test_a_variable_that_a_branch_did_not_assign_is_a_fault(interpreter):
    @ka.kernel
    def doubled(a):
        if a[0] > 0:
            t = a[0]
        a[0] = 2 * t

    with pytest.raises(ka.KernelAssertionError, match=r"'t' has no value(?s:.*)2 \* t"):
        doubled(np.zeros(1), ndrange=1, backend=interpreter)


def without_float64(function, dtype="f4"):
    arguments = {"a": ArraySpec(np.dtype(dtype), 1, True), "s": ScalarSpec(np.dtype("f8"), True)}
    return trace(function, arguments, Space(1, True, (8,), False, has_float64=False), Options()).kernel


def test_a_device_without_float64():
    def scaled(a, s):
        total = 0.0
        for k in range(a.size):
            total = total * 0.5 + a[k] * s * (2 / 3) + np.float32(np.sqrt(2.0))
        a[0] = total

    def weak(a, s):
        a[0] = s * s

    def strong(a, s):
        a[0] = np.sqrt(s)

    assert without_float64(scaled).scalars[0].type is ka.ir.F32
    with pytest.warns(RuntimeWarning, match="float32"):
        without_float64(weak)
    with pytest.raises(ka.CompileError, match=r"no float64(?s:.*)np.sqrt\(s\)"):
        without_float64(strong)
    with pytest.raises(ka.CompileError, match="no float64, which 'a' is"):
        without_float64(weak, "f8")


@pytest.mark.parametrize(
    ("function", "name"),
    [(np.linalg.pinv, "numpy.linalg.pinv"), (np.fft.fft, "numpy.fft.fft"), (np.unique, "numpy.unique")],
)
def test_a_function_is_named_as_it_is_imported(ka_backend, function, name):
    @ka.kernel
    def use(a):
        a[0, 0] = function(a)

    with pytest.raises(ka.CompileError, match=name.replace(".", r"\.")):
        use(np.eye(2), ndrange=1, backend=ka_backend)

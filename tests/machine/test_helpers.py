"""A helper's machine code does what Python does with the same source."""

import ctypes
import importlib
import itertools

import pytest

import ka
from ka.machine.helpers import load_helper

SOURCE = """
class Limits:
    LAST = 7

def twice(a):
    return 2 * a

def control(a, b):
    total = 0
    for n in range(a, b):
        if n == 2:
            continue
        if n == Limits.LAST:
            break
        a, b = b, a ^ n
        total += twice(min(a, b)) if n > 0 and (a > 3 or not b) else -max(a, n)
    while total > 10:
        total >>= 1
    return total

def memory(at):
    set_atomic_word(at, 1, fetch_add(at, 0, 5))
    set_word(at, 2, compare_exchange(at, 0, 0, 9))
    set_word(at, 3, compare_exchange(at, 0, atomic_word(at, 0), -1))
    return int32(at) + word(array(10, 20), 1)

def calls(a):
    return c_int.strcmp(array(97), array(98)) < 0 and c.llabs(a) + call(twice, a) + word(symbols.given, 0) == 95
"""


@pytest.fixture
def write_helper(tmp_path, monkeypatch):
    def write(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module(name)

    return write


def test_helper_matches_python(write_helper):
    module, word = write_helper("matching_helper", SOURCE), ctypes.c_int64
    given, cells = word(100), (word * 4)(3)
    addresses = load_helper(module, "control", "memory", "calls", given=ctypes.addressof(given))
    control = ctypes.CFUNCTYPE(word, word, word)(addresses["control"])
    for a, b in itertools.product(range(-3, 10), repeat=2):
        assert control(a, b) == module.control(a, b)
    assert ctypes.CFUNCTYPE(word, ctypes.c_void_p)(addresses["memory"])(cells) == 19
    assert list(cells) == [-1, 3, 8, 8]
    assert [ctypes.CFUNCTYPE(word, word)(addresses["calls"])(a) for a in (-5, 5)] == [1, 0]


@pytest.mark.parametrize(
    ("body", "error"), [("return 1.5", SyntaxError), ("return f(1)", TypeError), ("c.ka_absent()", ka.BackendError)]
)
def test_mistakes_in_a_helper_raise(write_helper, body, error):
    with pytest.raises(error):
        load_helper(write_helper(f"helper_with_{error.__name__}", f"def f():\n    {body}\n"), "f")

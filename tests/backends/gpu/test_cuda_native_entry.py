"""The machine code that repeats a CUDA launch, against a driver made of Python callbacks."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_int, c_size_t, c_uint, c_void_p

import numpy as np
import pytest

from ka.abi.contract import DECLINED, LAUNCHED
from ka.compiler.gpu.program import PIECE, Piece


class FakeDriver:
    def __init__(self, native):
        self.calls, self.status, self.stream = [], 0, native.NativeStream(88, 1234)
        self.gate, self.side = self.stream.gate, native.NativeStream(89, 5678)
        self.callbacks = [
            CFUNCTYPE(c_int, c_void_p)(lambda context: self.calls.append(("push", context)) or 0),
            CFUNCTYPE(c_int, c_void_p)(lambda _: self.calls.append("pop") or 0),
            CFUNCTYPE(c_int, c_void_p, *[c_uint] * 7, c_void_p, c_void_p, POINTER(c_size_t))(self.launch),
        ]
        functions = [ctypes.cast(callback, c_void_p).value for callback in self.callbacks]
        self.table = native.LaunchTable(functions, 77, self.stream, 4, (1, 3))
        self.piece = bytes(range(PIECE.size))
        self.tail = self.piece + np.int64(1234).tobytes()

    def launch(self, *args):
        extra = args[-1]
        parameters = ctypes.string_at(extra[1], c_size_t.from_address(extra[3]).value)
        self.calls.append((*args[:-1], extra[0], extra[2], extra[4], parameters))
        return self.status

    def remember(self, words, slack=0):
        ends = [words[1], words[3] - slack], [words[1], words[3] + slack]
        self.table.add(ends, 99, Piece((words[1], 2, 3), (4, 5, 6), self.piece), 7)

    def enter(self, words):
        address, context = self.table.entry
        return CFUNCTYPE(c_int, c_void_p, ctypes.c_char_p)(address)(context, np.array(words).tobytes())


@pytest.fixture
def driver(nvrtc):
    from ka_cuda import native

    return FakeDriver(native)


def test_it_repeats_a_launch_with_the_new_block(driver):
    driver.remember([0, 10, 0, 30])
    driver.remember([0, 11, 0, 30])
    assert driver.enter([5, 11, 6, 30]) == LAUNCHED
    parameters = np.array([5, 11, 6, 30]).tobytes() + driver.tail
    assert driver.calls == [("push", 77), (99, 11, 2, 3, 4, 5, 6, 7, 88, None, 1, 2, 0, parameters), "pop"]


def test_it_declines_what_python_has_to_handle(driver):
    assert driver.enter([0, 10, 0, 30]) == DECLINED
    driver.remember([0, 10, 0, 30])
    assert driver.enter([0, 10, 0, 31]) == DECLINED
    with driver.gate:
        assert driver.enter([0, 10, 0, 30]) == DECLINED
    assert not driver.calls
    driver.status = 1
    assert driver.enter([0, 10, 0, 30]) == DECLINED


def test_a_row_covers_a_range_of_scalars(driver):
    driver.remember([0, 10, 0, 1], slack=3)
    assert [driver.enter([0, 10, 0, n]) for n in (-3, -2, 4, 5)] == [DECLINED, LAUNCHED, LAUNCHED, DECLINED]


def test_old_launches_make_way(driver):
    for n in range(1, 100):
        driver.remember([0, n, 0, 0])
    assert [driver.enter([0, n, 0, 0]) for n in (1, 98, 99)] == [DECLINED, LAUNCHED, LAUNCHED]


def test_one_row_serves_every_stream_with_its_own_reports_and_gate(driver):
    driver.remember([0, 10, 0, 30])
    block = np.array([5, 10, 6, 30]).tobytes()
    address, context = driver.table.stream_entry
    enter = CFUNCTYPE(c_int, c_void_p, ctypes.c_char_p, c_void_p)(address)
    with driver.gate:
        assert [enter(context, block, word) for word in (0, driver.side.address)] == [DECLINED, LAUNCHED]
    with driver.side.gate:
        assert [driver.table.launch(block, word) for word in (0, driver.side.address)] == [LAUNCHED, DECLINED]
    assert [(call[8], call[-1]) for call in driver.calls[1::3]] == [
        (89, block + driver.piece + np.int64(5678).tobytes()),
        (88, block + driver.tail),
    ]

import pickle

import numpy as np
import pytest

import ka
from ka.device import recording
from ka.tracked import Tracked


class Log(recording.Recorder, list):
    differentiates = True  # so that no fast path passes it by

    def __bool__(self):
        return True

    def launch(self, call):
        self.append(("launch", *call.scalars))

    def assign(self, target, value):
        self.append(("assign", value))

    def expose(self, array):
        self.append(("expose",))


class Three(Tracked):
    concrete = example = np.float32(3)


@pytest.fixture
def events():
    recording.put_at_bottom(recorder := Log())
    recording.watching.append(recorder)
    yield recorder
    recording.watching.remove(recorder)
    recording.remove(recorder)


def test_changes_are_seen_once_and_tracked_numbers_stay_whole(ka_backend, events):
    @ka.kernel
    def add(a, number):
        a[0, 0] += number

    three = Three()
    array = ka_backend.full((2, 2), three)
    array[:, 1].fill(three)
    add(array, three, ndrange=1)
    scalar = ka_backend.asarray(three)
    assert events == [("assign", three), ("assign", three), ("launch", three), ("assign", three)]
    assert array.tolist() == [[6, 3], [3, 3]] and scalar.dtype == array.dtype == np.float32


def test_escapes_are_seen_but_showing_is_not_one(ka_backend, events):
    array = ka_backend.ones(1)
    events.clear()
    assert str(array) in repr(array) and array and events == [] and not array._allocation.shared
    for escape in (float, pickle.dumps, ka.Array.tolist, ka.Array.numpy, np.asarray):
        events.clear()
        escape(array)
        assert events == [("expose",)]
    assert array._allocation.shared == ka_backend.device.is_host


def test_adapting_is_an_assignment(device, events):
    array = device.asarray(np.arange(3.0))
    events.clear()
    whole, tail = ka.adapt("cpu", (array, array[1:]))
    assert [event[0] for event in events] == ["assign", "assign"]
    tail.fill(7)
    assert whole.tolist() == [0, 7, 7]

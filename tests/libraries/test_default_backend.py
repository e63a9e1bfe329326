"""`with backend:`, and the corners of the Array API that name a device or a mask."""

import threading

import numpy as np
import pytest

import ka
import ka.array as xp
from ka import ad


def test_the_block_sets_the_default_and_restores_it(ka_backend, monkeypatch):
    monkeypatch.setenv("KA_BACKEND", "debug")
    with pytest.raises(KeyError), ka.backend(ka_backend.name) as entered:
        assert ka.backend() is entered is ka_backend
        with ka.backend("cpu"), ka.backend("debug"):
            with ka_backend:
                assert ka.backend() is ka_backend
            assert ka.backend().name == "debug"
        assert ka.backend() is ka_backend
        raise KeyError
    assert ka.backend().name == "debug"


def test_other_threads_keep_their_own_default(ka_backend):
    usual, seen = ka.backend(), []

    def look():
        seen.append(ka.backend())
        ka_backend.__enter__()

    with ka.backend("debug"):
        (thread := threading.Thread(target=look)).start()
        thread.join()
        assert ka.backend().name == "debug"
    assert seen == [usual] and ka.backend() is usual


def test_blocks_may_end_out_of_order():
    def suspended():
        with ka.backend("cpu"):
            yield

    usual, generator = ka.backend(), suspended()
    next(generator)
    with ka.backend("debug"):
        generator.close()
        assert ka.backend().name == "debug"
    assert ka.backend() is usual


def test_whatever_follows_the_default_follows_the_block(ka_backend):
    @ka.kernel
    def no_arrays(n):
        assert n

    def placed():
        made = [xp.zeros(2), xp.arange(2), xp.asarray([1]), xp.add([1], 2), xp.random.default_rng(0).random(2)]
        ad.grad(lambda x: made.append(x) or x.sum())(np.ones(2, np.float32))
        return {array.backend for array in (*made, ka.adapt(None, np.ones(2)))}

    bound = no_arrays.forall(1)
    for backend in (ka.backend("cpu"), ka_backend, ka.backend("debug")):
        with backend:
            for _ in range(8):  # warm
                bound(1)
            assert placed() == {backend}
        assert backend.name in {signature.backend for signature in no_arrays.overloads}


def test_arrays_still_decide_where_work_runs(ka_backend):
    x = ka_backend.ones(2, np.float32)
    with ka.backend("debug"):
        assert (x + [1, 2]).backend is xp.zeros_like(x).backend is ka_backend


def test_to_device_takes_a_stream(ka_backend):
    x = ka.backend("cpu").asarray([1, 2])
    for stream in (None, ka_backend.stream()):
        moved = x.to_device(ka_backend, stream=stream)
        assert moved.backend is ka_backend and moved.to_device("cpu", stream=stream).tolist() == [1, 2]
    with pytest.raises(ka.LaunchError, match=r"ka\.Stream"):
        x.to_device(ka_backend, stream=1)


@pytest.mark.parametrize("shape", [(1, 3), (2, 3, 4), (0, 3), (3,)])
def test_empty_masks_select_what_numpys_do(ka_backend, shape):
    x = ka_backend.ones(shape, np.float32)
    for extents in [(0, 0), (0,), (0, 3), (1, 0), (0, 2), (5, 0), (1, 3), (2, 0, 4)]:
        host = np.zeros(extents, bool)
        for mask in (host, ka_backend.asarray(host)):
            try:
                expected = np.ones(shape)[host].shape
            except IndexError:
                with pytest.raises(IndexError):
                    x[mask]
            else:
                x[mask] = 5
                assert x[mask].shape == expected and not (x == 5).any()

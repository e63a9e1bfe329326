import itertools

import numpy as np
import pytest
from array_cases import agrees, check, is_thorough

import ka
from ka import array as xp

pytest.importorskip("scipy")
from scipy import stats

CPU = ka.backend("cpu")
A = np.arange(24.0).reshape(2, 3, 4)

CALLS = """
zeros((2,3)); ones(3,int); full((2,),1.5); full(2,True); zeros_like(x); ones_like(x,bool); full_like(x,2); zeros(-1)
arange(5); arange(2,11,3); arange(5,0,-2); arange(0,1,0.1); arange(3,dtype='f4'); arange(4,2); arange(2**62,2**62+3)
linspace(0,1,7); linspace(2,-1,4,endpoint=False); linspace(0,1,1); linspace(0,1,0); linspace(0,9,4,dtype=int)
eye(3); eye(2,4,1); eye(4,2,-1,int); eye(2,k=5); tril(x); triu(x,1); meshgrid(x[0,0],x[0,:,0])[1]; astype(x,'i4')
asarray([x[0],x[1]]); asarray([[1,2],[3,4]]); asarray([x[0,0,1],2.0]); asarray(x,'f4'); copy(x.T); ravel(x.T)
reshape(x.T,(4,-1)); reshape(x,(5,5)); permute_dims(x,(1,-1,0)); permute_dims(x,(0,1)); moveaxis(x,(0,1),(2,0))
matrix_transpose(x); expand_dims(x,(0,-1)); expand_dims(x,5); squeeze(x[:1,:,:1]); squeeze(x,0); flip(x); flip(x,1)
broadcast_to(x[:,:1],(5,2,3,4)); broadcast_to(x,(3,4)); broadcast_arrays(x,x[0,0])[1]; flip(x,3); flip(x[:0],0)
concat([x,x[:1]]); concat([x,x.astype(int)],axis=-1); concat([x,x[0]],axis=None); concat([x,x[0]]); concat([])
concat([x,x.T]); stack([x,x],axis=-1); stack([x,x[:1]]); roll(x,5); roll(x,(1,-2),(0,2)); roll(x,4,2); roll(x[:0],1,0)
tile(x,2); tile(x[0],(2,1,2)); repeat(x,2); repeat(x,[2,0,1],1); repeat(x,-1); repeat(x,[1,2],2)
diff(x*x,2); diff(x,axis=0,prepend=0.0); diff(x>5); diff(x,9); diff(x,-1)
"""


@pytest.mark.parametrize("call", [call.strip() for line in CALLS.split("\n") if line for call in line.split(";")])
def test_the_same_call_in_numpy(call, monkeypatch):
    monkeypatch.setenv("KA_BACKEND", "cpu")
    agrees(lambda: eval(f"m.{call}", {"m": xp, "x": CPU.asarray(A)}), lambda: eval(f"m.{call}", {"m": np, "x": A}))


def test_arrays_are_made_where_they_are_asked_for(ka_backend):
    x = xp.zeros(3, device=ka_backend.name)
    for made in (
        x,
        xp.ones_like(x),
        xp.asarray(x),
        xp.asarray([1], backend=ka_backend),
        CPU.ones(2).to_device(x.device),
    ):
        assert made.backend is ka_backend


def test_flip_in_place(ka_backend):
    for shape in [(7, 5), (6, 3), (1, 4), (3, 3, 3)] if is_thorough(ka_backend) else [(7, 5)]:
        a = np.arange(float(np.prod(shape))).reshape(shape)
        for count in range(len(shape) + 1):
            for axes in itertools.combinations(range(len(shape)), count):
                x = ka_backend.asarray(a.copy())
                assert xp.flip(x, axes, out=x) is x
                check(x, np.flip(a, axes))


def test_overlapping_copies_of_views():
    a = np.arange(1600.0).reshape(40, 40)
    x = CPU.asarray(a.copy())
    check(xp.permute_dims(x, (1, 0), out=x), a.T)
    check(xp.flip(x[1:], 0, out=x[:-1]), a.T[1:][::-1])


def test_random_streams_are_the_same_everywhere(ka_backend):
    def draws(backend):
        rng = xp.random.default_rng(12, backend)
        return rng.random((5, 7), np.float32), rng.integers(-3, 2**62 + 2**61, 40), rng.standard_normal(9)

    for found, expected in zip(draws(ka_backend), draws(CPU)):
        assert found.backend is ka_backend
        check(found, expected.numpy())


def test_random_draws_continue_the_stream():
    whole, rng = xp.random.default_rng(1, CPU).random(10).numpy(), xp.random.default_rng(1, CPU)
    check(rng.random(4), whole[:4], 0)
    check(rng.random(), whole[4], 0)
    check(rng.random(out=CPU.empty(10)[::2]), whole[5:], 0)
    assert not np.isin(xp.random.default_rng(2, CPU).random(10).numpy(), whole).any()


def test_random_distributions():
    rng, size = xp.random.default_rng(3, CPU), 200_000
    assert stats.kstest(rng.random(size).numpy(), "uniform").pvalue > 1e-3
    assert stats.kstest(rng.normal(2, 3, size).numpy(), stats.norm(2, 3).cdf).pvalue > 1e-3
    dice = rng.integers(-2, 3, size, np.int8, endpoint=True).numpy()
    assert (dice.min(), dice.max()) == (-2, 3) and stats.chisquare(np.bincount(dice + 2)).pvalue > 1e-3
    # Without rejection, scaling to three quarters of the range makes every third value twice as likely.
    wide = rng.integers(0, 3 << 62, size, np.uint64).numpy()
    assert stats.chisquare(np.bincount((wide % 3).astype(int))).pvalue > 1e-3
    assert stats.kstest(rng.integers(0, 1 << 64, size, np.uint64).numpy() / 2.0**64, "uniform").pvalue > 1e-3
    for bad in ((3, 3), (0, 300, 1, np.int8), (-1, 3, 1, np.uint8)):
        with pytest.raises(ValueError):
            rng.integers(*bad)


def test_the_debug_backend_finds_no_race():
    debug, rng = ka.backend("debug"), np.random.default_rng(1)
    a = rng.integers(0, 9, (3, 70)).astype(np.float32)
    x = debug.asarray(a.copy())
    check((x * x[0] + 1).sum(1), (a * a[0] + 1).sum(1))
    check(x.argmax(), a.argmax()), check(x.cumsum(1), a.cumsum(1)), check(x[x > 4], a[a > 4])
    check(xp.sort(x, key=lambda v: -v), -np.sort(-a)), check(xp.sort(x, 0), np.sort(a, 0)), check(x @ x.T, a @ a.T)
    check(xp.reduce(max, x, init=3), a.max()), check(xp.flip(x, out=x), np.flip(a))
    assert xp.find_first(debug.asarray(a), lambda v: v == 8) == (a == 8).argmax()
    x[[0, 0], 1] = [1, 2]
    assert x[0, 1].item() == 2
    check(
        xp.random.default_rng(1, debug).integers(9, size=5), xp.random.default_rng(1, CPU).integers(9, size=5).numpy()
    )


def test_random_limits_may_be_arrays(ka_backend):
    count = 60 if ka_backend.name == "debug" else 3000
    low, high = [-3, 10, -(2**63)], [0, 11, 2**62]
    rng, reference = xp.random.default_rng(3, ka_backend), xp.random.default_rng(3, "cpu")
    x = rng.integers(low, high, (count, 3), endpoint=True).numpy()
    assert set(x[:, 0]) == {-3, -2, -1, 0} and set(x[:, 1]) == {10, 11} and x[:, 2].max() <= 2**62
    assert abs((x[:, 2] < -(2**62)).mean() - 1 / 3) < 2.5 / count**0.5
    halves = [reference.integers(low, high, (count // 2, 3), endpoint=True).numpy() for _ in range(2)]
    np.testing.assert_array_equal(x, np.concatenate(halves))
    assert reference.integers(0, 0, 0).shape == (0,)
    assert len(set(reference.normal([0, 0]).tolist() + reference.uniform([0, 0], [1, 1]).tolist())) == 4
    for bad in [([0, 5], 5), (0, [1, 2**63 + 1]), (0, [1, 2], 3)]:
        with pytest.raises(ValueError):
            rng.integers(*bad)

import warnings

import numpy as np
import pytest

import ka
from ka.random import philox

# The known-answer vectors of Random123 for philox4x32 with 10 rounds: counter, key, result.
VECTORS = [
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


def test_philox_gives_the_published_vectors(ka_backend):
    @ka.kernel
    def generate(out, counters, keys):
        i = ka.global_id()
        (a, b, c, d), (first, second) = counters[i], keys[i]
        for n, word in enumerate(philox((a, b, c, d), (first, second))):
            out[i, n] = word

    counters, keys, expected = (np.array(column, "u4") for column in zip(*VECTORS))
    out = np.zeros_like(expected)
    generate(out, counters, keys, ndrange=3, backend=ka_backend)
    np.testing.assert_array_equal(out, expected)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        np.testing.assert_array_equal([philox(*pair) for pair in zip(counters, keys)], expected)
        assert ka.random_bits(0, 0) == 0xE169C58D6627E8D5
        assert ka.random_bits(-1, np.int8(-2)) == ka.random_bits(2**64 - 1, np.uint64(2**64 - 2))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_kernels_draw_what_the_host_draws_with_the_right_distribution(dtype):
    @ka.kernel
    def draw(uniform, normal, seed):
        i = ka.global_id()
        uniform[i], normal[i] = ka.random_uniform(seed, i, dtype), ka.random_normal(seed, i, dtype=dtype)

    count = 40_000
    uniform, normal = np.zeros(count), np.zeros(count)
    draw(uniform, normal, -5, ndrange=count, backend="cpu")
    assert uniform[:20].tolist() == [ka.random_uniform(-5, i, dtype) for i in range(20)]
    np.testing.assert_allclose(
        normal[:20], [ka.random_normal(-5, i, dtype) for i in range(20)], atol=20 * np.finfo(dtype).eps
    )
    assert 0 <= uniform.min() and uniform.max() < 1
    moments = [uniform.mean(), uniform.var(), normal.mean(), normal.var(), (normal**4).mean() / 10]
    np.testing.assert_allclose(moments, [1 / 2, 1 / 12, 0, 1, 0.3], atol=0.03)

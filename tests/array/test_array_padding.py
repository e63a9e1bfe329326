import numpy as np
import pytest
from array_cases import IS_LONG, agrees, check, is_thorough, scrambled, values

import ka
from ka import ad
from ka import array as xp

MODES = ("constant", "edge", "wrap", "reflect", "symmetric")


@pytest.mark.parametrize("mode", MODES)
def test_pad_agrees_with_numpy(ka_backend, mode):
    rng = np.random.default_rng(0)
    cases = [((3, 4), ((1, 2), (3, 1)))]
    if is_thorough(ka_backend):
        cases += [((3, 4), 2), ((3, 4), (0, 1))]
        cases += [((1, 3), ((2, 3), (7, 11))), ((2, 2), 5), ((3, 4), 0), ((0, 2), ((0, 0), (1, 1))), ((2, 0), 1)]
    for shape, width in cases:
        x = values(rng, shape, float)
        agrees(lambda: xp.pad(scrambled(rng, ka_backend, x), width, mode), lambda: np.pad(x, width, mode), 0)  # noqa: B023


def test_pad_takes_numpys_arguments():
    cpu, x = ka.backend("cpu"), np.arange(6.0).reshape(2, 3) ** 2
    for options in (
        {"pad_width": 1, "constant_values": 2.5},
        {"pad_width": [[1], [2]], "constant_values": (7, 8)},
        {"pad_width": (2, 1), "constant_values": ((1, 2), (3, 4))},
        {"pad_width": ((1, 4), (7, 2)), "mode": "reflect", "reflect_type": "odd"},
        {"pad_width": ((5, 1), (2, 8)), "mode": "symmetric", "reflect_type": "odd"},
        {"pad_width": -1},
        {"pad_width": 1.0},
        {"pad_width": (1, 2, 3)},
        {"pad_width": 1, "constant_values": (1, 2, 3)},
        {"pad_width": 1, "mode": "edge", "constant_values": 1},
        {"pad_width": 1, "mode": "mirror"},
    ):
        agrees(lambda: xp.pad(cpu.asarray(x), **options), lambda: np.pad(x, **options), 0)  # noqa: B023
    check(xp.pad(x, {-1: (1, 0)}), np.pad(x, ((0, 0), (1, 0))))
    many, widths = x.reshape(2, *[1] * 7, 3), [(1, 0), *[(0, 0)] * 7, (0, 2)]
    check(xp.pad(many, widths, constant_values=(5, 6)), np.pad(many, widths, constant_values=(5, 6)))
    large = np.arange(400.0 * 400).reshape(400, 400)
    for mode in MODES:
        check(xp.pad(large, ((2, 0), (1, 900)), mode), np.pad(large, ((2, 0), (1, 900)), mode), 0)
    with cpu:
        gradient = ad.grad(lambda x: xp.pad(x, 1, "edge").sum())(large)
    assert gradient[:2, :2].tolist() == [[4, 2], [2, 1]] and gradient.sum() == 402 * 402


def test_pad_sends_each_share_back_to_its_source(ka_backend):
    weights = np.arange(1.0, 9)
    for mode in MODES[1:] if IS_LONG else ("reflect",):
        with ka_backend:
            gradient = ad.grad(lambda x: xp.sum(xp.pad(x, (2, 2), mode) * weights))(np.ones(4))  # noqa: B023
        assert gradient.tolist() == np.bincount(np.pad(np.arange(4), 2, mode), weights).tolist()


def test_the_constant_of_pad_has_a_derivative():
    def cost(x, c):
        return xp.sum(xp.pad(x, (1, 2), constant_values=(c, 2 * c)) * np.arange(1.0, 6))

    with ka.backend("cpu"):
        dx, dc = ad.grad(cost, (0, 1))(np.ones(2), 3.0)
    assert (dx.tolist(), dc) == ([2, 3], 19)


@pytest.mark.parametrize("mode", ["constant", "wrap"])
def test_pad_fuses_with_the_arithmetic_around_it(mode):
    x = np.random.default_rng(0).random((40, 48))
    jitted, u = ka.jit(lambda u: 3 * np.pad(u + 1, 1, mode)), ka.backend("cpu").asarray(x)
    for _ in range(3):
        check(jitted(u), 3 * np.pad(x + 1, 1, mode))
    with ka.profile() as profile:
        jitted(u)
    assert sum(row.launches for row in profile.rows) == 1

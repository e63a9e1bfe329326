import itertools
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest

import ndrange
from ndrange import NDRange

pytest.importorskip("hypothesis")
from hypothesis import given, settings
from hypothesis import strategies as st

steps = st.integers(-3, 3).filter(bool)
axes = st.one_of(st.integers(0, 6), st.builds(range, st.integers(-5, 5), st.integers(-5, 5), steps))


@st.composite
def spaces(draw):
    chosen = tuple(draw(st.lists(axes, min_size=1, max_size=3)))
    workgroup = tuple(draw(st.lists(st.integers(1, 4), min_size=1, max_size=len(chosen))))
    return [range(axis) if isinstance(axis, int) else axis for axis in chosen], NDRange(chosen, workgroup)


@settings(deadline=None)
@given(spaces())
def test_each_index_comes_exactly_once(case):
    ranges, space = case
    items = [space.expand(g, item) for g in np.ndindex(space.groups) for item in np.ndindex(space.workgroup)]
    assert sorted(index for index in items if index is not None) == sorted(itertools.product(*ranges))
    assert space.is_partial == (None in items)
    assert space.shape == tuple(map(len, ranges))
    assert all(space.expand(group, (0,) * space.ndim) is not None for group in np.ndindex(space.groups))


@settings(deadline=None, max_examples=40)
@given(spaces())
def test_positions_count_in_c_order(case):
    _, space = case
    for g, group in enumerate(np.ndindex(space.groups)):
        for n, item in enumerate(np.ndindex(space.workgroup)):
            assert space.expand(g, item) == space.expand(group, n) == space.expand(group, item)


@given(st.integers(1, 1 << 61), st.integers(1, 1024), st.integers(-1000, 1000), steps)
def test_the_last_item_of_a_huge_range(size, width, start, step):
    space = NDRange(range(start, start + size * step, step), width)
    group, item = divmod(size - 1, width)
    assert space.groups == (group + 1,)
    assert space.expand(group, item) == start + (size - 1) * step
    assert item + 1 == width or space.expand(group, item + 1) is None


def test_a_short_workgroup_is_padded_on_the_left():
    assert NDRange((8, 64, 64), (16, 16)).workgroup == (1, 16, 16)
    assert NDRange((64, 64, 8), (16, 16, 1)).groups == (4, 4, 8)
    assert NDRange((np.int32(65536), np.int32(65536)), np.int8(64)).size == math.prod((65536, 65536))


@pytest.mark.parametrize(
    ("space", "workgroup", "error"),
    [
        (-1, 1, ValueError), ((), 1, ValueError), ((1,) * 9, 1, ValueError), (4, 0, ValueError),
        (4, (2, 2), ValueError), (4, (), ValueError), ((1 << 32, 1 << 31), 1, ValueError), (1 << 63, 1, ValueError),
        (range(1 << 63, (1 << 63) + 2), 1, ValueError), (range(-(1 << 63), 1 << 62), 1, ValueError),
        (4.0, 1, TypeError), (True, 1, TypeError), ("4", 1, TypeError), (((2, 2),), 1, TypeError), (4, 2.0, TypeError),
    ],
)  # fmt: skip
def test_bad_spaces_are_refused(space, workgroup, error):
    with pytest.raises(error, match="ndrange|workgroup"):
        NDRange(space, workgroup)


@pytest.mark.parametrize(("group", "item"), [(3, 0), (-1, 0), (0, 4), ((0, 0), 0)])
def test_expand_refuses_what_is_outside_the_grid(group, item):
    with pytest.raises(IndexError):
        NDRange(10, 4).expand(group, item)


def test_it_is_a_value():
    space = NDRange((4, range(9, 0, -2)), 2)
    assert {space} == {pickle.loads(pickle.dumps(space)), eval(repr(space))}
    assert space != NDRange(space, 4)


def test_it_imports_nothing_else_of_ours():
    code = "import sys, ndrange; assert not {'ka', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=f"{ndrange.__path__[0]}/..", check=True)

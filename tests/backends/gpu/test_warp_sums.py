"""The shuffles of joint adds, on a warp of 32 host threads, since CI has no GPU."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest

from ka.compiler.gpu.c.scalars import Scalars
from ka.compiler.gpu.c.warp_adds import AddBatch, warp_adds
from ka.ir import I32, Scope
from ka.ir.hints import COLLIDING_ADD, SCATTERED_ADD, SLIDING_ADD

WARP = """
#include <pthread.h>
#include <stdbool.h>
#define __device__
#define __forceinline__ inline
#define atomicAdd(p, a) __sync_fetch_and_add(p, (__sync_fetch_and_add(&atomics, 1), a))
typedef int i32; typedef unsigned u32;
int atomics;
static pthread_barrier_t together;
static u32 shown[32];
static __thread u32 me;
static i32 *cells, *values, *places;
static u32 from_lane(u32 a, int lane) {
  shown[me] = a; pthread_barrier_wait(&together);
  a = shown[lane]; pthread_barrier_wait(&together);
  return a;
}
static u32 ka_lane(void) { return me; }
static u32 ka_active_lanes(void) { return ~0U; }
static bool ka_all_lanes(bool a) { bool all = true; for (int n = 0; n < 32; n++) all &= from_lane(a, n); return all; }
static u32 ka_shuffle_idx(u32 lanes, u32 a, int b) { return from_lane(a, b); }
static u32 ka_shuffle_bfly(u32 lanes, u32 a, int b) { return from_lane(a, me ^ b); }
%s
static int which;
static void *item(void *lane) { me = (long)lane; switch (which) { %s } return 0; }
void run(int batch, i32 *c, i32 *v, i32 *p) {
  pthread_t threads[32];
  which = batch, cells = c, values = v, places = p, atomics = 0;
  pthread_barrier_init(&together, 0, 32);
  for (long n = 0; n < 32; n++) pthread_create(threads + n, 0, item, (void *)n);
  for (int n = 0; n < 32; n++) pthread_join(threads[n], 0);
}
"""


BATCHES = [  # each is a kind, and its cells' distances from `at`
    *[(COLLIDING_ADD, range(count)) for count in (1, 2, 3, 5, 11, 16, 25, 32)],
    *[(COLLIDING_ADD, range(0, 2 * count, 2)) for count in (3, 6, 25)],
    *[(SLIDING_ADD, shifts) for shifts in ((0, 1), (0, 3), (0, 0, 1), range(5), (0, 1, 2, 15))],
    *[(SCATTERED_ADD, shifts) for shifts in (range(2), range(3), range(11), range(16), (0, 2, 3, 7, 8))],
]

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="no gcc")


@pytest.fixture(scope="module")
def atomics_of(nvrtc, tmp_path_factory):
    """Runs a batch with each lane at its place, checks the sums, and gives the number of atomics."""
    from ka_cuda.dialect import Cuda

    scalars, calls, path = Scalars(Cuda(nvrtc.CudaTarget())), "", tmp_path_factory.mktemp("warp") / "warp.so"
    for number, (kind, shifts) in enumerate(BATCHES):
        name = warp_adds(scalars, AddBatch(kind, I32, I32, Scope.GLOBAL, I32, len(shifts), tuple(shifts)))
        operands = "".join(f", cells + {shift}, values[{32 * n} + me]" for n, shift in enumerate(shifts))
        calls += f"case {number}: {name}(places[me]{operands}); break;"
    helpers = "\n".join(text for text in scalars.helpers.values() if "asm" not in text)
    command = ["gcc", "-shared", "-fPIC", "-pthread", "-xc", "-", "-o", path]
    subprocess.run(command, input=WARP % (helpers, calls), text=True, check=True)
    warp, rng = ctypes.CDLL(str(path)), np.random.default_rng(0)

    def run(kind, shifts, places):
        values = rng.integers(1, 1000, (len(shifts), 32), np.int32)
        cells, want, places = np.zeros(128, np.int32), np.zeros(128, np.int32), np.array(places, np.int32)
        warp.run(BATCHES.index((kind, shifts)), cells.ctypes, values.ctypes, places.ctypes)
        np.add.at(want, np.array(shifts)[:, None] + places, values)
        assert cells.tolist() == want.tolist()
        return ctypes.c_int.in_dll(warp, "atomics").value

    return run


def shifts_of(kind):
    return pytest.mark.parametrize("shifts", [shifts for each, shifts in BATCHES if each == kind], ids=str)


@shifts_of(COLLIDING_ADD)
def test_a_warp_makes_one_atomic_for_each_cell(atomics_of, shifts):
    assert atomics_of(COLLIDING_ADD, shifts, [3] * 32) == len(shifts)
    assert atomics_of(COLLIDING_ADD, shifts, [3] * 31 + [4]) == 32 * len(shifts)


@shifts_of(SLIDING_ADD)
def test_a_stencil_makes_one_atomic_for_each_cell(atomics_of, shifts):
    assert atomics_of(SLIDING_ADD, shifts, range(3, 35)) == 32 + shifts[-1]
    assert atomics_of(SLIDING_ADD, shifts, [*range(3, 34), 0]) == 32 * len(shifts)


@shifts_of(SCATTERED_ADD)
def test_successive_items_with_the_same_cells_are_summed(atomics_of, shifts):
    assert atomics_of(SCATTERED_ADD, shifts, np.arange(32) * 7 % 50) == 32 * len(shifts)
    assert atomics_of(SCATTERED_ADD, shifts, np.arange(32) // 2 * 5) == 16 * len(shifts)
    assert atomics_of(SCATTERED_ADD, shifts, np.random.default_rng(1).integers(0, 2, 32)) < 32 * len(shifts)

"""The shuffles of colliding adds, on a warp of 32 host threads, since CI has no GPU."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest

from ka.compiler.gpu.c.atomics import colliding_adds
from ka.compiler.gpu.c.scalars import Scalars
from ka.ir import I32, Scope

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
static void *item(void *lane) { me = (long)lane; %s; return 0; }
void run(i32 *c, i32 *v, i32 *p) {
  pthread_t threads[32];
  cells = c, values = v, places = p, atomics = 0;
  pthread_barrier_init(&together, 0, 32);
  for (long n = 0; n < 32; n++) pthread_create(threads + n, 0, item, (void *)n);
  for (int n = 0; n < 32; n++) pthread_join(threads[n], 0);
}
"""


@pytest.mark.skipif(not shutil.which("gcc"), reason="no gcc")
@pytest.mark.parametrize("count", [1, 2, 3, 5, 11, 16])
def test_a_warp_makes_one_atomic_for_each_cell(nvrtc, count, tmp_path):
    from ka_cuda.dialect import Cuda

    scalars = Scalars(Cuda(nvrtc.CudaTarget()))
    name = colliding_adds(scalars, I32, Scope.GLOBAL, I32, count)
    helpers = "\n".join(text for text in scalars.helpers.values() if "asm" not in text)
    call = f"{name}(places[me]{''.join(f', cells + {n}, values[{32 * n} + me]' for n in range(count))})"
    command = ["gcc", "-shared", "-fPIC", "-pthread", "-xc", "-", "-o", tmp_path / "warp.so"]
    subprocess.run(command, input=WARP % (helpers, call), text=True, check=True)
    warp = ctypes.CDLL(str(tmp_path / "warp.so"))
    values = np.random.default_rng(count).integers(1, 1000, (count, 32), np.int32)
    for places, atomics in (([3] * 32, count), ([3] * 31 + [4], 32 * count)):
        cells, want, places = np.zeros(24, np.int32), np.zeros(24, np.int32), np.array(places, np.int32)
        warp.run(cells.ctypes, values.ctypes, places.ctypes)
        np.add.at(want, np.arange(count)[:, None] + places, values)
        assert cells.tolist() == want.tolist() and ctypes.c_int.in_dll(warp, "atomics").value == atomics

"""Arrays of records in kernels. The reference is the kernel's own body, run by Python on NumPy."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ka

INNER = [("w", "f2"), ("k", "i2", 2)]
FIELDS = [("on", "?"), ("x", "f4", 3), ("m", "f8"), ("n", "i4"), ("z", "c8"), ("s", INNER), ("two", INNER, 2)]
ALIGNED, PACKED = np.dtype(FIELDS, align=True), np.dtype(FIELDS)
PAIR = np.dtype([("a", "u1"), ("b", "f4"), ("c", "i8")])
LAYOUTS = pytest.mark.parametrize("dtype", [ALIGNED, PACKED], ids=["aligned", "packed"])


def records(dtype, shape, seed=0):
    """Small whole numbers, on which arithmetic is exact."""

    def fill(array):
        for name in array.dtype.names:
            part = array[name]
            if part.dtype.names:
                fill(part)
            else:
                part[...] = random.integers(0, 9, part.shape)

    random, made = np.random.default_rng(seed), np.zeros(shape, dtype)
    fill(made)
    return made


def run_both(body, ka_backend, *args, n):
    expected = [arg.copy() for arg in args]
    for i in range(n):
        body(i, *[arg.view(np.recarray) if arg.ndim else arg for arg in expected])
    kernel = ka.kernel(lambda *given: body(ka.global_id(), *given))
    held = [ka_backend.asarray(arg, copy=True) for arg in args]
    kernel(*held, ndrange=n)
    kernel(*args, ndrange=n, backend=ka_backend)
    for staged, own, wanted in zip(args, held, expected):
        assert own.dtype == wanted.dtype
        assert_array_equal(staged, wanted)
        assert_array_equal(own.numpy(), wanted)


def heavier(a, b):
    return a if a["m"] > b["m"] else b


def every_access(i, p, q, r):
    one = p[i]
    p[i]["m"] = p["x"][i, 0] + p[i].x[1] + p.x[i][2] + len(p) + len(one) + p.shape[0]
    one["n"] += one.s.k[-1]
    one.z *= 2
    one[0] = not one["on"]
    one["two"][1] = one["s"]
    one["s"] = (1.5, (3, i))
    one["x"] += q[i, 1]["x"]
    heavier(q[i, 0], q[i, 1])["n"] = -1
    best = one
    for other in q[i]:
        if other.x[0] > 4:
            best = other
    best.m -= isinstance(best, np.void) + isinstance(p, np.ndarray)
    q[i, 0], q[i, 1] = q[i, 1], q[i, 0]  # as in NumPy, both end as the second
    q[i, 2:] = one
    r[i] = (i, one["two"]["k"][1, 0], 7)
    a, b, c = r[i]
    r[::-1][len(r) - 1 - i]["c"] = a + b + c


@LAYOUTS
def test_every_access(quick_backend, dtype):
    run_both(every_access, quick_backend, records(dtype, 21), records(dtype, (21, 4), 1), records(PAIR, 21), n=21)


BODY = np.dtype([("x", "f8", 2), ("v", "f8", 2), ("F", "f8", (2, 2)), ("m", "f4")])


def blank(like, m):
    made = np.zeros_like(like)
    made["m"] = m
    return made


def as_values(i, p, q):
    one, saved = p[i], p[i].copy()
    one["F"] = (np.eye(2) + 2 * one["F"].T) @ saved["F"]
    one.x += 0.5 * one.v
    p[i] = (one["v"], one["x"], one["F"], saved["m"] + 1)
    best, last = saved, q[i, 0].copy()
    for k in range(i % 3):
        if q[i, k]["m"] > best["m"]:
            best = last
        last = q[i, k].copy()
    few = np.zeros(2, p.dtype)
    few[i % 2] = best
    few[1 - i % 2] = blank(best, i)
    q[i] = (q[i, 0]["v"], q[i, 0]["x"], 1, last["m"])
    q[i, 1:] = few
    q[i, 0], p[i] = ka.stop_gradient(p[i].copy()), q[i, 0].copy()


def test_records_as_values(quick_backend):
    run_both(as_values, quick_backend, records(BODY, 9), records(BODY, (9, 3), 1), n=9)


@ka.kernel
def tally(bins, values):
    i = ka.global_id()
    bins[i % 3]["b"] += values[i]
    bins[i % 3].c += 2
    ka.atomic_max(bins["a"], i % 3, i % 200)


def test_atomics_on_fields_that_are_not_aligned(ka_backend):
    values, bins = np.arange(300, dtype=np.float32), ka_backend.zeros(3, PAIR)
    tally(bins, values, ndrange=300, backend=ka_backend)
    assert bins.tolist() == [(max(i % 200 for i in range(k, 300, 3)), values[k::3].sum(), 200) for k in range(3)]


def test_overlapping_fields_with_atomics(ka_backend):
    @ka.kernel
    def count(p, ahead):
        ka.atomic_add(p["x"], (ka.global_id(), 2), 1)
        ka.atomic_add(ahead["x"], (ka.global_id(), 2), 10)

    p = records(PACKED, 6)
    held = ka_backend.asarray(p, copy=True)
    count(held, held[1:], ndrange=5)
    p["x"][:, 2] += [1, 11, 11, 11, 11, 10]
    assert_array_equal(held.numpy(), p)


def test_fields_are_different_cells(ka_backend):
    @ka.kernel
    def shift(p, behind):
        i = ka.global_id()
        p[i]["c"] = p[i + 1]["b"] + behind[i]["b"]

    p = records(PAIR, 9)
    held = ka_backend.asarray(p, copy=True)
    shift(held[1:], held[:-1], ndrange=7)
    p["c"][1:8] = p["b"][2:] + p["b"][:7]
    assert_array_equal(held.numpy(), p)


def test_overlapping_packed_views_alias(ka_backend):
    @ka.kernel
    def chain(p, ahead):
        for i in range(len(ahead)):
            ahead[i]["x"][1] = p[i]["x"][1] + 1

    p = records(PACKED, 6)
    held = ka_backend.asarray(p, copy=True)
    chain(held, held[1:], ndrange=1)
    p["x"][:, 1] = p["x"][0, 1] + np.arange(6)
    assert_array_equal(held.numpy(), p)


def test_a_race_on_one_field_is_reported():
    @ka.kernel
    def clash(p):
        p[0]["b"] = ka.global_id()

    with pytest.raises(ka.RaceError, match=r"writes p\['b'\]\[0\]"):
        clash(records(PAIR, 2), ndrange=2, backend="debug")


def test_local_and_private_records(quick_backend):
    point = np.dtype([("x", "f4"), ("y", "f4"), ("k", "i1", 2)])

    @ka.kernel
    def reverse(p):
        tile, own = ka.local_array(8, p.dtype), ka.private_array(2, dtype=point)
        tile[ka.local_id()] = p[ka.global_id()]
        ka.barrier()
        own[ka.local_id() % 2] = tile[7 - ka.local_id()]
        p[ka.global_id()] = own[1]

    p = records(point, 16)
    expected = p.reshape(2, 8)[:, ::-1].flatten()
    expected[::2] = 0
    reverse(p, ndrange=16, workgroup=8, backend=quick_backend)
    assert_array_equal(p, expected)


TABLE = records(PAIR, 4, 5)
TABLE.setflags(write=False)


@dataclasses.dataclass
class Model:
    settings: np.void
    cells: np.ndarray


@ka.kernel
def configure(model, halo):
    i = ka.global_id()
    model.cells[i].b = model.settings["b"] * TABLE[i % 4].c + halo[i - 1]["v"][1]


def test_single_records_tables_origins_and_other_fields(quick_backend):
    settings, cells = records(PAIR, 3, 2), records(PAIR, 5).view(np.recarray)
    halo = np.zeros(5, [("name", "U3"), ("thing", "O"), ("v", ">f4", 2)])
    halo["v"], halo["name"] = np.arange(10).reshape(5, 2), "abc"
    configure(Model(settings[1], cells), ka.offset(halo, -1), ndrange=5, backend=quick_backend)
    assert_array_equal(cells.b, settings[1]["b"] * TABLE["c"][np.arange(5) % 4] + halo["v"][:, 1])


def test_an_index_out_of_range_names_the_array(ka_backend):
    @ka.kernel
    def beyond(p):
        p[ka.global_id() + 1]["x"][0] = 1

    with pytest.raises(ka.KernelIndexError, match=r"p\[2\]|index 2 .* p\b"):
        beyond(records(ALIGNED, 2), ndrange=2, backend=ka_backend)
        ka_backend.synchronize()


def test_one_record_follows_the_arrays(ka_backend):
    x = ka_backend.zeros(2)
    ka.kernel(lambda x, one: x.fill(one.c))(x, np.array([(1, 2, 3)], PAIR)[0], ndrange=1)
    assert x.tolist() == [3, 3]


@pytest.mark.parametrize(
    "test",
    [
        lambda backend: test_every_access(backend, PACKED),
        test_atomics_on_fields_that_are_not_aligned,
        test_fields_are_different_cells,
        test_records_as_values,
        test_local_and_private_records,
        test_single_records_tables_origins_and_other_fields,
        test_an_index_out_of_range_names_the_array,
    ],
)
def test_on_the_debug_backend(test):
    test(ka.backend("debug"))


def _copies_text(p):
    p[0] = p[1]


def _gives_too_few(p):
    p[0] = (1, 2)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda p: print(p[0]["mas"]), "no field 'mas'. Did you mean 'mass'"),
        (lambda p: print(p[0].name), "holds <U3"),
        (lambda p: print(p[0].size), r"Write \['size'\]"),
        (lambda p: print(p[0] == p[1]), "takes no operators"),
        (lambda p: print(p[["mass", "size"]]), "the name of one field"),
        (_copies_text, "holds <U3"),
        (_gives_too_few, "2 values do not fit"),
    ],
)
def test_refusals(body, message):
    with pytest.raises(ka.CompileError, match=message):
        ka.kernel(body)(np.zeros(2, [("mass", "f4"), ("name", "U3"), ("size", "i4")]), ndrange=1, backend="cpu")


@ka.kernel
def bump(model, x):
    model.cells[ka.global_id()]["b"] += model.settings["b"] + x[ka.global_id()]


@pytest.mark.parametrize("is_aligned", [True, False])
def test_warm_launches_follow_their_arguments(is_aligned, monkeypatch):
    from ka.launch import calls
    from ka.launch.native import switch

    dtype, kernel, resolved = np.dtype(PAIR.descr, align=is_aligned), ka.kernel(bump.function), []
    odd = ka.backend("cpu").asarray(np.ones(40, [("pad", "u1"), ("x", "f4")]))["x"]
    for step in range(400):
        if step == 390:
            monkeypatch.setattr(calls, "resolve", lambda *args, real=calls.resolve: resolved.append(1) or real(*args))
        cells, settings = np.zeros(5 + step % 7, dtype), np.array([(0, step, 0)], dtype)
        kernel(Model(settings[0], cells[::-1]), odd[:20].copy()[::2], ndrange=5)
        assert cells["b"][::-1].tolist() == [step + 1] * 5 + [0] * (step % 7)
    assert not resolved or not switch.is_allowed()
    kernel(Model(settings[0], cells[::-1]), odd, ndrange=5)
    assert cells["b"][-1] == 800
    cells.setflags(write=False)
    with pytest.raises(ka.LaunchError, match="read-only"):
        kernel(Model(settings[0], cells[::-1]), odd[:20].copy()[::2], ndrange=5)

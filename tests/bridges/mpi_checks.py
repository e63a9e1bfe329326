"""Checks that every rank runs: `mpiexec -n 4 python mpi_checks.py BACKEND...` prints the name of each that passed."""

import itertools
import sys
from pathlib import Path

import numpy as np
from mpi4py import MPI

import ka
from ka import ad

WORLD = MPI.COMM_WORLD
GROUPS = WORLD.Split(WORLD.rank // 2), WORLD.Split(WORLD.rank == 0), WORLD  # of 2 ranks, of 1 and 3, and of 4
UNTOUCHED = -1


def close(got, want, tolerance=1e-12):
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max())


def refused(call, text):
    try:
        call()
    except ka.Error as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no error about {text}")


def cells(ranges):
    return [tuple(span[n] for span, n in zip(ranges, index)) for index in np.ndindex(*map(len, ranges))]


def padded(whole, block, starts):
    """This rank's block with its halos, by NumPy."""
    for axis, (width, periodic) in enumerate(zip(block.halo, block.periodic), whole.ndim - len(block.halo)):
        widths = [(width, width) if n == axis else (0, 0) for n in range(whole.ndim)]
        whole = np.pad(whole, widths, "wrap") if periodic else np.pad(whole, widths, constant_values=UNTOUCHED)
    firsts = [span.start - start for span, start in zip(block.ndrange, starts)]
    return whole[(..., *[slice(first, first + extent) for first, extent in zip(firsts, block.shape)])]


def check_halos(backend, comms=GROUPS):
    rng = np.random.default_rng(0)
    for comm in comms:
        for trial in range(12):
            shape, starts = rng.integers(4, 10, 2), rng.integers(-3, 3, 2)
            halo, periodic = rng.integers(0, 12 if trial % 3 == 0 else 3, 2), rng.random(2) < 0.6
            parts = [None, (None, 1), (1, None), (2, 2) if comm.size == 4 else None][trial % 4]
            ranges = tuple(map(range, starts, starts + shape))
            block = ka.mpi.Decomposition(ranges, halo, periodic, parts=parts, backend=backend, comm=comm)
            assert sorted(sum(comm.allgather(cells(block.ndrange)), [])) == cells(ranges)
            assert sorted(sum(map(cells, [block.interior, *block.borders]), [])) == cells(block.ndrange)
            wholes = [rng.random(shape), rng.integers(0, 99, (2, *shape), np.int16), rng.random(shape)]
            fields = block.scatter(wholes[0]), block.scatter(wholes[1]), np.zeros(block.shape[::-1]).T
            arrays = fields[0].array, fields[1].array, fields[2]
            for field, array, whole in zip(fields, arrays, wholes):
                array[...] = UNTOUCHED
                block.owned(field)[...] = block.owned(padded(whole, block, starts))
            with block.start_exchange(fields[0], {"more": [*fields[1:]]}):
                if all(block.interior):  # what its stencils reach is in place already
                    reach = [(r.start - w - o, r.stop + w - o) for r, w, o in zip(block.interior, halo, block.origin)]
                    reach = tuple(slice(*ends) for ends in reach)
                    np.testing.assert_array_equal(arrays[0][reach], padded(wholes[0], block, starts)[reach])
            for field, array, whole in zip(fields, arrays, wholes):
                np.testing.assert_array_equal(array, padded(whole, block, starts))
                np.testing.assert_array_equal(block.gather(field).numpy(), whole, strict=True)


def check_ranges(backend):
    whole = ka.NDRange((range(3, 80, 2), 3), (8, 2))
    block = ka.mpi.Decomposition(whole, parts=(4, 1), backend=backend)
    assert block.ndrange.workgroup == (8, 2) and WORLD.allgather(block.ndrange.shape[0]) == [16, 8, 8, 7]
    assert sum(WORLD.allgather(cells(block.ndrange.ranges)), []) == cells(whole.ranges)
    assert ka.mpi.Decomposition((8, 16, 128), 1, backend=backend).parts == (1, 1, 4)
    refused(block.zeros, "steps are 1")
    refused(lambda: ka.mpi.Decomposition(3), "cannot be cut into 4")
    refused(lambda: ka.mpi.Decomposition((8, 8), parts=(3, None)), "cannot be cut into 4")
    refused(lambda: ka.mpi.Decomposition((8, 8), halo=(1, -1)), "halo must be")
    line = ka.mpi.Decomposition(8, 1, backend=backend)
    refused(lambda: line.exchange(np.zeros(8)), "ends in (4,)")
    refused(lambda: line.exchange(ka.offset(np.zeros(4), 99)), "origin")
    refused(lambda: line.exchange(np.broadcast_to(0.0, 4)), "read-only")
    refused(lambda: line.scatter(np.zeros(7)), "ends in (8,)")
    refused(lambda: line.all_reduce(1.0, "mean"), "op must be")
    with line.start_exchange(line.zeros()) as exchange:
        pass
    refused(exchange.finish, "finished already")


def check_reductions(backend):
    rank = WORLD.rank
    for value, total in (rank, 6), (rank / 2, 3.0), (rank > 0, 3), (rank * 1j, 6j), (np.float16(rank), np.float16(6)):
        got = ka.mpi.all_reduce(value)
        assert got == total and type(got) is type(total), got
    rows = np.random.default_rng(0).normal(size=(4, 2, 3))
    rows[1, 0, 0] = np.nan
    for op in "sum", "min", "max":
        got = ka.mpi.all_reduce(backend.asarray(rows[rank]).T, op)
        assert got.backend is backend
        np.testing.assert_allclose(got.numpy(), getattr(rows, op)(axis=0).T, rtol=1e-14)
    assert type(ka.mpi.all_reduce(rows[rank])) is np.ndarray
    assert ka.mpi.all_reduce(-rank, "min") == -3
    assert ad.grad(lambda a: ka.mpi.all_reduce(a * a * rank, "max"))(2.0) == 12.0
    assert ad.grad(ad.grad(lambda a: ka.mpi.all_reduce(a**3 * rank) + a**2))(2.0) == 6 * 6 * 2.0 + 2

    def power(a):
        def step(x, n):
            x[...] = x * ka.mpi.all_reduce(a * rank, "max" if n else "sum")

        return ka.mpi.all_reduce(ad.checkpointed(step, backend.ones(()), 3, snapshots=1))

    assert ad.grad(power)(2.0) == 4 * (6 * 3 * 3) * 3 * 2.0**2


@ka.kernel
def mix(new, old, rate, mean):
    i, j = ka.global_id()
    new[i, j] = old[i, j] + rate * old[i - 1, j - 1] * old[i + 1, j + 1] - mean


SHAPE, STEPS = (5, 7), 4


def numpy_cost(x, rate):
    """Periodic on axis 0 and closed on axis 1. The mean comes back into the steps, and the rate into the cost."""
    for _ in range(STEPS):
        wide = np.pad(np.pad(x, [(1, 1), (0, 0)], "wrap"), [(0, 0), (1, 1)])
        x = x + rate * wide[:-2, :-2] * wide[2:, 2:] - x.sum() / x.size
    return (x * x).sum() + rate**2


def numpy_gradient(x, rate):
    nudges = 1e-30j * np.eye(x.size + 1)
    return np.array([numpy_cost(x + d[:-1].reshape(SHAPE), rate + d[-1]).imag * 1e30 for d in nudges])


def check_derivatives(backend, comms=GROUPS):
    x, v = np.random.default_rng(0).random((2, *SHAPE))
    want = numpy_gradient(x, 0.3)
    curvature = (numpy_gradient(x + 1e-5 * v, 0.3 + 2e-5) - numpy_gradient(x - 1e-5 * v, 0.3 - 2e-5)) / 2e-5
    for comm, snapshots in zip(comms, (2, None, 1)):
        block = ka.mpi.Decomposition(SHAPE, 1, (True, False), backend=backend, comm=comm)

        def cost(field, rate, block=block, snapshots=snapshots):
            def step(fields, n):
                old, new = fields[n % 2], fields[1 - n % 2]
                with block.start_exchange(old):
                    mean = block.all_reduce(ka.array.sum(block.owned(old))) / x.size
                    mix(new, old, rate, mean, ndrange=block.interior)
                for border in block.borders:
                    mix(new, old, rate, mean, ndrange=border)

            fields = field, block.zeros()
            if snapshots:
                ad.checkpointed(step, fields, STEPS, snapshots)
            else:
                for n in range(STEPS):
                    step(fields, n)
            return block.all_reduce(ka.array.sum(block.owned(field) * block.owned(field))) + rate**2

        def flat(gradients, block=block):
            return np.append(block.gather(gradients[0]).numpy(), gradients[1])

        args, tangents = (block.scatter(x), 0.3), (block.scatter(v), 2.0)
        value, pullback = ad.vjp(cost, *args)
        close(float(value), numpy_cost(x, 0.3))
        close(flat(pullback(1.0)), want)
        close(flat(pullback(2.0)), 2 * want)
        close(float(ad.jvp(cost, args, tangents)[1]), want @ np.append(v, 2.0))
        if backend.name == "cpu":
            close(flat(ad.hvp(cost, args, tangents)), curvature, 1e-8)
            slope = ad.grad(lambda *at, cost=cost, tangents=tangents: ad.jvp(cost, at, tangents)[1], (0, 1))
            close(flat(slope(*args)), curvature, 1e-8)
        if backend.name == "cpu" and snapshots == 1:
            jitted = ka.jit(ad.grad(cost, (0, 1)))
            for scale in 1, 0.9, 0.8, 0.7:
                close(flat(jitted(block.scatter(scale * x), scale * 0.3)), numpy_gradient(scale * x, scale * 0.3))


def check_jit(backend):
    block, runs = ka.mpi.Decomposition(SHAPE, 1, (True, False), backend=backend), itertools.count()

    def step(old, new, rate):
        with block.start_exchange(old):
            mean = block.all_reduce(ka.array.sum(block.owned(old))) / np.prod(SHAPE)
            mix(new, old, rate, mean, ndrange=block.interior)
        for border in block.borders:
            mix(new, old, rate, mean, ndrange=border)

    def cost(field, rate, tag, step=step):
        next(runs)
        fields = block.zeros(), block.zeros()
        fields[0].array[...] = field.array
        for n in range(STEPS):
            step(fields[n % 2], fields[1 - n % 2], rate)
        last = block.owned(fields[STEPS % 2])
        return block.all_reduce(ka.array.sum(last * last)) + block.all_reduce(rate**2, "max")

    plain, outside, inner = ka.jit(cost), ka.jit(ad.value_and_grad(cost, (0, 1))), ka.jit(step)
    inside = ad.value_and_grad(lambda *args: cost(*args, inner), (0, 1))
    for n, x in enumerate(np.random.default_rng(0).random((5, *SHAPE))):
        tag, rate = n == 4 and block.rank == 1, 0.1 * (n + 1)  # in the end one rank records while the others replay
        before = next(runs)
        close(float(plain(block.scatter(x), rate, tag)), numpy_cost(x, rate))
        for both in outside, inside:
            value, (dx, slope) = both(block.scatter(x), rate, tag)
            close(float(value), numpy_cost(x, rate))
            close(np.append(block.gather(dx).numpy(), slope), numpy_gradient(x, rate))
        assert next(runs) - before == (4 if n < 2 or tag or backend.name == "debug" else 2)
    numbers = ka.jit(lambda a, b: (block.all_reduce(a), block.all_reduce(b)))
    for n in range(3):
        a, b = numbers(np.float32(n), np.full(2, n + block.rank))
        assert (type(a), type(b)) == (np.float32, np.ndarray)
        assert (a, *b) == (n * block.size, *[n * block.size + sum(range(block.size))] * 2)


@ka.kernel
def relax(new, old, rate, drift):
    j, i = ka.global_id()
    new[j, i] = (5 + rate) * old[j, i] - (1 + drift) * old[j - 1, i] - old[j + 1, i] - old[j, i - 1] - old[j, i + 1]


def check_solves(backend):
    """Only rank 0 has a differentiated coefficient."""
    block, b = ka.mpi.Decomposition(SHAPE, 1, True, backend=backend), np.random.default_rng(0).random(SHAPE)
    firsts = block.gather(block.scatter(np.full(SHAPE, float(block.rank == 0)))).numpy()

    def cost(b, rate, drift):
        def matvec(x):
            block.exchange(x)
            relax(y := block.zeros(), x, rate if block.rank == 0 else 0.0, drift, ndrange=block.ndrange)
            return y

        x = block.owned(ad.linear_solve(matvec, b, symmetric=not drift))
        return block.all_reduce(ka.array.sum(x * x))

    for drift, wrap in (0.0, ka.jit), (0.5, lambda f: f):
        gradient, units = wrap(ad.grad(cost, (0, 1))), np.eye(b.size).reshape(-1, *SHAPE)
        shifted = sum(np.roll(units, by, axis) for by in (-1, 1) for axis in (1, 2)) + drift * np.roll(units, 1, 1)
        for rate in 0.1, 0.2, 0.3:
            matrix = ((5 + rate * firsts) * units - shifted).reshape(b.size, -1).T
            adjoint = np.linalg.solve(matrix.T, 2 * (x := np.linalg.solve(matrix, b.ravel())))
            db, slope = gradient(block.scatter(b), rate, drift)
            close(np.append(block.gather(db).numpy(), slope), np.append(adjoint, -adjoint @ (firsts.ravel() * x)), 1e-8)
    slope = ad.jvp(lambda rate: cost(block.scatter(b), rate, 0.5), (0.3,), (1.0,))[1]
    close(float(slope), -adjoint @ (firsts.ravel() * x), 1e-8)


def check_agreement(backend):
    """Only rank 0 starts with differentiated data, which the halos spread a cell a step."""
    block = ka.mpi.Decomposition((8, 1), 1, True, backend=backend)

    def cost(rate):
        def step(fields, n):
            block.exchange(fields[n % 2], constant)
            mix(fields[1 - n % 2], fields[n % 2], 0.5, 0.0, ndrange=block.ndrange)

        fields, constant = (block.scatter(np.ones((8, 1))), block.zeros()), block.zeros()
        if block.rank == 0:
            block.owned(fields[0])[...] = rate
        ad.checkpointed(step, fields, 2, snapshots=1)
        assert float(block.all_reduce(ka.array.sum(constant.array))) == 0  # reading a constant is no escape
        return block.all_reduce(ka.array.sum(block.owned(fields[0])))

    x = np.where(np.arange(8) < 2, 0.7 + 1e-30j, 1)
    for _ in range(2):
        x = x + 0.5 * np.roll(x, 1) * np.roll(x, -1)
    close([ad.grad(cost)(0.7), float(ad.jvp(cost, (0.7,), (1.0,))[1])], [x.sum().imag * 1e30] * 2)
    refused(lambda: ad.grad(cost)(0.7 + block.rank), "scalar argument")
    refused(lambda: ad.grad(lambda rate: cost(rate) * block.rank)(0.7), "scalar result")
    shares = ad.grad(lambda w: block.all_reduce(ka.array.sum(w) * block.rank))(backend.ones(2))
    assert shares.tolist() == [block.rank] * 2


def check_misuse(backend):
    block = ka.mpi.Decomposition(4, 1, True, backend=backend)
    started = []

    def unfinished(rate):
        started.append(block.start_exchange(block.zeros()))
        return rate

    def across_steps(rate):
        unfinished(rate)
        ad.checkpointed(lambda state, n: started.pop().finish(), (), 1)
        return rate

    def on_two_communicators(rate):
        return ka.mpi.all_reduce(block.all_reduce(rate), comm=GROUPS[0])

    refused(lambda: ad.grad(unfinished)(1.0), "never finished")
    refused(started.pop().finish, "must finish in")
    refused(lambda: ad.grad(across_steps)(1.0), "cannot cross a step")
    refused(lambda: ad.grad(on_two_communicators)(1.0), "two communicators")

    def captured():
        with backend.capture():
            block.exchange(block.zeros())

    refused(captured, "communication between ranks cannot be captured")
    block.owned(field := block.zeros())[...] = -0.0
    assert np.signbit(block.gather(field).numpy()).all()


def check_tracer(backend, comms=GROUPS):
    sys.path.append(str(Path(__file__).parents[2] / "examples"))
    from tracer import Model
    from tracer_mpi import DistributedModel

    setting = 0.1, (3, 14, 17), 4
    want = Model(backend, *setting).gradient(1.0, 1.0)
    for comm in comms:
        for got, wanted in zip(DistributedModel(backend, *setting, comm=comm).gradient(1.0, 1.0), want):
            close(got, wanted)


SIZED = check_halos, check_derivatives, check_tracer
CHECKS = *SIZED, check_ranges, check_reductions, check_agreement, check_jit, check_solves, check_misuse

if __name__ == "__main__":
    for name in sys.argv[1:]:
        backend = ka.mpi.Decomposition(4, backend=name).backend
        if name != "opencl" and WORLD.rank < len(SIZED):
            SIZED[WORLD.rank](backend, [MPI.COMM_SELF])  # each compiles a share of the kernels for all
        for check in CHECKS if name != "opencl" else [check_agreement]:
            ka.mpi.all_reduce(0)
            check(backend)
            if WORLD.rank == 0:
                print(f"{check.__name__} passed on {name}", flush=True)

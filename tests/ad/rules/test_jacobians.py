"""ad.jacobian and ad.hessian against calculus."""

import numpy as np
import pytest

import ka
from ka import ad
from ka import array as xp
from ka.ad.rules import jacobians

cpu = ka.backend("cpu")


def close(found, expected):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(np.array(found), expected, rtol=1e-12, atol=1e-12)


def neighbours(x, rows):
    x *= 2
    return (xp.sin(x) * xp.roll(x, 1))[:rows]


def of_neighbours(x, rows):
    x = 2 * x
    return 2 * (np.diag(np.cos(x) * np.roll(x, 1)) + np.sin(x)[:, None] * np.roll(np.eye(len(x)), 1, 0))[:rows]


@pytest.mark.parametrize("rows", [2, 11], ids=["reverse", "forward"])
def test_the_function_runs_once(quick_backend, rows):
    x, runs = np.linspace(0, 1, 11), []
    found = ad.jacobian(lambda x: runs.append(1) or neighbours(x, rows))(quick_backend.asarray(x, copy=True))
    assert runs == [1] and found.backend is quick_backend
    close(found, of_neighbours(x, rows))


@pytest.mark.parametrize("rows", [2, 11], ids=["reverse", "forward"])
@pytest.mark.parametrize("is_jitted", [False, True])
def test_compiled(rows, is_jitted, monkeypatch):
    monkeypatch.setattr(jacobians, "_WORTH_COMPILING", 0)
    jacobian = ka.jit(ad.jacobian(neighbours)) if is_jitted else ad.jacobian(neighbours)
    for n in range(3):
        close(jacobian(np.linspace(0, n, 11), rows), of_neighbours(np.linspace(0, n, 11), rows))


def test_structures_are_shaped_as_jaxs():
    def f(p, n, a):
        return {"y": a * p["m"] ** n, "total": (xp.sum(p["m"]) * a, n)}, "aux"

    m = np.arange(6.0).reshape(2, 3)
    found, aux = ad.jacobian(f, (0, 2), has_aux=True)({"m": m, "count": 3}, 2, 0.5)
    assert aux == "aux" and found["total"][1] is None and found["y"][0]["count"] is None
    close(found["y"][0]["m"], np.diag(m.ravel()).reshape(2, 3, 2, 3))
    close(found["y"][1], m**2)
    close(found["total"][0][0]["m"], np.full((2, 3), 0.5))
    assert found["total"][0][1] == 15 and type(found["total"][0][1]) is float


def test_hessians(quick_backend):
    x = np.linspace(0.5, 1, 4)
    close(
        ad.hessian(lambda x: xp.sum(x**3) * x[0])(quick_backend.asarray(x)),
        np.diag(6 * x * x[0]) + (side := np.outer(np.eye(4)[0], 3 * x**2)) + side.T,
    )


def test_hessians_in_floats_and_several_arguments():
    x = np.linspace(0.5, 1, 4)
    (xx, xa), (ax, aa) = ad.hessian(lambda x, a: xp.sum(x * x) * a**3, (0, 1))(x, 2.0)
    for found, expected in (xx, 16 * np.eye(4)), (xa, 24 * x), (ax, 24 * x), (aa, 12 * x @ x):
        close(found, expected)
    close(ad.hessian(np.sin)(1.0), -np.sin(1.0))


def test_a_jacobian_is_differentiable_in_what_it_captures():
    x = cpu.asarray(np.linspace(0.5, 1, 4))
    da, dw = ad.grad(lambda a, w: xp.sum(ad.jacobian(lambda x: a * w * w * x * x)(x)), (0, 1))(2.0, np.arange(4.0))
    close(da, 2 * np.arange(4.0) ** 2 @ x.numpy())
    close(dw, 8 * np.arange(4.0) * x.numpy())


def test_the_mode_that_has_a_rule_is_used():
    f = ad.custom_vjp(lambda x: np.cumsum(np.asarray(x)))
    f.defvjp(lambda x: (f(x), None), lambda _, g: (np.cumsum(np.asarray(g)[::-1])[::-1],))
    close(ad.jacobian(f)(np.ones(3)), np.tri(3))


def test_stop_gradient_and_a_checkpointed_loop_keep_their_meaning():
    x = np.linspace(0.5, 1, 4)
    close(ad.jacobian(lambda x: x * ad.stop_gradient(x))(x), np.diag(x))
    close(ad.jacobian(lambda x: ad.checkpointed(lambda u, n: u * u, x, 2))(x), np.diag(4 * x**3))


def test_what_has_no_jacobian_is_refused():
    with pytest.raises(ka.DifferentiationError, match="on the host"):
        ad.jacobian(lambda x: x * float(x[0]))(np.ones(2))
    with pytest.raises(ka.DifferentiationError, match="real floats"):
        ad.jacobian(xp.sin)(np.arange(2))


@pytest.mark.parametrize("rows", [1, 6], ids=["reverse", "forward"])
@pytest.mark.parametrize(("given", "made"), [("f4", "f8"), ("f8", "f4")])
def test_a_block_has_the_dtype_of_its_argument_in_either_mode(rows, given, made):
    found = ad.jacobian(lambda x: x.astype(made)[:rows])(cpu.ones(6, given))
    np.testing.assert_array_equal(found.numpy(), np.eye(6, dtype=given)[:rows], strict=True)

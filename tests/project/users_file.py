"""A user's file, which mypy and pyright must accept. They must refuse just the lines marked `refused`."""

from typing import Any, assert_type

import numpy as np

import ka


@ka.kernel
def saxpy(y: Any, x: Any, a: float) -> None:
    i = ka.global_id()
    y[i] += a * x[i]


@ka.kernel(masked=True)
def total(out: ka.Array, x: ka.Array) -> None:
    tile = ka.local_array(ka.group_size(), x.dtype)
    tile[ka.local_id()] = x[ka.global_id()]
    ka.barrier()
    ka.atomic_add(out, 0, ka.group_sum(tile[0]))


@ka.jit
def energy(x: ka.Array, a: float) -> Any:
    y = ka.array.zeros_like(x)
    saxpy(y, x, a, ndrange=x.shape)
    y[1:] += 2 * x[:-1] - x[1:] / 3
    spectrum = ka.array.fft.rfft(ka.array.sin(-y))
    return ka.array.sum(abs(spectrum) ** 2) + ka.array.linalg.norm(y) + (y @ x).sum() + y.real.max()


class Model:
    @ka.jit
    def step(self, dt: float) -> None: ...


def main() -> None:
    device = ka.backend("cpu")
    x = device.asarray(np.ones(4), ka.array.float32)
    assert_type(x, ka.Array)
    assert_type(x.T.backend, ka.Backend)
    assert_type(saxpy.forall(4), ka.Kernel)
    x.astype(ka.bfloat16).astype(ka.array.bfloat16)
    Model().step(0.5)
    total(device.zeros(1), ka.array.random.default_rng(0).random(4), ndrange=4, workgroup=4)
    value, gradient = ka.jit(ka.ad.value_and_grad(energy))(x, 2.0)
    print(float(value), gradient.numpy().mean(), ka.ad.grad(energy, argnums=(0, 1))(x, 2.0))
    ka.ad.reverse(saxpy, ka.ad.Duplicated(x, ka.ad.make_zero(x)), x, ka.ad.Active(2.0), ndrange=4)
    ka.testing.check_gradients(saxpy, x, x, 2.0, ndrange=4)
    ka.torch.function(energy, out_shapes=())
    ka.jax.function(energy, ())
    ka.mpi.Decomposition((8, 8), halo=1).exchange()


def mistakes() -> None:
    ka.globalid()  # refused
    ka.ad.gradient(energy)  # refused
    ka.array.summ(1)  # refused
    ka.testing.check_gradient(saxpy)  # refused
    ka.torch.function(energy, batch=True)  # refused
    ka.backend(0)  # refused

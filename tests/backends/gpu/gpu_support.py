"""Builds and runs IR without the front end, to reach ops and variants that it would choose for itself."""

import numpy as np

from ka import ir
from ka.compiler.frontend import trace
from ka.compiler.passes.pipeline import lower, prepare
from ka.launch.arguments import flatten
from ka.launch.loading import LoadedKernel, compile_kernel
from ka.memory.views import default_queue
from ka.signature import Options, Space


def new_kernel(arrays, rank=1, workgroup=None):
    axes = [ir.Axis.make(n, True, workgroup and workgroup[n]) for n in range(rank)]
    kernel = ir.Kernel("built", axes)
    kernel.arrays = [ir.Memory.argument(f"a{n}", array.dtype, array.ndim, True) for n, array in enumerate(arrays)]
    return kernel, ir.Builder(kernel)


def run(backend, kernel, arrays, shape, workgroup=None):
    """Returns the arrays as the launch left them."""
    routine = LoadedKernel(compile_kernel(kernel, backend.device), backend.device)
    staged = [backend.asarray(array) for array in arrays]
    ranges = [range(n) for n in shape]
    routine.launch(ranges, workgroup or routine.workgroup_for(shape), staged, [], default_queue(backend))
    backend.synchronize()
    return [array.numpy() for array in staged]


def lowered(function, *args, rank=1, workgroup=None, **options):
    names = function.__code__.co_varnames[: len(args)]
    specs = {name: flatten(arg, name).spec for name, arg in zip(names, args)}
    space = Space(rank, True, workgroup or (*[1] * (rank - 1), 256), workgroup is not None)
    return lower(prepare(trace(function, specs, space, Options(**options)).kernel))[0]


def zeros(rank=1, dtype=np.float32):
    return np.zeros((2,) * rank, dtype)

"""A layer norm through `ka.torch` beside torch's own, in both passes: `python -m benchmarks.layer_norm [cuda]`."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

import ka

EPSILON, GROUP, TARGET = 1e-5, 256, 1.5


@ka.kernel
def normalise(y: Any, x: Any, weight: Any, bias: Any) -> None:
    """A group for each row."""
    row, me, width = ka.group_id(), ka.local_id(), x.shape[1]
    total = squares = 0.0
    for j in range(me, width, GROUP):
        total += x[row, j]
    mean = ka.group_sum(total) / width
    for j in range(me, width, GROUP):
        squares += (x[row, j] - mean) ** 2
    scale = 1 / math.sqrt(ka.group_sum(squares) / width + EPSILON)
    for j in range(me, width, GROUP):
        y[row, j] = (x[row, j] - mean) * scale * weight[j] + bias[j]


def layer_norm(x: ka.Array, weight: ka.Array, bias: ka.Array) -> ka.Array:
    y = x.backend.empty(x.shape, x.dtype)
    normalise(y, x, weight, bias, ndrange=len(x) * GROUP, workgroup=GROUP)
    return y


def torch_layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    return torch.nn.functional.layer_norm(x, weight.shape, weight, bias, EPSILON)


def milliseconds(run: Callable[[], Any], wait: Callable[[], None], calls: int) -> float:
    """The best of three batches, after enough calls to record and compile."""
    best = math.inf
    for _ in range(4):
        run()
    for _ in range(3):
        wait()
        began = perf_counter()
        for _ in range(calls):
            run()
        wait()
        best = min(best, perf_counter() - began)
    return 1e3 * best / calls


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.layer_norm", description=__doc__)
    parser.add_argument("backend", nargs="?", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--shape", type=int, nargs=2, default=(16384, 4096))
    parser.add_argument("--calls", type=int, default=5, help="in each batch")
    options = parser.parse_args(argv)
    backend, (rows, width) = ka.backend(options.backend), options.shape
    torch.manual_seed(0)
    inputs = [torch.randn(shape, device=backend.name, requires_grad=True) for shape in ((rows, width), width, width)]
    seed = torch.randn(rows, width, device=backend.name)

    def both(f: Callable[..., Any], given: list[Any] = inputs) -> list[Any]:
        y = f(*given)
        return [y.detach(), *torch.autograd.grad(y, given, seed.to(y.dtype))]

    expected = [each.float() for each in both(torch_layer_norm, [each.double() for each in inputs])]
    operations = {
        "torch": torch_layer_norm,
        "ka.torch, jitted": ka.torch.function(ka.jit(layer_norm)),
        "ka.torch, plain": ka.torch.function(layer_norm),
    }
    print(
        f"{backend.limits.device}; {rows}x{width} float32\n{'':18}{'forward, ms':>12}{'both, ms':>10}{'over torch':>12}"
    )
    times, failed = {}, False
    for name, f in operations.items():
        times[name] = milliseconds(lambda f=f: both(f), backend.synchronize, options.calls)
        forward = milliseconds(lambda f=f: f(*inputs), backend.synchronize, options.calls)
        is_right = all((got - want).abs().max() <= 1e-4 * want.abs().max() for got, want in zip(both(f), expected))
        ratio = times[name] / times["torch"]
        is_late = backend.name == "cuda" and name.endswith("jitted") and ratio > TARGET
        verdict = "WRONG" if not is_right else "missed" if is_late else ""
        print(f"{name:18}{forward:12.3f}{times[name]:10.3f}{ratio:12.2f}  {verdict}".rstrip())
        failed |= bool(verdict)
    return failed


if __name__ == "__main__":
    sys.exit(main())

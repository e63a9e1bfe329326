"""One program's value and gradient, timed in both libraries. JAX is both the peer and the reference."""

import gc
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import ka
from benchmarks.meter import Meter
from ka import ad

TOLERANCE = {"float64": 1e-9, "float32": 1e-2}  # on a GPU, JAX multiplies float32 matrices with ten bits
WARMING_CALLS = 3  # two record, and the third replays


class Case(NamedTuple):
    """Two scalar functions of the inputs."""

    program: Callable
    peer: Callable
    inputs: list


def best_seconds(call, clock=time.perf_counter):
    times = []
    while len(times) < 3 or (len(times) < 200 and sum(times) < 0.4):
        began = clock()
        call()
        times.append(clock() - began)
    return min(times)


class Comparison:
    """Compiles everything at once, so that `measure` has only warm calls to make."""

    def __init__(self, backend, case):
        self.backend, self.dtype = backend, case.inputs[0].dtype.name
        argnums = tuple(range(len(case.inputs)))
        jax.config.update("jax_enable_x64", self.dtype == "float64")
        meter = Meter(backend.device)
        self.args = [backend.asarray(each, copy=True) for each in case.inputs]
        self.peer_args = [jax.numpy.asarray(each) for each in case.inputs]
        self.ours = {
            "gradient": ka.jit(ad.value_and_grad(case.program, argnums=argnums)),
            "value": ka.jit(case.program),
        }

        began = time.perf_counter()
        for _ in range(WARMING_CALLS):
            self.call("gradient")
        self.facts = {"first_calls": time.perf_counter() - began}
        gc.collect()
        meter.peak = meter.live
        self.call("gradient")
        self.facts["bytes"] = meter.peak
        del backend.device.allocate  # the meter would slow the timed calls
        for _ in range(WARMING_CALLS):
            self.call("value")

        peers = {"gradient": jax.value_and_grad(case.peer, argnums=argnums), "value": case.peer}
        self.peers = {name: jax.jit(peer) for name, peer in peers.items()}
        sizes = self.peers["gradient"].lower(*self.peer_args).compile().memory_analysis()
        self.facts["peer_bytes"] = sizes.temp_size_in_bytes + sizes.argument_size_in_bytes + sizes.output_size_in_bytes
        for name in peers:
            self.call_peer(name)

    def call(self, name):
        result = self.ours[name](*self.args)
        self.backend.synchronize()
        return result

    def call_peer(self, name):
        return jax.block_until_ready(self.peers[name](*self.peer_args))

    def measure(self):
        found, errors = dict(self.facts), []
        for name in self.ours:
            found[name] = best_seconds(lambda name=name: self.call(name))
            found[f"peer_{name}"] = best_seconds(lambda name=name: self.call_peer(name))
            pairs = zip(jax.tree.leaves(self.call(name)), jax.tree.leaves(self.call_peer(name)), strict=True)
            errors += [np.abs(np.array(a) - np.array(b)).max() / np.abs(np.array(b)).max() for a, b in pairs]
        error = float(np.max(errors))
        with ka.profile() as profile:
            self.call("gradient")
        return found | {"profile": str(profile), "error": error, "is_right": error < TOLERANCE[self.dtype]}

"""A CUDA replay, against a driver made of Python callbacks, and then on a GPU."""

import ctypes
import struct
import threading
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

import ka
from ka.abi.packed import PackedCommand, copy_block
from ka.compiler.gpu.program import PIECE, Piece
from ka.memory.views import address_of, current_queue


class FakeContext(nullcontext):
    address, guard = 77, SimpleNamespace(check=lambda: None, forked=False)


class FakeDriver:
    """`ran` has each kernel's function, grid, threads, shared bytes and parameters."""

    def __init__(self, module):
        self.module, self.ran, self.calls, self.refused, self.nodes = module, [], [], set(), []
        self.children = {}
        counts = 1, 1, 11, 3, 2, 2, 5, 3, 1, 1, 5, 3
        self.callbacks = list(map(self.callback, module.DriverFunctions._fields, counts))

    def callback(self, name, count):
        def called(*args):
            self.calls.append(name)
            return name in self.refused or getattr(self, name, lambda *_: 0)(*args) or 0

        return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * count)(called)

    def parameters(self, extra):
        pointer_key, pointer, size_key, size, end = (ctypes.c_uint64 * 5).from_address(extra)
        assert (pointer_key, size_key, end) == (1, 2, 0)
        return ctypes.string_at(pointer, ctypes.c_size_t.from_address(size).value)

    def node(self, address):
        from ka_cuda.driver import cu

        given = cu.CUDA_KERNEL_NODE_PARAMS(address)  # the bindings know the layout
        sizes = [getattr(given, f"{kind}Dim{axis}") for kind in ("grid", "block") for axis in "XYZ"]
        assert not (given.kernelParams or int(given.kern) or int(given.ctx))
        return int(given.func), *sizes, given.sharedMemBytes, self.parameters(given.extra)

    def cuLaunchKernel(self, *args):
        assert args[8:10] == (88, 0)
        self.ran.append((*args[:8], self.parameters(args[10])))

    def cuGraphCreate(self, graph, flags):
        ctypes.c_uint64.from_address(graph).value, self.nodes = 5, []

    def cuGraphAddKernelNode(self, node, graph, dependencies, count, given):
        after = [ctypes.c_uint64.from_address(dependencies).value] if count else []
        self.nodes.append(self.children.get(given) or self.node(given))
        ctypes.c_uint64.from_address(node).value = len(self.nodes)
        return graph != 5 or after != list(range(1, len(self.nodes)))[-1:]

    cuGraphAddChildGraphNode = cuGraphAddKernelNode

    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        ctypes.c_uint64.from_address(executable).value = 6

    def cuGraphExecKernelNodeSetParams(self, executable, node, given):
        self.nodes[node - 1] = self.children.get(given) or self.node(given)
        return executable != 6

    cuGraphExecChildGraphNodeSetParams = cuGraphExecKernelNodeSetParams

    def capture(self, block, stream):
        self.children[graph := 100 + len(self.children)] = struct.unpack("2q", block)
        return graph

    def cuGraphLaunch(self, executable, stream):
        self.ran += self.nodes
        return (executable, stream) != (6, 88)

    def replay(self, count, routines=()):
        """Command `n` has the words `n` and `100` plus value `n`. The second chooses the function by its sign."""
        from ka_cuda.native import LaunchConfiguration

        def configure(command, block):
            function, ends = (1, (0, 1 << 62)) if struct.unpack("2q", block)[1] >= 0 else (2, (-1 << 62, -1))
            return LaunchConfiguration(function, Piece((3, 4, 5), (6, 7, 8), b"p" * PIECE.size), 9, {1: ends})

        routine = Mock(self.module.CudaRoutine, capture=self.capture)
        codes = [routine if n in routines else None for n in range(count)]
        commands = [PackedCommand(code, struct.pack("2q", n, 100), [(1, n)], ()) for n, code in enumerate(codes)]
        functions = self.module.DriverFunctions(*[ctypes.cast(each, ctypes.c_void_p).value for each in self.callbacks])
        stream = SimpleNamespace(native=88, reports=1234, lock=threading.RLock())
        return self.module.CudaReplay(functions, FakeContext(), commands, stream, configure)

    def check(self, replay, values):
        """Gives the number of nodes that were updated."""
        self.ran, self.calls = [], []
        assert replay(np.array(values, np.int64).tobytes(), 0) == len(values)
        tail = b"p" * PIECE.size + struct.pack("q", 1234)
        assert self.ran == [
            (1 + (value < -100), *range(3, 10), struct.pack("2q", n, 100 + value) + tail)
            for n, value in enumerate(values)
        ]
        assert self.calls.count("cuCtxPushCurrent") == self.calls.count("cuCtxPopCurrent")
        return self.calls.count("cuGraphExecKernelNodeSetParams")


@pytest.fixture
def driver(nvrtc):
    from ka_cuda import replay

    return FakeDriver(replay)


def test_only_the_nodes_that_change_are_updated(driver):
    replay = driver.replay(5)
    rounds = [1, 2, 3, 4, 5], [1, 2, 3, 4, 5], [1, 9, 3, 4, 9], [1, 9, -500, 4, 9], [1, 9, 3, 4, 9]
    assert [driver.check(replay, values) for values in rounds] == [0, 0, 2, 1, 1]
    assert driver.calls.count("cuGraphLaunch") == 1
    del replay
    assert driver.calls[-2:] == ["cuGraphExecDestroy", "cuGraphDestroy"]


def test_a_few_launches_need_no_graph(driver):
    replay = driver.replay(2)
    assert [driver.check(replay, values) for values in ([1, 2], [-500, 3])] == [0, 0] and not driver.nodes
    driver.refused.add("cuLaunchKernel")
    assert replay(bytes(16), 1) == 1


@pytest.mark.parametrize(
    "name", ["Create", "AddKernelNode", "InstantiateWithFlags", "ExecKernelNodeSetParams", "Launch"]
)
def test_plain_launches_stand_in_for_a_refused_graph(driver, name):
    replay = driver.replay(5)
    driver.refused.add(f"cuGraph{name}")
    for n in range(3):
        driver.check(replay, [n] * 5)
    assert not replay.has_graph


@pytest.mark.parametrize("refused", ["", "cuGraphExecChildGraphNodeSetParams"])
def test_a_librarys_call_is_captured_again_only_when_its_arrays_move(driver, refused):
    replay, captures = driver.replay(5, routines=(1, 3)), []
    driver.refused.add(refused)
    for values in ([1, 2, 3, 4, 5], [7, 2, 7, 4, 7], [8, 2, 8, 9, 8]):
        driver.ran = []
        assert replay(np.array(values, np.int64).tobytes(), 0) == 5
        assert driver.ran[1::2] == [(1, 100 + values[1]), (3, 100 + values[3])]
        assert [struct.unpack_from("2q", each[-1])[1] - 100 for each in driver.ran[::2]] == values[::2]
        captures.append(len(driver.children))
    assert captures == [2, 2, 5 if refused else 3] and replay.has_graph


def test_without_a_graph_a_librarys_call_is_left_to_the_runtime(driver):
    replay, values = driver.replay(5, routines=(1, 2)), np.arange(5).tobytes()
    driver.refused.add("cuGraphAddChildGraphNode")
    assert [replay(values, first) for first in (0, 1, 2, 3)] == [1, 1, 2, 5]
    assert [struct.unpack_from("2q", each[-1]) for each in driver.ran] == [(0, 100), (3, 103), (4, 104)]


def test_products_and_transforms_replay_with_new_arrays_and_numbers(gpu):
    def step(xp, u, w, time):
        return xp.fft.irfft2(xp.fft.rfft2(xp.tanh(u @ w)) * time) @ w + time

    rng, jitted, kept = np.random.default_rng(0), ka.jit(partial(step, ka.array)), []
    size = 512 if gpu.device.is_gpu else 8
    for n in range(8):
        u, w = rng.standard_normal((2, size, size))
        kept.append(memory := gpu.empty(u.size + 1))  # so each has a new address, and some are not aligned
        moved = memory[n % 3 // 2 :][: u.size].reshape(u.shape)
        moved[...] = u
        found = jitted(moved, gpu.asarray(w), 0.1 * n + 0.1)
        np.testing.assert_allclose(found.numpy(), step(np, u, w, 0.1 * n + 0.1), atol=1e-9)


def test_the_copy_kernel_compiles(nvrtc):
    from ka_cuda import bulk

    assert b"bulk" in bulk.compile_for(nvrtc.CudaTarget())


def test_copies_and_clears_move_within_one_graph(gpu):
    if not gpu.name.startswith("cuda"):
        pytest.skip("only CUDA has graphs")
    size, sizes = 20_000, [0, 1, 19, 4096, 5003]
    commands = []
    for n, count in enumerate(sizes):
        commands.append(PackedCommand(None, copy_block(n * size, n, count), [(0, 0), (1, 1)], (0, 1)))
        commands.append(PackedCommand(None, copy_block(n * size + 10_000, 0, count), [(0, 0)], (0,)))
    replay = gpu.device.make_replay(commands, current_queue(gpu).inner)
    values = np.random.default_rng(0).integers(2, 255, size, np.uint8)
    for shift in (0, 4, 1, 16):
        source, target = gpu.asarray(values, copy=True), gpu.ones((len(sizes), size), np.uint8)
        assert replay(struct.pack("2q", address_of(target) + shift, address_of(source) + shift), 0) == len(commands)
        expected = np.ones(target.shape, np.uint8)
        for n, count in enumerate(sizes):
            expected[n, shift:][:count], expected[n, shift + 10_000 :][:count] = values[n + shift :][:count], 0
        np.testing.assert_array_equal(target.numpy(), expected)
        assert replay.has_graph

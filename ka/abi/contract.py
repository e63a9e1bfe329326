"""What a backend provides. docs/backends.md describes the argument block and the report buffer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import count
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from ka.abi.packed import PackedCommand
    from ka.abi.python_arguments import PythonArguments
    from ka.abi.reports import Reports
    from ka.abi.routines import RoutineCall, RoutineExecutable
    from ka.ir import Kernel
    from ka.signature import Options

Launch: TypeAlias = tuple[bytes, tuple[int, ...], tuple[int, ...]]  # the block, the groups and the workgroup


class Limits(NamedTuple):
    device: str  # its name, for people
    memory_bytes: int
    allocation_bytes: int  # the largest single array
    local_bytes: int
    private_bytes: int  # of private arrays, for one item
    workgroup_items: int
    has_float64: bool
    compute_units: int
    has_atomics64: bool = True


class Resources(NamedTuple):
    """What a kernel takes of its device. None stands for what the platform does not tell."""

    workgroup: tuple[int, ...]
    registers: int | None = None  # of each thread
    local_bytes: int | None = None  # of each workgroup; CUDA calls it shared memory
    private_bytes: int | None = None  # of each thread, outside its registers: private arrays and spills
    occupancy: float | None = None  # the share of a compute unit's threads that can be resident


allocation_stamps = count()


class Allocation:
    """Device memory, freed when the last reference goes and earlier work on it has ended.

    Different allocations of a backend never share an `address` range unless they share bytes. Where
    the platform hides its pointers, the backend invents the addresses.
    """

    __slots__ = ("__weakref__", "address", "handle", "nbytes", "queues", "shared", "stamp", "was_blank", "watchers")

    def __init__(self, address: int, nbytes: int, handle: Any, shared: bool = False) -> None:
        self.address = address
        self.nbytes = nbytes
        self.handle = handle  # the backend's own object, or the foreign array that owns the bytes
        self.shared = shared  # another library can reach the bytes, and change them unseen
        self.queues: tuple[Any, ...] = ()  # the runtime's notes of where it was used
        self.stamp = next(allocation_stamps)  # tells what a function made from what it found
        self.was_blank = not shared  # it came without contents
        self.watchers = 0  # see Note [Watched memory]


class Marker:
    """A point in a stream's work. This one has passed when it is made, so a device with its own overrides it all."""

    def __init__(self) -> None:
        self._time = perf_counter()

    def is_done(self) -> bool:
        return True

    def wait(self) -> None:
        """Return once it has passed. `ka.abi.waiting.wait` lets Ctrl-C through."""

    def seconds_since(self, start: Marker) -> float:
        """Both are timed, and have passed."""
        return self._time - start._time


class Timeline(ABC):
    """A stream, ka's or another library's, as far as it can be ordered with others."""

    @abstractmethod
    def mark(self, timed: bool = False) -> Marker:
        """The end of the work so far."""

    def follow(self, mark: Marker) -> None:
        """Hold later work back until `mark`, which is of the same device, has passed."""
        mark.wait()

    def wait_for(self, other: Timeline) -> None:
        """Hold later work back until the work so far on `other` has ended."""
        self.follow(other.mark())


class Stream(Timeline):
    """Runs what it is given in order. Every method may be called from any thread."""

    entry_word = 0  # if it is not zero, `Executable.stream_entry` takes it to launch on this stream

    @abstractmethod
    def collect(self) -> Reports | None:
        """Wait for all work so far, and take its fault and prints, if it left any."""

    @abstractmethod
    def upload(self, target: Allocation, address: int, source: np.ndarray[Any, Any]) -> None:
        """Copy a contiguous host array to `address`. The caller may change `source` on return."""

    @abstractmethod
    def download(self, target: np.ndarray[Any, Any], source: Allocation, address: int) -> None:
        """Fill a contiguous host array from `address`, and wait for it."""

    @abstractmethod
    def copy(self, target: Allocation, to: int, source: Allocation, at: int, nbytes: int) -> None:
        """Copy between device addresses whose ranges do not overlap."""

    @abstractmethod
    def clear(self, target: Allocation, address: int, nbytes: int) -> None:
        """Set bytes to zero."""

    def synchronize(self) -> None:
        """Wait for all work so far, write what it printed, and raise its first fault."""
        if reports := self.collect():
            reports.deliver()

    # The rest is optional. As it stands, it is right for any device, and makes the host wait.

    @property
    def native(self) -> Any:
        """The platform's own object, for users."""
        return None

    def mark(self, timed: bool = False) -> Marker:
        self.synchronize()
        return Marker()

    def timed(self, launch: Callable[[Stream], Any]) -> tuple[Any, Marker, Marker]:
        """The result of `launch(self)`, and timed markers as close round the kernel as can be."""
        start = self.mark(timed=True)
        return launch(self), start, self.mark(timed=True)

    def is_idle(self) -> bool:
        self.synchronize()
        return True

    def shows_reports(self) -> bool:
        """Whether `collect` is worth its wait to one who has waited only for a marker."""
        return False

    def start_upload(self, target: Allocation, address: int, source: np.ndarray[Any, Any]) -> Any:
        """As `upload`, but it need not wait. The runtime keeps `source`, and the result, until the copy ends."""
        self.upload(target, address, source)

    def start_download(self, target: np.ndarray[Any, Any], source: Allocation, address: int) -> Any:
        """As `download`, likewise."""
        self.download(target, source, address)


# What a native entry returns.
LAUNCHED = 0
REPORTED = 1  # it ran, and left a fault or prints for `default_stream.synchronize()` to deliver
DECLINED = 2  # it did nothing, and `Executable.launch` is called instead


class Executable(ABC):
    """One loaded kernel. Its code is freed with it."""

    fits_graph = True  # its launches may be given to `Device.make_graph` and `Device.make_replay`
    fits_replay = True  # else only to the first

    def resources(self, workgroup: tuple[int, ...]) -> Resources:
        """Optional."""
        return Resources(workgroup)

    @property
    def native_entry(self) -> tuple[int, int] | None:
        """Optional: the address of the C function `int32_t entry(void *context, int64_t *block)`, and its context.

        It does what `launch` does on the default stream, and takes the workgroup and the groups from the block,
        which lives only for the call. It is called from any thread, without the GIL. The runtime reads this only
        for a kernel that is launched often, and again in a forked child; both numbers must last as long as `self`.
        """
        return None

    @property
    def stream_entry(self) -> tuple[int, int] | None:
        """Optional: as `native_entry`, with a third parameter: a stream's `entry_word`, or 0 for the default stream."""
        return None

    @abstractmethod
    def choose_workgroup(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The workgroup for a range with no empty axis, asked only if the kernel is not fixed to one."""

    @abstractmethod
    def launch(
        self,
        block: bytes,
        groups: tuple[int, ...],
        workgroup: tuple[int, ...],
        allocations: Sequence[Allocation],
        stream: Stream,
    ) -> Allocation | None:
        """Run at least one group. `allocations` hold `Kernel.arrays`, in order; `block` is as in `ka.abi.block`.

        It returns any scratch memory that it allocated, for the runtime to keep while the launch may use it.
        """


class Device(ABC):
    """One device of one platform: the part of a `ka.Backend` that differs between backends.

    A backend is a module, named by an entry point in the group `ka.backends`, with two functions:
    `device_count()`, and `open_device(index)`, which returns a `Device`. Both raise a `BackendError`
    that says what to install if the platform is missing.
    """

    limits: Limits
    default_stream: Stream
    is_host = False  # addresses are host pointers, and work has ended when the call that gave it returns
    is_gpu = False
    runs_python = False  # plain launches go to `run_function`, and are not compiled
    takes_unaligned = False  # it loads and stores numbers at any address, in arrays whose `stride_bytes` is 1
    takes_bfloat16 = False  # its kernels may have `ka.ir.BF16`, to which only float32 is converted
    orders_adds = False  # a launch adds to `Kernel.ordered` arrays, which it only adds to, in one order on every run
    orders_streams = False  # the platform itself orders the default stream with those of `new_stream`, both ways
    dlpack_device: tuple[int, int] | None = None  # DLPack's type and index, if its addresses are CUDA's

    @abstractmethod
    def allocate(self, nbytes: int) -> Allocation:
        """At least one byte, aligned to 64 and not filled. Raises `BackendError` if it cannot fit."""

    @abstractmethod
    def default_workgroup(self, rank: int) -> tuple[int, ...]:
        """For a kernel that can observe its groups and was given no workgroup."""

    @abstractmethod
    def cache_key(self) -> str:
        """All that decides the result of `compile` besides the kernel and ka's own source: target and versions."""

    @abstractmethod
    def compile(self, kernel: Kernel) -> Any:
        """Turn the result of `ka.compiler.passes.pipeline.lower` into something that pickles."""

    @abstractmethod
    def load(self, compiled: Any) -> Executable:
        """Load the result of `compile`, perhaps another process's. This is all that a warm start runs."""

    @abstractmethod
    def render(self, kernel: Kernel, stage: str) -> str:
        """The "source" or "asm" that `compile` makes of a lowered kernel."""

    # The rest is optional.

    def run_function(
        self,
        function: Callable[..., Any],
        arguments: PythonArguments,
        ranges: Sequence[range],
        workgroup: tuple[int, ...],
        options: Options,
    ) -> None:
        """Call the user's own function for each item. A device with `runs_python` must provide this."""
        raise NotImplementedError

    def new_stream(self) -> Stream | None:
        """A stream that can run beside the others. A device with native entries needs `orders_streams` too."""
        return None

    def allocate_pinned(self, nbytes: int) -> Any:
        """Host bytes that `start_upload` and `start_download` need not wait for, in a form that NumPy can view."""
        return np.empty(nbytes, np.uint8)

    def make_graph(self, works: Sequence[Callable[[Stream], Any]], stream: Stream) -> Callable[[Stream], None] | None:
        """One call that does on `stream` what these launches, copies and clears would, which are not run now."""
        return None

    def make_replay(self, commands: Sequence[PackedCommand], stream: Stream) -> Callable[[bytes, int], int] | None:
        """A function of the values and a position, which does the commands from there on, on `stream`.

        It returns the position of the first that it has not done. If it does none, the runtime does one itself. On a
        host it must stop after a command that leaves reports. Any thread may call it.
        """
        return None

    def has_routine(self, name: str) -> bool:
        """Whether it has a library for this product or transform of `ka.abi.routines`. If not, kernels do it."""
        return False

    def load_routine(self, call: RoutineCall) -> RoutineExecutable | None:
        """Its own way to do a call. With None, NumPy and SciPy do it, on copies unless this is a host."""
        return None

    def foreign_streams(self, allocations: Sequence[Allocation], own: Stream) -> Sequence[Timeline]:
        """Where other libraries may be using these shared allocations. Work on `own` is ordered with each."""
        return ()

    def foreign_stream(self, handle: int) -> Timeline:
        """A stream that DLPack names. A device with a `dlpack_device` must provide this."""
        raise NotImplementedError

    def adopt(self, array: Any) -> tuple[int, Allocation, Any] | None:
        """For a pyopencl array in this device's context: its address, its whole buffer, and what keeps that alive."""
        return None

    def export(self, allocation: Allocation, address: int, shape: Any, strides: Any, dtype: Any) -> Any:
        """These elements as a pyopencl array, or None."""
        return None

"""The work that a queue takes, as data. Calling a command with one of its device's streams does it there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ka.abi.contract import Allocation, Executable, Stream

HostArray: TypeAlias = "np.ndarray[Any, Any]"


class Command:
    allocations: Sequence[Allocation] = ()  # the device memory that it uses
    kernel: str | None = None  # the name, if it is a launch
    code: Any = None  # what must stay loaded until it ends
    host: Any = None  # host memory that it uses after it returns
    fits_graph = True  # else a replay does it from Python

    def __call__(self, stream: Stream) -> Any:
        """Returns any scratch memory that must last until the work ends."""
        raise NotImplementedError


class Run(Command):
    """A launch of compiled code. `allocations` hold its arrays, in order."""

    code: Executable

    def __init__(
        self,
        kernel: str,
        code: Executable,
        block: bytes,
        groups: tuple[int, ...],
        workgroup: tuple[int, ...],
        allocations: Sequence[Allocation],
    ) -> None:
        self.kernel, self.code, self.fits_graph = kernel, code, code.fits_graph
        self.block, self.groups, self.workgroup = block, groups, workgroup
        self.allocations = allocations

    def __call__(self, stream: Stream) -> Any:
        return self.code.launch(self.block, self.groups, self.workgroup, self.allocations, stream)


class Copy(Command):
    """Between device addresses whose ranges do not overlap. `allocations` are the target and the source."""

    def __init__(self, target: Allocation, to: int, source: Allocation, at: int, nbytes: int) -> None:
        self.allocations, self.to, self.at, self.nbytes = (target, source), to, at, nbytes

    def __call__(self, stream: Stream) -> None:
        target, source = self.allocations
        stream.copy(target, self.to, source, self.at, self.nbytes)


class Clear(Command):
    """A fill with zero bytes. Any other fill is a launch."""

    def __init__(self, target: Allocation, address: int, nbytes: int) -> None:
        self.allocations, self.address, self.nbytes = (target,), address, nbytes

    def __call__(self, stream: Stream) -> None:
        stream.clear(self.allocations[0], self.address, self.nbytes)


class Transfer(Command):
    """Between `address` and a contiguous host array. Unless it `waits`, it may use `values` after it returns."""

    fits_graph = False

    def __init__(self, allocation: Allocation, address: int, values: HostArray, waits: bool = True) -> None:
        self.allocations, self.address, self.values = (allocation,), address, values
        self.host = None if waits else values


class Upload(Transfer):
    def __call__(self, stream: Stream) -> Any:
        upload = stream.upload if self.host is None else stream.start_upload
        return upload(self.allocations[0], self.address, self.values)


class Download(Transfer):
    def __call__(self, stream: Stream) -> Any:
        download = stream.download if self.host is None else stream.start_download
        return download(self.values, self.allocations[0], self.address)


class HostCall(Command):
    """Any other work: a Python function of the stream."""

    def __init__(
        self,
        function: Callable[[Stream], Any],
        allocations: Sequence[Allocation] = (),
        kernel: str | None = None,
        code: Any = None,
        fits_graph: bool = True,
        host: Any = None,
    ) -> None:
        self.function, self.allocations, self.kernel = function, allocations, kernel
        self.code, self.fits_graph, self.host = code, fits_graph, host

    def __call__(self, stream: Stream) -> Any:
        return self.function(stream)


class Order(HostCall):
    """It marks or waits for a point in a stream, and touches no memory."""

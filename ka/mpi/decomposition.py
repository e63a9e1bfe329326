"""A range cut into one block a rank, and fields on it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ka import trees
from ka.ad.launches import raising_for_user
from ka.device import registry
from ka.errors import BackendError, LaunchError
from ka.launch import options
from ka.memory import backends
from ka.memory.arrays import Array
from ka.memory.backends import Backend
from ka.memory.interop.foreign import as_array
from ka.memory.interop.tensors import mark_written
from ka.memory.views import is_writable
from ka.mpi import blocks, reductions
from ka.mpi.channel import channel_of
from ka.mpi.halos import Exchange, Halo
from ka.wrappers import Offset, without_origin
from ndrange import NDRange


class Decomposition:
    """A range that is cut into a Cartesian grid of blocks, one for each rank. Every rank must give the same layout.

    Args:
        ndrange: the whole range, in any form that a launch takes.
        halo: how many of its neighbours' cells a block keeps on each side, for each axis or for all.
        periodic: whether the range wraps round, for each axis or for all.
        parts: the number of blocks on each axis. 0 or None leaves that axis to ka.
        backend: where the fields live. A name without a number gives each rank of a machine its own device.
        comm: the mpi4py communicator. The default has all the ranks.
    """

    rank: int
    size: int
    backend: Backend
    parts: tuple[int, ...]
    """The number of blocks on each axis."""
    coords: tuple[int, ...]
    """This rank's block among them. Ranks are laid out in C order."""
    ndrange: Any
    """This rank's share of the range, in global indices: an `NDRange` if one was given, else a tuple of ranges."""
    interior: Any
    """The part of `ndrange` whose stencils reach no other rank's cells. It may be empty."""
    borders: tuple[Any, ...]
    """Ranges that cover the rest of `ndrange`."""
    shape: tuple[int, ...]
    """Of this rank's block of a field, with its halos."""
    origin: tuple[int, ...]
    """The global index of the first element of that block."""

    @raising_for_user
    def __init__(
        self,
        ndrange: Any,
        halo: int | Sequence[int] = 0,
        periodic: bool | Sequence[bool] = False,
        *,
        parts: Sequence[int | None] | None = None,
        backend: str | Backend | None = None,
        comm: Any = None,
    ) -> None:
        self._ranges, self._workgroup = options.iteration_space(ndrange, None)
        self.global_shape = extents = tuple(map(len, self._ranges))
        self.halo = _per_axis("halo", halo, len(extents))
        self.periodic = tuple(map(bool, _per_axis("periodic", periodic, len(extents))))
        fixed = _per_axis("parts", parts, len(extents))
        self._comm, self._channel = comm, channel_of(comm)
        self.rank, self.size = self._channel.rank, self._channel.size
        chosen = blocks.choose_parts(self.size, extents, self.halo, fixed)
        if chosen is None:
            wanted = f" with parts={fixed}" if any(fixed) else ""
            raise LaunchError(
                f"a range of shape {extents} cannot be cut into {self.size} blocks{wanted}, none of them empty. "
                "Use another number of ranks, or parts whose product is that number."
            )
        self.parts = chosen
        cuts = map(blocks.cut, extents, chosen, self._workgroup or [1] * len(extents))
        self._axes = axes = tuple(map(blocks.SplitAxis, cuts, self.halo, self.periodic))
        layout = f"cutting {self._ranges} into {chosen} with halo={self.halo} and periodic={self.periodic}"
        self._channel.post(f"{layout} (layout {hash(axes) % 10**6})", "", 0, {}, {})()

        self.coords = tuple(map(int, np.unravel_index(self.rank, chosen)))
        self._owned = owned = tuple(map(blocks.SplitAxis.owned, axes, self.coords))
        inner = tuple(map(blocks.SplitAxis.inner, axes, self.coords))
        self.ndrange, self.interior = self._indices(owned), self._indices(inner)
        self.borders = tuple(map(self._indices, blocks.around(owned, inner)))
        self.shape = tuple(len(span) + 2 * width for span, width in zip(owned, self.halo))
        self.origin = tuple(whole[span.start] - width for whole, span, width in zip(self._ranges, owned, self.halo))
        self.backend = _own_device(backend, self._channel.rank_on_node)
        self._halo = Halo(self._channel, axes, self.coords)

    def _indices(self, box: blocks.Box) -> Any:
        ranges = tuple(whole[span.start : span.stop] for whole, span in zip(self._ranges, box))
        return NDRange(ranges, self._workgroup) if self._workgroup else ranges

    def _check_has_fields(self) -> None:
        if any(span.step != 1 for span in self._ranges):
            raise LaunchError(f"fields need a range whose steps are 1, not {self._ranges}. Decompose the whole grid.")

    def _array_of(self, field: Any) -> Array:
        self._check_has_fields()
        array, ndim = as_array(without_origin(field)), len(self.shape)
        if array is None or array.shape[-ndim:] != self.shape:
            found = f"is a {type(field).__name__}" if array is None else f"has the shape {array.shape}"
            raise LaunchError(
                f"a field on rank {self.rank} is an array whose shape ends in {self.shape}, halos included, but this "
                f"{found}. Make it with the decomposition's zeros or scatter."
            )
        if isinstance(field, Offset) and field.origin[-ndim:] != self.origin:
            raise LaunchError(f"this field has the origin {field.origin}, but the block starts at {self.origin}.")
        return array

    def _within(self, box: blocks.Box) -> tuple[Any, ...]:
        return ..., *[slice(span.start, span.stop) for span in box]

    @raising_for_user
    def zeros(self, dtype: Any = np.float64, leading: int | Sequence[int] = ()) -> Offset:
        """A field of zeros: this rank's block with its halos, which kernels index globally.

        Args:
            dtype: a NumPy dtype.
            leading: the extents of further axes that come first, and are not cut.
        """
        self._check_has_fields()
        leading = tuple(leading) if isinstance(leading, Sequence) else (leading,)
        return Offset(self.backend.zeros((*leading, *self.shape), dtype), (0,) * len(leading) + self.origin)

    @raising_for_user
    def owned(self, field: Any) -> Any:
        """A view of the field without its halos.

        Args:
            field: a field from `zeros` or `scatter`.
        """
        self._array_of(field)
        box = tuple(range(width, extent - width) for extent, width in zip(self.shape, self.halo))
        return without_origin(field)[self._within(box)]

    @raising_for_user
    def scatter(self, whole: Any) -> Offset:
        """A field with this rank's cells of an array that covers the whole range. Its halos are zero.

        Args:
            whole: the array, which each rank must have. Any leading axes are not cut.
        """
        array, ndim = as_array(whole), len(self.shape)
        if array is None or array.shape[-ndim:] != self.global_shape:
            found = f"a {type(whole).__name__}" if array is None else array.shape
            raise LaunchError(f"scatter takes an array whose shape ends in {self.global_shape}, not {found}.")
        field = self.zeros(array.dtype, array.shape[:-ndim])
        self.owned(field)[...] = array[self._within(self._owned)]
        return field

    @raising_for_user
    def gather(self, field: Any) -> Array:
        """The whole field without halos, on every rank.

        Args:
            field: a field from `zeros` or `scatter`.
        """
        array = self._array_of(field)
        nothing = complex(-0.0, -0.0) if array.dtype.kind == "c" else -0.0  # adding it keeps a zero's sign
        whole = array.backend.full(array.shape[: -len(self.shape)] + self.global_shape, nothing, array.dtype)
        whole[self._within(self._owned)] = self.owned(array)
        gathered: Array = reductions.summed(self._channel, whole)
        return gathered.astype(array.dtype, copy=False)

    @raising_for_user
    def start_exchange(self, *fields: Any) -> Exchange:
        """Begin `exchange`. Until it is finished, stencils on these fields may run over `interior` only.

        Args:
            *fields: fields, or structures of them.
        """
        arrays: list[Array] = []

        def add(field: Any) -> None:
            if record := trees.members(tuple(field) if type(field) is list else field):
                for member in record[1]:
                    add(member)
            elif is_writable(array := self._array_of(field)):
                mark_written([without_origin(field)])
                arrays.append(array)
            else:
                raise LaunchError("the halos of a read-only array cannot be filled. Exchange a copy of it.")

        add(fields)
        return self._halo.start(arrays)

    def exchange(self, *fields: Any) -> None:
        """Fill the halos from the neighbours, corners included. Those past an edge that is not periodic stay.

        Args:
            *fields: fields, or structures of them.
        """
        self.start_exchange(*fields).finish()

    def all_reduce(self, value: Any, op: str = "sum") -> Any:
        """`ka.mpi.all_reduce` over this decomposition's ranks.

        Args:
            value: this rank's number or array.
            op: "sum", "min" or "max".
        """
        return reductions.all_reduce(value, op, self._comm)

    def __repr__(self) -> str:
        return f"<block {self.coords} of {self.parts}: {self.ndrange} on {self.backend.name}>"


def _per_axis(name: str, given: Any, ndim: int) -> tuple[int, ...]:
    values = list(given) if np.iterable(given) else [given] * ndim
    with suppress(TypeError):
        numbers = tuple(int(v or 0) if v is None or isinstance(v, np.bool_) else operator.index(v) for v in values)
        if len(numbers) == ndim and min(numbers) >= 0:
            return numbers
    kind = "a bool" if name == "periodic" else "an int that is not negative"
    raise LaunchError(f"{name} must be {kind} for each of the range's {ndim} axes, not {given!r}.")


def _own_device(wanted: str | Backend | None, rank_on_node: int) -> Backend:
    wanted = wanted or backends.chosen()
    if not wanted:
        with suppress(BackendError):
            return _own_device("cuda", rank_on_node)  # without opening the first GPU from every rank
        wanted = backends.backend().name.partition(":")[0]
    if not isinstance(wanted, str) or ":" in wanted:
        return backends.backend(wanted)
    count = registry.device_count(wanted)
    if count <= 1:
        return backends.backend(wanted)
    if wanted == "opencl":  # which may list CPUs beside the GPUs
        devices = [backends.backend(f"opencl:{n}") for n in range(count)]
        alike = [found for found in devices if found.device.is_gpu == devices[0].device.is_gpu]
        return alike[rank_on_node % len(alike)]
    return backends.backend(f"{wanted}:{rank_on_node % count}")

"""Halo exchange: one launch packs what all neighbours need, messages move it, and one launch unpacks it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from ka.ad.launches import raising_for_user
from ka.ad.tracing import external
from ka.ad.tracing.tracer import innermost
from ka.device.recording import under
from ka.errors import DifferentiationError, LaunchError
from ka.language import global_id
from ka.launch.dispatch import kernel
from ka.memory.arrays import Array, HostArray
from ka.memory.backends import Backend
from ka.memory.views import as_numpy, assign_to, peek
from ka.mpi import blocks
from ka.mpi.channel import Channel


@kernel(boundscheck=False)
def pack_halo(buffer: Any, field: Any, cells: Any) -> None:
    _, *member, n = global_id()
    buffer[(n, *member)] = field[(*member, *[row[n] for row in cells])]


@kernel(boundscheck=False)
def unpack_halo(field: Any, buffer: Any, cells: Any) -> None:
    _, *member, n = global_id()
    field[(*member, *[row[n] for row in cells])] = buffer[(n, *member)]


class _Messages(NamedTuple):
    """Sends each rank its rows of the source, and puts the rows that arrive one after another."""

    peers: Channel
    what: str
    sent: dict[int, int]  # rows, by rank
    received: dict[int, int]

    @property
    def transposed(self) -> _Messages:
        return _Messages(self.peers, f"going backwards {self.what}", self.received, self.sent)

    def start(self, source: Array, modes: str, activity: int) -> external.Finish:
        backend = source.backend
        target = backend.empty((sum(self.received.values()), *source.shape[1:]), source.dtype)
        arriving = as_numpy(target) if backend.device.is_host else np.empty(target.shape, target.dtype)
        sends, receives = _by_rank(peek(source), self.sent), _by_rank(arriving, self.received)
        wait = self.peers.post(self.what, modes, activity, sends, receives)

        def finish() -> external.Received:
            theirs = wait()
            if not backend.device.is_host:
                assign_to(target, arriving)
            return external.Received(target, theirs)

        return finish


def _by_rank(rows: HostArray, counts: dict[int, int]) -> dict[int, HostArray]:
    ends = itertools.accumulate(counts.values())
    return {rank: rows[end - count : end] for (rank, count), end in zip(counts.items(), ends)}


class _HaloCells:
    """Some cells of a padded block, in the order of their rows in a buffer."""

    def __init__(self, boxes: dict[int, list[blocks.Box]], ndim: int) -> None:
        each = {rank: blocks.cells_of(boxes[rank], ndim) for rank in sorted(boxes)}
        self.counts = {rank: cells.shape[1] for rank, cells in each.items()}
        self.count = sum(self.counts.values())
        rows = np.concatenate([blocks.cells_of([], ndim), *each.values()], axis=1)
        self._rows = rows.astype(np.int32) if rows.max(initial=0) < 1 << 31 else rows
        self._on: dict[Backend, tuple[Array, ...]] = {}

    def _launch(self, copy: Any, target: Array, source: Array, members: tuple[int, ...]) -> None:
        backend = target.backend
        if backend not in self._on:
            with under(None):  # the tables outlast any recording
                self._on[backend] = tuple(backend.asarray(row, copy=True) for row in self._rows)
        if self.count:
            copy(target, source, self._on[backend], ndrange=(1, *members, self.count))

    def pack(self, field: Array) -> Array:
        members = field.shape[: -len(self._rows)]
        buffer = field.backend.empty((self.count, *members), field.dtype)
        self._launch(pack_halo, buffer, field, members)
        return buffer

    def unpack(self, field: Array, buffer: Array) -> None:
        self._launch(unpack_halo, field, buffer, buffer.shape[1:])


class Halo:
    """What one rank sends, receives, and wraps round within its own block."""

    def __init__(self, channel: Channel, axes: Sequence[blocks.SplitAxis], coords: tuple[int, ...]) -> None:
        self._channel, self._axes, ndim = channel, tuple(axes), len(axes)
        mine = list(blocks.halo_pieces(axes, coords))
        others = {blocks.rank_at(axes, owner): owner for owner, _, _ in mine if owner != coords}
        # A halo is as wide on both sides, so those that this rank needs are those that need it.
        sent = {
            rank: [there for owner, there, _ in blocks.halo_pieces(axes, other) if owner == coords]
            for rank, other in others.items()
        }
        received = {rank: [here for owner, _, here in mine if owner == other] for rank, other in others.items()}
        self._sent, self._received = _HaloCells(sent, ndim), _HaloCells(received, ndim)
        self._wrapped_from = _HaloCells({0: [there for owner, there, _ in mine if owner == coords]}, ndim)
        self._wrapped_to = _HaloCells({0: [here for owner, _, here in mine if owner == coords]}, ndim)

    def start(self, fields: Sequence[Array]) -> Exchange:
        pending = []
        # The tags carry this, as the backward pass starts exchanges in the order that they finished.
        # It counts only the open ones, since one rank may replay a jitted call that another is recording.
        serial = max(self._channel.open_exchanges, default=0) + 1
        for n, field in enumerate(fields if self._channel.size > 1 else ()):
            kind = f"{field.dtype} field {n + 1} of {len(fields)}, with leading axes {field.shape[: -len(self._axes)]}"
            what = f"in exchange {serial} of layout {hash(self._axes) % 10**6}, on the halos of {kind}"
            messages = _Messages(self._channel, what, self._sent.counts, self._received.counts)
            pending.append((field, external.start(messages, self._sent.pack(field))))
        for field in fields if self._wrapped_from.count else ():
            self._wrapped_to.unpack(field, self._wrapped_from.pack(field))
        self._channel.open_exchanges.add(serial)
        return Exchange(self._received, pending, partial(self._channel.open_exchanges.discard, serial))


class Exchange:
    """A halo exchange that has started. Call `finish`, or use it in a `with` statement."""

    def __init__(
        self, cells: _HaloCells, pending: list[tuple[Array, external.Finish]], close: Callable[[], None]
    ) -> None:
        self._cells, self._tracer, self._close = cells, innermost(), close
        self._pending: list[tuple[Array, external.Finish]] | None = pending

    @raising_for_user
    def finish(self) -> None:
        """Wait for the neighbours, and fill the halos with the values that their cells had at the start."""
        if self._pending is None:
            raise LaunchError("this exchange has finished already. Start another.")
        if innermost() is not self._tracer:
            raise DifferentiationError("an exchange must finish in the differentiated function that starts it.")
        pending, self._pending = self._pending, None
        self._close()
        for field, finish in pending:
            self._cells.unpack(field, finish().array)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None and self._pending is not None:  # after an error, the others may never send
            self.finish()

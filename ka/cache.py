"""Compiled code on disk: one file an entry, named by a hash of all that decides its contents.

A file is a checksum of its name and body, then the body, a pickle. Loading one runs code, so only files that
nobody else could have written are read. A cache that cannot be used costs time, and never an error.
"""

from __future__ import annotations

import functools
import os
import pickle
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from ka import collector, stopwatch
from ka.locks import Lock

if TYPE_CHECKING:
    from ka.abi.contract import Device

_T = TypeVar("_T")

DEFAULT_SIZE = 256 << 20
_ENTRY, _UNFINISHED = ".kacache", ".kapart"
_CHECKSUM_LENGTH = 40
_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
_ABANDONED_SECONDS = 3600
_MISSING: Any = object()


class Stats(NamedTuple):
    """Counts for this process, at the time of the call."""

    compiles: int
    cache_hits: int  # kernels loaded from disk, which are not compiles


_stats = Stats(0, 0)
_stats_lock = Lock()


def stats() -> Stats:
    """How many kernels this process has compiled (`.compiles`), and loaded from disk instead (`.cache_hits`)."""
    return _stats


def fetch(key: str, device: Device, build: Callable[[], _T]) -> _T:
    """The cached result of `build`, which compiles a kernel for `device`."""
    global _stats
    stopwatch.start()
    value, hit = fetch_uncounted(f"{key}\n{device.cache_key()}", build, type(device).__module__)
    with _stats_lock:
        _stats = Stats(_stats.compiles + (not hit), _stats.cache_hits + hit)
    return value


def fetch_uncounted(key: str, build: Callable[[], _T], package: str = "ka") -> tuple[_T, bool]:
    """The cached result of `build`, and whether it came from disk. An edit of ka or of `package` outdates it."""
    sources = _source_stamp("ka"), _source_stamp(package.partition(".")[0])
    name = digest(f"{key}\n{sources}\n{sys.version}\n{np.__version__}") + _ENTRY
    value = _load(name)
    if value is not _MISSING:
        return value, True
    with collector.paused():
        value = build()
    _store(name, pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
    return value, False


def digest(*parts: str | bytes) -> str:
    from hashlib import blake2b

    state = blake2b(digest_size=_CHECKSUM_LENGTH // 2)
    for part in parts:
        state.update(part.encode(errors="surrogatepass") if isinstance(part, str) else part)
    return state.hexdigest()


@functools.cache
def _source_stamp(package: str) -> str:
    """Changes when a package is edited or upgraded. It reads sizes and times, as reading the files would be slow."""

    def stamps(path: str, name: str) -> Iterator[str]:
        with suppress(OSError):
            if name.endswith(".py") or not os.path.isdir(path):
                status = os.stat(path)
                yield f"{name} {status.st_size} {status.st_mtime_ns};"
                return
            for inner in sorted(os.listdir(path)):
                if inner.endswith(".py") or ("." not in inner and inner != "__pycache__"):
                    yield from stamps(path + os.sep + inner, inner)

    module = sys.modules.get(package)
    roots = getattr(module, "__path__", None) or [getattr(module, "__file__", None) or ""]
    return digest(str(getattr(module, "__version__", "")), *["".join(stamps(root, "")) for root in roots])


def folder() -> str:
    """`$KA_CACHE_DIR`, else `ka` in the user's cache folder."""
    if chosen := os.environ.get("KA_CACHE_DIR"):
        return os.path.expanduser(chosen)
    usual = {"darwin": "~/Library/Caches", "win32": os.environ.get("LOCALAPPDATA", "~")}.get(sys.platform, "~/.cache")
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(usual), "ka")


def size_limit() -> int:
    """`$KA_CACHE_SIZE` in bytes."""
    text = os.environ.get("KA_CACHE_SIZE", "").strip().upper().removesuffix("B").removesuffix("I")
    if not text:
        return DEFAULT_SIZE
    try:
        return max(0, int(float(text[:-1]) * _UNITS[text[-1]] if text[-1] in _UNITS else float(text)))
    except (ValueError, OverflowError):
        warnings.warn("KA_CACHE_SIZE is not a size such as 500M, so ka ignores it.", RuntimeWarning, stacklevel=1)
        return DEFAULT_SIZE


def _is_mine(status: os.stat_result) -> bool:
    return not hasattr(os, "geteuid") or status.st_uid == os.geteuid()


def _own_folder(create: bool) -> str:
    path = folder()
    if create:
        os.makedirs(path, 0o700, exist_ok=True)
    if not _is_mine(os.stat(path)):
        message = f"ka's cache folder {path} belongs to another user, so it is not used. Set KA_CACHE_DIR to your own."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        raise PermissionError(path)
    return path


def _load(name: str) -> Any:
    try:
        path = os.path.join(_own_folder(create=False), name)
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if not _is_mine(status) or (os.name == "posix" and status.st_mode & 0o022):
                return _MISSING
            checksum, body = file.read(_CHECKSUM_LENGTH), file.read()
    except OSError:
        return _MISSING
    if checksum != digest(name, body).encode():
        return _MISSING
    with suppress(OSError):
        os.utime(path)  # eviction goes by this time
    try:
        return pickle.loads(body)
    except Exception:  # it names a class that has since gone
        return _MISSING


def _store(name: str, body: bytes) -> None:
    limit, size = size_limit(), _CHECKSUM_LENGTH + len(body)
    if size > limit:
        return
    with suppress(OSError):
        path = os.path.join(_own_folder(create=True), name)
        unfinished = f"{path}.{os.urandom(8).hex()}{_UNFINISHED}"
        try:
            with open(unfinished, "xb", opener=lambda file, flags: os.open(file, flags, 0o600)) as file:
                file.write(digest(name, body).encode() + body)
            os.replace(unfinished, path)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(unfinished)
        # Listing a large cache is slow, so it is done about once for each hundredth of the limit that is written.
        if int(name[:8], 16) / 16**8 < 100 * size / limit:
            _evict(limit * 9 // 10, keep=path)


def entries() -> list[tuple[int, int, str]]:
    """The time of last use, size and path of each file that ka wrote, oldest first."""
    found = []
    with suppress(OSError), os.scandir(folder()) as listing:
        for entry in listing:
            with suppress(OSError):
                if entry.name.endswith((_ENTRY, _UNFINISHED)):
                    status = entry.stat()
                    if entry.name.endswith(_ENTRY) or time.time() - status.st_mtime > _ABANDONED_SECONDS:
                        found.append((status.st_mtime_ns, status.st_size, entry.path))
    return sorted(found)


def _evict(target: int, keep: str) -> None:
    listed = entries()
    total = sum(size for _, size, _ in listed)
    for _, size, path in listed:
        if total > target and path != keep:
            total -= size
            with suppress(OSError):
                os.unlink(path)


def clear() -> int:
    """Remove ka's files and no others, and say how many went."""
    removed = 0
    for _, _, path in entries():
        with suppress(FileNotFoundError):
            os.unlink(path)
            removed += 1
    return removed

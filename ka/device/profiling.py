"""`ka.profile`: where the time goes, kernel by kernel."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from typing import NamedTuple, Self, TypeAlias

from ka import stopwatch
from ka.abi.contract import Device, Marker
from ka.device import devices, recording
from ka.device.queues import open_profiles
from ka.locks import Lock

_Key: TypeAlias = tuple[str, str]  # a kernel's name and its backend's
_MAX_PENDING = 256  # launches whose markers are kept before those that have ended are added up


class Row(NamedTuple):
    kernel: str
    backend: str
    launches: int
    device_seconds: float
    compile_seconds: float  # tracing, differentiating and compiling, or loading from the disk cache


class Profile:
    """Counts the launches and compiles of all threads while its `with` block lasts. `str` gives a table."""

    __module__ = "ka"

    def __init__(self) -> None:
        self._launches: Counter[_Key] = Counter()
        self._device_seconds: dict[_Key, float] = defaultdict(float)
        self._compile_seconds: dict[_Key, float] = defaultdict(float)
        self._pending: deque[tuple[_Key, Marker, Marker]] = deque()

    def __enter__(self) -> Self:
        recording.refuse_in_jit("ka.profile")
        with _lock:
            open_profiles.append(self)
            stopwatch.listener = _add_compile
        return self

    def __exit__(self, *exception: object) -> None:
        with _lock:
            open_profiles.remove(self)
            if not open_profiles:
                stopwatch.listener = None

    def _add_launch(self, key: _Key, start: Marker, end: Marker) -> None:
        with _lock:
            self._launches[key] += 1
            self._pending.append((key, start, end))
            if len(self._pending) > _MAX_PENDING:
                self._add_up(waits=False)

    def _add_up(self, waits: bool) -> None:
        while self._pending and (waits or self._pending[0][2].is_done()):
            key, start, end = self._pending[0]
            end.wait()
            self._device_seconds[key] += end.seconds_since(start)
            self._pending.popleft()

    @property
    def rows(self) -> list[Row]:
        """One for each kernel name and backend, the slowest first. It waits for the launches that it counts."""
        with _lock:
            self._add_up(waits=True)
            rows = [
                Row(*key, self._launches[key], self._device_seconds[key], self._compile_seconds[key])
                for key in dict.fromkeys([*self._launches, *self._compile_seconds])
            ]
        return sorted(rows, key=lambda row: -row.device_seconds)

    def __str__(self) -> str:
        rows = self.rows
        total = sum(row.device_seconds for row in rows) or 1.0
        table = [["kernel", "backend", "launches", "device ms", "share", "mean us", "compile ms"]]
        for name, backend, launches, seconds, compiling in rows:
            mean = f"{1e6 * seconds / launches:.1f}" if launches else "-"
            times = f"{1e3 * seconds:.3f}", f"{seconds / total:.0%}", mean, f"{1e3 * compiling:.1f}"
            table.append([name, backend, str(launches), *times])
        formats = [f"{'<' if n < 2 else '>'}{max(map(len, column))}" for n, column in enumerate(zip(*table))]
        return "\n".join("  ".join(map(format, line, formats)) for line in table)

    __repr__ = __str__


def _add_compile(kernel: str, device: Device, seconds: float) -> None:
    name = next((each.name for each in devices.opened() if each.device is device), device.limits.device)
    with _lock:
        for profile in dict.fromkeys(open_profiles):
            profile._compile_seconds[kernel, name] += seconds


_lock = Lock()


def profile() -> Profile:
    """`with ka.profile() as p:` measures each kernel's launches, device time and compile time."""
    return Profile()

"""`python -m ka`: lists the devices, says why a backend is missing, and clears the cache."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence

import ka
from ka import cache
from ka.device import registry
from ka.launch.native import sites


def _size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.4g} TiB"


def _unavailable(name: str, error: ka.BackendError) -> str:
    return f"{name}: not available: {error.message}"


def _device(name: str) -> Iterator[str]:
    try:
        backend = ka.backend(name)
    except ka.BackendError as error:
        yield _unavailable(name, error)
        return
    limits = backend.limits
    yield f"{backend.name}: {limits.device}"
    yield f"    memory {_size(limits.memory_bytes)}, largest array {_size(limits.allocation_bytes)}"
    yield (
        f"    workgroup up to {limits.workgroup_items} items, local memory {_size(limits.local_bytes)} a group, "
        f"private memory {_size(limits.private_bytes)} an item"
    )
    yield f"    compute units {limits.compute_units}, float64 {'yes' if limits.has_float64 else 'no'}"


def _report() -> Iterator[str]:
    yield f"ka {ka.__version__}\n"
    for platform in registry.platforms():
        try:
            count = registry.device_count(platform)
        except ka.BackendError as error:
            yield _unavailable(platform, error)
            continue
        for index in range(max(count, 1)):
            yield from _device(f"{platform}:{index}" if index else platform)
    try:
        yield f"\ndefault backend: {ka.backend().name}"
    except ka.BackendError as error:
        yield _unavailable("\ndefault backend", error)
    problem = sites.why_off()
    yield f"warm launches: {'on' if problem is None else f'off, as {problem}'}"
    sizes = [size for _, size, _ in cache.entries()]
    yield f"cache: {cache.folder()}, {len(sizes)} entries, {_size(sum(sizes))} of {_size(cache.size_limit())}"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m ka", description="List the devices with their limits, and the cache.")
    parser.add_argument("--clear-cache", action="store_true", help="remove all compiled code from the disk cache")
    parser.add_argument("--version", action="version", version=f"ka {ka.__version__}")
    if not parser.parse_args(arguments).clear_cache:
        for line in _report():
            print(line)
        return 0
    try:
        print(f"removed {cache.clear()} entries from {cache.folder()}")
    except OSError as error:
        print(f"the cache in {cache.folder()} could not be cleared: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

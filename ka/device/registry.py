"""Finds the module that implements a backend."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ka.errors import BackendError

if TYPE_CHECKING:
    from ka.abi.contract import Device

BUILT_IN = ("cpu", "cuda", "opencl", "debug")
ENTRY_POINT_GROUP = "ka.backends"


def _plug_ins() -> dict[str, Any]:
    from importlib.metadata import entry_points  # slow, so built-in names never get here

    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP) if point.name not in BUILT_IN}


def platforms() -> list[str]:
    """The names of all installed backends, working or not."""
    return [*BUILT_IN, *sorted(_plug_ins())]


def _module(platform: str) -> Any:
    """The module with `device_count` and `open_device`."""
    plug_in = None if platform in BUILT_IN else _plug_ins().get(platform)
    if plug_in is None and platform not in BUILT_IN:
        from difflib import get_close_matches

        known = platforms()
        close = get_close_matches(platform.lower(), known, 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise BackendError(f"there is no backend {platform!r}.{hint} The backends are {', '.join(known)}.")
    return plug_in.load() if plug_in else import_module(f"ka_{platform}")


def _ask(platform: str, function: str, *args: int) -> Any:
    """Whatever goes wrong in one backend is a `BackendError`, so that the others can still be listed and used."""
    try:
        return getattr(_module(platform), function)(*args)
    except BackendError:
        raise
    except Exception as error:
        remedy = ""
        if isinstance(error, ModuleNotFoundError) and error.name == f"ka_{platform}" and platform in BUILT_IN:
            remedy = " Install kernel-abstractions, or add the checkout's backends folder to PYTHONPATH."
        raise BackendError(f"the {platform} backend could not be started: {error!r}.{remedy}") from error


def device_count(platform: str) -> int:
    return int(_ask(platform, "device_count"))


def device_of(platform: str, address: int) -> int | None:
    """The index of the device that holds an address, without opening any."""
    index: int | None = _ask(platform, "device_of", address)
    return index


def open_device(platform: str, index: int) -> Device:
    device: Device = _ask(platform, "open_device", index)
    return device

"""Discrete Fourier, cosine and sine transforms of any length, with the names of the Array API and of SciPy."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ka.array import creation, fourier, manipulation
from ka.array.cosine import CosineTransform, SineTransform
from ka.array.operands import array_of, axes_of, inexact
from ka.dtypes import category, result_type
from ka.memory.arrays import Array
from ka.memory.geometry import Ints
from ka.memory.views import view_of

__all__ = [
    "dct", "dst", "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "idct", "idst", "ifft", "ifft2", "ifftn",
    "ifftshift", "ihfft", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

_POWERS = {None: 0, "backward": 0, "ortho": 1, "forward": 2}


def _power(norm: Any, is_forward: bool) -> int:
    if norm not in _POWERS:
        raise ValueError(f'norm must be "backward", "ortho" or "forward", not {norm!r}.')
    return _POWERS[norm] if is_forward else 2 - _POWERS[norm]


def _lengths(x: Array, s: Any, axes: Any, is_half: bool = False) -> tuple[Ints, Ints]:
    """The axes, and the length of the signal along each."""
    axes = axes_of(tuple(range(-len(s), 0)) if axes is None and s is not None else axes, x.ndim)
    if s is not None and len(s) != len(axes):
        raise ValueError(f"s has {len(s)} lengths, but there are {len(axes)} axes to transform.")
    own = [2 * (x.shape[axis] - 1) if is_half and axis == axes[-1] else x.shape[axis] for axis in axes]
    given = zip(axes, own, [None] * len(axes) if s is None else s)
    lengths = tuple(
        [usual if n is None else x.shape[axis] if n == -1 else operator.index(n) for axis, usual, n in given]
    )
    if min(lengths, default=1) < 1:
        raise ValueError(f"a transform needs at least one point, but this has {min(lengths)}. Give a positive length.")
    return axes, lengths


def _one(n: Any) -> tuple[Any]:
    if n is not None and n < 1:
        raise ValueError(f"a transform needs at least one point, but n is {n}. Give a positive length.")
    return (n,)


def _shape(x: Array, axes: Ints, lengths: Sequence[int]) -> Ints:
    changed = dict(zip(axes, lengths))
    return tuple([changed.get(axis, extent) for axis, extent in enumerate(x.shape)])


def _resized(x: Array, axes: Ints, lengths: Sequence[int]) -> Array:
    """Cut short, or padded with zeros."""
    if (shape := _shape(x, axes, lengths)) == x.shape:
        return x
    common = tuple([slice(min(pair)) for pair in zip(shape, x.shape)])
    if (part := x[common]).shape == shape:
        return part
    padded = x.backend.zeros(shape, x.dtype)
    padded[common] = part
    return padded


def _complex(x: Array) -> Array:
    return x.astype(result_type(x.dtype, np.complex64), copy=False)


def _transform(x: Any, s: Any, axes: Any, norm: Any, is_forward: bool) -> Array:
    x, power = _complex(inexact(array_of(x))), _power(norm, is_forward)
    axes, lengths = _lengths(x, s, axes)
    x = _resized(x, axes, lengths)
    return fourier.transform(x, axes, is_forward, power) if x.size and axes else x.copy()


def _from_real(x: Any, s: Any, axes: Any, power: int) -> Array:
    if (x := inexact(array_of(x))).dtype.kind == "c":
        raise TypeError(f"this transform takes real numbers, not {x.dtype}. Use fft or fftn.")
    axes, lengths = _lengths(x, s, axes)
    _require_axis(axes)
    if (x := _resized(x, axes, lengths)).size:
        return fourier.from_real(x, axes, power)
    return _complex(x.backend.empty(_shape(x, axes[-1:], [lengths[-1] // 2 + 1]), x.dtype))


def _to_real(x: Any, s: Any, axes: Any, power: int) -> Array:
    x = _complex(inexact(array_of(x)))
    axes, lengths = _lengths(x, s, axes, is_half=True)
    _require_axis(axes)
    if (x := _resized(x, axes, [*lengths[:-1], lengths[-1] // 2 + 1])).size:
        return fourier.to_real(x, axes, lengths[-1], power)
    return x.backend.empty(_shape(x, axes, lengths), fourier.real_type(x))


def _require_axis(axes: Ints) -> None:
    if not axes:
        raise ValueError("a transform to or from real numbers needs at least one axis.")


def fftn(x: Any, /, s: Any = None, axes: Any = None, norm: str | None = "backward") -> Array:
    """The Fourier transform over `axes`, which are first cut or padded with zeros to the lengths `s`."""
    return _transform(x, s, axes, norm, True)


def ifftn(x: Any, /, s: Any = None, axes: Any = None, norm: str | None = "backward") -> Array:
    """The inverse of `fftn`."""
    return _transform(x, s, axes, norm, False)


def rfftn(x: Any, /, s: Any = None, axes: Any = None, norm: str | None = "backward") -> Array:
    """`fftn` of real numbers, without the negative frequencies of the last of `axes`."""
    return _from_real(x, s, axes, _power(norm, True))


def irfftn(x: Any, /, s: Any = None, axes: Any = None, norm: str | None = "backward") -> Array:
    """The inverse of `rfftn`. The last length is even unless `s` gives it."""
    return _to_real(x, s, axes, _power(norm, False))


def fft(x: Any, /, n: int | None = None, axis: int = -1, norm: str | None = "backward") -> Array:
    """The Fourier transform along `axis`, which is first cut or padded with zeros to the length `n`."""
    return fftn(x, _one(n), (axis,), norm)


def ifft(x: Any, /, n: int | None = None, axis: int = -1, norm: str | None = "backward") -> Array:
    """The inverse of `fft`."""
    return ifftn(x, _one(n), (axis,), norm)


def rfft(x: Any, /, n: int | None = None, axis: int = -1, norm: str | None = "backward") -> Array:
    """`fft` of real numbers, without the negative frequencies."""
    return rfftn(x, _one(n), (axis,), norm)


def irfft(x: Any, /, n: int | None = None, axis: int = -1, norm: str | None = "backward") -> Array:
    """The inverse of `rfft`. The length is even unless `n` gives it."""
    return irfftn(x, _one(n), (axis,), norm)


def hfft(x: Any, /, n: int | None = None, axis: int = -1, norm: str | None = "backward") -> Array:
    """The real spectrum of a Hermitian signal, of which `x` is the first half."""
    return _to_real(inexact(array_of(x)).conj(), _one(n), (axis,), _power(norm, True))


def ihfft(x: Any, /, n: int | None = None, axis: int = -1, norm: str | None = "backward") -> Array:
    """The inverse of `hfft`."""
    half: Array = _from_real(x, _one(n), (axis,), _power(norm, False)).conj()
    return half


def fft2(x: Any, /, s: Any = None, axes: Any = (-2, -1), norm: str | None = "backward") -> Array:
    """`fftn` over the last two axes."""
    return fftn(x, s, axes, norm)


def ifft2(x: Any, /, s: Any = None, axes: Any = (-2, -1), norm: str | None = "backward") -> Array:
    """`ifftn` over the last two axes."""
    return ifftn(x, s, axes, norm)


def rfft2(x: Any, /, s: Any = None, axes: Any = (-2, -1), norm: str | None = "backward") -> Array:
    """`rfftn` over the last two axes."""
    return rfftn(x, s, axes, norm)


def irfft2(x: Any, /, s: Any = None, axes: Any = (-2, -1), norm: str | None = "backward") -> Array:
    """`irfftn` over the last two axes."""
    return irfftn(x, s, axes, norm)


def _trigonometric(
    kind: Callable[..., CosineTransform], x: Any, type: int, n: Any, axis: int, norm: Any, is_forward: bool
) -> Array:
    if type not in (2, 3):
        raise ValueError(f"ka has the cosine and sine transforms of types 2 and 3, not {type}.")
    x, power = inexact(array_of(x)), _power(norm, is_forward)
    axes, lengths = _lengths(x, _one(n), (axis,))
    x, transform = _resized(x, axes, lengths), kind(int(type if is_forward else 5 - type), axes[0], power)
    if x.dtype.kind != "c" or not x.size:
        return transform(x) if x.size else x.copy()
    parts = transform(view_of(x, 0, (*x.shape, 2), (*x.strides, x.itemsize // 2), np.finfo(x.dtype).dtype))
    return view_of(parts, 0, x.shape, parts.strides[:-1], x.dtype)


def dct(x: Any, /, type: int = 2, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """SciPy's cosine transform, of type 2 or 3."""
    return _trigonometric(CosineTransform, x, type, n, axis, norm, True)


def idct(x: Any, /, type: int = 2, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The inverse of `dct`."""
    return _trigonometric(CosineTransform, x, type, n, axis, norm, False)


def dst(x: Any, /, type: int = 2, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """SciPy's sine transform, of type 2 or 3."""
    return _trigonometric(SineTransform, x, type, n, axis, norm, True)


def idst(x: Any, /, type: int = 2, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The inverse of `dst`."""
    return _trigonometric(SineTransform, x, type, n, axis, norm, False)


def _frequencies(is_half: bool, n: int, d: Any, dtype: Any, device: Any) -> Array:
    if dtype is not None and category(np.dtype(dtype)) != "f":
        raise ValueError(f"frequencies are real floating-point numbers, not {np.dtype(dtype)}.")
    (n,) = _one(operator.index(n))
    modes = creation.arange(n // 2 + 1 if is_half else n, device=device)
    if not is_half:
        modes = (modes + n // 2) % n - n // 2
    frequencies: Array = inexact(modes) * (1 / (n * d))
    return frequencies if dtype is None else frequencies.astype(dtype, copy=False)


def fftfreq(n: int, /, d: Any = 1.0, *, dtype: Any = None, device: Any = None) -> Array:
    """The frequencies of `fft`, for `n` samples that are `d` apart."""
    return _frequencies(False, n, d, dtype, device)


def rfftfreq(n: int, /, d: Any = 1.0, *, dtype: Any = None, device: Any = None) -> Array:
    """The frequencies of `rfft`."""
    return _frequencies(True, n, d, dtype, device)


def _shifted(x: Any, axes: Any, sign: int) -> Any:
    x = array_of(x)
    axes = axes_of(axes, x.ndim)
    return manipulation.roll(x, tuple([sign * (x.shape[axis] // 2) for axis in axes]), axes) if axes else x.copy()


def fftshift(x: Any, /, axes: Any = None) -> Any:
    """With the zero frequency moved to the middle."""
    return _shifted(x, axes, 1)


def ifftshift(x: Any, /, axes: Any = None) -> Any:
    """The inverse of `fftshift`."""
    return _shifted(x, axes, -1)

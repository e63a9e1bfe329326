"""The attributes of records, and the functions that make or take them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ka import fields, language
from ka.compiler.frontend import array_elements, registry, sequences, structured
from ka.compiler.frontend.arrays import View
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.library import intrinsics, numpy_arrays  # noqa: F401 (whose handlers this extends)
from ka.compiler.frontend.library.methods import method
from ka.compiler.frontend.registry import Getter, Handler
from ka.compiler.frontend.structured import StructuredView
from ka.compiler.frontend.values import is_constant, kind_of


def _structured(dtype: Any) -> np.dtype[Any] | None:
    try:
        found = np.dtype(dtype) if dtype is not None and is_constant(dtype) else None
    except (TypeError, ValueError):
        return None
    return found if found is not None and fields.is_structured(found) else None


def _field_by_field(plain: Handler) -> Handler:
    """A function of a shape and a dtype, which makes an array for each field if the dtype is structured."""

    def call(t: Trace, *args: Any, **keywords: Any) -> Any:
        given = dict(zip(("shape", "dtype"), args)) | keywords
        if "shape" not in given or (dtype := _structured(given.get("dtype"))) is None:
            return plain(t, *args, **keywords)
        shape, _ = given.pop("shape"), given.pop("dtype")
        extents = (shape,) if kind_of(shape) else tuple(sequences.members(t, shape))

        def make(field: fields.RecordField) -> Any:
            with t.entering(t.frame, (field.path, 0)):  # fields that are alike still need a local array each
                return plain(t, extents + field.shape, field.dtype.newbyteorder("="), *args[2:], **given)

        assert t.location is not None
        target, equals, _ = t.location.text[: t.location.column].strip().rpartition("=")
        name = target.strip() if equals and target.strip().isidentifier() else "an array of records"
        return structured.of_fields(t, dtype, name, make)

    return call


def _like(function: Any, plain: Handler) -> Handler:
    """Such as `np.zeros_like`, for which `function` is `np.zeros`."""

    def call(t: Trace, a: Any, *args: Any, **keywords: Any) -> Any:
        if not isinstance(a, StructuredView):
            return plain(t, a, *args, **keywords)
        return t.call(function, [_of_frame("shape")(t, a)], {"dtype": args[0] if args else a.dtype} | keywords)

    return call


def _copy(t: Trace, records: StructuredView) -> StructuredView:
    return records.with_leaves(t, lambda leaf: array_elements.copy(t, array_elements.sized(t, leaf)))


def _copying(plain: Handler) -> Handler:
    return lambda t, a, *args, **keywords: _copy(t, a) if type(a) is StructuredView else plain(t, a, *args, **keywords)


def _extend(package: str, function: Any, wrap: Callable[[Handler], Handler]) -> None:
    plain = registry.handler_of(function)
    assert plain
    registry.register(package, {function.__name__: wrap(plain)})


def _of_frame(name: str) -> Getter:
    return lambda t, records: registry.attributes[View][name](t, records.frame(t))


registry.attributes[StructuredView] = {
    **{name: _of_frame(name) for name in ("shape", "size", "ndim", "origin")},
    "dtype": lambda t, records: records.dtype,
    "itemsize": lambda t, records: records.dtype.itemsize,
    "copy": method(_copy),
    "fill": method(structured.assign),
}
_extend("ka", language.local_array, _field_by_field)
_extend("ka", language.private_array, _field_by_field)
_extend("numpy", np.copy, _copying)
for _plain, _alike in ((np.zeros, np.zeros_like), (np.empty, np.empty_like), (np.ones, np.ones_like)):
    _extend("numpy", _plain, _field_by_field)
    _extend("numpy", _alike, partial(_like, _plain))

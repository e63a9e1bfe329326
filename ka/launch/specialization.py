"""The argument types that a specialised kernel is fixed to."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ka import trees
from ka.errors import LaunchError
from ka.launch.arguments import Leaves
from ka.launch.parameters import Keywords
from ka.reads import MISSING
from ka.signature import ArraySpec, ObjectSpec, RecordSpec, RefusedSpec, ScalarSpec, Spec, StaticSpec, StructuredSpec

if TYPE_CHECKING:
    from ka.launch.overloads import Overload


class FixedTypes:
    def __init__(self, specs: dict[str, Spec]) -> None:
        self.specs = {name: _without_keys(spec) for name, spec in specs.items()}
        self._by_path = dict(_with_members(self.specs.items()))
        self._accepted: dict[bool, Hashable] = {}  # before and after the reads
        self.example: tuple[Overload, tuple[int, ...]] | None = None  # what `specialize` compiled, and its shape

    def check(self, leaves: Leaves) -> None:
        """What only one of the two launches read from an object is free."""
        seen = tuple(leaves.types), tuple(leaves.reads)
        if seen != self._accepted.get(bool(leaves.reads)):
            for name, given in _with_members(leaves.named_specs()):
                if name in self._by_path:
                    _compare(name, self._by_path[name], given)
            self._accepted[bool(leaves.reads)] = seen

    def __reduce__(self) -> tuple[Any, ...]:
        return FixedTypes, (self.specs,)


def _with_members(specs: Iterable[tuple[str, Spec]]) -> Iterator[tuple[str, Spec]]:
    for name, spec in specs:
        if not (isinstance(spec, StaticSpec) and spec.value is MISSING):
            yield name, spec
        if isinstance(spec, RecordSpec):
            paths = [trees.path(name, spec.cls, spec.names, n) for n in range(len(spec.members))]
            yield from _with_members(zip(paths, spec.members))


def _without_keys(spec: Spec) -> Spec:
    """A static's key holds code objects, which do not pickle, and goes stale when a closure value changes."""
    if isinstance(spec, RecordSpec):
        return RecordSpec(spec.cls, spec.names, tuple(map(_without_keys, spec.members)))
    return StaticSpec(None, spec.value) if isinstance(spec, StaticSpec) else spec


def _compare(name: str, fixed: Spec, given: Spec) -> None:
    from ka.compiler.frontend import static_key

    if isinstance(fixed, RecordSpec) and isinstance(given, RecordSpec):
        same = (fixed.names, len(fixed.members)) == (given.names, len(given.members))
        same &= fixed.cls is given.cls or given.cls is Keywords
    elif isinstance(given, ObjectSpec) and not given.number and not isinstance(fixed, ArraySpec | ScalarSpec):
        same = given.cls is (type(fixed.value) if isinstance(fixed, StaticSpec) else getattr(fixed, "cls", None))
    elif isinstance(fixed, StructuredSpec) and isinstance(given, StructuredSpec):
        same = (fixed.dtype, fixed.ndim, fixed.has_origin) == (given.dtype, given.ndim, given.has_origin)
    elif isinstance(fixed, StaticSpec) and isinstance(given, StaticSpec):
        same = static_key(fixed.value) == given.key
    else:
        same = _described(fixed) == _described(given)
    if not same:
        raise LaunchError(
            f"argument {name} is {_described(given)}, but the kernel was specialised for {_described(fixed)}. "
            "Convert the argument, or launch the kernel that is not specialised."
        )


def _described(spec: Spec) -> str:
    if isinstance(spec, ArraySpec | StructuredSpec):
        return f"a {spec.ndim}-D {spec.dtype} array{' with an origin' * spec.has_origin}"
    if isinstance(spec, ScalarSpec):
        return f"a Python {type(spec.dtype.type().item()).__name__}" if spec.weak else f"a NumPy {spec.dtype}"
    if isinstance(spec, StaticSpec):
        return f"the constant {spec.value!r}"
    if isinstance(spec, RefusedSpec):
        return "something that a kernel cannot take"
    if isinstance(spec, ObjectSpec):
        return _described(spec.number) if spec.number else f"a {spec.cls.__name__}"
    return f"a {spec.cls.__name__} of {', '.join(spec.names) if spec.names else len(spec.members)}"

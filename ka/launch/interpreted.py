"""The arguments of a launch as Python objects, for a device that runs the user's own function."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ka import reads, trees
from ka.abi.python_arguments import JoinFields, WatchArray
from ka.errors import LaunchError
from ka.fields import numeric_fields
from ka.launch.arguments import Leaves
from ka.launch.parameters import Keywords
from ka.memory.arrays import Array
from ka.memory.views import as_numpy
from ka.signature import ArraySpec, RecordSpec, Spec, StructuredSpec
from ka.tracked import concrete
from ka.wrappers import Offset, Static


class Inputs(NamedTuple):
    arguments: dict[str, Any]  # as the user gave them
    leaves: Leaves
    specs: Sequence[tuple[str, Spec]]  # of the arguments, then of the reads
    arrays: Sequence[Array]

    def watched(
        self, watch: WatchArray, join: JoinFields | None = None
    ) -> tuple[dict[str, Any], dict[tuple[int, str], tuple[Any, Any]]]:
        """See `PythonArguments`. An object is copied if the kernel reads an array through it, and only then."""
        remaining, stand_ins = iter(self.arrays), dict[int, Any]()

        def substituted(name: str, spec: Spec, value: Any) -> Any:
            if isinstance(spec, ArraySpec):
                origin = value.origin if isinstance(value, Offset) else ()
                stand_ins[id(value)] = made = watch(name, as_numpy(next(remaining)), origin)
                return made
            if isinstance(spec, StructuredSpec):
                if join is None:
                    raise LaunchError(f"this backend takes no records. Pass the fields of {name} one by one.")
                origins: Any = value.origin if isinstance(value, Offset) else (None,) * spec.ndim
                parts = [
                    watch(field.name_in(name), as_numpy(next(remaining)), origins + (None,) * len(field.shape))
                    for field in numeric_fields(spec.dtype)
                ]
                stand_ins[id(value)] = made = join(name, spec.dtype, parts)
                return made
            if not isinstance(spec, RecordSpec):
                return value
            _, members = trees.members(value) or ((), ())
            paths = [trees.path(name, spec.cls, spec.names, n) for n in range(len(members))]
            return trees.rebuild(value, list(map(substituted, paths, spec.members, members)))

        def convert(leaf: Any) -> Any:
            if type(leaf) is int and 1 << 63 <= leaf < 1 << 64:
                return np.uint64(leaf)
            return leaf.value if type(leaf) is Static else stand_ins.get(id(leaf), concrete(leaf))

        leaves, count = self.leaves, len(self.arguments)
        values = [*self.arguments.values(), *leaves.answers]
        values = [substituted(name, spec, value) for (name, spec), value in zip(self.specs, values)]
        attributes = tuple(
            (leaves.objects[read.holder], read.args[0], value)
            for read, value in zip(leaves.reads, values[count:])
            if read.function in (getattr, reads.stored) and value is not reads.MISSING
        )
        root = SimpleNamespace(values=tuple(values[:count]), attributes=attributes)  # in one object, sharing is kept
        opened = set(map(id, (root, *leaves.objects)))
        root = trees.map_leaves(convert, root, lambda v: id(v) not in opened and not isinstance(v, tuple | Keywords))
        looked_up = {(id(holder), name): (holder, value) for holder, name, value in root.attributes}
        return dict(zip(self.arguments, root.values)), looked_up

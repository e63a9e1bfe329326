"""The text of a generated function, and the objects that it refers to."""

from __future__ import annotations

from typing import Any


class FunctionText:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: list[Any] = []
        self._names: dict[int, str] = {}

    def add(self, line: str) -> None:
        self.lines.append(line)

    def constant(self, value: Any) -> str:
        """One name for each object."""
        if id(value) not in self._names:
            self._names[id(value)] = self.new_constant(value)
        return self._names[id(value)]

    def new_constant(self, value: Any) -> str:
        self.constants.append(value)
        return f"c{len(self.constants) - 1}"

    def catch(self, errors: tuple[type[Exception], ...]) -> None:
        """Make the lines so far return None if they raise one of these."""
        self.lines = ["try:", *[f" {line}" for line in self.lines], f"except {self.constant(errors)}: return None"]

    def function(self, parameters: str) -> Any:
        scope = {f"c{n}": value for n, value in enumerate(self.constants)} | {"__name__": __name__}
        exec(compile("\n ".join([f"def generated({parameters}):", *self.lines]), "<ka.jit>", "exec"), scope)
        return scope.pop("generated")

"""typeguard compiles a function again with checks added. A kernel runs it as it was written."""

import numpy as np
import pytest

import ka
from ka import ad

pytest.importorskip("typeguard")
from typeguard import typechecked


@typechecked
def square(x: float) -> float:
    y: float = x * x
    return y


@typechecked
class Line:
    def __init__(self, slope: float) -> None:
        self.slope = slope

    def at(self, x: float) -> float:
        return self.slope * x

    @staticmethod
    def half(x: float) -> float:
        return x / 2

    @property
    def twice(self) -> float:
        return 2 * self.slope


def closure(shift):
    @typechecked
    def shifted(x: float) -> float:
        return x + shift

    return shifted


@typechecked
def checked_closure(scale: float):
    def scaled(x: float) -> float:
        return scale * x

    return scaled


LINE = Line(5.0)


@pytest.mark.parametrize(
    ("f", "value", "slope"),
    [
        (square, 9, 6),
        (LINE.at, 15, 5),
        (lambda x: Line.half(x) + LINE.twice + Line(x).at(2.0), 17.5, 2.5),
        (closure(1.0), 4, 1),
        (checked_closure(4.0), 12, 4),
    ],
)
def test_a_checked_helper(ka_backend, f, value, slope):
    @ka.kernel
    def apply(y, x):
        y[0] = f(x)

    apply(y := np.zeros(1), 3.0, ndrange=1, backend=ka_backend)
    assert y[0] == value
    assert ad.reverse(apply, ad.Duplicated(y, np.ones(1)), ad.Active(3.0), ndrange=1, backend=ka_backend)[1] == slope


def test_the_import_hook_and_a_later_edit(script, tmp_path):
    (tmp_path / "model.py").write_text(
        "import ka\n"
        "def triple(x: float) -> float:\n    return 3 * x\n"
        "@ka.kernel\ndef fill(y, x: float) -> None:\n    y[0] = triple(x)\n"
    )
    source = """
    import pathlib, numpy as np, typeguard

    with typeguard.install_import_hook("model"):
        import model
    file = pathlib.Path("model.py")
    file.write_text(file.read_text().replace("3 * x", "40 * x"))
    model.fill(y := np.zeros(1), 2.0, ndrange=1)
    print(y[0], "TypeCheckMemo" in model.triple.__code__.co_names)
    """
    assert script(source) == ["6.0", "True"]

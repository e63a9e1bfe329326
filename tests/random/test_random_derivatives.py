"""Both modes against finite differences and each other. The debug backend also finds races in the adjoints."""

import numpy as np
from random_cases import case as make_case
from random_cases import failure_of, for_random_cases, require

import ka
from ka import ad
from ka.compiler.autodiff.adjoint import AdjointWriter

OUTPUTS = ("o", "y", "sums", "by_group", "by_first")  # `w` is scratch: derivatives pass through it with no shadow


def expect(close, what, found, expected):
    if not close:
        raise AssertionError(f"{what}:\n{found}\nis not\n{expected}")


class Trial:
    """One kernel, with a random choice of what is differentiated and of directions `v` and seeds `w`."""

    def __init__(self, case, backend):
        self.case, self.kernel, self.launch = case, case.kernel(), case.launch | {"backend": backend}
        rng, arguments = np.random.default_rng(case.seed), case.arguments()
        self.active = [*OUTPUTS, "for_group", "for_first", *(name for name in "xu" if rng.random() < 0.8)]
        self.v, self.w = ({name: rng.uniform(-1, 1, arguments[name].shape) for name in self.active} for _ in range(2))
        self.v["a"] = 0.7 * (rng.random() < 0.7)
        self.taping = rng.choice(["overwritten", "kept", "batch"])
        self.expected = self.plain(0)

    def plain(self, step):
        arguments = self.case.arguments()
        for name, direction in self.v.items():
            arguments[name] += step * direction
        self.kernel(**arguments, **self.launch)
        return arguments

    def shadows(self, values, scale=1):
        """In the layouts of their arrays."""
        shadows = {name: array for name, array in self.case.arguments().items() if name in self.active}
        for name, shadow in shadows.items():
            shadow[...] = scale * values[name]
        return shadows

    def run(self, mode, scalar, *shadows, **options):
        arguments = self.case.arguments()
        annotated = arguments | {"w": ad.Const(arguments["w"])}
        if self.v["a"]:
            annotated["a"] = scalar(arguments["a"])
        for name in self.active:
            own = tuple(shadow[name] for shadow in shadows)
            annotated[name] = (
                ad.BatchDuplicated(arguments[name], own) if own[1:] else ad.Duplicated(arguments[name], *own)
            )
        result = mode(self.kernel, *annotated.values(), **self.launch, **options)
        for name, value in self.expected.items():
            close = np.allclose(arguments[name], value, 0, 1e-9)
            expect(close, f"{mode.__name__} changes the plain result {name}", arguments[name], value)
        return result, arguments

    def forward(self):
        """<Jv, w>"""
        tangents = self.shadows(self.v)
        self.run(ad.forward, lambda a: ad.Duplicated(a, self.v["a"]), tangents)
        for step in (1e-6, 1e-8):  # a branch may flip within the longer step
            after, before = self.plain(step), self.plain(-step)
            slopes = {name: (after[name] - before[name]) / (2 * step) for name in self.active}
            if close := all(np.allclose(tangents[name], slopes[name], 1e-4, 1e-12 / step) for name in self.active):
                break
        expect(close, "tangents differ from finite differences", tangents, slopes)
        return sum(np.vdot(tangents[name], self.w[name]) for name in self.active)

    def reverse(self):
        """<v, J'w>, found in several ways."""
        adjoints = self.shadows(self.w)
        gradients, arguments = self.run(ad.reverse, ad.Active, adjoints)
        position = list(arguments).index("a")
        yield "ad.reverse", self.dot(adjoints, gradients[position])

        batch = [self.shadows(self.w, scale) for scale in ((1, 2) if self.taping == "batch" else (1,))]
        tape, arguments = self.run(ad.augmented_forward, ad.Active, *batch, overwritten=self.taping != "kept")
        for value in arguments.values():
            if isinstance(value, np.ndarray) and self.taping != "kept":
                value[...] = 1
        slopes = np.broadcast_to(tape.reverse()[position] or 0, len(batch))
        for scale, (adjoints, slope) in enumerate(zip(batch, slopes), 1):
            yield f"tape.reverse ({self.taping})", self.dot(adjoints, slope) / scale

    def dot(self, adjoints, slope):
        return sum(np.vdot(self.v[name], adjoints[name]) for name in self.active) + self.v["a"] * (slope or 0)


def differentiates_on(backend):
    def check(case):
        trial = Trial(case, backend)
        expected = trial.forward()
        for way, found in trial.reverse():
            expect(np.isclose(found, expected, 1e-8, 1e-8), f"{way} fails the dot-product test", found, expected)

    return check


@for_random_cases(quick=2, for_derivatives=True)
def test_derivatives_on_each_backend(ka_backend, case):
    require(differentiates_on(ka_backend), case)


@for_random_cases(quick=6, for_derivatives=True)
def test_adjoints_are_right_and_free_of_races(case):
    require(differentiates_on(ka.backend("debug")), case)


@for_random_cases(quick=3, for_derivatives=True)
def test_the_adjoints_that_gpus_get_are_free_of_races(gathering_interpreter, case):
    require(differentiates_on(gathering_interpreter), case)


def test_a_race_in_an_adjoint_is_found(monkeypatch):
    """Every item is made to add its zero to a cell that one owns. The sums stay right when items run in turn."""
    monkeypatch.setattr(AdjointWriter, "_must_be_loaded", lambda self, cell: False)
    check = differentiates_on(ka.backend("debug"))
    failures = (failure_of(check, make_case(seed, for_derivatives=True)) for seed in range(1001, 1007))
    assert any(isinstance(failure, ka.RaceError) and "shadow of for_" in str(failure) for failure in failures)

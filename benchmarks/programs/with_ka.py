"""The tracer model's own kernels under `ad.value_and_grad`, with and without checkpoints."""

import tracer

import ka
from benchmarks.meter import Meter
from benchmarks.programs import PISTON
from ka import ad


def version():
    return f"ka {ka.__version__} on {ka.backend().limits.device}"


class Checkpointed(tracer.Model):
    """The state is the one field, so that a snapshot holds no more."""

    snapshots = 0

    def run(self, amplitude, kappa, c):
        def advance(c, n):
            after = self.backend.empty(c.shape)
            tracer.step(after, c, kappa, *self.fixed, **self.everywhere)
            c[...] = after

        tracer.release(c, amplitude, self.grid, **self.everywhere)
        return ad.checkpointed(advance, c, self.steps, self.snapshots)


class Gradient:
    def __init__(self, shape, steps, snapshots=None):
        self.meter = Meter(ka.backend().device)
        self.model = model = (Checkpointed if snapshots else tracer.Model)(None, PISTON, tuple(shape), 3)
        model.snapshots, self.background = snapshots, model.field()
        self.given = self.meter.live
        self()  # compiles
        model.steps = steps

    def __call__(self):
        model = self.model
        value, gradients = ad.value_and_grad(lambda *args: model.measure(model.run(*args)), (0, 1, 2))(
            1.0, 1.0, self.background
        )
        model.backend.synchronize()
        return value, *gradients

    def facts(self):
        facts = {"bytes": self.meter.peak}
        if self.model.snapshots:
            facts["states"] = (self.meter.peak - self.given) / self.background.nbytes
            facts["evaluations"] = self.launches_a_step(self.model.steps) - self.launches_a_step(1) + 1
        return facts

    def launches_a_step(self, steps):
        """A loop of one step has only the first run and the taped one."""
        timed, self.model.steps = self.model.steps, steps
        with ka.profile() as profile:
            self()
        self.model.steps = timed
        return sum(row.launches for row in profile.rows if row.kernel == "step") / steps

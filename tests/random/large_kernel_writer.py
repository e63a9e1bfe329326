"""Writes random kernels that need more registers than a device has, as tiled matmuls and attention do.

A compiler that is short of registers spills values or computes them again, which no small kernel shows. So 64 to 250
floats and some integers stay live through stepped loops, and all reach the output.

The kernels are correct by construction. Barriers stand only in loops that the whole group makes, and indices are taken
modulo their extents. Only integers are compared, and no update amplifies an error by much.
"""

from dataclasses import dataclass, replace

from kernel_writer import indented

INTEGERS = 6  # that stay live. The first half are the same for a whole group.
UPDATES = 500_000  # about the most that one loop nest makes over all items, as plain Python must follow it
CEILINGS = [
    "-(-{n} // {step})",
    "-(-{n} // {step})",
    "({n} + {step} - 1) // {step}",
    "({n} - 1) // {step} + 1",
    "-(-{n} >> {bits})",
    "({n} + (1 << {bits}) - 1) >> {bits}",
    "-({n} // -{step})",
    "{n} // {step} + ({n} % {step} != 0)",
    "math.ceil({n} / {step})",
]
INTEGER_FORMS = [
    *CEILINGS,
    "-{n}",
    "-{n} >> {bits}",
    "-({n} >> {bits})",
    "-({n} << {bits})",
    "(-{n} << {bits}) + {other}",
    "-{n} // {step}",
    "-{n} % {step}",
    "-{n} & ({step} - 1)",
    "~{n} >> {bits}",
    "({other} - {n}) >> {bits}",
    "{other} - (-{n} >> {bits})",
    "-(({other} - {n}) // {step})",
    "-(-{n} // {step}) * {step}",
    "-abs({other} - {n})",
    "-min({n}, {other})",
    "max(-{n}, -{other}) >> {bits}",
]
SPANS = [
    *["range(0, {n}, {step})"] * 4,
    *["range({ceiling})"] * 3,
    "range({first}, {n}, {step})",
    "range({first}, {n} + 1, {step})",
    "range(-{n}, {first}, {step})",
    "range({n} - 1, -1, -{step})",
    "range({n}, {first}, -{step})",
    "range(0, -{n}, -{step})",
    "reversed(range({first}, {n}, {step}))",
    "reversed(range({ceiling}))",
    "range({ceiling} - 1, -1, -1)",
    "range({first}, {n}, stride)",
    "range({n}, 0, -stride)",
]


@dataclass(frozen=True)
class Place:
    trips: int = 1  # about how often an item gets here
    uniform: bool = True  # the whole group gets here together
    has_tile: bool = False  # the tile is filled, and is only read
    counters: tuple[str, ...] = ()


class LargeWriter:
    def __init__(self, rng, dtype, group_size, groups, sizes):
        """`sizes` maps the expressions that bound loops to their values at the launch."""
        self.rng, self.dtype, self.group_size, self.sizes = rng, dtype, group_size, sizes
        self.live = rng.choice([64, 64, 96, 128, rng.randint(64, 128), rng.randint(128, 250)])
        self.most_trips = max(UPDATES // (self.live * group_size * groups), 8)
        self.in_private_array = rng.random() < 0.2
        self.names = 0

    def pick(self, *options):
        return self.rng.choice([option for option in options if option])

    def counter(self):
        self.names += 1
        return f"t{self.names}"

    def module(self):
        start = [
            "me, lane, group = ka.global_id(), ka.local_id(), ka.group_id()",
            "tile = ka.local_array(SIZE, REAL)",
            *(f"i{n} = {self.integer(uniform=n < INTEGERS // 2)}" for n in range(INTEGERS)),
        ]
        first = self.pick("REAL(0)", "x[(me + r) % len(x)]")
        if self.in_private_array:
            start += ["v = ka.private_array(LIVE, REAL)", *self.for_each(f"v[r] = {first}")]
        else:
            start += [f"v = [{first} for r in range(LIVE)]"]
        body = [line for _ in range(self.pick(1, 1, 2)) for line in self.loop(Place())]
        end = self.pick(
            self.for_each("y[me, r] = v[r]"),
            ["y[me, 0] = sum(v[r] * (1 + r / LIVE) for r in range(LIVE))"],
        )
        kept = self.rng.sample(range(INTEGERS), self.pick(1, 3, INTEGERS))
        end += [f"tallies[me, {n}] = i{n}" for n in kept]
        constants = [f"REAL, SIZE, LIVE = np.{self.dtype}, {self.group_size}, {self.live}"]
        header = ["@ka.kernel", "def kernel(y, tallies, x, k, a, n, m, stride):"]
        imports = ["import math", "import numpy as np", "import ka"]
        return "\n".join(imports + constants + header + indented(start + body + end)) + "\n"

    # Expressions

    def integer(self, uniform, counters=()):
        names = [*self.sizes, *counters, "(n + group)", *([] if uniform else ["lane", "me", "(n - lane)", "(m + me)"])]
        step = self.pick(2, 3, 4, 8, 16, 24, 32, 32)
        form = self.pick(*INTEGER_FORMS)
        return form.format(n=self.pick(*names), other=self.pick(*names), step=step, bits=step.bit_length() - 1)

    def whole(self, place):
        return self.pick(f"i{self.rng.randrange(INTEGERS)}", *place.counters)

    def factor(self, place):
        """Within [-1, 1]."""
        at = self.whole(place)
        return self.pick(
            f"x[({at} + lane) % len(x)]",
            f"x[{at} % len(x)]",
            f"a * REAL({at} % 7 - 3) / 3",
            *[place.has_tile and f"tile[{at} % SIZE]"] * 2,
            *[place.has_tile and f"tile[({at} + lane) % SIZE]"] * 2,
        )

    # Statements

    def for_each(self, statement, span="LIVE"):
        loop = f"for r in range({span}):" if self.in_private_array else f"for r in ka.unroll(range({span})):"
        return [loop, f"    {statement}"]

    def update(self, place):
        """Changes every live float."""
        at, far = place.counters[-1], f"v[(r + {self.rng.randint(1, 40)}) % LIVE]"
        table = "tile[({}) % SIZE]" if place.has_tile else "x[({}) % len(x)]"
        rows, columns = table.format(f"{at} + r // 8"), table.format(f"{at} + lane + r % 8")
        small = f"{1 / (place.trips + 1):.3g}"
        turn = f"v[r], v[r + 1] = c * v[r] - {small} * s * v[r + 1], c * v[r + 1] + {small} * s * v[r]"
        return [f"s = {self.factor(place)}"] + self.pick(
            *[self.for_each(f"v[r] += s * {table.format(f'{at} + r')}")] * 3,
            *[self.for_each(f"v[r] += {rows} * {columns} + s")] * 2,
            self.for_each(f"v[r] = v[r] * (1 - {small} * s * s) + {columns}"),
            self.for_each(f"v[r] += {small} * s * {far} + {rows}"),
            [f"c = math.cos({small} * s)", *self.for_each(turn, "0, LIVE - 1, 2"), "v[0] += s"],
        )

    def tally(self, place):
        target = f"i{self.rng.randrange(INTEGERS // 2, INTEGERS)}"
        return [f"{target} {self.pick('+=', '-=', '^=')} {self.integer(False, place.counters)}"]

    def tiled(self, place):
        value = f"x[({place.counters[-1]} + lane) % len(x)]"
        if self.rng.random() < 0.3:
            value = f"0.9 * {value} + {0.3 / self.most_trips:.3g} * math.sin(v[{self.rng.randrange(self.live)}])"
        if self.rng.random() < 0.4:
            value += f" if {place.counters[-1]} + lane < {self.pick(*self.sizes)} else 0.25"
        inside = replace(place, has_tile=True)
        return [f"tile[lane] = {value}", "ka.barrier()", *self.short_loop(inside), "ka.barrier()"]

    def short_loop(self, place):
        """Of the kind that a device's compiler unrolls, wholly or in part."""
        counter = self.counter()
        count = max([2, *(count for count in (4, 8, 16, 32) if count * place.trips <= self.most_trips)])
        span = self.pick(
            *[f"range({count})"] * 4,
            f"range({count - 1}, -1, -1)",
            f"range({count} * k[1])",
            f"range(min({count}, {self.pick(*self.sizes)} - {place.counters[-1]}))",
        )
        inside = replace(place, trips=place.trips * count, counters=(*place.counters, counter))
        return [f"for {counter} in {span}:", *indented(self.body(inside))]

    def body(self, place):
        choice = self.rng.random()
        if place.uniform and not place.has_tile and choice < 0.7:
            lines = self.tiled(place)
        elif len(place.counters) == 1 and choice < 0.85:
            lines = self.short_loop(place)
        elif len(place.counters) == 1 or (
            4 * place.trips <= self.most_trips and len(place.counters) == 2 and choice > 0.8
        ):
            lines = self.loop(place)
        elif self.rng.random() < 0.15:
            lines = [f"if ({self.whole(place)} + lane) % 5 != 1:", *indented(self.update(place))]
        else:
            lines = self.update(place)
        return lines + (self.tally(place) if self.rng.random() < 0.3 else [])

    def loop(self, place):
        counter, (n, size) = self.counter(), self.rng.choice(list(self.sizes.items()))
        room = min(self.most_trips // place.trips, 8)
        step = self.pick(*[step for step in (8, 16, 16, 24, 32, 32, 32, 64) if size <= room * step] or [64])
        uniform = place.uniform and self.rng.random() < 0.85
        first = self.pick("1", "group", "i0 % 4") if uniform else self.pick("lane", "i5 % 32")
        ceiling = self.pick(*CEILINGS).format(n=n, step=step, bits=(step - 1).bit_length())
        trips = place.trips * -(-size // step)
        body = self.body(replace(place, trips=trips, uniform=uniform, counters=(*place.counters, counter)))
        if self.rng.random() < 0.15:
            return self.to_a_moving_bound(counter, -(-size // step), body)
        if self.rng.random() < 0.08:
            return [f"{counter} = {first}", f"while {counter} < {n}:", *indented([*body, f"{counter} += {step}"])]
        span = self.pick(*SPANS).format(n=n, step=step, first=first, ceiling=ceiling)
        return [f"for {counter} in {span}:", *indented(body)]

    def to_a_moving_bound(self, counter, trips, body):
        """The bound is the negation of a number that the end of each trip changes. `k[1]` is 1."""
        count, bound, kind = f"count_{counter}", f"bound_{counter}", self.pick("np.int32", "np.int32", "int", "REAL")
        test = self.pick(f"{count} < -{bound}", f"{count} < abs({bound})", f"{count} + {bound} != 0")
        start = f"{count}, {bound} = {kind}(0), {kind}(k[1] * {-2 * trips})"
        end = [f"{bound} += {kind}(k[1 + {counter} // 99])", f"{count} += 1"]
        return [start, f"while {test}:", *indented([f"{counter} = int({count})", *body, *end])]

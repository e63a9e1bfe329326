"""`ad.jacobian` and `ad.hessian`. The function's Python runs once if a transcript can stand for it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ka import trees
from ka.ad.launches import raising_for_user
from ka.ad.modes import make_request, run_tangent
from ka.ad.rules import layouts
from ka.ad.rules.custom import MissingRuleError
from ka.ad.rules.layouts import LeafForm
from ka.ad.tracing.floats import settled
from ka.ad.tracing.forward_tracer import ForwardTracer, push_through_routine
from ka.ad.tracing.regions import ShadowBuffers
from ka.ad.tracing.tracer import Differentiated
from ka.ad.tracing.transcripts import Transcriber, Transcript
from ka.ad.tracing.transformations import DifferentiatedArguments, check_outputs, jvp, positions_of, varies, vjp
from ka.custom_rules import derivative_of
from ka.device import recording
from ka.dtypes import category, result_type
from ka.errors import DifferentiationError
from ka.launch.dispatch import kernel
from ka.launch.record import Launch
from ka.memory.arrays import Array

_WIDTH = 8  # directions in one launch
_WORTH_COMPILING = 4000  # launches of one transcript's derivatives, over all calls

_Function = Callable[[Sequence[Any]], list[Array]]  # from the leaves that vary to the results that hold floats
_Blocks = list[list[Array]]  # by result and then by argument, a matrix


class _BatchTracer(ForwardTracer):
    """Forward mode in several directions, for work that is all launches and has no floats of this tracer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.directions = [ShadowBuffers() for _ in range(width)]

    def differentiate(self, launch: Launch, part: Differentiated) -> None:
        if launch.overload.routine:
            push_through_routine(launch, part, self.directions)
            return
        regions = part.by_position().items()
        shadows = {n: [each.of(region, launch.arrays[n]) for each in self.directions] for n, region in regions}
        run_tangent(launch, make_request(launch, shadows, (), (), len(self.directions), accumulates=False), shadows, ())


@kernel(boundscheck=False)
def _put_one(flat: Any, position: int) -> None:
    if 0 <= position < len(flat):
        flat[position] = 1


def _made_unit(zeros: Sequence[Array], position: Any) -> Sequence[Array]:
    """They get a one at this position among all their elements."""
    for start, x in zip(itertools.accumulate([x.size for x in zeros], initial=0), zeros):
        _put_one(x.reshape(-1), position - start, ndrange=1)
    return zeros


def _units(likes: Sequence[Array], position: Any) -> list[Array]:
    return list(_made_unit([x.backend.zeros(x.shape, x.dtype) for x in likes], position))


def _like(leaves: Sequence[Any], arrays: Sequence[Array]) -> list[Any]:
    return [
        layouts.in_form(LeafForm.ARRAY if isinstance(x, Array) else LeafForm.NUMBER, a) for x, a in zip(leaves, arrays)
    ]


def _columns(f: _Function, inputs: Sequence[Any], width: int, start: Any) -> list[Array]:
    """For each result, its tangents in `width` directions, one a row."""
    if width == 1:
        seeds = _like(inputs, _units([*map(layouts.as_operand, inputs)], start))
        return [each.reshape(1, each.size) for each in jvp(f, (list(inputs),), (seeds,))[1]]
    tracer, copies = _BatchTracer(width), [x.copy() for x in inputs]
    regions = [*map(tracer.regions.add, copies)]
    for n, direction in enumerate(tracer.directions):
        _made_unit([*map(direction.of, regions, copies)], start + n)
    found = []
    for y in tracer.follow(partial(f, copies)):
        found.append(rows := y.backend.zeros((width, *y.shape), y.dtype))
        if own := tracer.regions.find(y):
            for n, direction in enumerate(tracer.directions):
                rows[n] = direction.of(own, y)
    return [each.reshape(width, each.size // width) for each in found]


def _pulled_rows(pull: Any, results: Sequence[Array], position: Any) -> list[Array]:
    gradients = map(layouts.as_operand, pull(_units(results, position))[0])
    return [each.reshape(1, each.size) for each in gradients]


def _rows(f: _Function, inputs: Sequence[Array], position: Any) -> list[Array]:
    results, pull = vjp(f, list(inputs))
    return _pulled_rows(pull, results, position)


def _gathered(
    part: Callable[[int], list[Array]], width: int, along: Sequence[Array], across: Sequence[Array]
) -> _Blocks:
    """By array of `across` and then of `along`, with a row for each element of the latter."""
    count = sum(x.size for x in along)
    wholes = [x.backend.empty((count + -count % width, x.size), x.dtype) for x in across]
    for start in range(0, count, width):
        for whole, rows in zip(wholes, part(start)):
            whole[start : start + width] = rows
    ends = list(itertools.accumulate(x.size for x in along))
    return [[whole[end - x.size : end] for x, end in zip(along, ends)] for whole in wholes]


class _Jacobian:
    def __init__(
        self, f: Any, args: Sequence[Any], kwargs: dict[str, Any], positions: list[int], has_aux: bool
    ) -> None:
        self._call = f, args, kwargs, positions, has_aux
        self._transcript: Transcript | None = None
        self._pull: Any = None
        self._auxes: list[Any] = []
        tracer = Transcriber()
        self._arguments = arguments = DifferentiatedArguments(tracer, args, positions)
        self._varied = [n for n, leaf in enumerate(arguments.inputs) if varies(leaf)]
        self.inputs = [arguments.inputs[n] for n in self._varied]
        self._likes = [*map(layouts.as_operand, self.inputs)]
        if not self.inputs or any(category(x.dtype) != "f" for x in self._likes):
            raise DifferentiationError(
                "a Jacobian needs arguments that are, or hold, real floats or float arrays. Write 2.0 for 2, convert "
                "an array with astype, or pass the real and imaginary parts apart."
            )
        self._f: _Function = self._plain
        if all(isinstance(x, Array) for x in self.inputs):
            self._transcribe(tracer)
        else:
            try:
                self._results, self._pull = vjp(self._plain, self.inputs)
            except MissingRuleError:
                self._results = self._plain(self.inputs)

    @property
    def aux(self) -> Any:
        return trees.map_leaves(settled, self._auxes[0])

    def _transcribe(self, tracer: Transcriber) -> None:
        f, args, kwargs, _, _ = self._call
        given, self.inputs = self.inputs, [x.copy() for x in self.inputs]
        for array in given:
            tracer.add_argument(array)
        self._results = self._take(self._arguments.call(f, args, kwargs))
        if tracer.is_faithful and not tracer.peers:
            self._transcript, bindings = tracer.finish(self._results)
            self._f = partial(Transcript.play, self._transcript, bindings)
            self._may_compile = not bindings.primitives

    def _plain(self, inputs: Sequence[Any]) -> list[Array]:
        f, args, kwargs, positions, _ = self._call
        given = dict(zip(self._varied, inputs))
        leaves = [given.get(n, leaf) for n, leaf in enumerate(self._arguments.inputs)]
        filled = dict(zip(positions, self._arguments.filled(leaves)))
        return self._take(f(*[filled.get(n, other) for n, other in enumerate(args)], **kwargs))

    def _take(self, output: Any) -> list[Array]:
        if self._call[4] and not (isinstance(output, tuple) and len(output) == 2):
            raise DifferentiationError("with has_aux=True the function must return a pair (value, aux).")
        self._output, aux = output if self._call[4] else (output, None)
        self._auxes[1:] = [aux]
        check_outputs(self._output)
        return [layouts.as_operand(leaf) for leaf in trees.leaves(self._output) if varies(leaf)]

    def _compiled(self, function: Callable[..., Any], count: int) -> Callable[..., Any] | None:
        """`ka.jit` of it, once that pays."""
        if self._transcript is None or not self._may_compile or recording.thread.recorder:
            return None
        self._transcript.plays += count
        is_worth = self._transcript.plays * (self._transcript.length + 8) >= _WORTH_COMPILING
        return self._transcript.jitted(function) if is_worth else None

    def _forward(self, count: int) -> _Blocks:
        width = min(count, _WIDTH) if self._transcript and self._transcript.has_only_launches else 1
        columns = self._compiled(_columns, count // width) or _columns
        blocks = _gathered(partial(columns, self._f, tuple(self.inputs), width), width, self._likes, self._results)
        return [[block.T for block in row] for row in blocks]

    def _reverse(self, count: int) -> _Blocks:
        if rows := self._compiled(_rows, count):
            part = partial(rows, self._f, tuple(self.inputs))
        else:
            part = partial(_pulled_rows, self._pull or vjp(self._f, self.inputs)[1], self._results)
        return [*map(list, zip(*_gathered(part, 1, self._results, self._likes)))]

    def _blocks(self) -> _Blocks:
        columns, rows = (sum(x.size for x in arrays) for arrays in (self._likes, self._results))
        if not (rows and columns):
            return [[y.backend.zeros((y.size, x.size), y.dtype) for x in self._likes] for y in self._results]
        modes = [partial(self._forward, columns), partial(self._reverse, rows)]
        if any(category(y.dtype) != "f" for y in self._results):
            return modes[0]()
        # Forward mode goes several directions at once through a transcript, but without one runs Python for each.
        first, second = modes if (columns <= 2 * rows if self._transcript else 2 * columns < rows) else modes[::-1]
        try:
            return first()
        except MissingRuleError:
            return second()

    def _dtype(self, position: int, y: Array) -> Any:
        """The argument's, as for a gradient, whichever mode made the block. A number has none to impose."""
        x = self._arguments.inputs[position]
        if not isinstance(x, Array):
            return y.dtype
        return result_type(x.dtype, 1j) if category(y.dtype) == "c" else x.dtype

    def result(self, is_tuple: bool) -> Any:
        layout, arguments = trees.map_leaves(varies, self._output), self._arguments
        rows = zip(self._results, self._blocks())

        def by_argument(is_varied: bool) -> Any:
            if not is_varied:
                return None
            y, row = next(rows)
            found = {
                n: _delivered(arguments.leaves[n], block.astype(self._dtype(n, y), "C").reshape((*y.shape, *x.shape)))
                for n, x, block in zip(self._varied, self._likes, row)
            }
            filled = arguments.filled(map(found.get, range(len(arguments.leaves))))
            return filled if is_tuple else filled[0]

        return trees.map_leaves(by_argument, layout)


def _delivered(argument: Any, block: Array) -> Any:
    """In the form of its argument, as a gradient is."""
    form = layouts.form_of(argument) or LeafForm.ARRAY
    return layouts.in_form(form if form is LeafForm.ARRAY or not block.ndim else LeafForm.NUMPY, block)


def jacobian(f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that returns the Jacobian of `f(*args)` in the arguments at `argnums`, shaped as JAX's is.

    It has the structure of the result, and within that of the arguments. Each block has the axes of a result, and then
    those of an argument.

    Args:
        f: a function of floats, arrays and structures of them, which may launch kernels and use `ka.array`.
        argnums: the position of the argument to differentiate, or a tuple of positions.
        has_aux: whether `f` returns `(value, aux)`, where `aux` is not differentiated. The result is then `(jacobian,
            aux)`.
    """

    @functools.wraps(f, updated=())
    @raising_for_user
    def derivative(*args: Any, **kwargs: Any) -> Any:
        made = _Jacobian(f, args, kwargs, positions_of(argnums, len(args)), has_aux)
        blocks = made.result(isinstance(argnums, Sequence))
        return (blocks, made.aux) if has_aux else blocks

    return derivative_of(derivative, "jacobian", f, argnums=argnums, has_aux=has_aux)


def hessian(f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that returns the Jacobian of the Jacobian of `f(*args)`.

    Args:
        f: a function of floats, arrays and structures of them, which may launch kernels and use `ka.array`.
        argnums: the position of the argument to differentiate, or a tuple of positions.
        has_aux: whether `f` returns `(value, aux)`, where `aux` is not differentiated. The result is then `(hessian,
            aux)`.
    """
    second = jacobian(jacobian(f, argnums, has_aux), argnums, has_aux)
    return derivative_of(second, "hessian", f, argnums=argnums, has_aux=has_aux)

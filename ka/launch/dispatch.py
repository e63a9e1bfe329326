"""`ka.kernel`, and the objects that it makes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from time import perf_counter
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, SupportsIndex, overload

from ka.abi.contract import Resources
from ka.bases import KernelBase
from ka.errors import CompileError, Error, LaunchError
from ka.launch import calls, options, reloading
from ka.launch.arguments import AnnotationBase
from ka.launch.calls import Call
from ka.launch.loading import local_bytes
from ka.launch.native import sites
from ka.launch.native.sites import CallSite
from ka.launch.overloads import Dispatcher, Overload, Signature
from ka.launch.parameters import LAUNCH_OPTIONS, Parameters
from ka.launch.pickling import FunctionWrapper
from ka.launch.specialization import FixedTypes
from ka.memory.interop.tensors import uncompiled
from ka.signature import Options
from ka.tracebacks import for_user
from ka.tracked import RuntimeNumber

_STAGES = ("ir", "source", "asm")
_MAX_FORMS = 64


def _of_function(name: str) -> property:
    return property(lambda kernel: getattr(kernel.function, name), lambda kernel, v: setattr(kernel.function, name, v))


class Kernel(FunctionWrapper, KernelBase, CallSite):
    """A function that runs once for each index of a range. `@ka.kernel` makes one.

    Launch it as `kernel(*args, ndrange, workgroup=None, backend=None, stream=None)`:

    - `ndrange` is the range: an int, a `range`, a tuple with one of those for each axis, or a `ka.NDRange`.
    - `workgroup` is the shape of the groups of items that share local arrays and barriers. Left out, ka chooses it.
    - `backend` is where to run, as a backend or its name. NumPy's arrays are copied there and back. Left out, the
      launch runs where its arrays are.
    - `stream` is the `ka.Stream` to run on. Left out, it is the thread's current one.
    """

    __slots__ = ("__dict__",)

    __name__: str
    __wrapped__: FunctionType

    def __init__(
        self, dispatcher: Dispatcher, fixed: dict[str, Any], types: FixedTypes | None, parent: Kernel | None
    ) -> None:
        CallSite.__init__(self)
        functools.update_wrapper(self, dispatcher.function, updated=())
        self._dispatcher = dispatcher
        self._fixed = fixed  # launch options
        self._types = types
        self._sites: dict[str, CallSite] = {}  # for other ways of launching it
        self._forms: dict[Any, Kernel] = {}  # so that `kernel.forall(n)(...)` in a loop warms up too
        self._root: Kernel | None = parent and (parent._root or parent)

    @property
    def function(self) -> FunctionType:
        """The Python function."""
        return self._dispatcher.function

    __defaults__, __kwdefaults__ = map(_of_function, ("__defaults__", "__kwdefaults__"))

    @property
    def _parameters(self) -> Parameters:
        return self._dispatcher.parameters

    @property
    def options(self) -> Options:
        """What was given to `ka.kernel`."""
        return self._dispatcher.options

    @property
    def overloads(self) -> dict[Signature, Overload]:
        """The compiled code for each signature, shared with every bound and specialised form."""
        return self._dispatcher.overloads

    def _launch(self, /, *args: Any, **kwargs: Any) -> None:
        """Every launch that the native launcher does not take."""
        uncompiled(Kernel._launch_in_python)(self, args, kwargs)

    def _launch_in_python(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            began = perf_counter()
            call = self._resolve(args, kwargs)
            calls.announce_writes(call)
            calls.run(call)
            if sites.is_due(self, began) and not call.launch.backend.device.runs_python:
                # No plan takes a run-time number, and a failed attempt would put off the next.
                if not any(isinstance(scalar, RuntimeNumber) for scalar in call.launch.scalars):
                    sites.add_plans(self, functools.partial(_plan, call, self._fixed, args, kwargs))
        except Error as error:
            raise for_user(error) from error.__cause__

    if TYPE_CHECKING:

        def __call__(self, /, *args: Any, **kwargs: Any) -> None: ...

    def _bind_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The value of each parameter, and the launch options that are given or fixed."""
        given, own = self._fixed.copy(), {}
        for name, value in kwargs.items():
            if name not in LAUNCH_OPTIONS:
                own[name] = value
            elif value is not None:
                if name not in given:
                    given[name] = value
                elif options.normalized(name, value) != given[name]:
                    raise LaunchError(
                        f"{name} is fixed to {given[name]} for this form of kernel {self.__name__}, so it cannot be "
                        f"{value}. Leave it out, or make another form with bind({name}=...)."
                    )
        return self._parameters.bind(args, own), given

    def _resolve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """TracedKernel, and make every check that precedes a launch."""
        return calls.resolve(self._dispatcher, *self._bind_arguments(args, kwargs), self._types)

    def bind(self, backend: Any = None, workgroup: Any = None, ndrange: Any = None) -> Kernel:
        """This kernel with some launch options fixed. The two share their compiled code.

        Args:
            backend: a backend or its name.
            workgroup: an int or a tuple of ints.
            ndrange: an int, a `range`, a tuple of those, or a `ka.NDRange`.
        """
        try:
            fixed = _normalized({"backend": backend, "workgroup": workgroup, "ndrange": ndrange})
        except Error as error:
            raise for_user(error) from error.__cause__
        key = tuple(fixed.items())
        form = self._forms.get(key)
        if form is None:
            if len(self._forms) >= _MAX_FORMS:
                self._forms.clear()
            form = self._forms[key] = self._with(fixed, self._types)
        return form

    def _with(self, fixed: dict[str, Any], types: FixedTypes | None) -> Kernel:
        return Kernel(self._dispatcher, self._fixed | fixed, types, self)

    def forall(self, ndrange: Any) -> Kernel:
        """This kernel with its range fixed, as `bind(ndrange=ndrange)` gives.

        Args:
            ndrange: an int, a `range`, a tuple of those, or a `ka.NDRange`.
        """
        return self.bind(ndrange=ndrange)

    def _with_some_range(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Code needs only a range's rank. Without one, that is the workgroup's, or 1."""
        if kwargs.get("ndrange") is not None or self._fixed.get("ndrange") is not None:
            return kwargs
        return kwargs | {"ndrange": kwargs.get("workgroup") or self._fixed.get("workgroup") or 0}

    def specialize(self, /, *args: Any, **kwargs: Any) -> Kernel:
        """Compile now, without launching, and return this kernel fixed to these arguments' types and these options.

        Args:
            *args: arguments with the types of those to come. They are not changed.
            **kwargs: launch options to fix, and arguments by name.
        """
        try:
            call = self._resolve(args, self._with_some_range(kwargs))
            calls.make_ready(call)
            given = {name: kwargs.get(name) for name in LAUNCH_OPTIONS} | {"backend": call.launch.backend}
            types = FixedTypes(dict(call.trace.all_specs))
            types.example = call.launch.overload, call.launch.shape
            return self._with(_normalized(given), types)
        except Error as error:
            raise for_user(error) from error.__cause__

    def resources(self, /, *args: Any, **kwargs: Any) -> Resources:
        """The `workgroup`, `registers`, `local_bytes`, `private_bytes` and `occupancy` that a launch would have.

        Args:
            *args: the launch's arguments. A specialised kernel needs none.
            **kwargs: its options, and arguments by name.
        """
        try:
            example = None if args or kwargs else self._types and self._types.example
            if not example:
                call = self._resolve(args, kwargs)
                example = call.launch.overload, call.launch.shape
            loaded = example[0].loaded()
            found = loaded.executable.resources(loaded.workgroup_for(example[1]))
            if found.local_bytes is None:
                found = found._replace(local_bytes=local_bytes(example[0].prepared()))
            return found
        except Error as error:
            raise for_user(error) from error.__cause__

    def inspect(self, /, *args: Any, stage: str = "ir", **kwargs: Any) -> str:
        """The code of a launch as text, without making the launch.

        Args:
            *args: the launch's arguments. If some are annotated for `ka.ad`, the reverse pass is shown.
            stage: "ir" for ka's own form, "source" for LLVM IR, CUDA C or OpenCL C, or "asm" for the device's code. A
                reverse pass also has "tape", for what it keeps.
            **kwargs: the launch's options, and arguments by name.
        """
        from ka.compiler.passes.pipeline import lower
        from ka.ir.printer import show

        for value in (*args, *kwargs.values()):
            if isinstance(value, AnnotationBase):
                return value._inspect_launch(self, args, kwargs, stage)
        try:
            if stage not in _STAGES:
                raise LaunchError(f"stage must be one of {', '.join(map(repr, _STAGES))}, not {stage!r}.")
            call = self._resolve(args, kwargs)
            prepared = call.launch.overload.prepared()
            return show(prepared) if stage == "ir" else call.launch.backend.device.render(lower(prepared)[0], stage)
        except Error as error:
            raise for_user(error) from error.__cause__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """A kernel whose first parameter is `self` is a method."""
        is_method = instance is not None and self._parameters.positional[:1] == ("self",)
        return MethodType(self, instance) if is_method else self

    def __getitem__(self, configuration: Any) -> None:
        raise TypeError(f"launch with {self.__name__}(*args, ndrange=items, workgroup=size), not with a subscript.")

    def _recipe(self) -> tuple[Callable[[Any, Any], Kernel], FunctionType, Options]:
        return _define, self._dispatcher.function, self.options

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if self._root:
            return Kernel._with, (self._root, self._fixed, self._types)
        return super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        fixed = "".join(f", {name}={value}" for name, value in self._fixed.items())
        return f"<{'specialised ' * bool(self._types)}ka.kernel {self.__name__}{fixed}>"


# What the layers above may ask of a kernel, and users may not.
resolve_call, bind_arguments = Kernel._resolve, Kernel._bind_arguments
parameters_of: Callable[[Kernel], Parameters] = attrgetter("_parameters")
fixed_options: Callable[[Kernel], dict[str, Any]] = attrgetter("_fixed")
sites_of: Callable[[Kernel], dict[str, CallSite]] = attrgetter("_sites")


def _plan(*given: Any) -> Any:
    from ka.launch.native.plans import CallPlanner

    return CallPlanner(*given).plan()


def _normalized(given: dict[str, Any]) -> dict[str, Any]:
    return {name: options.normalized(name, value) for name, value in given.items() if value is not None}


def _define_from_pickle(function: bytes, given: Options) -> Kernel:
    """Older pickles call this."""
    import pickle

    return _define(pickle.loads(function), given)


def _redefine(old: Kernel, new: Kernel) -> None:
    """After an edit. Kernels that call `old` watch its function, so that changes too."""
    for name in ("__code__", "__defaults__", "__kwdefaults__"):
        with suppress(ValueError):  # its closure has changed
            setattr(old.__wrapped__, name, getattr(new.function, name))
    old._dispatcher.redefine(new._dispatcher.function, new.options)
    sites.forget_plans()


def _define(function: Any, given: Options) -> Kernel:
    from ka.compiler.frontend.source import remember

    function = function.function if isinstance(function, Kernel) else getattr(function, "py_func", function)
    try:
        if not isinstance(function, FunctionType):
            raise CompileError(
                f"ka.kernel takes a function made by def or lambda, not {function!r}. Call it from such a function, "
                "and give options by keyword."
            )
        remember(function)
        reloading.follow_edits(Kernel, _redefine)
        return Kernel(Dispatcher(function, given), {}, None, None)
    except Error as error:
        raise for_user(error) from None


@overload
def kernel(
    function: Callable[..., Any], /, *, boundscheck: bool = True, masked: bool | None = None, fastmath: bool = False
) -> Kernel: ...
@overload
def kernel(
    *, boundscheck: bool = True, masked: bool | None = None, fastmath: bool = False
) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(
    function: Any = None, /, *, boundscheck: bool = True, masked: bool | None = None, fastmath: bool = False
) -> Any:
    """Make a kernel of a function. Use it as `@ka.kernel`, or with options as `@ka.kernel(masked=False)`.

    The kernel is compiled at its first launch with each set of argument types. `ka.Kernel` says how to launch it.

    Args:
        function: what one work-item does. It returns nothing, and writes its results to arrays.
        boundscheck: whether each array access is checked. Without the checks, a bad index can corrupt memory.
        masked: what the padding items do where a workgroup overhangs the range. With True they do nothing, and with
            False they run the body, which guards itself with `ka.in_range()`. None is like True, but refuses such a
            launch if the kernel has both local arrays and barriers.
        fastmath: whether floating-point arithmetic may be reassociated.
    """
    for name, value in (
        ("boundscheck", boundscheck),
        ("masked", False if masked is None else masked),
        ("fastmath", fastmath),
    ):
        if value not in (True, False):
            raise for_user(CompileError(f"{name} must be True or False, not {value!r}."))
    given = Options(bool(boundscheck), None if masked is None else bool(masked), bool(fastmath))
    return functools.partial(_define, given=given) if function is None else _define(function, given)

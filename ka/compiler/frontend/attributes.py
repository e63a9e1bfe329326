"""`holder.name`, for every kind of holder, in Python's order: data descriptors, the instance, the class."""

from __future__ import annotations

from enum import Enum
from functools import cached_property, partial
from types import (
    FunctionType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple, NoReturn, TypeGuard, cast

import numpy as np

from ka import reads, trees
from ka.bases import KernelBase
from ka.compiler.frontend import arguments, registry
from ka.compiler.frontend.branches import each_option, pick
from ka.compiler.frontend.changes import MemberSlot, store
from ka.compiler.frontend.context import Trace
from ka.compiler.frontend.conversions import convert, present
from ka.compiler.frontend.diagnostics import describe, suggestion
from ka.compiler.frontend.mappings import is_mapping
from ka.compiler.frontend.registry import Getter
from ka.compiler.frontend.source import is_library
from ka.compiler.frontend.special_methods import call_special, class_attribute, is_users, special_method
from ka.compiler.frontend.structured import StructuredView
from ka.compiler.frontend.values import Abstract, Builtin, Choice, Instance, LazyObject, List, Number, Partial, class_of
from ka.dtypes import BFloat16
from ka.errors import CompileError
from ka.reads import MISSING
from ka.tracked import Tracked

BASES = (dict, list, tuple, int, float, complex)
_NOTHING = Builtin(lambda t, *args: None)


class Super(Abstract):
    """What `super()` gives."""

    def __init__(self, after: type, instance: Any) -> None:
        self.after = after
        self.instance = instance


def get(t: Trace, holder: Any, name: str) -> Any:
    if isinstance(holder, ModuleType):
        return _of_module(t, holder, name)
    holder = present(t, holder)
    if isinstance(holder, Choice):
        return _of_choice(t, holder, name)
    if isinstance(holder, Abstract) and (own := holder.get_attribute(t, name)) is not NotImplemented:
        return own
    if isinstance(holder, Super):
        order = class_of(holder.instance).__mro__
        value = _bound(t, holder.instance, name, _in_classes(t, order[order.index(holder.after) + 1 :], name))
    elif name == "__class__":
        return class_of(holder)
    elif isinstance(holder, LazyObject):
        value = _of_argument(t, holder, holder, name)
    elif type(holder) is Number and holder.classes:
        value = _of_number(t, holder, name)
    else:
        value = _of_other(t, holder, name)
    if value is MISSING:
        _absent(t, holder.instance if isinstance(holder, Super) else holder, name)
    return value


def has(t: Trace, holder: Any, name: str) -> bool:
    if isinstance(holder, Choice):
        answers = {has(t, option, name) for option in holder.options}
        if len(answers) > 1:
            t.refuse(f"whether {describe(holder)} has '{name}' is not known at compile time. Use isinstance().")
        return answers.pop()
    if instance := holder.instance if type(holder) is Number else isinstance(holder, LazyObject) and holder:
        return _argument_has(t, instance, name)
    if not isinstance(holder, Abstract | tuple) or getattr(holder, "__dict__", None) and isinstance(holder, tuple):
        try:
            return t.guards.attribute(holder, name) is not MISSING
        except Exception:  # a property that works only in a kernel
            return True
    if isinstance(holder, StructuredView) and name in holder.names:
        return True
    found = class_attribute(t, class_of(holder), name)
    if _is_instance(holder) and (name in holder.fields or isinstance(found, MemberDescriptorType)):
        return name in holder.fields
    if found is MISSING and special_method(t, holder, "__getattr__"):
        t.refuse(f"only its __getattr__ can tell whether {describe(holder)} has '{name}'. Use isinstance().")
    return found is not MISSING


def _argument_has(t: Trace, holder: LazyObject, name: str) -> bool:
    try:
        return bool(arguments.constant(t, holder, f"hasattr({holder.name}, {name!r})", hasattr, name))
    except CompileError:
        if isinstance(class_attribute(t, holder.cls, name), property):  # one that works only in a kernel
            return True
        raise


def attributes_of(holder: Any) -> dict[str, Getter]:
    """Those that the library gives it."""
    key: Any = type(holder)
    if key is Number and not holder.kind.weak:
        key = np.generic
    elif isinstance(holder, tuple):
        key = NamedTuple if hasattr(holder, "_fields") else tuple
    elif isinstance(holder, List):
        key = List
    elif is_mapping(holder):
        key = dict
    return registry.attributes.get(key, {})


def is_inherited(found: Any) -> bool:
    """Whether it is a method of one of the built-in classes that a kernel's values may derive from."""
    is_native = isinstance(found, WrapperDescriptorType | MethodDescriptorType)
    return is_native and issubclass(found.__objclass__, BASES)


def _is_instance(holder: Any) -> TypeGuard[Instance]:
    """Whether its fields are attributes."""
    return isinstance(holder, Instance) and not issubclass(holder.cls, dict)


def _of_choice(t: Trace, holder: Choice, name: str) -> Any:
    """Objects from a long list need no branch each, so long as the lookup runs no code."""
    options = holder.options
    if all(isinstance(option, LazyObject) for option in options):
        found = [reads.in_class(option.cls, name) for option in options]
        hooks = [is_users(reads.in_class(option.cls, "__getattr__")) for option in options]
        if not any(hooks) and not any(isinstance(each, property | cached_property) for each in found):
            return pick(t, holder.selector, [get(t, option, name) for option in options])
        if isinstance(found[0], property) and all(
            class_attribute(t, option.cls, name) is found[0] for option in options
        ):
            each = partial(each_option, t, holder, lambda option: get(t, option, name))
            return arguments.compiled_or_read(t, partial(t.call, found[0].fget, [holder]), each)
    return each_option(t, holder, lambda option: get(t, option, name))


def _of_argument(t: Trace, holder: LazyObject, instance: Any, name: str) -> Any:
    """`instance` is what methods get as `self`."""
    cls, example = holder.cls, arguments.example(t, holder)
    by_python = partial(arguments.attribute, t, holder, name)
    if cls in (dict, list):
        return _of_built_in(t, instance, name)
    if is_users(reads.in_class(cls, "__getattribute__")):
        return by_python()
    found, has_hook = reads.in_class(cls, name), is_users(reads.in_class(cls, "__getattr__"))
    is_stored = reads.stored(example, name) is not MISSING
    is_data = hasattr(type(found), "__set__") or hasattr(type(found), "__delete__")
    if is_stored and not has_hook and not hasattr(type(found), "__get__"):
        return by_python()
    if is_data and not (type(found) is property and is_users(found.fget)):
        return by_python()
    found = class_attribute(t, cls, name)
    if not is_data and (own := arguments.stored(t, holder, name)) is not MISSING:
        return own
    if found is MISSING and not special_method(t, instance, "__getattr__"):
        return by_python()
    if found is MISSING or isinstance(found, property | cached_property):
        return arguments.compiled_or_read(t, partial(_bound, t, instance, name, found), by_python)
    if name in attributes_of(instance) and not _is_overridden(t, cls, name):
        return _of_built_in(t, instance, name)
    is_known = isinstance(found, FunctionType | staticmethod | classmethod) or hasattr(found, "py_func")
    if (hasattr(type(found), "__get__") and not is_known) or _holds_variables(found):
        return by_python()
    return _bound(t, instance, name, found)


def _holds_variables(value: Any) -> bool:
    """A class's values are constants, but for those that cannot be."""

    def varies(leaf: Any) -> bool:
        if isinstance(leaf, np.ndarray):
            return bool(leaf.flags.writeable)
        return isinstance(leaf, Tracked) or hasattr(type(leaf), "__dlpack__")

    return any(map(varies, trees.leaves(value)))


def _of_number(t: Trace, holder: Number, name: str) -> Any:
    """Of a subclass, such as an IntEnum."""
    if name in attributes_of(holder) and not any(_is_overridden(t, cls, name) for cls in holder.classes):
        return _of_built_in(t, holder, name)
    if holder.instance:
        return _of_argument(t, holder.instance, holder, name)
    if name == "value" and all(issubclass(cls, Enum) for cls in holder.classes):
        return convert(t, holder, holder.kind)
    found = class_attribute(t, class_of(holder), name)
    if not isinstance(found, FunctionType | property):
        t.refuse(f"'{name}' of a number that was chosen at run time is not known. Read it before the choice.")
    return _bound(t, holder, name, found)


def _of_built_in(t: Trace, holder: Any, name: str) -> Any:
    if getter := attributes_of(holder).get(name):
        return getter(t, holder)
    found = reads.in_class(class_of(holder), name)
    return Partial(found, (holder,)) if is_inherited(found) else MISSING


def _of_other(t: Trace, holder: Any, name: str) -> Any:
    cls = class_of(holder)
    if isinstance(holder, tuple) and cls is not tuple:
        if name in (getattr(holder, "__dict__", None) or ()):
            return _guarded(t, holder, name)
        if name in getattr(cls, "_fields", ()) and not isinstance(reads.in_class(cls, name), property):
            return tuple.__getitem__(holder, cls._fields.index(name))  # type: ignore[attr-defined]
    if _is_instance(holder) and name in holder.fields and not isinstance(reads.in_class(cls, name), property):
        return holder.fields[name]
    if name in attributes_of(holder) and not _is_overridden(t, cls, name):
        return _of_built_in(t, holder, name)
    if isinstance(holder, Instance | tuple) and cls not in (dict, tuple):
        return _bound(t, holder, name, class_attribute(t, cls, name))
    return MISSING if isinstance(holder, Abstract) else _of_constant(t, holder, name)


def _is_overridden(t: Trace, cls: type, name: str) -> bool:
    found = class_attribute(t, cls, name)
    if found is MISSING or issubclass(cls, BFloat16):  # whose `dtype` is a plain member of the class
        return False
    return is_users(found.fget if isinstance(found, property) else found) or not hasattr(type(found), "__get__")


def _of_module(t: Trace, module: ModuleType, name: str) -> Any:
    if is_library(module.__name__):
        value = getattr(module, name, MISSING)
    else:
        if module.__name__.startswith("ka."):  # it loads a name at first use, which would put this trace out of date
            getattr(module, name, None)
        value = t.guards.item(vars(module), name)
        if value is MISSING:
            value = t.guards.attribute(module, name)
    if value is MISSING:
        t.refuse(f"module '{module.__name__}' has no attribute '{name}'.{suggestion(name, dir(module))}")
    return value


def _in_classes(t: Trace, order: tuple[type, ...], name: str) -> Any:
    for cls in order:
        found = class_attribute(t, cls, name)
        if name in vars(cls):
            return found
    return MISSING


def _bound(t: Trace, instance: Any, name: str, found: Any) -> Any:
    if isinstance(found, FunctionType) or is_inherited(found):
        return Partial(found, (instance,))
    if isinstance(found, property | cached_property):
        return t.call(found.fget if isinstance(found, property) else found.func, [instance])
    if isinstance(found, staticmethod):
        return found.__func__
    if isinstance(found, classmethod):
        return Partial(found.__func__, (class_of(instance),))
    if found is object.__init__:
        return _NOTHING
    if hasattr(found, "py_func"):  # a method under numba.njit
        return Partial(found, (instance,))
    if isinstance(found, KernelBase):
        return Partial(found, (instance,)) if isinstance(cast(Any, found).__get__(instance), MethodType) else found
    if found is MISSING and special_method(t, instance, "__getattr__"):
        return call_special(t, instance, "__getattr__", name)
    return MISSING if hasattr(type(found), "__get__") else found


def _of_constant(t: Trace, holder: Any, name: str) -> Any:
    cls = type(holder)
    if isinstance(holder, np.dtype | np.generic | np.finfo | np.iinfo | str | int | float | range) and is_library(
        cls.__module__
    ):
        return getattr(holder, name, MISSING)
    found, own = reads.in_class(cls, name), getattr(holder, "__dict__", {})
    if is_users(reads.in_class(cls, "__getattribute__")):
        return _guarded(t, holder, name)
    if isinstance(found, FunctionType) and name not in own and not isinstance(holder, type):
        if type(own) is dict:
            t.guards.item(own, name)
        return Partial(t.guards.in_class(cls, name), (holder,))
    if isinstance(found, property) and not is_library(getattr(found.fget, "__module__", "builtins")):
        compiled = partial(_bound, t, holder, name, class_attribute(t, cls, name))
        return arguments.compiled_or_read(t, compiled, partial(_guarded, t, holder, name))
    return _guarded(t, holder, name)


def _guarded(t: Trace, holder: Any, name: str) -> Any:
    try:
        return t.guards.attribute(holder, name)
    except Exception as error:
        t.refuse(f"reading '{name}' raised {type(error).__name__}: {error}")


def _absent(t: Trace, holder: Any, name: str) -> NoReturn:
    known = set(attributes_of(holder))
    if isinstance(holder, LazyObject):
        known |= set(object.__dir__(arguments.example(t, holder)))
    elif isinstance(holder, Instance):
        known |= {*holder.fields, *dir(holder.cls)}
    elif not isinstance(holder, Abstract):
        known |= set(dir(holder))
    hint = suggestion(name, known - {name})
    if (
        isinstance(holder, Abstract)
        and not isinstance(holder, Instance | LazyObject)
        and hasattr(class_of(holder), name)
    ):
        hint = f" It has: {', '.join(sorted(known))}." if known else ""
    t.refuse(f"{describe(holder)} has no attribute '{name}' in a kernel.{hint}")


def put(t: Trace, holder: Any, name: str, value: Any) -> None:
    if isinstance(holder := present(t, holder), Choice) and StructuredView in map(type, holder.options):
        each_option(t, holder, lambda option: put(t, option, name, value))
        return
    if isinstance(holder, Abstract) and holder.set_attribute(t, name, value) is not NotImplemented:
        return
    if not _is_instance(holder):
        t.refuse(f"a kernel cannot assign to an attribute of {describe(holder)}. Store the value in an array argument.")
    found = class_attribute(t, holder.cls, name)
    if isinstance(found, property) and found.fset:
        t.call(found.fset, [holder, value])
    elif isinstance(found, property) or getattr(getattr(holder.cls, "__dataclass_params__", None), "frozen", False):
        t.refuse(f"'{name}' of {describe(holder)} is read-only. Make a new one, as with dataclasses.replace().")
    else:
        set_field(t, holder, name, value)


def set_field(t: Trace, holder: Instance, name: str, value: Any) -> None:
    store(t, MemberSlot(holder, name), value)

"""A Griffe extension that shows in the reference what users see, where the source alone would mislead."""

import inspect
import pkgutil

import griffe

OWNERS = ("ka.array", "ka.array.fft", "ka.array.linalg", "ka.Array")


class AsUsersSee(griffe.Extension):
    def on_class_members(self, *, cls, **_):
        """A class whose docstring has no arguments is made by ka, so its constructor is not shown."""
        if cls.docstring and "Args:" not in cls.docstring.value:
            cls.members.pop("__init__", None)

    def on_package(self, *, pkg, **_):
        """Functions that are made at import, such as `ka.array.sin`, are described from the running objects."""
        if pkg.name != "ka":
            return
        for path in OWNERS:
            running, owner = pkgutil.resolve_name(path), pkg.modules_collection[path]
            owner = owner.final_target if owner.is_alias else owner
            for name in getattr(running, "__all__", None) or [name for name in dir(running) if name[0] != "_"]:
                thing = getattr(running, name)
                if isinstance(thing, property):
                    owner.set_member(name, griffe.Attribute(name, docstring=docstring(thing)))
                elif inspect.isfunction(thing) and thing.__module__.startswith("ka.") and is_assigned(owner, name):
                    made = griffe.Function(name, parameters=parameters(thing), docstring=docstring(thing))
                    owner.set_member(name, made)


def is_assigned(owner, name):
    try:
        return owner.all_members[name].is_attribute
    except (KeyError, griffe.AliasResolutionError):  # Griffe does not see names that are unpacked
        return True


def docstring(thing):
    return griffe.Docstring(thing.__doc__ or "")


def parameters(function):
    return griffe.Parameters(*map(parameter, inspect.signature(function).parameters.values()))


def parameter(given):
    default = None if given.default is given.empty else repr(given.default)
    return griffe.Parameter(given.name, kind=griffe.ParameterKind[given.kind.name.lower()], default=default)

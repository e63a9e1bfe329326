"""A Griffe extension for public functions that are made at import, such as `ka.array.sin` and `Array.sum`.

Their source is an assignment, so their signatures and docstrings come from the running objects.
"""

import inspect
import pkgutil

import griffe

OWNERS = ("ka.array", "ka.array.fft", "ka.array.linalg", "ka.Array")


class MadeFunctions(griffe.Extension):
    def on_package(self, *, pkg, **_):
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

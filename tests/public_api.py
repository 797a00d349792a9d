"""The public API, as objects and as text.

To accept a change: ``python -m tests.public_api > tests/public_api.txt``
"""

import ast
import dataclasses
import enum
import functools
import importlib
import inspect
import pkgutil
import sys
import textwrap
import typing
from collections.abc import Callable
from types import UnionType

import moonlink
from moonlink._common.package import DEFINED_IN

MODULES = ["moonlink"] + [
    module.name
    for module in pkgutil.walk_packages(moonlink.__path__, "moonlink.")
    if "._" not in module.name
]
# moonlink makes the instances of all other classes, apart from dataclasses and errors.
BUILT_BY_USERS = {
    "Credentials",
    "Decoder",
    "Headers",
    "JetStream",
    "Service",
    "ServiceDirectory",
    "Worker",
}
PROTOCOL_METHODS = {
    *("__aenter__", "__aexit__", "__aiter__", "__anext__", "__enter__", "__exit__"),
    *("__contains__", "__getitem__", "__iter__", "__len__"),
}


def exports():
    """Yield the full name and the value of everything that a public module exports."""
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"{module.__name__}.{name}", value


def is_ours(cls):
    return cls.__module__.partition(".")[0] == "moonlink"


def members(cls):
    """Map each public method and property to its definition, inherited ones included."""
    found = {}
    for owner in filter(is_ours, reversed(cls.__mro__)):
        for name, value in vars(owner).items():
            value = getattr(value, "__func__", value)
            is_member = inspect.isfunction(value) or isinstance(
                value, property | functools.cached_property
            )
            if is_member and (name[0] != "_" or name in PROTOCOL_METHODS):
                found[name] = value
    return dict(sorted(found.items()))


def attributes(cls):
    """Map each public attribute to its annotation, as the source spells it."""
    return {
        statement.target.id: ast.unparse(statement.annotation)
        for owner in filter(is_ours, reversed(cls.__mro__))
        for statement in syntax(owner).body
        if isinstance(statement, ast.AnnAssign) and statement.target.id[0] != "_"
    }


def is_built_by_users(cls):
    return (
        dataclasses.is_dataclass(cls)
        or cls.__name__ in BUILT_BY_USERS
        or issubclass(cls, Exception)
    )


def callables():
    """Yield the full name of each function, method and public constructor, with it."""
    for name, value in exports():
        if inspect.isclass(value):
            if is_built_by_users(value):
                yield name, value
            for member, definition in members(value).items():
                if inspect.isfunction(definition):
                    yield f"{name}.{member}", definition
        elif inspect.isfunction(value):
            yield name, value


@functools.cache
def syntax(definition):
    if inspect.isclass(definition):
        module = sys.modules[DEFINED_IN.get(definition, definition.__module__)]
        statements = ast.parse(inspect.getsource(module)).body
        return next(each for each in statements if getattr(each, "name", "") == definition.__name__)
    # From the source, because the repr of an annotation changes with the Python version.
    return ast.parse(textwrap.dedent(inspect.getsource(definition))).body[0]


def show_default(value):
    return "..." if inspect.isfunction(value) else repr(value)


def show_type(annotation):
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if isinstance(annotation, list):
        return f"[{', '.join(map(show_type, annotation))}]"
    if origin in (UnionType, typing.Union):
        return " | ".join(map(show_type, arguments))
    if origin is not None:
        name = "Callable" if origin is Callable else show_type(origin)
        return f"{name}[{', '.join(map(show_type, arguments))}]"
    return getattr(annotation, "__name__", repr(annotation))


def show_function(name, function):
    node = syntax(function)
    arguments = ast.parse(f"def f({ast.unparse(node.args)}): ...").body[0].args
    parameters = inspect.signature(function).parameters.values()
    # A default is pinned by its value, whatever constant holds it.
    values = {each.name: ast.Name(show_default(each.default)) for each in parameters}
    positional = [*arguments.posonlyargs, *arguments.args]
    with_defaults = positional[len(positional) - len(arguments.defaults) :]
    arguments.defaults = [values[each.arg] for each in with_defaults]
    arguments.kw_defaults = [
        default and values[each.arg]
        for each, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    ]
    if inspect.isasyncgenfunction(inspect.unwrap(function)):
        kind = "async with"
    else:
        kind = "async def" if isinstance(node, ast.AsyncFunctionDef) else "def"
    return f"{kind} {name}({ast.unparse(arguments)}) -> {ast.unparse(node.returns)}"


def show_class(name, cls, names):
    foreign = ("ReceiveChannel", "ReceiveStream", "AsyncResource", "Enum")
    bases = [
        names.get(base, base.__name__)
        for base in cls.__mro__[1:]
        if base in names or issubclass(base, Exception) or base.__name__ in foreign
    ]
    yield f"class {name}({', '.join(bases)})"
    if issubclass(cls, enum.Enum):
        yield from (f"    {member.name} = {member.value!r}" for member in cls)
    defaults = {}
    if dataclasses.is_dataclass(cls):
        fields = dataclasses.fields(cls)
        frozen, keywords = cls.__dataclass_params__.frozen, all(each.kw_only for each in fields)
        yield f"    dataclass(frozen={frozen}, kw_only={keywords})"
        for field in fields:
            if field.default_factory is not dataclasses.MISSING:
                defaults[field.name] = f" = {show_default(field.default_factory())}"
            elif field.default is not dataclasses.MISSING:
                defaults[field.name] = f" = {show_default(field.default)}"
    elif is_built_by_users(cls):
        yield f"    {show_function('__init__', cls.__init__)}"
    for attribute, annotation in attributes(cls).items():
        yield f"    {attribute}: {annotation}{defaults.get(attribute, '')}"
    for member, definition in members(cls).items():
        if inspect.isfunction(definition):
            yield f"    {show_function(member, definition)}"
        else:
            getter = getattr(definition, "fget", None) or definition.func
            yield f"    property {member}: {ast.unparse(syntax(getter).returns)}"


def describe():
    names = {value: name for name, value in exports() if inspect.isclass(value)}
    lines = []
    for name, value in exports():
        if inspect.isclass(value):
            lines += show_class(name, value, names)
        elif inspect.isfunction(value):
            lines.append(show_function(name, value))
        elif value is moonlink.HAS_SPEEDUPS:  # Which depends on the installation.
            lines.append(f"{name}: bool")
        else:
            lines.append(f"{name} = {show_type(value)}")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    sys.stdout.write(describe())

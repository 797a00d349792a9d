"""What today's package no longer offers of api.txt, the released commit's own public_api.txt.

Additions are allowed. Annotations and the values of defaults are not compared.
"""

import ast
import dataclasses
import functools
import inspect
import pkgutil
import re
from inspect import Parameter
from pathlib import Path

from tests import public_api

API = Path(__file__).with_name("api.txt")

_CALL = re.compile(r"(async with|async def|def) ([\w.]+)\((.*)\) -> (.*)")
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_KEYWORD = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def breaks():
    found = []
    for entry in re.split(r"\n(?! )", API.read_text().strip()):
        head, *body = entry.split("\n    ")
        name = re.search(r"moonlink[\w.]+", head)[0]
        try:
            value = pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            found.append(f"{name}: gone")
            continue
        module, _, short = name.rpartition(".")
        if short not in pkgutil.resolve_name(module).__all__:
            found.append(f"{name}: not exported")
        if head.startswith("class "):
            found += _of_class(name, value, head, body)
        elif _CALL.fullmatch(head):
            found += _of_call(name, value, head)
        else:
            was, now = head.partition(" = ")[2], public_api.show_type(value)
            if not set(was.split(" | ")) <= set(now.split(" | ")):
                found.append(f"{name}: no longer {was}")
    return found


def _of_class(name, cls, head, body):
    for base in re.findall(r"[\w.]+", head.partition("(")[2]):
        if not any(_is_named(each, base) for each in cls.__mro__):
            yield f"{name}: no longer a {base}"
    fields = []
    for line in body:
        if call := _CALL.fullmatch(line):
            method = inspect.getattr_static(cls, call[2], None)
            yield from _of_call(f"{name}.{call[2]}", getattr(method, "__func__", method), line)
        elif attribute := re.match(r"(?:property )?(\w+): ", line):
            now = inspect.getattr_static(cls, attribute[1], None)
            if inspect.isfunction(now) or (now is None and attribute[1] not in _declared(cls)):
                yield f"{name}.{attribute[1]}: gone"
            if not line.startswith("property "):
                fields.append(line)
        elif member := re.fullmatch(r"(\w+) = (.*)", line):
            if repr(getattr(cls.__members__.get(member[1]), "value", None)) != member[2]:
                yield f"{name}.{member[1]}: gone, or of another value"
        else:
            assert line.startswith("dataclass("), line
    if body and body[0].startswith("dataclass("):
        frozen = "frozen=True" in body[0]
        if not dataclasses.is_dataclass(cls) or cls.__dataclass_params__.frozen != frozen:
            yield f"{name}: no longer a dataclass with frozen={frozen}"
        star = ["*"] if "kw_only=True" in body[0] and fields else []
        yield from _of_parameters(name, _signature(", ".join(star + fields)), cls)


def _is_named(cls, name):
    if "." not in name:
        return cls.__name__ == name
    module, _, short = name.rpartition(".")
    return cls is getattr(pkgutil.resolve_name(module), short, None)


def _declared(cls):
    return {name for owner in cls.__mro__ for name in inspect.get_annotations(owner)}


def _of_call(name, function, line):
    if not callable(function):
        yield f"{name}: gone"
        return
    keyword, _, parameters, result = _CALL.fullmatch(line).groups()
    if (was := _way(keyword, result)) != _way_today(function):
        yield f"{name}: no longer used by {was}"
    # Python itself fixes the arguments of the other special methods.
    if name.endswith("__init__") or not name.endswith("__"):
        yield from _of_parameters(name, _signature(parameters), function)


def _way(keyword, result):
    if keyword == "async with" or "AsyncContextManager" in result:
        return "async with"
    if "AsyncIterator" in result or "AsyncGenerator" in result:
        return "async for"
    return "await" if keyword == "async def" or "Awaitable" in result else "a plain call"


def _way_today(function):
    if inspect.isasyncgenfunction(getattr(function, "__wrapped__", None)):
        return "async with"
    if inspect.iscoroutinefunction(function):
        return "await"
    return _way("def", str(inspect.signature(function).return_annotation))


@functools.cache
def _signature(text):
    tree = ast.parse(f"def f({text}): ...").body[0].args
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
    tree.defaults = [ast.Constant(...) for _ in tree.defaults]
    tree.kw_defaults = [default and ast.Constant(...) for default in tree.kw_defaults]
    return inspect.signature(eval(f"lambda {ast.unparse(tree)}: None"))


def _of_parameters(name, signature, function):
    old, new = signature.parameters, inspect.signature(function).parameters
    positions = [each for each in new.values() if each.kind in _POSITIONAL]
    always_given = set()
    for index, was in enumerate(old.values()):
        now = new.get(was.name)
        if was.kind in _VARIADIC:
            shifted = was.kind is Parameter.VAR_POSITIONAL and len(positions) != index
            if shifted or not any(each.kind is was.kind for each in new.values()):
                yield f"{name}: {was} is gone or has moved"
            continue
        if was.kind in _KEYWORD and (now is None or now.kind not in _KEYWORD):
            yield f"{name}: {was.name} is no longer a keyword"
        if was.kind in _POSITIONAL:
            there = positions[index] if index < len(positions) else None
            if there is None or (was.kind in _KEYWORD and there is not now):
                yield f"{name}: {was.name} is no longer in position {index}"
            now = there
        if now is not None and was.default is was.empty:
            always_given.add(now.name)
    for now in new.values():
        if now.default is now.empty and now.kind not in _VARIADIC and now.name not in always_given:
            yield f"{name}: {now.name} is now required"

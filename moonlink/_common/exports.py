"""Giving each public class and function its public path, for tracebacks, reprs and pickles."""

import inspect
import sys

DEFINED_IN: dict[object, str] = {}
"""The private module of each, for tools that read the source."""


def adopt_exports(module_name: str) -> None:
    module = sys.modules[module_name]
    for name in module.__all__:
        value = getattr(module, name)
        is_definition = isinstance(value, type) or inspect.isfunction(value)
        if is_definition and value.__module__.startswith("moonlink.") and "._" in value.__module__:
            DEFINED_IN[value] = value.__module__
            value.__module__ = module_name

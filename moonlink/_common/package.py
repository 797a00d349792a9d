"""What the package shows to its users: its version, public paths and optional dependencies."""

import inspect
import sys
from importlib import import_module

VERSION = "0.1.0"
"""The one place that states it. The build reads it from here."""


# Giving each public class and function its public path, for tracebacks, reprs and pickles.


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


# Optional dependencies.


def require_package(package: str, module: str, purpose: str) -> None:
    """Raise an `ImportError` that says what to install, unless ``module`` can be imported."""
    try:
        import_module(module)
    except ImportError as error:
        # Not moonlink's extra: that command would depend on where moonlink came from.
        raise ImportError(
            f"{purpose} needs the {package} package: pip install {package}",
            name=module.partition(".")[0],
        ) from error

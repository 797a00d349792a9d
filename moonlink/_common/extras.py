"""The optional dependencies, and the error for one that is missing."""

from importlib import import_module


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

"""The targets, with moonlink reporting its coverage to atheris. Importing this takes seconds."""

import io
from contextlib import redirect_stderr

import atheris

# It would name every module.
with redirect_stderr(io.StringIO()), atheris.instrument_imports(include=["moonlink"]):
    from .targets import TARGETS

__all__ = ["TARGETS"]

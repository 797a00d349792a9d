"""The three steps that every message takes: pacing, framing a publish, and splitting a read.

`twin.py` defines them, and `compiled.c` does the same faster wherever it could be compiled. Both
handle only the usual case. They decline anything unusual or wrong, and leave it to the codec, which
words every error.
"""

import os
from importlib.util import find_spec
from typing import TYPE_CHECKING

__all__ = ["HAS_SPEEDUPS", "Frames", "Turn", "split_messages"]

HAS_SPEEDUPS: bool = not os.environ.get("MOONLINK_NO_SPEEDUPS") and bool(
    find_spec(f"{__name__}.compiled")
)
"""Whether the optional C module is in use. Setting ``MOONLINK_NO_SPEEDUPS=1`` turns it off."""

if HAS_SPEEDUPS and not TYPE_CHECKING:
    from .compiled import Frames, Turn, split_messages
else:
    from .twin import Frames, Turn, split_messages

"""Every target, by its name."""

from . import jetstream, settings, wires
from .properties import TARGETS

__all__ = ["TARGETS", "jetstream", "settings", "wires"]

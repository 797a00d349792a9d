"""Every target, by its name."""

from . import deliveries, jetstream, settings, wires
from .properties import TARGETS

__all__ = ["TARGETS", "deliveries", "jetstream", "settings", "wires"]

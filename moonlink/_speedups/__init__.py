"""The steps that every message takes."""

from .twin import Turn

__all__ = ["Turn"]

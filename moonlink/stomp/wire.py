"""STOMP 1.2 and 1.1 as bytes and frames, with no I/O.

`Decoder` turns the bytes of either side into frames, in linear time and bounded memory. `encode`
makes one, and refuses what it cannot carry faithfully. `Session` is what a handshake agreed.
"""

from .._common.package import adopt_exports as _adopt_exports
from ._wire.decoder import Decoder, Frame, Version
from ._wire.encoder import Session, encode

__all__ = ["Decoder", "Frame", "Session", "Version", "encode"]

_adopt_exports(__name__)

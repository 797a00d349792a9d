"""STOMP 1.2 and 1.1 as bytes and frames, with no I/O.

`Decoder` turns the bytes of either side into frames, in linear time and bounded memory. `encode`
makes one, and refuses what it cannot carry faithfully. `Session` is what a handshake agreed.
"""

from ._wire.agreement import Session
from ._wire.decoder import Decoder
from ._wire.encoder import encode
from ._wire.frame import Frame, Version

__all__ = ["Decoder", "Frame", "Session", "Version", "encode"]

"""STOMP 1.2 and 1.1 as bytes and frames, with no I/O.

`Decoder` turns the bytes of either side into frames, in linear time and bounded memory. `encode`
makes one, and refuses what it cannot carry faithfully. `Session` is what a handshake agreed.
"""

from ._decoder import Decoder
from ._frame import Frame, Version, encode
from ._handshake import Session

__all__ = ["Decoder", "Frame", "Session", "Version", "encode"]

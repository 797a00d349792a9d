"""Loopback ports that stay ours while nothing listens on them."""

import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

LOOPBACK = "127.0.0.1"


@contextmanager
def reserved_port() -> Iterator[int]:
    """Pick a free port, on which a listener may come and go for the length of the block.

    Linux gives a bound port to nobody who asks for a random one, and still lets a listener
    share it. Other systems refuse the listener, so there the port is only known to have been free.
    """
    with socket.socket() as placeholder:
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        placeholder.bind((LOOPBACK, 0))
        port: int = placeholder.getsockname()[1]
        if sys.platform != "linux":  # pragma: no cover
            placeholder.close()
        yield port

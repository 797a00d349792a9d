"""How much a broker may hand over ahead of the acknowledgements, in each broker's own unit."""

import sys

from ..._common.options import MailboxLimits, require_choice, require_count, require_instance
from .dialects import Dialect
from .message import AckMode
from .spelling import Pairs

DEFAULT_PREFETCH = 128
MAX_PREFETCH = 2**16 - 1  # RabbitMQ counts in 16 bits.

# Each broker ignores the other's, and RabbitMQ reuses the last value where none is given.
PREFETCH_HEADERS = ("activemq.prefetchSize", "prefetch-count")

BYTES_PER_MESSAGE = 1024
"""What a message is taken to weigh, where the broker counts in bytes."""

_WINDOW = "consumer-window-size"
_NO_WINDOW = (_WINDOW, "-1")
_SMALLEST_FRAME = 32


def mailbox_limits(
    mode: AckMode, prefetch: int | None, limits: MailboxLimits | None, default: MailboxLimits
) -> MailboxLimits:
    require_choice("ack", mode, "auto", "client", "client-individual")
    require_instance("limits", limits, MailboxLimits, optional=True)
    if prefetch is not None:
        require_count("prefetch", prefetch)
        if prefetch > MAX_PREFETCH:
            raise ValueError(f"prefetch must be at most {MAX_PREFETCH}, not {prefetch}")
    if mode == "auto":
        return default if limits is None else limits._or(default)
    if limits is not None:
        raise ValueError("limits is for ack='auto': prefetch bounds a subscription that acks")
    return MailboxLimits(max_messages=1, max_bytes=sys.maxsize)  # Its SUBSCRIBE widens it.


def spell_prefetch(dialect: Dialect, mode: AckMode, count: int, custom: Pairs) -> tuple[Pairs, int]:
    """Return the headers, and a number of unread messages that only a faulty broker exceeds."""
    counted = tuple((name, str(count)) for name in PREFETCH_HEADERS)
    window, in_bytes = dict(custom).get(_WINDOW), dialect.prefetch_unit == "bytes"
    if mode == "auto":
        # Artemis gives credit back only for an ACK. An unknown broker may be Artemis.
        if in_bytes and window not in (None, "-1"):
            raise ValueError(f"with ack='auto', {dialect.title} stalls once a {_WINDOW} is spent")
        lifted = (_NO_WINDOW,) if window is None and (in_bytes or not dialect.is_known) else ()
        return lifted if in_bytes else counted + lifted, 0
    if not in_bytes:
        return counted, 2 * count
    if window is None:
        size = (count - 1) * BYTES_PER_MESSAGE  # It sends one more while any credit is left.
        return ((_WINDOW, str(size)),), 2 + size // _SMALLEST_FRAME
    return (), 2 * count + (int(window) // _SMALLEST_FRAME if window.isdecimal() else 0)

"""The ``moonlink.wire`` logger: each frame's command and headers, and never a body or a secret."""

import logging
import re
from collections.abc import Iterable
from functools import partial
from typing import Literal

_logger = logging.getLogger("moonlink.wire")
if _logger.level == logging.NOTSET:  # Or a program that logs at DEBUG would log every message.
    _logger.setLevel(logging.INFO)

is_logged = partial(_logger.isEnabledFor, logging.DEBUG)
"""Asked once for each read and each write, never for each message."""

HIDDEN = "<hidden>"

_SECRET = re.compile(
    r"login|user|pass|token|secret|credential|auth|cookie|jwt|sig|nonce|(api|n|access|private).?key",
    re.IGNORECASE,
)


def log_frame(
    direction: Literal["to", "from"],
    server: object,
    line: str,
    headers: Iterable[tuple[str, object]],
) -> None:
    shown = [(name, HIDDEN if _SECRET.search(name) else value) for name, value in headers]
    # As reprs, so that no sender can forge a line of the log.
    fields = "".join(f" {repr(name)[1:-1]}={value!r}" for name, value in shown)
    _logger.debug("%s %s: %s%s", direction, server, repr(line)[1:-1], fields)

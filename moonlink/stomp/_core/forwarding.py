"""What of a received message is the user's, and so goes with it when it is sent on."""

import re
from contextlib import suppress

from ..._common.content import HeadersLike, header_pairs, printable
from .dialects import Dialect
from .message import Message
from .spelling import TEXT_MESSAGE, Pairs, SendOptions, encode_text

_UNSENDABLE = re.compile(r"[\0\r]")
_AMQP_REPLY_ADDRESS = re.compile(r"/reply-queue/([^/]+)")


def forwarded(
    message: Message, to: Dialect, changes: HeadersLike | None, options: SendOptions
) -> tuple[bytes, Pairs]:
    """Return the body, and the user's headers with these in place of any of the same name."""
    if not isinstance(message, Message):
        raise TypeError(f"forward takes the received Message, not {type(message).__name__}")
    changed = header_pairs(changes)
    replaced = {name for name, _ in changed} | {TEXT_MESSAGE[0]}
    replaced.update(
        name.replace("_", "-")
        for name, value in options.items()
        if value is not None and name in ("priority", "content_type")
    )
    body, source = message.data, message._origin.sender.dialect
    replaced.update(
        name
        for name in message.headers
        for each in (source, to)
        if each.own_headers.fullmatch(name)
    )
    kept = tuple(
        (_sendable(name), _sendable(value))
        for name, value in message.headers.items()
        if name and name not in replaced
    )
    if to.declares_queues:
        kept = with_amqp_reply_address(source, kept)
    is_text = TEXT_MESSAGE in message.headers.items() or (
        source.text is not None and "content-length" not in message.headers
    )
    if options.get("text"):  # The send will encode it.
        return message.text.encode(), (*changed, *kept)
    if is_text and (source.text != to.text or source.converts_text or to.converts_text):
        with suppress(UnicodeError):  # Whatever was received can be sent on.
            body = encode_text(to, message.text)
    return body, (*changed, *kept, *([TEXT_MESSAGE] if is_text and 0 not in body else []))


def with_amqp_reply_address(source: Dialect, headers: Pairs) -> Pairs:
    """RabbitMQ shows the address ``answers`` as ``/reply-queue/answers``, but stores what is sent.

    A name with a slash keeps its prefix, as a SEND cannot bear it otherwise.
    """

    def as_stored(value: str) -> str:
        found = _AMQP_REPLY_ADDRESS.fullmatch(value)
        return found[1] if found and source.declares_queues else value

    return tuple((k, as_stored(v) if k == "reply-to" else v) for k, v in headers)


def _sendable(text: str) -> str:
    return _UNSENDABLE.sub(lambda found: printable(found[0]), text)

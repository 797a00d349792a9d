"""What a caller asks of a message or a subscription, in the headers that its broker knows."""

import math
import re
import time
from typing import TypeAlias, TypedDict

from ..._common.content import Payload, snapshot
from ..._common.options import require_count, require_flag, require_instance, require_seconds
from .dialects import Dialect

Pairs: TypeAlias = tuple[tuple[str, str], ...]

TEXT_MESSAGE = ("amq-msg-type", "text")
"""ActiveMQ makes a JMS TextMessage of a SEND with this header, or without a content-length."""

_ROUTING_TYPES = {"/queue/": "ANYCAST", "/topic/": "MULTICAST"}
_LONGEST_SECONDS = 10 * 365 * 86400  # RabbitMQ's limit for a ttl.
_BEYOND_16_BITS = re.compile("[\U00010000-\U0010ffff]")


class SendOptions(TypedDict, total=False):
    """Keywords of every sending call. One that the broker would ignore is a `ValueError`.

    Behind a RabbitMQ topic, exchange or ``/amq/queue/`` it is the queue that decides, unseen: a
    stream has no ``ttl``, and only a queue with priorities sorts by them.
    """

    ttl: float | None
    """Seconds until the message expires, counted from when it is due."""
    priority: int | None
    """From 0 up to 9 on ActiveMQ, which sorts by it only under a ``prioritizedMessages`` policy.
    On RabbitMQ a classic queue tells priorities apart up to its ``x-max-priority``, at most 255. A
    quorum queue has none before 4.0, two levels up to 4.2 (from 5 is high), and 0 to 31 in 4.3."""
    delay: float | None
    """Seconds until it is due. ActiveMQ needs ``connect(scheduler=True)``."""
    content_type: str | None
    """Its MIME type."""
    text: bool
    """Whether the body, a `str` or UTF-8, is to be a JMS text message."""


def send_headers(
    dialect: Dialect, destination: str, body: Payload | str, custom: Pairs, options: SendOptions
) -> tuple[Pairs, bytes]:
    """Return the headers that carry out the options, and the body."""
    for unknown in options.keys() - SendOptions.__annotations__:
        raise TypeError(f"a message has no option {unknown!r}")
    ttl, priority, delay = options.get("ttl"), options.get("priority"), options.get("delay")
    content_type, text = options.get("content_type"), options.get("text", False)
    require_flag("text", text)
    require_instance("content_type", content_type, str, optional=True)
    own: Pairs = ()
    wait = 0 if delay is None or (delay == 0 and delay is not False) else _millis("delay", delay)
    if wait:
        own += (_delay(dialect, wait),)
    if ttl is not None:
        if dialect.declares_queues and ("x-queue-type", "stream") in custom:
            raise ValueError("a stream would ignore ttl=: its x-max-age removes old messages")
        own += (_expiry(dialect, _millis("ttl", ttl) + wait * dialect.delay_uses_up_ttl),)
    if priority is not None:
        own += (_priority(dialect, priority, destination, custom),)
    if content_type is not None:
        own += (("content-type", content_type),)
    elif text and dialect.text is None and "content-type" not in dict(custom):
        own += (("content-type", "text/plain;charset=utf-8"),)
    if text:
        return own, encode_text(dialect, body if isinstance(body, str) else str(body, "utf-8"))
    if isinstance(body, str):
        raise TypeError("a body must be bytes-like, not str: encode it, or pass text=True")
    return own, snapshot(body)


def routing(header: str, destination: str, custom: Pairs) -> Pairs:
    """Say in a header what the destination's prefix says, unless the caller has."""
    routing_type = _ROUTING_TYPES.get(destination[:7])
    return () if routing_type is None or header in dict(custom) else ((header, routing_type),)


def encode_text(dialect: Dialect, text: str) -> bytes:
    encoded = text.encode()
    if dialect.text != "java" or dialect.converts_text:
        return encoded
    # Java encodes each half of a surrogate pair by itself, and never writes a NUL.
    halves = _BEYOND_16_BITS.sub(lambda found: _surrogates(ord(found[0]) - 0x10000), text)
    return halves.encode(errors="surrogatepass").replace(b"\0", b"\xc0\x80")


def decode_text(dialect: Dialect, body: bytes) -> str:
    if dialect.text != "java":
        return body.decode()
    halves = body.replace(b"\xc0\x80", b"\0").decode(errors="surrogatepass")
    return halves.encode("utf-16", "surrogatepass").decode("utf-16")


def _surrogates(offset: int) -> str:
    return chr(0xD800 + (offset >> 10)) + chr(0xDC00 + (offset & 0x3FF))


def _millis(option: str, seconds: float) -> int:
    require_seconds(option, seconds)
    if seconds > _LONGEST_SECONDS:
        raise ValueError(f"{option} must be at most ten years, not {seconds!r} seconds")
    return math.ceil(seconds * 1000)


def _delay(dialect: Dialect, millis: int) -> tuple[str, str]:
    if dialect.scheduler is None:
        raise unsupported("delay", dialect)
    if dialect.scheduler == "if declared":
        raise ValueError(
            f"{dialect.title} delivers a delayed message at once unless it runs with "
            "schedulerSupport, which a client cannot see: if it does, say connect(scheduler=True)"
        )
    return "AMQ_SCHEDULED_DELAY", str(millis)


def _expiry(dialect: Dialect, millis: int) -> tuple[str, str]:
    if dialect.expiry_header is None:
        raise unsupported("ttl", dialect)
    since = round(time.time() * 1000) if dialect.expiry_header == "expires" else 0
    return dialect.expiry_header, str(since + millis)


def _priority(dialect: Dialect, priority: int, destination: str, custom: Pairs) -> tuple[str, str]:
    require_count("priority", priority, minimum=0)
    if dialect.highest_priority is None:
        raise unsupported("priority", dialect)
    if priority > dialect.highest_priority:
        raise ValueError(f"{dialect.title}'s highest priority is {dialect.highest_priority}")
    if dialect.declares_queues and destination.startswith("/queue/"):
        _require_queue_priorities(dialect, priority, destination, dict(reversed(custom)))
    return "priority", str(priority)


def _require_queue_priorities(
    dialect: Dialect, priority: int, destination: str, declaration: dict[str, str]
) -> None:
    kind, levels = declaration.get("x-queue-type"), dialect.quorum_priorities
    if kind == "stream":
        raise ValueError("a stream would ignore priority=")
    if kind == "quorum":
        if levels == 1:
            raise ValueError(f"a quorum queue would ignore priority= before {dialect.title} 4.0")
        if 2 < levels <= priority:  # With two levels, each stands for a range of priorities.
            raise ValueError(f"a quorum queue's highest priority is {levels - 1}")
    elif "x-max-priority" not in declaration:
        raise ValueError(
            f"{dialect.title} would declare {destination} with no priorities, and ignore this one: "
            "add the header x-max-priority for a classic queue or x-queue-type for a quorum queue, "
            "or send to an existing queue under /amq/queue/"
        )


def unsupported(option: str, dialect: Dialect) -> ValueError:
    if dialect.is_known:
        return ValueError(f"{dialect.title} would ignore {option}=")
    return ValueError(
        f"there is no standard header for {option}=, and this broker's kind is not known: "
        "name it with connect(dialect=...), or pass its own header in headers="
    )


# Durable subscriptions and selectors, in the headers that each broker understands.
#
# A broker accepts a subscription that is durable only in part, and then loses what is sent while it
# is away. So headers that ask for one are checked as well.


_NAME = "activemq.subscriptionName"  # Artemis takes it too.
_NAMES = (_NAME, "durable-subscription-name", "durable-subscriber-name")
_LASTING_QUEUE = {"durable": "true", "auto-delete": "false"}


def selector_headers(dialect: Dialect, selector: str | None, custom: Pairs) -> Pairs:
    require_instance("selector", selector, str, optional=True)
    given = dict(custom)
    if selector is not None and "selector" in given:
        raise ValueError("give the selector as selector= or in headers, not both")
    # Any other broker may be given one as a header, on the caller's word.
    if (selector and dialect.selectors != "filter") or (
        given.get("selector") and dialect.selectors == "ignored"
    ):
        raise unsupported("selector", dialect)
    return (("selector", selector),) if selector else ()


def durable_headers(
    dialect: Dialect, destination: str, name: str, client_id: str | None
) -> tuple[str, Pairs]:
    """Return the subscription's id, and its headers."""
    if not isinstance(name, str) or not name:
        raise ValueError(f"durable must be the subscription's name, not {name!r}")
    if dialect.durables is None:
        raise unsupported("durable", dialect)
    if not _is_topic(dialect, destination):
        raise ValueError(f"durable= is for a topic: {destination} keeps its messages without it")
    if dialect.durables == "named":
        return name, ((_NAME, name),)
    # As on the other brokers, clients with different ids each get every message.
    id = name if client_id is None else f"{name}@{client_id}"
    return id, tuple(_lasting_queue(destination).items())


def require_whole(
    dialect: Dialect, destination: str, headers: Pairs, *, has_id: bool, has_client_id: bool
) -> None:
    """Refuse headers that ask, in any broker's words, for what this one would not keep."""
    given = _settings(headers)
    has_name = any(name in given for name in _NAMES)
    is_meant = has_name or given.get("durable") == "true"
    if dialect.durables is None or not (is_meant and _is_topic(dialect, destination)):
        return
    if dialect.durables == "named":
        is_understood = _NAME in given or (has_name and dialect.name == "artemis")
        missing = [] if is_understood else [f"the header {_NAME}"]
        if not has_client_id:
            missing.append("a client-id, which is connect(client_id=...)")
    else:
        needed = _lasting_queue(destination).items()
        missing = [f"the header {key}:{value}" for key, value in needed if given.get(key) != value]
        if not (has_id or "x-queue-name" in given):
            missing.append("an id= that is the same each time")
    if missing:
        raise ValueError(
            f"{dialect.title} would lose what is sent while this durable subscription is away: "
            f"it needs {' and '.join(missing)}"
        )


def durable_name(dialect: Dialect, destination: str, id: str, headers: Pairs) -> str | None:
    """Return what the broker keeps this subscription to a topic under, if it does."""
    given = dict(reversed(headers))
    if dialect.durables != "queue" and (names := [given[n] for n in _NAMES if n in given]):
        return names[0]
    settings = _settings(headers)
    is_lasting = all(settings.get(key) == value for key, value in _LASTING_QUEUE.items())
    if dialect.durables != "named" and is_lasting and _is_topic(dialect, destination):
        return given.get("x-queue-name", id)
    return None


def require_deletable(dialect: Dialect, destination: str, headers: Pairs) -> None:
    if dialect.durables == "queue" and not (
        destination.startswith("/topic/") and _settings(headers).get("durable") == "true"
    ):
        raise ValueError(
            f"{dialect.title} would delete nothing: it does that only for a durable subscription "
            "to a /topic/"
        )


def _settings(headers: Pairs) -> dict[str, str]:
    """RabbitMQ also takes ``True`` for ``true``, and ``persistent`` for ``durable``."""
    return {"durable" if k == "persistent" else k: v.lower() for k, v in reversed(headers)}


def _lasting_queue(destination: str) -> dict[str, str]:
    is_exclusive_by_default = destination.startswith("/exchange/")
    return _LASTING_QUEUE | ({"exclusive": "false"} if is_exclusive_by_default else {})


def _is_topic(dialect: Dialect, destination: str) -> bool:
    if dialect.routes_by_header:  # Any other name is a topic, unless it is configured otherwise.
        return not destination.startswith("/queue/")
    return destination.startswith(("/topic/", "/exchange/"))

"""Durable subscriptions and selectors, in the headers that each broker understands.

A broker accepts a subscription that is durable only in part, and then loses what is sent while it
is away. So headers that ask for one are checked as well.
"""

from ..._common.options import require_instance
from .dialects import Dialect
from .spelling import Pairs, unsupported

_NAME = "activemq.subscriptionName"  # Artemis takes it too.
_NAMES = (_NAME, "durable-subscription-name", "durable-subscriber-name")
_LASTING_QUEUE = {"durable": "true", "auto-delete": "false"}


def spell_selector(dialect: Dialect, selector: str | None, custom: Pairs) -> Pairs:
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


def spell_durable(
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

"""The headers that make a stored message a schedule."""

from datetime import datetime

from .api import Api
from .mapping import require_aware, timestamp
from .publishing import header_text, ttl_text


async def schedule_headers(
    api: Api,
    when: datetime | str | None,
    target: str | None,
    source: str | None,
    ttl: float | None,
    time_zone: str | None,
) -> list[tuple[str, str]]:
    """Check the options, and that the server knows them: an old one would just store them."""
    if when is None or target is None:
        raise ValueError("a scheduled message needs both schedule and schedule_target")
    if isinstance(when, str):
        pattern = header_text("schedule", when)
    else:
        require_aware("schedule", when)
        pattern = f"@at {timestamp(when)}"
    pairs = [
        ("Nats-Schedule", pattern),
        ("Nats-Schedule-Target", header_text("schedule_target", target)),
    ]
    if source is not None:
        pairs.append(("Nats-Schedule-Source", header_text("schedule_source", source)))
    if ttl is not None:
        pairs.append(("Nats-Schedule-TTL", ttl_text("schedule_ttl", ttl)))
    if time_zone is not None:
        if pattern.startswith(("@at ", "@every ")):
            raise ValueError("schedule_time_zone is only for a cron pattern")
        pairs.append(("Nats-Schedule-Time-Zone", header_text("schedule_time_zone", time_zone)))
    if source is None and pattern.startswith("@at "):
        await api.require_level(2, "a scheduled message")
    else:
        await api.require_level(4, "a schedule that repeats or has a source")
    return pairs

"""Counters: subjects whose last message is a total, to which the server adds."""

from decimal import Decimal

from ..._common.content import HeadersLike
from ..._common.options import require_seconds
from ..._common.outcome import Outcome
from .api import Api
from .errors import JetStreamError
from .publishing import publish_headers, store_fields


async def add_to_counter(
    api: Api, subject: str, by: int, headers: HeadersLike | None, timeout: float
) -> int:
    if isinstance(by, bool) or not isinstance(by, int):
        raise TypeError(f"by must be an int, not {type(by).__name__}")
    require_seconds("timeout", timeout)
    # Through Decimal, since int refuses text of more than 4,300 digits.
    fields = [("Nats-Incr", f"{Decimal(by):+f}")]
    fields += publish_headers(headers, {}) or []
    await api.require_level(2, "a counter")
    ack = await store_fields(api, subject, b"", fields, timeout)
    total = ack.get("val")
    if not isinstance(total, str) or not total.removeprefix("-").isdecimal():
        reason = "it was a duplicate" if ack.get("duplicate") else "it is no counter"
        raise JetStreamError(
            f"{ack['stream']!r} took an increment of {subject!r} and gave no total: {reason}",
            outcome=Outcome.CONFIRMED,
        )
    return int(Decimal(total))

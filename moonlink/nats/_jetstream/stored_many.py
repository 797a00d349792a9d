"""Reading several stored messages with one direct get."""

from ..._common.errors import NoResponders, Timeout
from ..._common.options import MailboxLimits, require_count
from .._core.message import Msg
from .api import Api, encode, endpoint
from .errors import JetStreamError, understanding
from .mapping import Json
from .message import StoredMsg
from .stored import direct_message, why_unanswered

MOST_SUBJECTS = 1024
"""The server's limit on the subjects whose last messages one request gets."""

_MOST_BYTES = 32 * 2**20  # Half of what a server holds for a client before it drops it.
_ROOM_FOR_THE_LAST = 65 * 2**20  # The server stops only after it has passed max_bytes.
_ADDED_TO_EACH = 1024
_END_OF_BATCH = 204
_BATCH_HEADERS = ("Nats-Num-Pending", "Nats-Last-Sequence")


async def get_many(
    api: Api, stream: str, query: Json, max_messages: int, max_bytes: int
) -> tuple[list[StoredMsg], int]:
    """Return the messages, and how many more match."""
    require_count("max_messages", max_messages)
    require_count("max_bytes", max_bytes)
    if max_bytes > _MOST_BYTES:
        raise ValueError(f"max_bytes must be at most {_MOST_BYTES}, not {max_bytes}")
    path = endpoint("DIRECT.GET", stream)
    await api.require_level(1, "getting several messages at once")
    room = max_bytes + max_messages * _ADDED_TO_EACH + _ROOM_FOR_THE_LAST
    messages: list[StoredMsg] = []
    left_out = 0
    turn = object()
    try:
        await api.pull_budget.reserve_one(turn, max_bytes, api.timeout)
        async with api.nc._survey(
            f"{api.prefix}.{path}",
            encode(query | {"batch": max_messages, "max_bytes": max_bytes}),
            timeout=api.timeout,
            max_replies=max_messages + 1,
            limits=MailboxLimits(max_messages=max_messages + 1, max_bytes=room),
        ) as replies:
            async for reply in replies:
                if reply.status == 404 and not messages:
                    return [], 0
                if reply.status == _END_OF_BATCH:
                    _require_no_gap(path, reply, messages)
                    return messages, left_out
                message = direct_message(path, reply, _BATCH_HEADERS)
                _require_no_gap(path, reply, messages)
                messages.append(message)
                with understanding(path):  # At the end of the batch, 2.11 counts one too few.
                    left_out = int(reply.headers.get_all("Nats-Num-Pending")[-1])
    except NoResponders as error:
        raise await why_unanswered(api, stream, path) from error
    finally:
        api.pull_budget.release(turn)
    hint = ": its export needs response_type: stream" if api.is_imported and messages else ""
    raise Timeout(f"{path}: the answer did not end within {api.timeout:g} s{hint}")


def _require_no_gap(path: str, reply: Msg, received: list[StoredMsg]) -> None:
    """Each reply names the one before it, which a route or a leaf node may have lost."""
    previous = received[-1].seq if received else 0
    if reply.headers.get_all("Nats-Last-Sequence")[-1:] != [str(previous)]:
        raise JetStreamError(f"{path}: a part of the answer was lost on its way", code=503)

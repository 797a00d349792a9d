"""Reading stored messages with no consumer: through the API, or directly from any replica."""

import base64
import re
from datetime import datetime

from ..._common.content import Headers
from ..._common.errors import NoResponders, Timeout
from ..._common.options import MailboxLimits, require_count
from .._core.client import open_survey
from .._wire.decoder import Msg
from .api import Api, encode, endpoint
from .config import StreamInfo
from .errors import JetStreamError, MessageNotFound, understanding
from .mapping import Json, load
from .message import StoredMsg

_DIRECT_HEADERS = ("Nats-Stream", "Nats-Subject", "Nats-Sequence", "Nats-Time-Stamp")
_ONLY_THE_SERVERS = re.compile(
    rb"NATS/1\.0\r\nNats-Stream: [!-~]+\r\nNats-Subject: ([!-~]+)\r\n"
    rb"Nats-Sequence: ([0-9]{1,20})\r\nNats-Time-Stamp: ([!-~]+)\r\n\r\n"
)
_NO_HEADERS = Headers()


def stored_message(reply: Json) -> StoredMsg:
    with understanding("STREAM.MSG.GET"):
        stored = reply["message"]
        block, data = (base64.b64decode(stored.get(part, "")) for part in ("hdrs", "data"))
        return StoredMsg(
            subject=stored["subject"],
            data=data,
            headers=Msg(stored["subject"], "", None, block, data, len(block) + len(data)).headers,
            seq=int(stored["seq"]),
            time=datetime.fromisoformat(stored["time"]),
        )


async def get_direct(api: Api, stream: str, query: Json) -> StoredMsg:
    path, subject = endpoint("DIRECT.GET", stream), query.get("last_by_subj")
    if subject is not None and api.can_append(subject):
        path, body = f"{path}.{subject}", b""
    else:
        body = encode(query)
    try:
        reply = await api.request(f"{api.prefix}.{path}", body, timeout=api.timeout)
    except NoResponders as error:
        raise await why_unanswered(api, stream, path) from error
    return direct_message(path, reply)


async def why_unanswered(api: Api, stream: str, path: str) -> JetStreamError:
    info = load(await api.call(endpoint("STREAM.INFO", stream)), StreamInfo)
    allowed = info.config.allow_direct
    reason = "no replica answered" if allowed else "the stream does not set allow_direct"
    return JetStreamError(f"{path}: {reason}", code=503)


def direct_message(path: str, reply: Msg, also_added: tuple[str, ...] = ()) -> StoredMsg:
    # Most messages have no headers of their own, and one match is cheaper than parsing.
    if not also_added and (usual := _ONLY_THE_SERVERS.fullmatch(reply.header_block)):
        subject, seq, time = usual.groups()
        try:
            return StoredMsg(
                subject=subject.decode(),
                data=reply.data,
                headers=_NO_HEADERS,
                seq=int(seq),
                time=datetime.fromisoformat(time.decode()),
            )
        except ValueError:
            pass  # It is reported below.
    if "Nats-Sequence" not in reply.headers:
        text = f"{path}: {reply.status} {reply.description}"
        if reply.status == 404:
            raise MessageNotFound(text, code=404, err_code=10037)
        raise JetStreamError(text, code=reply.status)
    with understanding(path):
        # The server's own come last. The publisher may have used the same names before them.
        pairs = reply.headers.items()
        added = dict(pairs)
        for name in _DIRECT_HEADERS + also_added:
            del pairs[max(index for index, pair in enumerate(pairs) if pair[0] == name)]
        return StoredMsg(
            subject=added["Nats-Subject"],
            data=reply.data,
            headers=Headers(pairs, malformed=reply.headers.malformed),
            seq=int(added["Nats-Sequence"]),
            time=datetime.fromisoformat(added["Nats-Time-Stamp"]),
        )


# Reading several stored messages with one direct get.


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
        async with open_survey(
            api.nc,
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

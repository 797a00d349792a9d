"""Reading stored messages with no consumer: through the API, or directly from any replica."""

import base64
import re
from datetime import datetime

from ..._common.content import Headers
from ..._common.errors import NoResponders
from .._wire.decoder import Msg
from .api import Api, encode, endpoint
from .errors import JetStreamError, MessageNotFound, understanding
from .info import StreamInfo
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
    if not also_added and (usual := _ONLY_THE_SERVERS.fullmatch(reply._block)):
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

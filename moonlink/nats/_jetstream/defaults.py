"""Where a new stream's defaults are safer than the server's.

A work queue or an interest stream refuses a message when it is full, and does not drop one that
nobody has handled. On a cluster, a stream has three replicas.
"""

import logging
from contextlib import suppress

import trio

from .api import Api, endpoint
from .errors import AlreadyExists, JetStreamError
from .mapping import Json

_REPLICAS = 3
_NO_PEERS, _NO_RESOURCES, _NOT_CLUSTERED = 10005, 10023, 10074
_PEER_OFFLINE = "no suitable peers for placement, peer offline"
_PAUSES_FOR_PEERS = (0.25, 0.25, 0.5, 1.0)
"""A new leader of the cluster counts its peers as offline for up to a second."""

_logger = logging.getLogger("moonlink")


async def create_with_defaults(api: Api, fields: Json) -> Json:
    """Create a stream, and return the reply.

    The server accepts a repeated creation only if all fields agree. So a stream that exists is
    asked for with fewer and fewer defaults, which needs no permission to look it up.
    """
    path = endpoint("STREAM.CREATE", fields["name"])
    discarding = discard_defaults(fields)
    refusal = None
    if "num_replicas" not in fields and fields.get("persist_mode") != "async":
        try:
            return await _create_replicated(api, path, fields | discarding)
        except AlreadyExists:
            if discarding:
                with suppress(AlreadyExists):
                    return await _create_replicated(api, path, fields)
        except JetStreamError as error:
            # What may pass, such as an election, must not cost a stream its replicas for good.
            if error.err_code is None or (error.code == 503 and error.err_code != _NO_RESOURCES):
                raise
            refusal = error
    try:
        reply = await api.call(path, **fields | discarding)
    except AlreadyExists:
        if not discarding:
            raise
        return await api.call(path, **fields)
    if refusal is not None and refusal.err_code != _NOT_CLUSTERED:
        _logger.warning("stream %r has one replica, and not three: %s", fields["name"], refusal)
    return reply


async def _create_replicated(api: Api, path: str, fields: Json) -> Json:
    for pause in _PAUSES_FOR_PEERS:
        try:
            return await api.call(path, num_replicas=_REPLICAS, **fields)
        except JetStreamError as error:
            if error.err_code != _NO_PEERS or _PEER_OFFLINE not in str(error):
                raise
        await trio.sleep(pause)
    return await api.call(path, num_replicas=_REPLICAS, **fields)


def discard_defaults(fields: Json) -> Json:
    """Return what to add so that a full stream drops no message that awaits its consumers."""
    if fields.get("retention") not in ("workqueue", "interest") or fields.get("discard") == "old":
        return {}
    if fields.get("allow_msg_schedules"):  # The server refuses the two together.
        return {}
    defaults: Json = {"discard": "new"}
    if fields.get("max_msgs_per_subject", 0) > 0:
        defaults["discard_new_per_subject"] = True
    return {name: value for name, value in defaults.items() if name not in fields}


def dependent_changes(current: Json, updated: Json) -> Json:
    """Return how the fields that had defaults must follow an update, unless it sets them too."""
    changes: Json = {}
    if 0 < (max_age := updated.get("max_age", 0)) < updated.get("duplicate_window", 0):
        changes["duplicate_window"] = max_age  # The server would refuse a longer one.
    if updated.get("discard") != "new" or updated.get("max_msgs_per_subject", 0) <= 0:
        if updated.get("discard_new_per_subject"):
            changes["discard_new_per_subject"] = False  # The server would refuse it alone.
    elif current.get("max_msgs_per_subject", 0) <= 0:
        changes |= discard_defaults(updated)
    return changes

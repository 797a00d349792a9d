"""Creating, inspecting and removing streams, consumers and stored messages."""

import dataclasses
import logging
import secrets
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import TypeVar

import trio

from ..._common.errors import Timeout
from ..._common.options import require_count, require_instance
from .api import Api, endpoint
from .config import (
    AccountInfo,
    ConsumerConfig,
    ConsumerInfo,
    StreamConfig,
    StreamInfo,
    require_stated_lifetime,
)
from .consumer import Consumer
from .errors import AlreadyExists, JetStreamError, JetStreamNotEnabled, NotSupported, understanding
from .mapping import (
    Json,
    dump,
    field_value,
    ignored_fields,
    load,
    replaced_fields,
    require_aware,
    require_json_object,
    timestamp,
    updated,
)
from .message import StoredMsg
from .stored import get_direct, stored_message

# Where a new stream's defaults are safer than the server's.
#
# A work queue or an interest stream refuses a message when it is full, and does not drop one that
# nobody has handled. On a cluster, a stream has three replicas.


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


# The calls of the management API.


_InfoT = TypeVar("_InfoT", StreamInfo, ConsumerInfo)

_NEW_IN = {
    "2.11": (
        *("allow_msg_ttl", "subject_delete_marker_ttl", "pause_until"),
        *("priority_groups", "priority_policy", "priority_timeout"),
    ),
    "2.12": ("allow_atomic", "allow_msg_counter", "allow_msg_schedules", "persist_mode"),
}


class Management:
    """The part of `JetStream` that administers it."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._reports = api.reports

    async def api_request(
        self, path: str, body: dict[str, object] | None = None
    ) -> dict[str, object]:
        """Make a request for which there is no method, and return the JSON of its answer.

        ``path`` is what follows the API's prefix, as in ``"STREAM.LEADER.STEPDOWN.ORDERS"``.
        Nothing is converted, and an answer that reports an error raises `JetStreamError`.

        If it is cancelled, it may be carried out all the same.
        """
        require_instance("path", path, str)
        if path.startswith(("$JS.", f"{self._api.prefix}.")):
            raise ValueError(f"path must leave out the API's prefix, and {path!r} does not")
        if body is not None:
            require_json_object("body", body)
        return await self._api.call(path, **(body or {}))

    async def account_info(self) -> AccountInfo:
        """Return the account's usage and limits. Safe to cancel."""
        return load(await self._api.call("INFO"), AccountInfo)

    async def create_stream(self, config: StreamConfig) -> StreamInfo:
        """Create a stream. If it exists, that is fine provided that it is configured alike.

        Raises `AlreadyExists` if it is not, and `NotSupported` if the server ignored a field.
        ``num_replicas`` and ``discard`` have safer defaults than the server's: see `StreamConfig`.

        If it is cancelled, it is carried out whole or not at all.
        """
        require_instance("config", config, StreamConfig)
        reply = await create_with_defaults(self._api, dump(config))
        return _checked_echo(config, reply, StreamInfo, f"stream {config.name!r}")

    async def update_stream(self, config: StreamConfig, *, reset: Sequence[str] = ()) -> StreamInfo:
        """Change the fields that ``config`` sets. Give those in ``reset`` the server's defaults.

        All others stay, also those that moonlink does not know. Lowering a limit deletes the
        messages beyond it. The stream is read and then written, so of two updates at once, one may
        undo the other.

        If it is cancelled, it is carried out whole or not at all.
        """
        require_instance("config", config, StreamConfig)
        reset = _checked_reset(config, reset)
        current = await self._api.call(endpoint("STREAM.INFO", config.name))
        with understanding("STREAM.INFO"):
            fields = updated(current["config"], config, reset)
            for name, value in dependent_changes(current["config"], fields).items():
                if getattr(config, name) is None:
                    fields[name] = value
        reply = await self._api.call(endpoint("STREAM.UPDATE", config.name), **fields)
        return _checked_echo(config, reply, StreamInfo, f"stream {config.name!r}")

    async def stream_info(self, stream: str, *, subjects_filter: str | None = None) -> StreamInfo:
        """Look a stream up, counting its messages per subject if given a ``subjects_filter``.

        Safe to cancel.
        """
        path = endpoint("STREAM.INFO", stream)
        subjects: dict[str, int] = {}
        offset = 0
        while True:
            reply = await self._api.call(path, subjects_filter=subjects_filter, offset=offset)
            with understanding(path):
                page = reply["state"].get("subjects") or {}
                subjects |= page
                offset += len(page)
                if not page or offset >= reply["total"]:
                    reply["state"]["subjects"] = subjects
                    return load(reply, StreamInfo)

    async def stream_names(self, *, subject: str | None = None) -> list[str]:
        """Return the name of every stream, or of those that store ``subject``. Safe to cancel."""
        return await self._api.collect("STREAM.NAMES", "streams", subject=subject)

    async def list_streams(self, *, subject: str | None = None) -> list[StreamInfo]:
        """Return every stream, or those that store ``subject``. Safe to cancel.

        If one is offline this raises `JetStreamError`, where `stream_names` still works.
        """
        streams = await self._api.collect("STREAM.LIST", "streams", subject=subject)
        return [load(stream, StreamInfo) for stream in streams]

    async def purge_stream(
        self,
        stream: str,
        *,
        subject: str | None = None,
        before_seq: int | None = None,
        keep: int | None = None,
    ) -> int:
        """Remove a stream's messages, and return how many went.

        ``subject`` limits that to one filter. ``before_seq`` spares that sequence and all
        later ones; ``keep`` spares that many of the newest.

        If it is cancelled, it is carried out whole or not at all.
        """
        # To the server, an empty filter and a sequence of 0 both mean "everything".
        if subject == "":
            raise ValueError("subject must not be empty")
        if before_seq is not None:
            require_count("before_seq", before_seq)
            if keep is not None:
                raise ValueError("give either before_seq or keep")
        path = endpoint("STREAM.PURGE", stream)
        if before_seq == 1:  # nothing precedes it, but the server would purge everything
            await self.stream_info(stream)
            return 0
        reply = await self._api.call(path, filter=subject, seq=before_seq, keep=keep)
        with understanding(path):
            return int(reply["purged"])

    async def delete_stream(self, stream: str) -> None:
        """Delete a stream with its messages and consumers.

        If it is cancelled, it is carried out whole or not at all.
        """
        await self._api.call(endpoint("STREAM.DELETE", stream))

    async def get_message(
        self,
        stream: str,
        seq: int | None = None,
        *,
        subject: str | None = None,
        direct: bool = False,
    ) -> StoredMsg:
        """Return one stored message, or raise `MessageNotFound`.

        That is the one at ``seq``, or the last on ``subject``, or with both the first on
        ``subject`` from ``seq`` on. ``direct`` is faster and needs a stream with
        ``allow_direct``; any replica may answer it, so a recent write may be missing.

        Safe to cancel.
        """
        if seq is not None:
            require_count("seq", seq)
            query: Json = {"seq": seq, "next_by_subj": subject}
        elif subject:
            query = {"last_by_subj": subject}
        else:
            raise ValueError("give seq, subject or both")
        if direct:
            return await get_direct(self._api, stream, query)
        reply = await self._api.call(endpoint("STREAM.MSG.GET", stream), **query)
        return stored_message(reply)

    async def delete_message(self, stream: str, seq: int, *, erase: bool = False) -> None:
        """Remove one message. ``erase`` also overwrites it on disk, which is slower.

        If it is cancelled, it is carried out whole or not at all.
        """
        require_count("seq", seq)
        await self._api.call(endpoint("STREAM.MSG.DELETE", stream), seq=seq, no_erase=not erase)

    async def create_consumer(self, stream: str, config: ConsumerConfig) -> Consumer:
        """Create a consumer. If it exists, that is fine provided that it is configured alike.

        Raises `AlreadyExists` if it is not, and `NotSupported` if the server ignored a field.

        If it is cancelled, it is carried out whole or not at all.
        """
        require_instance("config", config, ConsumerConfig)
        require_stated_lifetime(config)
        _require_one_ack_wait(config.ack_wait, config.backoff)
        name = config.durable_name or config.name or secrets.token_hex(8)
        # The server's own default is "none", under which a crash loses messages.
        fields = {"name": name, "ack_policy": "explicit"} | dump(config)
        try:
            info = await self._put_consumer(stream, name, config, fields, "create")
            return Consumer(self._api, info)
        except AlreadyExists as error:
            raise AlreadyExists(
                f"consumer {name!r} of {stream!r} exists, and its configuration differs: "
                "open it with consumer(), or change it with update_consumer()",
                code=error.code,
                err_code=error.err_code,
            ) from None

    async def update_consumer(
        self, stream: str, config: ConsumerConfig, *, reset: Sequence[str] = ()
    ) -> Consumer:
        """Change the consumer that ``config`` names, in the way of `update_stream`.

        If it is cancelled, it is carried out whole or not at all, but for a change of its pause.
        """
        require_instance("config", config, ConsumerConfig)
        name = config.durable_name or config.name
        if name is None:
            raise ValueError("config must have the durable_name or name of the consumer to update")
        reset = _checked_reset(config, reset)
        if config.filter_subject is not None or config.filter_subjects is not None:
            reset += ["filter_subject", "filter_subjects"]  # either replaces the other
        current = await self._api.call(endpoint("CONSUMER.INFO", stream, name))
        with understanding("CONSUMER.INFO"):
            becomes_durable = config.durable_name and not current["config"].get("durable_name")
            if becomes_durable:
                reset.append("inactive_threshold")
            fields = updated(current["config"], config, reset)
        if config.ack_wait != load(current["config"], ConsumerConfig).ack_wait:
            _require_one_ack_wait(config.ack_wait, load(fields, ConsumerConfig).backoff)
        until = config.pause_until
        if until is not None:
            await self._api.require_level(1, "pause_until")
        config = dataclasses.replace(config, pause_until=None)
        # It is sent twice. The server answers the first update after a restart with the old
        # settings, and gives a consumer that becomes durable an ephemeral's threshold once more.
        await self._put_consumer(stream, name, ConsumerConfig(), fields, "update")
        info = await self._put_consumer(stream, name, config, fields, "update")
        # The server takes no notice of a pause in an update.
        if until is not None:
            await self.pause_consumer(stream, name, until=until)
        elif "pause_until" in reset and info.config.pause_until is not None:
            await self.resume_consumer(stream, name)
        else:
            return Consumer(self._api, info)
        return await self.consumer(stream, name)

    async def _put_consumer(
        self, stream: str, name: str, config: ConsumerConfig, fields: Json, action: str
    ) -> ConsumerInfo:
        path = self._api.creation_endpoint(stream, name, fields.get("filter_subject"))
        reply = await self._api.call(path, stream_name=stream, config=fields, action=action)
        return _checked_echo(config, reply, ConsumerInfo, f"consumer {name!r}")

    async def consumer(self, stream: str, name: str) -> Consumer:
        """Open an existing consumer, or raise `ConsumerNotFound`. Safe to cancel."""
        return Consumer(self._api, await self.consumer_info(stream, name))

    async def consumer_info(self, stream: str, name: str) -> ConsumerInfo:
        """Look a consumer up. Safe to cancel."""
        return load(await self._api.call(endpoint("CONSUMER.INFO", stream, name)), ConsumerInfo)

    async def consumer_names(self, stream: str) -> list[str]:
        """Return the name of each of a stream's consumers. Safe to cancel."""
        return await self._api.collect(endpoint("CONSUMER.NAMES", stream), "consumers")

    async def list_consumers(self, stream: str) -> list[ConsumerInfo]:
        """Return each of a stream's consumers. Safe to cancel.

        If one is offline this raises `JetStreamError`, where `consumer_names` still works.
        """
        consumers = await self._api.collect(endpoint("CONSUMER.LIST", stream), "consumers")
        return [load(consumer, ConsumerInfo) for consumer in consumers]

    async def delete_consumer(self, stream: str, name: str) -> None:
        """Delete a consumer. Those who read from it get `ConsumerNotFound`.

        If it is cancelled, it is carried out whole or not at all.
        """
        await self._api.call(endpoint("CONSUMER.DELETE", stream, name))

    async def pause_consumer(self, stream: str, name: str, *, until: datetime) -> None:
        """Stop a consumer's deliveries until then. Its readers just wait. From server 2.11.

        If it is cancelled, it is carried out whole or not at all.
        """
        require_aware("until", until)
        await self._api.require_level(1, "pausing a consumer")
        await self._api.call(endpoint("CONSUMER.PAUSE", stream, name), pause_until=timestamp(until))

    async def resume_consumer(self, stream: str, name: str) -> None:
        """End a consumer's pause. From server 2.11.

        If it is cancelled, it is carried out whole or not at all.
        """
        await self._api.require_level(1, "resuming a consumer")
        await self._api.call(endpoint("CONSUMER.PAUSE", stream, name))

    async def reset_consumer(self, stream: str, name: str, seq: int | None = None) -> ConsumerInfo:
        """Make a consumer deliver from stream sequence ``seq`` on, and forget its deliveries.

        With no ``seq`` it starts again after its ``ack_floor``. The server refuses a ``seq``
        before the consumer's configured start, and any if its ``deliver_policy`` is ``new`` or
        one of the two ``last``. From server 2.14.

        Messages that readers have already fetched are still handed out.

        If it is cancelled, it is carried out whole or not at all.
        """
        if seq is not None:
            require_count("seq", seq)
        path = endpoint("CONSUMER.RESET", stream, name)
        await self._api.require_level(4, "resetting a consumer")
        try:
            return load(await self._api.call(path, seq=seq), ConsumerInfo)
        except (JetStreamNotEnabled, Timeout):
            # The consumer itself answers this, so nobody says that there is none.
            await self.consumer_info(stream, name)
            raise

    async def unpin_consumer(self, stream: str, name: str, *, group: str) -> None:
        """Take a priority group's pin from its holder, for the next to pull. From server 2.11.

        If it is cancelled, it is carried out whole or not at all.
        """
        await self._api.require_level(1, "unpinning a consumer")
        await self._api.call(endpoint("CONSUMER.UNPIN", stream, name), group=group)


def api_of(js: Management) -> Api:
    return js._api  # noqa: SLF001


def _checked_reset(config: StreamConfig | ConsumerConfig, reset: Sequence[str]) -> list[str]:
    unset = [f.name for f in dataclasses.fields(config) if getattr(config, f.name) is None]
    if isinstance(reset, str) or not set(reset) <= set(unset) - {"extra"}:
        raise ValueError(f"reset must list fields that config leaves out, and {reset!r} does not")
    return list(reset)


def _require_one_ack_wait(ack_wait: float | None, backoff: list[float] | None) -> None:
    if ack_wait and backoff and backoff[0] < ack_wait:  # A longer wait runs no job twice.
        raise ValueError(
            f"the server would replace ack_wait={ack_wait:g} with the first of backoff, "
            f"{backoff[0]:g}: give one of the two. A Worker's retry delays only jobs that failed"
        )


def _checked_echo(
    config: StreamConfig | ConsumerConfig, reply: Json, kind: type[_InfoT], what: str
) -> _InfoT:
    info = load(reply, kind)
    if ignored := ignored_fields(dump(config), reply["config"]):
        needed = [version for version, fields in _NEW_IN.items() if set(ignored) & set(fields)]
        raise NotSupported(
            f"the server ignored {', '.join(ignored)}, so {what} now exists without that"
            + (f": it needs nats-server {needed[-1]} or later" if needed else "")
        )
    for name, value in replaced_fields(config, info.config).items():
        _logger.warning("%s has %s=%r, and not %r", what, name, value, field_value(config, name))
    return info

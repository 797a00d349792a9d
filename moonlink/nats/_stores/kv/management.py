"""Creating, opening, listing and deleting key-value buckets."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any, Unpack

from ...._common.options import require_count, require_instance, require_seconds
from ..._jetstream.config import (
    Republish,
    StreamConfig,
    StreamSource,
    SubjectTransform,
    require_known_options,
)
from ..._jetstream.context import Streams
from ..._jetstream.errors import JetStreamError
from ..buckets import (
    BucketOptions,
    create_bucket,
    ensure_bucket,
    given_settings,
    speaking_of,
    stream_name,
    update_bucket,
)
from .store import STREAM_PREFIX, KeyValue, KeyValueStatus

# The mirror and the sources of a bucket, as its stream names them (ADR-8 and ADR-57).


def as_stream(option: str, origin: StreamSource) -> StreamSource:
    """Name the stream of a bucket that is given by either name."""
    require_instance(option, origin, StreamSource)
    return replace(origin, name=stream_name(STREAM_PREFIX, origin.name.removeprefix(STREAM_PREFIX)))


def as_source(bucket: str, origin: StreamSource) -> StreamSource:
    """Have the origin's keys arrive as those of ``bucket``, unless the caller maps them."""
    require_instance("each item of sources", origin, StreamSource)
    if origin.subject_transforms:
        return origin
    origin = as_stream("sources", origin)
    theirs = f"$KV.{origin.name.removeprefix(STREAM_PREFIX)}."
    subject = origin.filter_subject or f"{theirs}>"
    if not subject.startswith(theirs):
        raise ValueError(f"filter_subject must begin with {theirs!r}, and {subject!r} does not")
    # The server takes a filter or a transform, so the transform does the filtering.
    numbers = count(1)
    keys = ".".join(
        f"{{{{wildcard({next(numbers)})}}}}" if token == "*" else token
        for token in subject.removeprefix(theirs).split(".")
    )
    transform = SubjectTransform(src=subject, dest=f"$KV.{bucket}.{keys}")
    return replace(origin, filter_subject=None, subject_transforms=[transform])


# The methods of `JetStream`.


_MAX_HISTORY = 64


class KeyValueOptions(BucketOptions, total=False):
    """The settings of a key-value bucket: `BucketOptions`, and more."""

    history: int | None
    """How many entries it keeps for each key, from 1, the default, to 64."""
    marker_ttl: float | None
    """If given, a key that expires is reported to watchers, by an entry that is kept this long, and
    keys may have a ``ttl`` of their own. From server 2.11."""
    max_value_size: int | None
    """The largest value that it takes."""
    republish: Republish | None
    """Where changes are published again, over Core NATS."""
    mirror: StreamSource | None
    """The bucket of which this one is a copy. Writes go to that one. A name that begins with
    ``KV_`` is taken for that of the bucket's stream."""
    sources: Sequence[StreamSource] | None
    """Buckets whose entries are copied into this one. A source that has ``subject_transforms`` is
    taken as it is, and may be any stream. A ``filter_subject`` such as ``"$KV.eu.orders.>"`` copies
    only those keys, and ``external`` reaches another domain or account, as it does for a mirror."""


class KeyValueManagement(Streams):
    """The part of `JetStream` that administers key-value buckets."""

    async def create_key_value(self, bucket: str, **options: Unpack[KeyValueOptions]) -> KeyValue:
        """Create a bucket. If it exists, that is fine provided that it has the settings given.

        Its name is made of ``A-Z``, ``a-z``, ``0-9``, ``-`` and ``_``, and its settings are
        `KeyValueOptions`. Raises `AlreadyExists` if they differ. If it is cancelled, the bucket may
        exist.
        """
        config = await self._settings("create_key_value", bucket, options)
        return self._key_value(await create_bucket(self, config, **_layout(bucket, config)))

    async def ensure_key_value(self, bucket: str, **options: Unpack[KeyValueOptions]) -> KeyValue:
        """Create a bucket as `create_key_value` does, or else change the settings given.

        It works in the way of `ensure_stream`, so a ``history``, ``ttl`` or ``max_bytes`` below
        what the bucket holds is left to `update_key_value`. If it is cancelled, it is carried out
        whole or not at all.
        """
        config = await self._settings("ensure_key_value", bucket, options)
        layout = _layout(bucket, config)
        found = await ensure_bucket(self, self._api, config, "update_key_value", **layout)
        return self._key_value(found)

    async def update_key_value(self, bucket: str, **options: Unpack[KeyValueOptions]) -> KeyValue:
        """Change the settings given, or raise `StreamNotFound`.

        A lower ``history`` or ``ttl`` deletes the entries beyond it. If it is cancelled, it is
        carried out whole or not at all.
        """
        config = await self._settings("update_key_value", bucket, options)
        with speaking_of("key-value", bucket):
            return self._key_value(await update_bucket(self, config, **_layout(bucket, config)))

    async def _settings(self, call: str, bucket: str, options: KeyValueOptions) -> StreamConfig:
        require_known_options(call, options, KeyValueOptions)
        mirror, sources = options.get("mirror"), options.get("sources")
        if mirror is not None and sources:
            raise ValueError("give either mirror or sources")
        if sources is not None and not isinstance(sources, list | tuple):
            raise ValueError(f"sources must be a list of StreamSource, not {sources!r}")
        if (history := options.get("history")) is not None:
            require_count("history", history)
            if history > _MAX_HISTORY:
                raise ValueError(f"history must be at most {_MAX_HISTORY}, not {history}")
        if (max_value_size := options.get("max_value_size")) is not None:
            require_count("max_value_size", max_value_size)
        if (marker_ttl := options.get("marker_ttl")) is not None:
            require_seconds("marker_ttl", marker_ttl)
            await self._api.require_level(1, "marker_ttl")
        return replace(
            given_settings(stream_name(STREAM_PREFIX, bucket), options),
            max_msgs_per_subject=history,
            max_msg_size=max_value_size,
            republish=options.get("republish"),
            allow_msg_ttl=None if marker_ttl is None else True,
            subject_delete_marker_ttl=marker_ttl,
            mirror=None if mirror is None else as_stream("mirror", mirror),
            sources=None if sources is None else [as_source(bucket, each) for each in sources],
        )

    async def key_value(self, bucket: str) -> KeyValue:
        """Open a bucket, or raise `StreamNotFound`. Safe to cancel."""
        with speaking_of("key-value", bucket):
            config = (await self.stream_info(stream_name(STREAM_PREFIX, bucket))).config
        return self._key_value(config)

    def _key_value(self, config: StreamConfig) -> KeyValue:
        if not _is_bucket(config):
            raise JetStreamError(f"stream {config.name!r} is not a key-value bucket")
        return KeyValue(self, config)

    async def list_key_values(self) -> list[KeyValueStatus]:
        """Return the status of every bucket. Safe to cancel."""
        streams = await self.list_streams()
        return [KeyValueStatus(stream) for stream in streams if _is_bucket(stream.config)]

    async def delete_key_value(self, bucket: str) -> None:
        """Delete a bucket with all its keys. If it is cancelled, the bucket may be gone."""
        with speaking_of("key-value", bucket):
            await self.delete_stream(stream_name(STREAM_PREFIX, bucket))


def _layout(bucket: str, given: StreamConfig) -> dict[str, Any]:
    common = {"max_msgs_per_subject": 1, "deny_delete": True}
    if (mirror := given.mirror) is None:
        return {**common, "subjects": [f"$KV.{bucket}.>"]}
    is_whole = mirror == StreamSource(name=mirror.name, external=mirror.external)
    # Beside its origin, the server has a mirror answer the origin's gets whatever it is told.
    if not is_whole and mirror.external is None:
        raise ValueError(
            "a mirror of a part of a bucket would make get() on its origin miss the other keys: "
            "give it as sources=[...]"
        )
    return common if mirror.external is None else {**common, "mirror_direct": is_whole}


def _is_bucket(config: StreamConfig) -> bool:
    return config.name.startswith(STREAM_PREFIX) and (config.max_msgs_per_subject or 0) > 0

"""The mirror and the sources of a bucket, as its stream names them (ADR-8 and ADR-57)."""

from dataclasses import replace
from itertools import count

from ...._common.options import require_instance
from ..._jetstream.config import StreamSource, SubjectTransform
from ..buckets import stream_name
from .store import STREAM_PREFIX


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

"""What can go wrong with an object."""

import trio

from ..._jetstream.errors import JetStreamError, NotFound


class ObjectNotFound(NotFound):
    """The store has no such object, or it is deleted."""


class ObjectReplaced(JetStreamError, trio.BrokenResourceError):
    """The object was overwritten or deleted while it was being read."""


class CorruptObject(JetStreamError, trio.BrokenResourceError):
    """What is stored does not match the object's digest, is incomplete, or cannot be read."""


class ChangeInDoubt(JetStreamError):
    """A record may or may not be stored, so the chunks of both versions have to stay."""

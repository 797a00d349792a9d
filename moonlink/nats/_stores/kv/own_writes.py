"""What a client has written, by which a get knows the answer of a replica that lags."""

from collections import OrderedDict
from weakref import WeakKeyDictionary

from ..._core.client import Client

_MOST_KEYS = 16384


class OwnWrites:
    """The revisions of the keys that were written last, through any of one client's handles.

    A bucket is named by the prefix of the subjects that take its writes.
    """

    def __init__(self) -> None:
        self._revisions: OrderedDict[tuple[str, str], int] = OrderedDict()
        self._highest_forgotten: dict[str, int] = {}

    def at_most(self, bucket: str, key: str) -> int:
        """Return a revision that no write of this client to the key is above."""
        revision = self._revisions.get((bucket, key))
        return self._highest_forgotten.get(bucket, 0) if revision is None else revision

    def remembers(self, bucket: str, key: str) -> bool:
        return (bucket, key) in self._revisions

    def note(self, bucket: str, key: str, revision: int, before: int) -> None:
        """Keep the answer to a call, at whose start `at_most` gave ``before``.

        It may be lower than that, since entries expire and buckets are made again.
        """
        if (now := self.at_most(bucket, key)) != before:  # Another task's write may be the later.
            revision = max(revision, now)
        self._revisions[bucket, key] = revision
        self._revisions.move_to_end((bucket, key))
        if len(self._revisions) > _MOST_KEYS:
            (bucket, _), revision = self._revisions.popitem(last=False)
            self._highest_forgotten[bucket] = max(revision, self._highest_forgotten.get(bucket, 0))


_of_clients: WeakKeyDictionary[Client, OwnWrites] = WeakKeyDictionary()


def own_writes(nc: Client) -> OwnWrites:
    return _of_clients.setdefault(nc, OwnWrites())

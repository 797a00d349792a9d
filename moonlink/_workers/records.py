"""What a worker stores when something has gone wrong: a job's record, and copies of the job.

The format is the same on every broker. docs/stored-formats.md describes it, and every later
release must be able to read it.
"""

import math
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import islice
from typing import NamedTuple, Self, TypeAlias
from urllib.parse import quote, unquote

import trio

from .._common.content import Headers, printable

Pairs: TypeAlias = list[tuple[str, str]]

PREFIX = "Moonlink-"
ID = "Moonlink-Id"
ATTEMPTS = "Moonlink-Attempts"
PARTS = "Moonlink-Parts"
PART = "Moonlink-Part"
DEAD_PREFIX = "Moonlink-Dead-"
"""How the headers begin that say why a message is a dead letter."""

_ORIGIN = "Moonlink-Origin"
_HEADER_BYTES = "Moonlink-Header-Bytes"
_RENAMED = "Moonlink-Original-"

CRASHES_TO_RUN_ALONE = 2
"""One death may be a deploy's, and would slow every job that it cut short for nothing."""

_LONGEST_LAG = 60.0
_FINISHED_KEPT = 4096
_RECORDS_KEPT = 100_000
_RECORD_LIFETIME = 86400.0

_clock_offset: trio.lowlevel.RunVar[float] = trio.lowlevel.RunVar("moonlink.clock_offset")


def now() -> float:
    """Return the Unix time as trio's clock carries it on, so that a mock clock moves it too."""
    elapsed = trio.current_time()
    offset = _clock_offset.get(-math.inf)
    if time.time() - elapsed > offset + _LONGEST_LAG:  # At first, and after a suspend.
        _clock_offset.set(offset := time.time() - elapsed)
    return offset + elapsed


@dataclass(frozen=True, kw_only=True, slots=True)
class Record:
    """What has gone wrong with a job so far."""

    failures: int = 0
    crashes: int = 0
    """How many runs in a row were begun, and are not known to have ended."""
    due: float = 0.0
    """When it is next to be seen to, by `now`."""
    reason: str | None = None
    """Why it has failed for good, once it has."""
    code: int | None = None
    refusals: int = 0
    """How often its dead letter could not be stored. This is not written down."""

    @property
    def runs_alone(self) -> bool:
        """Whether nothing may run beside it, so that another crash is known to be its own."""
        return self.crashes >= CRASHES_TO_RUN_ALONE

    def headers(self) -> Pairs:
        fields = {
            "Attempts": self.failures,
            "Crashes": self.crashes,
            "Due": f"{self.due:.3f}",
            "Reason": self.reason,
            "Code": self.code,
        }
        return _named(PREFIX, fields)

    @classmethod
    def read(cls, headers: Headers) -> Self:
        """Raises `ValueError` if these are not a record's."""
        code = headers.get(PREFIX + "Code")
        return cls(
            failures=int(headers.get(ATTEMPTS, "0")),
            crashes=int(headers.get(PREFIX + "Crashes", "0")),
            due=float(headers.get(PREFIX + "Due", "0")),
            reason=headers.get(PREFIX + "Reason"),
            code=None if code is None else int(code),
        )

    def dead_letter_headers(self, origin: str, **more: object) -> Pairs:
        fields = {"Reason": self.reason, "Attempts": self.failures, "Origin": origin}
        time = datetime.fromtimestamp(now(), UTC).isoformat(timespec="milliseconds")
        return _named(DEAD_PREFIX, {**fields, "Code": self.code, "Time": time, **more})


def _named(prefix: str, fields: dict[str, object]) -> Pairs:
    return [(prefix + name, printable(str(v))) for name, v in fields.items() if v is not None]


class Memory:
    """What a worker knows of jobs that may come again, and that the broker may not know."""

    def __init__(self) -> None:
        self._finished: dict[str, float] = {}
        self.records: OrderedDict[str, Record] = OrderedDict()

    def note_finished(self, id: str, until: float = math.inf) -> None:
        self._finished[id] = until
        if len(self._finished) > 2 * _FINISHED_KEPT:
            self._finished = dict(islice(self._finished.items(), _FINISHED_KEPT, None))

    def take_finished(self, id: str) -> bool:
        """Forget a job, and return whether it was known to be finished."""
        return id in self._finished and self._finished.pop(id) > trio.current_time()

    def keep(self, id: str, record: Record) -> bool:
        """Return false if there is no room."""
        records = self.records
        # Another worker has seen those jobs through.
        while records and next(iter(records.values())).due < now() - _RECORD_LIFETIME:
            records.popitem(last=False)
        if len(records) < _RECORDS_KEPT:
            records[id] = replace(record, due=max(record.due, now()))
        return id in records


class Copy(NamedTuple):
    """One message that a worker stores."""

    headers: Pairs
    body: bytes


def new_id() -> str:
    """Return an id for a job that will never be delivered again."""
    return secrets.token_hex(12)


def identifying_headers(id: str, origin: str) -> Pairs:
    """Return what every copy of a job bears."""
    return [(ID, id), (_ORIGIN, quote(origin, safe="/$:*>", errors="surrogateescape"))]


def origin_of(copy: Headers) -> str:
    """A dead letter of format 1 has only the printable form."""
    if _ORIGIN not in copy:
        return copy.get(DEAD_PREFIX + "Origin", "")
    return unquote(copy[_ORIGIN], errors="surrogateescape")


def renamed(headers: Headers, is_brokers: Callable[[str], object]) -> Pairs:
    """Return a job's headers, with another name for each that a broker or a worker acts on."""
    return [
        (_RENAMED + name if is_brokers(name) or name.startswith(PREFIX) else name, value)
        for name, value in headers.items()
    ]


def restored(copy: Headers, is_brokers: Callable[[str], object]) -> Headers:
    """Undo `renamed`, and leave out what the worker and the broker have added to the copy."""
    return Headers(
        (name.removeprefix(_RENAMED) if name.startswith(_RENAMED) else name, value)
        for name, value in copy.items()
        if name.startswith(_RENAMED) or not (is_brokers(name) or name.startswith(PREFIX))
    )


def packed(notes: Pairs, block: bytes, body: bytes) -> Copy:
    """Return a job whose headers cannot be sent as they are, with their raw block in its body."""
    return Copy([*notes, (_HEADER_BYTES, str(len(block)))], block + body)


def is_packed(copy: Headers) -> bool:
    return _HEADER_BYTES in copy


def in_parts(id: str, notes: Pairs, block: bytes, body: bytes, size: int) -> list[Copy]:
    """Return a job that fits no one message as parts, and last the message that announces them.

    The parts hold the raw header block, so nothing in it needs to be fit for sending.
    """
    pieces = [whole[at : at + size] for whole in (block, body) for at in range(0, len(whole), size)]
    parts = [Copy([(ID, id), (PART, str(n))], piece) for n, piece in enumerate(pieces, 1)]
    sizes = [(PARTS, str(len(parts))), (_HEADER_BYTES, str(len(block)))]
    return [*parts, Copy([*notes, *sizes], b"")]


def joined(announcement: Headers, parts: Iterable[bytes]) -> tuple[bytes, bytes]:
    """Undo `packed` or `in_parts`: return the raw header block and the body."""
    whole, split = b"".join(parts), int(announcement.get(_HEADER_BYTES, "0"))
    return whole[:split], whole[split:]

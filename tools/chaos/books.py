"""The witness's books on jobs, keys, leases and objects. Nothing here imports the client.

The application's code writes in them as it runs. At the end they are compared with what the witness
reads from the broker on a bare socket.
"""

import base64
import hashlib
import json
import math
import random
import time
from array import array
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass

PLAIN, SLOW, FLAKY, REFUSED, HOPELESS = "plain", "slow", "flaky", "refused", "hopeless"
"""A flaky job fails once. A hopeless one fails once, and is then rejected."""

_DUE_RUNS = {PLAIN: 1, SLOW: 1, REFUSED: 1, FLAKY: 2, HOPELESS: 2}
_FINISHED, _BURIED, _BURIED_AGAIN = 1, 2, 4

KEYS = 17
"""An ordered worker's key is the remainder of a job's number by this."""


def kind_of(job):
    if job % 4999 == 4998:
        return SLOW
    return {7: FLAKY, 17: REFUSED, 27: HOPELESS}.get(job % 50, PLAIN)


@dataclass
class _Fault:
    start: float
    end: float
    repeats: float


class JobBook:
    """Ten bytes for each message, allocated at the start so that they cannot hide a leak."""

    def __init__(self, size, slack, *, stores_once=True):
        """``slack`` is how long a message or its ack may be on its way."""
        self._stores_once = stores_once
        self._slack = slack
        self._epoch = time.monotonic()
        self._runs = bytearray(b"\0") * size
        self._fates = bytearray(b"\0") * size
        self._exposed_from = array("f", [0]) * size
        self._last_ended = array("f", [0]) * size
        self._faults = []
        self._repeats = []
        self.begun = 0

    def _now(self):
        return time.monotonic() - self._epoch

    @contextmanager
    def fault(self, repeats):
        """Something that may make so many jobs run again which had gone well."""
        self._faults.append(fault := _Fault(self._now(), math.inf, repeats))
        yield
        fault.end = self._now()

    def sent(self, job):
        """With no atomic move, a fault can double a job that then waits long for its first run."""
        if not self._stores_once:
            self._exposed_from[job] = self._now()

    @contextmanager
    def run(self, job):
        """Give the number of this run. A block that ends normally has finished the job."""
        now, runs = self._now(), min(self._runs[job] + 1, 255)
        self._runs[job] = runs
        if runs == 1:
            self._exposed_from[job] = self._exposed_from[job] or now
            self.begun += 1
        elif runs > _DUE_RUNS[kind_of(job)]:
            self._repeats.append((job, min(self._last_ended[job] + self._slack, now)))
        self._last_ended[job] = math.inf
        try:
            yield runs
            self._fates[job] |= _FINISHED
        finally:
            self._last_ended[job] = self._now()

    def buried(self, job):
        self._fates[job] |= _BURIED_AGAIN if self._fates[job] & _BURIED else _BURIED

    def has_run(self, job):
        return self._runs[job] > 0

    def is_settled(self, job):
        return self._fates[job] > 0

    def audit(self, stored):
        """Given the jobs that the broker took, return the counts and the problems."""
        counts, problems = Counter(), Counter()
        for job in stored:
            fate = self._fates[job]
            counts["jobs finished" if fate & _FINISHED else "dead letters"] += bool(fate)
            problems["job(s) were neither finished nor dead letters"] += not fate
            is_sound = kind_of(job) in (PLAIN, SLOW)
            problems["job(s) that never failed were dead letters"] += is_sound and fate >= _BURIED
            doubles = problems if self._stores_once else counts
            doubles["dead letter(s) were stored twice"] += fate >= _BURIED_AGAIN
        for job, exposed_until in self._repeats:
            counts["jobs run again"] += 1
            if not self._explain(job, exposed_until):
                problems["job(s) ran again with no fault to explain it"] += 1
        return counts, problems

    def _explain(self, job, exposed_until):
        exposed_from = self._exposed_from[job] - self._slack
        for fault in self._faults:
            if fault.start <= exposed_until and fault.end >= exposed_from:
                if kind_of(job) not in (PLAIN, SLOW):  # Any fault can cut off a dead letter.
                    return True
                if fault.repeats:
                    fault.repeats -= 1
                    return True
        return False


def kills_its_process(job):
    """Only where workers have processes of their own."""
    return job % 2000 == 100


class OutputBook:
    """What the broker holds of jobs that ran in other processes, whose word counts for nothing."""

    def __init__(self, size, *, stores_once, is_ordered):
        self._stores_once = stores_once
        self._is_ordered = is_ordered
        self._jobs = range(size)
        self._outputs, self._letters = Counter(), Counter()
        self._latest = [-1] * KEYS
        self._overtaken = []

    def output(self, job):
        # A job may run again after a crash, so it is each one's first output that has a place.
        if job not in self._outputs and job < self._latest[job % KEYS]:
            self._overtaken.append(job)
        self._latest[job % KEYS] = max(job, self._latest[job % KEYS])
        self._outputs[job] += 1

    def buried(self, job):
        self._letters[job] += 1

    def is_complete(self):
        return len(self._outputs.keys() | self._letters.keys()) == len(self._jobs)

    def audit(self):
        """Return the counts, and the problems with some of the jobs that have each."""
        outputs, letters = self._outputs, self._letters
        doubles = [job for job, copies in letters.items() if copies > 1]
        found = {
            "job(s) have neither an output nor a dead letter": [
                job for job in self._jobs if job not in outputs and job not in letters
            ],
            "job(s) that would have succeeded are dead letters": [
                job
                for job in letters
                if kind_of(job) not in (REFUSED, HOPELESS) and not kills_its_process(job)
            ],
            "dead letter(s) were stored twice": doubles if self._stores_once else [],
            "job(s) were overtaken within their key": self._overtaken if self._is_ordered else [],
        }
        counts = {
            "arrived": len(outputs.keys() | letters.keys()),
            "jobs finished": len(outputs),
            "jobs run again": outputs.total() - len(outputs),
            "dead letters": len(letters),
            "dead letter(s) were stored twice": len(doubles),
        }
        problems = [
            f"{len(jobs)} {text}, such as {jobs[:5]}" for text, jobs in found.items() if jobs
        ]
        return Counter(counts), problems


class KeyBook:
    def __init__(self):
        self.problems = Counter()
        self.acknowledged = {}
        """The last revision of each key that is overwritten again and again."""
        self._seen = {}

    def watching(self, watcher):
        self._seen[watcher] = bytearray()

    def saw(self, watcher, revision):
        seen = self._seen[watcher]
        if revision < len(seen):
            self.problems["entries came twice or out of order"] += 1
        else:
            seen += bytes(revision - len(seen)) + b"\1"

    def have_all_reached(self, revision):
        return all(len(seen) > revision for seen in self._seen.values())

    def listed(self, due, found):
        """``due`` is what had been acknowledged before a new watcher ``found`` its first keys."""
        self.problems["key(s) were missing from a listing"] += len(due.keys() - found.keys())
        self.problems["key(s) were listed with an old value"] += sum(
            revision < due.get(key, 0) for key, revision in found.items()
        )

    def stored(self, revision):
        for seen in self._seen.values():
            self.problems["key(s) were missed by a watcher"] += not any(
                seen[revision : revision + 1]
            )


class LeaseBook:
    def __init__(self):
        self.problems = Counter()
        self._holders = Counter()
        self._tokens = Counter()

    @contextmanager
    def holding(self, key, token):
        self.problems["time(s) a lease had two holders"] += self._holders[key] > 0
        self.problems["lease token(s) did not rise"] += token <= self._tokens[key]
        self._tokens[key] = token
        self._holders[key] += 1
        try:
            yield
        finally:
            self._holders[key] -= 1


def contents(name, version):
    """Each version can be told from its bytes, and so can any damage."""
    chooser = random.Random(f"{name} {version}")
    return b"%d\n" % version + chooser.randbytes(chooser.choice((0, 5_000, 40_000, 200_000)))


class ObjectBook:
    """One task writes each name. A version is a number, or `None` for a deletion."""

    def __init__(self):
        self.problems = Counter()
        self._possible = defaultdict(lambda: {None})
        self._chunks = defaultdict(hashlib.sha256)
        self._records = {}

    def changed(self, name, version):
        self._possible[name] = {version}

    def may_have_changed(self, name, version):
        self._possible[name].add(version)

    def read(self, name, data):
        version = data.partition(b"\n")[0]
        is_whole = version.isdigit() and data == contents(name, int(version))
        self.problems["object(s) were read damaged"] += not is_whole

    def stored(self, subject, body):
        _, _, kind, name = subject.split(b".")
        if kind == b"C":
            self._chunks[name.decode()].update(body)
        else:
            self._records[base64.urlsafe_b64decode(name).decode()] = json.loads(body)

    def audit(self):
        for name, versions in self._possible.items():
            record = self._records.get(name, {"deleted": True})
            if record.get("deleted"):
                self.problems["object(s) that were stored are absent"] += None not in versions
            else:
                wholes = {hashlib.sha256(contents(name, v)).digest() for v in versions - {None}}
                is_whole = self._chunks[record["nuid"]].digest() in wholes
                self.problems["object(s) are neither whole nor absent"] += not is_whole
        self.problems["object(s) exist whose put failed"] += len(
            self._records.keys() - self._possible.keys()
        )

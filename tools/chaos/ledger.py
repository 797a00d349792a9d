"""What the client claims about each message, beside what the witness saw of it."""

import re
from array import array
from collections import Counter, deque

from moonlink import Outcome

STAMP = re.compile(rb"<(\d+):(\d+)>")

_OUTCOMES = list(Outcome)
_CODES = {outcome: code for code, outcome in enumerate(_OUTCOMES)}
_BYTES = {outcome: bytes([code]) for outcome, code in _CODES.items()}
_ABSENT, _IN_ORDER, _OVERTAKEN, _REPEATED = range(4)

# A message in doubt may be overtaken: a dead link's last bytes race with the next link's first.
_LIES = {
    (Outcome.CONFIRMED, _ABSENT): "CONFIRMED but never arrived",
    (Outcome.CONFIRMED, _OVERTAKEN): "CONFIRMED but arrived out of order",
    **{
        (outcome, arrival): f"{outcome.name} but arrived"
        for outcome in (Outcome.NOT_SENT, Outcome.REJECTED)
        for arrival in (_IN_ORDER, _OVERTAKEN)
    },
    **{(outcome, _REPEATED): "arrived twice" for outcome in Outcome},
    **{(Outcome.PENDING, arrival): "never ended" for arrival in (_ABSENT, _IN_ORDER, _OVERTAKEN)},
}


def stamp(sender, number):
    """The start of a message's body. Each sender uses its numbers in rising order."""
    return b"<%d:%d>" % (sender, number)


class Ledger:
    """Two bytes for each message, allocated at the start so that they cannot hide a leak."""

    def __init__(self, size):
        self._claims = bytearray([_CODES[Outcome.PENDING]]) * size
        self._arrivals = bytearray([_ABSENT]) * size
        self._highest = Counter()
        self._open = deque()
        self.cut_off = 0
        """How many messages that a flush answers for have ended with an error."""

    def claim(self, number, outcome, count=1):
        """Book an outcome for so many numbers in a row."""
        if number is not None:  # A reply has none, as the witness cannot see it.
            self._claims[number : number + count] = _BYTES[outcome] * count

    def follow(self, number, ticket, *, fails_flush=False, count=1):
        self.claim(number, Outcome.PENDING, count)
        self._open.append((number, count, ticket, fails_flush))

    def collect(self):
        """Book the tickets that have ended, and return how many have not."""
        still_open = deque()
        for entry in self._open:
            number, count, ticket, fails_flush = entry
            if ticket.done:
                self.claim(number, ticket.outcome, count)
                self.cut_off += count * (fails_flush and ticket.error is not None)
            else:
                still_open.append(entry)
        self._open = still_open
        return len(still_open)

    def arrived(self, sender, number):
        if self._arrivals[number] != _ABSENT:
            self._arrivals[number] = _REPEATED
        elif number < self._highest[sender]:
            self._arrivals[number] = _OVERTAKEN
        else:
            self._arrivals[number] = _IN_ORDER
            self._highest[sender] = number

    def outcomes(self):
        return Counter({outcome: self._claims.count(code) for outcome, code in _CODES.items()})

    def confirmed(self):
        code = _CODES[Outcome.CONFIRMED]
        return array("I", (number for number, claim in enumerate(self._claims) if claim == code))

    def count_arrived(self, start=0, stop=None):
        arrivals = self._arrivals[start:stop]
        return len(arrivals) - arrivals.count(_ABSENT)

    def lies(self):
        pairs = Counter(zip(self._claims, self._arrivals, strict=True))
        return [
            f"{count} message(s) {_LIES[_OUTCOMES[code], arrival]}"
            for (code, arrival), count in pairs.items()
            if (_OUTCOMES[code], arrival) in _LIES
        ]

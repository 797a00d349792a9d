"""Sources that accept only an unbroken run of one consumer's deliveries."""

from .._core.message import Msg
from .catching_up import CatchUp
from .message import ACK_PREFIX, JetStreamMsg, ack_tokens, count_in
from .pulling import Puller
from .pushing import Pusher
from .source import Ending, Source


class InOrder(Source):
    catch_up: CatchUp
    _tokens: list[str]  # Of the message that is being taken in.
    _stream_seq: int
    delivered = 0
    """The consumer sequence of the last message accepted."""
    position = 0
    """The stream sequence up to which nothing is missing."""

    def absorb(self, msg: Msg) -> None:
        if self.ending is Ending.INTERRUPTED:
            return
        catch_up = self.catch_up
        if msg.reply and msg.reply.startswith(ACK_PREFIX):
            self._tokens = ack_tokens(msg.reply)
            try:
                self._stream_seq = int(self._tokens[4])
                is_unbroken = int(self._tokens[5]) == self.delivered + 1
            except ValueError:
                is_unbroken = False
        elif msg.reply and isinstance(self, Puller):
            return  # A stray, which has no place in the order.
        else:
            is_unbroken = msg.headers.get("Nats-Last-Consumer") in (None, str(self.delivered))
        if not is_unbroken:
            self.interrupt("a message went missing")
            return
        super().absorb(msg)  # type: ignore[safe-super]
        if catch_up.end is None and not msg.reply:
            searched = count_in(msg.headers.get("Nats-Last-Stream", ""))
            if searched is not None and "Nats-Consumer-Stalled" not in msg.headers:
                catch_up.note_heartbeat(searched)
            if catch_up.end is None and self.says_idle(msg):
                # Its node lags, or the last messages were removed. Or it has listed each subject's
                # last message, and fallen asleep at one that is gone. A new one gets past all that.
                self.interrupt("it is idle, and may not have delivered everything")

    def _hold(self, msg: JetStreamMsg) -> None:
        self.delivered += 1
        # 2.10 moves a start beyond the stream's end back to that end.
        if self._stream_seq > self.position:
            self.position = self._stream_seq
            self.catch_up.accepted += 1
            super()._hold(msg)
        if self._tokens[7] == "0" and self.catch_up.end is None:
            self.catch_up.note_last_pending(self.position)

    def interrupt(self, reason: str) -> None:
        self.status = reason
        self._close_pull(Ending.INTERRUPTED)


class OrderedPuller(InOrder, Puller):
    def _wants_quick_word(self) -> bool:
        return self.catch_up.end is None

    def _in_snapshot(self) -> bool:
        is_snapshot = self.info.config.deliver_policy == "last_per_subject"
        return is_snapshot and self.delivered < self.info.num_pending


class OrderedPusher(InOrder, Pusher):
    pass

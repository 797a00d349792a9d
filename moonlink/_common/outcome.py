"""What can become of an outbound message."""

import enum


class Outcome(enum.Enum):
    """How far an outbound message is known to have got."""

    PENDING = "pending"
    """It is still queued, or being written."""
    NOT_SENT = "not sent"
    """No byte of it was offered to the stream, so it is safe to send again."""
    UNKNOWN = "unknown"
    """The write was attempted and not seen to finish in time."""
    WRITTEN = "written"
    """The operating system took all of it. The broker has said nothing."""
    CONFIRMED = "confirmed"
    """The broker read it and did not refuse it. Only in JetStream does this mean stored."""
    REJECTED = "rejected"
    """The broker refused it."""

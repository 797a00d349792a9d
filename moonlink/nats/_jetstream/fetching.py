"""The pulls that make up one `Consumer.fetch`."""

import trio

from .pulling import Puller
from .source import DEFAULT_BYTES, Ending

_RETRY_PAUSE = 0.1
_SHORTEST_PULL = 0.01  # or it could expire before the server has looked at it


async def fill_batch(
    puller: Puller, deadline: float, max_bytes: int | None, at_least: int | None, *, wait: bool
) -> None:
    most = puller.max_messages
    puller.lingers = None if at_least is None else _SHORTEST_PULL
    await _fill(puller, most, deadline, max_bytes, wait=wait and at_least is None)
    if at_least is not None and len(puller.messages) < at_least:
        # A pull for all of them would stay open, and what it then brought would go unread.
        await _fill(puller, at_least, deadline, max_bytes, wait=True)
        if len(puller.messages) >= at_least and puller.pending():
            await _fill(puller, most, deadline, max_bytes, wait=False)


async def _fill(
    puller: Puller, goal: int, deadline: float, max_bytes: int | None, *, wait: bool
) -> None:
    """Pull until the batch is complete. No single pull is large enough to flood the socket."""
    asked = puller.asked_bytes or 0
    while puller.inbox is not None and (wanted := goal - len(puller.messages)) > 0:
        room = DEFAULT_BYTES if max_bytes is None else max_bytes - puller.held_bytes
        seconds = max(deadline - trio.current_time(), _SHORTEST_PULL)
        if room <= 0:
            return
        if puller.ending is not Ending.TOO_LARGE:
            await puller.ask(wanted, min(room, DEFAULT_BYTES), seconds, wait)
            asked = puller.asked_bytes or 0
        elif max_bytes is None:
            await puller.ask(1, None, seconds, wait)
        elif asked < room:
            asked = room
            await puller.ask(1, room, seconds, wait)
        else:
            return
        while puller.pull is not None:
            await puller.listen()
        if puller.ending in (Ending.INTERRUPTED, Ending.DELETED, Ending.REFUSED):
            await puller.inspect()
            if puller.inbox is None or not wait:
                return
            await trio.sleep(_RETRY_PAUSE)
        if trio.current_time() >= deadline or (puller.ending is Ending.EXHAUSTED and not wait):
            return

"""What is done to a client's links, and to a cluster's nodes. A fault is named by its method."""

import os
import signal

import trio

from tests.support import eventually


def shuffled(kinds, count, chooser):
    plan = [kinds[n % len(kinds)] for n in range(count)]
    chooser.shuffle(plan)
    return plan


class LinkFaults:
    """For the proxies that one client connects through. `mend` ends each of these."""

    BRIEF = ("cut", "cut_twice", "refuse", "stall", "stall_and_cut")

    def __init__(self, proxies, chooser):
        self._proxies = proxies
        self._random = chooser

    async def cut(self):
        for proxy in self._proxies:
            proxy.cut()

    async def cut_twice(self):
        """The second cut falls about where the handshake and the resubscribing are."""
        await self.cut()
        await trio.sleep(self._random.uniform(0.005, 0.03))
        await self.cut()

    async def refuse(self):
        for proxy in self._proxies:
            proxy.refuse()
        await self.cut()
        await trio.sleep(self._random.uniform(0.005, 0.1))

    async def stall(self):
        self.pause()
        await trio.sleep(self._random.uniform(0.005, 0.1))

    async def stall_and_cut(self):
        await self.stall()
        await self.cut()

    async def isolate(self):
        """Stall for longer than a lease or a heartbeat lasts. What was held back arrives late."""
        self.pause()
        await trio.sleep(self._random.uniform(1.5, 4))

    def pause(self):
        for proxy in self._proxies:
            proxy.pause()

    def mend(self):
        for proxy in self._proxies:
            proxy.resume()


class NodeFaults:
    """Each of these ends with the node running again, though it may have to catch up."""

    ALL = ("restart_node", "kill_node", "stall_node", "lame_duck")

    def __init__(self, chooser):
        self._random = chooser

    async def restart_node(self, node):
        await node.restart()

    async def kill_node(self, node):
        await node.kill()
        await self._linger()
        await node.start()

    async def stall_node(self, node):
        os.kill(node.pid, signal.SIGSTOP)
        try:
            await self._linger()
        finally:
            os.kill(node.pid, signal.SIGCONT)

    async def lame_duck(self, node):
        await node.lame_duck()
        await eventually(lambda: not node.running, 60)
        await node.start()

    async def _linger(self):
        # The others call an election after 4 to 9 s of silence.
        await trio.sleep(self._random.choice((0.1, 0.5, 1, 2, 8)))

"""Connects to a broker through an HTTP proxy, which opens a tunnel when asked with CONNECT."""

import os
from base64 import b64encode
from functools import partial
from urllib.parse import unquote, urlsplit

import trio

from moonlink import nats

MAX_HEAD_BYTES = 16 * 1024


async def dial_through(proxy_url, host, port):
    proxy = urlsplit(proxy_url)
    if proxy.scheme != "http":
        raise ValueError("the proxy's URL must begin with http://")
    target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    request = f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n"
    if proxy.username:
        login = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
        request += f"Proxy-Authorization: Basic {b64encode(login).decode()}\r\n"

    stream = await trio.open_tcp_stream(proxy.hostname, proxy.port or 80)
    try:
        await stream.send_all(f"{request}\r\n".encode())
        status = (await receive_head(stream)).splitlines()[0]
        if not status.startswith(("HTTP/1.0 2", "HTTP/1.1 2")):
            raise OSError(f"the proxy answered {status!r}")
    except BaseException:
        await trio.aclose_forcefully(stream)
        raise
    return stream


async def receive_head(stream):
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        if len(head) >= MAX_HEAD_BYTES:
            raise OSError("the proxy's answer is too long")
        # One byte at a time, because whatever follows the blank line is the broker's.
        if not (byte := await stream.receive_some(1)):
            raise OSError("the proxy closed the connection")
        head += byte
    return head.decode("latin-1")


async def main():
    dial = partial(dial_through, os.environ["PROXY_URL"])
    async with nats.connect(os.environ["NATS_URL"], dial=dial) as nc:
        print(f"a round trip through the proxy took {await nc.rtt() * 1000:.1f} ms")


if __name__ == "__main__":
    trio.run(main)

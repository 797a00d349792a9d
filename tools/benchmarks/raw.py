"""Just enough NATS and STOMP on blocking sockets to face a client at almost no cost."""

import json
import re
import socket
import ssl
import uuid

from .job import TrialFailed

READ_SIZE = 2**18
PATIENCE = 120.0


def dial(port):
    sock = socket.create_connection(("127.0.0.1", port), timeout=PATIENCE)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def whole_frames(sock, terminator):
    """Yield what each read brings, cut after its last terminator, until the stream ends."""
    rest = b""
    while data := sock.recv(READ_SIZE):
        frames, found, rest = (rest + data).rpartition(terminator)
        if found:
            yield frames + found


def header_block(headers):
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"NATS/1.0\r\n{lines}\r\n".encode()


def pub_frame(subject, body, headers=b""):
    if headers:
        line = f"HPUB {subject} {len(headers)} {len(headers) + len(body)}\r\n"
    else:
        line = f"PUB {subject} {len(body)}\r\n"
    return line.encode() + headers + body + b"\r\n"


def stomp_frame(command, headers, body=b""):
    lines = "".join(f"{name}:{value}\n" for name, value in headers.items())
    return f"{command}\n{lines}\n".encode() + body + b"\0"


class RawNats:
    def __init__(self, job, *, headers=True):
        self.sock = dial(job.port)
        greeting = json.loads(self.sock.recv(READ_SIZE).removeprefix(b"INFO"))
        self.version = f"nats-server {greeting['version']}"
        if job.tls:
            context = ssl.create_default_context(cafile=job.ca_file)
            self.sock = context.wrap_socket(self.sock, server_hostname="127.0.0.1")
        self._lines = self.sock.makefile("rb")
        self._inbox = f"_INBOX.{uuid.uuid4().hex}"
        options = json.dumps({"verbose": False, "pedantic": False, "headers": headers})
        self.sock.sendall(f"CONNECT {options}\r\nSUB {self._inbox} 0\r\n".encode())
        self.flush()

    def close(self):
        self._lines.close()
        self.sock.close()

    def flush(self):
        self.sock.sendall(b"PING\r\n")
        self._read_until(b"PONG")

    def request(self, subject, body=b""):
        """Ask JetStream, and return its answer."""
        self.sock.sendall(pub_frame(f"{subject} {self._inbox}", body))
        size = int(self._read_until(b"MSG").split()[-1])
        answer = json.loads(self._lines.read(size + 2))
        if "error" in answer:
            raise TrialFailed(f"{subject}: {answer['error']}")
        return answer

    def _read_until(self, operation):
        for line in self._lines:
            if line.startswith(operation):
                return line
            if line.startswith(b"-ERR"):
                raise TrialFailed(f"nats-server said {line!r}")
            if line.startswith(b"PING"):
                self.sock.sendall(b"PONG\r\n")
        raise TrialFailed("nats-server closed the connection")


class RawStomp:
    def __init__(self, job):
        self._job = job
        self._sock = dial(job.port)
        self._frames = whole_frames(self._sock, b"\0")
        login = {"accept-version": "1.2", "host": "/", "login": job.user, "passcode": job.password}
        self._sock.sendall(stomp_frame("CONNECT", login))
        greeting = self._read_until(b"CONNECTED\n").decode()
        self.version = re.search(r"\nserver:(.*)", greeting)[1].replace("/", " ")

    def close(self):
        self._sock.close()

    def fill(self, count):
        """Put ``count`` messages in the job's queue."""
        headers = {"destination": self._job.destination, "content-length": self._job.size}
        self._sock.sendall(stomp_frame("SEND", headers, self._job.body) * (count - 1))
        self._sock.sendall(stomp_frame("SEND", headers | {"receipt": "filled"}, self._job.body))
        self._read_until(b"RECEIPT\n")

    def empty(self):
        """Take everything from the job's queue, and return how many messages that was."""
        queue = {"destination": self._job.destination}
        self._sock.sendall(stomp_frame("SEND", queue, b"THE END"))
        self._sock.sendall(stomp_frame("SUBSCRIBE", queue | {"id": "0", "ack": "auto"}))
        return self._read_until(b"THE END\0").count(b"\n" + self._job.body + b"\0")

    def _read_until(self, marker):
        seen = []
        for frames in self._frames:
            if b"ERROR\n" in frames:
                raise TrialFailed(f"the broker said {frames[:300]!r}")
            seen.append(frames)
            if marker in frames:
                return b"".join(seen)
        raise TrialFailed("the broker closed the connection")

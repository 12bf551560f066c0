"""A proxy in front of a real server, for what only managed services and bad networks do."""

import socket
import socketserver
import threading
from contextlib import closing, suppress

import hiredis

HANG_UP = object()


def encode(value):
    if isinstance(value, Exception):
        return f"-{value}\r\n".encode()
    if isinstance(value, list):
        return b"*%d\r\n" % len(value) + b"".join(map(encode, value))
    if isinstance(value, int):
        return b":%d\r\n" % value
    return b"$-1\r\n" if value is None else b"$%d\r\n%b\r\n" % (len(value), value)


def unknown(command):
    arguments = " ".join(repr(argument) for argument in command[1:])
    return Exception(
        f"ERR unknown command {command[0].decode()!r}, with args beginning with: {arguments}"
    )


class Quirk(socketserver.ThreadingTCPServer):
    """`answer(command, forward)` gives each reply; `forward(command)` asks the real server."""

    daemon_threads = True

    def __init__(self, server, answer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.real, self.answer = server, answer
        self.port = self.server_address[1]
        self.url = f"redis://127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        reader = hiredis.Reader()
        with closing(self.server.real.connect()) as link, suppress(OSError):
            while data := self.request.recv(1 << 16):
                reader.feed(data)
                replies = []
                while command := reader.gets():
                    replies.append(self.server.answer(command, lambda c: link.ask(tuple(c))[0]))
                    if replies[-1] is HANG_UP:
                        return
                self.request.sendall(b"".join(map(encode, replies)))


def changes_keys(command):
    """Whether this is one of the scripts that delete keys or set expiry times."""
    return command[0] == b"EVAL" and any(
        call in command[1] for call in (b"'UNLINK'", b"then set_expiry", b"\nset_expiry(")
    )

"""One open connection: commands out, raw replies in.

It never retries and never reconnects. Only the loop knows what is safe to repeat.
"""

import math
import re
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, TypeVar

import hiredis
from redis.connection import AbstractConnection

from keysweep.client.address import Address

Command = tuple[bytes | int, ...]
Reply = Any  # bytes, int, None, ErrorReply or a list of these
GiveUp = Callable[[], object]  # asked now and then while a server is silent
T = TypeVar("T")

REPLY_TIMEOUT_S = 10.0
_POLL_S = 0.25
_INCOMPLETE = object()

# What a server says while it is in a state that passes.
_PASSING = ("LOADING", "BUSY", "CLUSTERDOWN", "MASTERDOWN", "READONLY", "NOREPLICAS")

_IN_A_SCRIPT = re.compile(r"ERR Error running script .*?: -([A-Z]+) ")  # as Redis 6.2 has it

_pack_one: Callable[[Any], bytes] = hiredis.pack_command


def pack(commands: Sequence[Command]) -> bytes:
    return b"".join(map(_pack_one, commands))


class UnavailableError(Exception):
    """The node cannot be worked on right now. Trying again later may help."""


class NeedsPasswordError(UnavailableError):
    def __init__(self, way: str = "--askpass, --password-file or REDISCLI_AUTH") -> None:
        super().__init__(f"it needs a password: use {way}")


class DroppedError(UnavailableError):
    """The connection was closed or broke; the server may be quite well."""


class ErrorReply(Exception):
    """An error that the server sent. It is returned among the replies, not raised."""

    def __init__(self, text: str) -> None:
        # Servers echo the arguments of a command they do not know: names, or a password.
        text = text.partition(", with args beginning")[0]
        super().__init__("".join(filter(str.isprintable, text[:300])))
        wrapped = _IN_A_SCRIPT.match(text)
        self.code = wrapped[1] if wrapped else text.partition(" ")[0]

    @property
    def is_passing(self) -> bool:
        return self.code in _PASSING

    @property
    def is_redirect(self) -> bool:
        return self.code in ("MOVED", "ASK", "TRYAGAIN")

    @property
    def denies_key(self) -> bool:
        """An ACL forbids one of the keys, as opposed to the command."""
        text = str(self)
        about_acl = self.code == "NOPERM" or "ACL" in text or "executing the script" in text
        return about_acl and bool(re.search(r"access .*key", text))  # a user's name comes before


class Link:
    def __init__(self, connection: AbstractConnection, address: Address, give_up: GiveUp) -> None:
        self._give_up = give_up
        self.address = address
        self.token = secrets.token_hex(8)  # stands for the process where the server names none
        self.is_open = True
        self.bytes_sent = 0
        self.asked_at = math.inf  # since when a reply has been due
        self._connection = connection
        # redis-py has dialled and logged in. Its reply path costs ten times what hiredis does.
        self._socket: socket.socket = connection._sock  # type: ignore[assignment]
        self._socket.settimeout(_POLL_S)
        self._reader = hiredis.Reader(replyError=ErrorReply, notEnoughData=_INCOMPLETE)

    def ask(self, *commands: Command) -> list[Reply]:
        return self.ask_until(self._give_up, commands)

    def ask_until(self, give_up: GiveUp, commands: Sequence[Command]) -> list[Reply]:
        self.send(pack(commands), give_up)
        return self.receive(len(commands), give_up)

    def send(self, packed: bytes, give_up: GiveUp) -> None:
        self.bytes_sent += len(packed)
        self.asked_at = time.monotonic()
        while packed:
            packed = packed[self._patiently(self._socket.send, packed, give_up) :]

    def receive(self, count: int, give_up: GiveUp) -> list[Reply]:
        """The next `count` replies. Any that have come after them wait for the next call."""
        self.asked_at = min(self.asked_at, time.monotonic())
        replies: list[Reply] = []
        try:
            while True:
                replies += islice(iter(self._reader.gets, _INCOMPLETE), count - len(replies))
                if len(replies) == count:
                    break
                if not (data := self._patiently(self._socket.recv, 1 << 16, give_up)):
                    self.close()
                    raise DroppedError("the server closed the connection")
                self._reader.feed(data)
        except hiredis.ProtocolError:
            self.close()
            raise UnavailableError("it does not speak the Redis protocol") from None
        self.asked_at = math.inf
        return replies

    def _patiently(self, call: Callable[[Any], T], argument: object, give_up: GiveUp) -> T:
        silent_s = 0.0
        while True:
            try:
                return call(argument)
            except OSError as error:
                if error.errno or not isinstance(error, TimeoutError):
                    self.close()
                    why = error.strerror or error
                    raise DroppedError(f"the connection was lost ({why})") from None
            silent_s += _POLL_S
            if give_up() or silent_s >= REPLY_TIMEOUT_S:
                self.close()
                raise UnavailableError("it does not answer")

    def close(self) -> None:
        self.is_open = False
        self._connection.disconnect()  # type: ignore[no-untyped-call]

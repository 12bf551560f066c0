"""One open connection: commands out, raw replies in.

It never retries and never reconnects. Only the loop knows what is safe to repeat.
"""

import secrets
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

import hiredis
from redis.connection import AbstractConnection

from keysweep.server.address import Address

Command = tuple[bytes | int, ...]
Reply = Any  # bytes, int, None, ErrorReply or a list of these

REPLY_TIMEOUT_S = 10.0
_POLL_S = 0.25  # how often a wait for a silent server asks whether to go on

# What a server says while it is in a state that passes.
_PASSING = ("LOADING", "BUSY", "CLUSTERDOWN", "MASTERDOWN", "READONLY", "NOREPLICAS")

_pack: Callable[[Any], bytes] = hiredis.pack_command


class UnavailableError(Exception):
    """The node cannot be worked on right now. Trying again later may help."""


class DroppedError(UnavailableError):
    """The connection was closed or broke; the server may be quite well."""


class ErrorReply(Exception):
    """An error that the server sent. It is returned among the replies, not raised."""

    def __init__(self, text: str) -> None:
        # Servers echo the arguments of a command they do not know: names, or a password.
        text = text.partition(", with args beginning")[0]
        super().__init__("".join(filter(str.isprintable, text[:300])))
        self.code = text.partition(" ")[0]

    @property
    def is_passing(self) -> bool:
        return self.code in _PASSING

    @property
    def denies_key(self) -> bool:
        """An ACL forbids one of the keys, as opposed to the command."""
        text = str(self)
        about_acl = self.code == "NOPERM" or "ACL" in text or "executing the script" in text
        return about_acl and "access" in text and "key" in text


class Link:
    def __init__(self, connection: AbstractConnection, address: Address) -> None:
        self.address = address
        self.token = secrets.token_hex(8)  # stands for the process where the server names none
        self.is_open = True
        self.bytes_sent = 0
        self._connection = connection
        # redis-py has dialled and logged in. Its reply path costs ten times what hiredis does.
        self._socket: socket.socket = connection._sock  # type: ignore[assignment]
        self._socket.settimeout(_POLL_S)
        self._reader = hiredis.Reader(replyError=ErrorReply)

    def ask(self, *commands: Command) -> list[Reply]:
        return self.exchange(commands, lambda: False)[0]

    def exchange(
        self, commands: Sequence[Command], give_up: Callable[[], object]
    ) -> tuple[list[Reply], float]:
        """Send the commands in one write. Returns their replies and the round trip's length."""
        unsent = memoryview(b"".join(map(_pack, commands)))
        self.bytes_sent += len(unsent)
        replies: list[Reply] = []
        next_reply = self._reader.gets
        started_at = heard_at = time.monotonic()
        try:
            while len(replies) < len(commands):
                try:
                    if unsent:
                        unsent = unsent[self._socket.send(unsent) :]
                        continue
                    data = self._socket.recv(1 << 16)
                except TimeoutError as error:
                    if error.errno or give_up() or time.monotonic() - heard_at > REPLY_TIMEOUT_S:
                        raise
                    continue
                heard_at = time.monotonic()
                if not data:
                    raise ConnectionResetError(0, "closed by the server")
                self._reader.feed(data)
                while (reply := next_reply()) is not False:
                    replies.append(reply)
        except TimeoutError:
            self.close()
            raise UnavailableError("it does not answer") from None
        except OSError as error:
            self.close()
            raise DroppedError(f"the connection was lost ({error.strerror or error})") from None
        except hiredis.ProtocolError:
            self.close()
            raise UnavailableError("it does not speak the Redis protocol") from None
        return replies, heard_at - started_at

    def close(self) -> None:
        self.is_open = False
        self._connection.disconnect()  # type: ignore[no-untyped-call]

"""One open connection: it sends commands and returns raw replies.

It reads with hiredis directly, because redis-py's reply path takes ten times as long. It never
retries or reconnects: only its caller knows which commands are safe to repeat.
"""

import errno
import math
import os
import re
import secrets
import select
import socket
import ssl
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby, islice
from typing import Any

import hiredis

from keysweep.client.address import Address
from keysweep.client.patience import Patience
from keysweep.client.turns import COMMAND_S, Call, Turns
from keysweep.spec.spelling import spelt

Command = tuple[bytes | int, ...]
Reply = Any  # bytes, int, None, ErrorReply or a list of these
GiveUp = Callable[[], object]  # called four times a second while a server is silent

REPLY_TIMEOUT_S = 10.0
NOT_REDIS = "it does not speak the Redis protocol; check the port"
POLL_S = 0.25
_INCOMPLETE = object()
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

# Errors from a server that is in a temporary state.
_TEMPORARY_ERRORS = ("LOADING", "BUSY", "CLUSTERDOWN", "MASTERDOWN", "READONLY", "NOREPLICAS")

_SCRIPT_ERROR = re.compile(r"ERR Error running script .*?: -([A-Z]+) ")  # Redis 6.2's format

# These leave a connection in a state that another call would not expect.
_STATEFUL = re.compile(rb"\n(?:SELECT|NO-TOUCH|READONLY|WATCH|MULTI|ASKING|TRACKING)\r")
_MOST_REUSED_BYTES = 1 << 18  # after more work, connecting again costs nothing to speak of

_pack_one: Callable[[Any], bytes] = hiredis.pack_command


def pack(commands: Sequence[Command]) -> bytes:
    return b"".join(map(_pack_one, commands))


def pack_unordered(name: bytes, words: list[bytes]) -> bytes:
    """One command whose many arguments may come in any order. hiredis takes twice as long."""
    parts = [b"*%d\r\n$%d\r\n%b" % (1 + len(words), len(name), name)]
    for length, alike in groupby(sorted(words, key=len), len):
        between = b"\r\n$%d\r\n" % length
        parts += (between, between.join(alike))
    return b"".join([*parts, b"\r\n"])


class UnavailableError(Exception):
    """The node cannot be worked on right now. Trying again later may help."""


class NeedsPasswordError(UnavailableError):
    def __init__(self, ways: str | None = None) -> None:
        usual = spelt("--askpass, --password-file or REDISCLI_AUTH", "`Login(password=...)`")
        super().__init__(f"it needs a password: use {ways or usual}")


class DroppedError(UnavailableError):
    """The connection was closed or broke; the server itself may be healthy."""


class NoReplyError(UnavailableError):
    """The connection is open, but the server has been silent for too long."""

    silent_s = 0.0


class ErrorReply(Exception):
    """An error that the server sent. It is returned among the replies, not raised."""

    def __init__(self, text: str) -> None:
        # Servers echo the arguments of a command they do not know: keys, or a password.
        text = text.partition(", with args beginning")[0]
        text = text[:300]
        super().__init__(text if text.isprintable() else "".join(filter(str.isprintable, text)))
        wrapped = _SCRIPT_ERROR.match(text)
        self.code = wrapped[1] if wrapped else text.partition(" ")[0]

    @property
    def is_temporary(self) -> bool:
        return self.code in _TEMPORARY_ERRORS

    @property
    def is_redirect(self) -> bool:
        return self.code in ("MOVED", "ASK", "TRYAGAIN")

    @property
    def denies_key(self) -> bool:
        """An ACL forbids one of the keys, as opposed to the command."""
        text = str(self)
        about_acl = self.code == "NOPERM" or "ACL" in text or "executing the script" in text
        return about_acl and bool(re.search(r"access .*key", text))  # the user name comes earlier


class Link:
    is_open = False  # for __del__, if __init__ was interrupted

    def __init__(self, sock: socket.socket, address: Address, patience: Patience) -> None:
        self.patience = patience
        self.address = address
        self.opened_at = self.answered_at = time.monotonic()
        self.unanswered = 0  # writes
        self.is_reusable = False  # it is as it was after the login, and the server is a primary
        self.is_direct = False  # the server has shown that no proxy or NAT stands between
        self.costs: dict[Hashable, tuple[float, int]] = {}  # that earlier calls have measured
        self.is_redis_or_valkey: dict[str, bool] = {}  # by run_id, once that has been worked out
        # Replies to an inspection that went with a batch: when they came, and `bytes_sent` then.
        self.inspection: tuple[list[Reply], float, int] | None = None
        self.first_metrics: dict[str, list[Reply]] = {}  # by replication id, as a throttle saw it
        self.is_open = True
        self.has_time = False  # the server is known to answer TIME
        self.server_time_s = 0.0  # by its own clock, when it ended the last batch
        self.turns = Turns.alone()
        self.has_odd_cursors = False  # a reply has shown that they are not laid out as Redis's
        self.bytes_sent = self.bytes_received = 0
        self.round_trip_s = REPLY_TIMEOUT_S  # the shortest so far
        self.asked_at = math.inf  # when the unanswered command was sent, if there is one
        self.socket_number = sock.fileno()
        self._socket = sock
        self._silent_s = 0.0
        self._reader = hiredis.Reader(replyError=ErrorReply, notEnoughData=_INCOMPLETE)
        self._replies: list[Reply] = []  # read, and not yet taken

    @cached_property
    def token(self) -> str:
        """Used as the run_id if INFO shows none."""
        return secrets.token_hex(8)

    def ask(self, *commands: Command) -> list[Reply]:
        return self.ask_until(self.patience.is_stopped, commands)

    def is_at_its_address(self, family: int) -> bool:
        """A name in DNS may have come to mean another server."""
        host, port = self.address.host, self.address.port
        try:
            if port is None or (peer := self._socket.getpeername()[0]) == host:
                return True
            found = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)
        except OSError:
            return False
        return any(each[4][0] == peer for each in found)

    def has_ends_as_in(self, client_info: Reply) -> bool:
        """Whether the server sees the same addresses at both ends as we do."""
        try:
            ours, theirs = self._socket.getsockname(), self._socket.getpeername()
        except OSError:
            return False
        seen = re.sub(r"[][]", "", str(client_info))  # IPv6 comes in brackets
        if self.address.port is None:
            return f" laddr={theirs}:0" in seen
        return f" addr={ours[0]}:{ours[1]} laddr={theirs[0]}:{theirs[1]} " in seen

    def share_server(self, call: Call) -> None:
        """From now on, take turns with this process's other calls to the same server."""
        try:
            self.turns = Turns.on(self._socket.getpeername(), call)
        except OSError as error:
            raise self._dropped(error) from None

    def ask_in_turn(
        self,
        commands: Sequence[Command],
        give_up: GiveUp | None = None,
        share: float | None = None,
        *,
        cost_s: float = 0.0,
        meanwhile: Callable[[], None] | None = None,
    ) -> list[Reply]:
        """For commands that cost the server as much as a batch does, as several INFOs do."""
        give_up, cost_s = give_up or self.patience.is_stopped, cost_s or len(commands) * COMMAND_S
        self.round_trip_s = self.turns.shortest_round_trip_s(self.round_trip_s)
        self.turns.take(give_up, cost_s, share)  # a call that is ending need not wait
        try:
            return self.ask_until(give_up, commands, meanwhile)
        finally:
            self.turns.end(cost_s)

    def ask_until(
        self,
        give_up: GiveUp,
        commands: Sequence[Command],
        meanwhile: Callable[[], None] | None = None,
    ) -> list[Reply]:
        started_at = time.monotonic()
        self.send(pack(commands), give_up)
        if meanwhile:
            meanwhile()
        replies = self.receive(len(commands), give_up)
        if commands:
            self.round_trip_s = min(self.round_trip_s, time.monotonic() - started_at)
        return replies

    def send(self, packed: bytes, give_up: GiveUp) -> None:
        self.start_asking(packed)
        while packed := self.write(packed):
            self._wait(select.POLLOUT, give_up)

    def receive(self, count: int, give_up: GiveUp) -> list[Reply]:
        """The next `count` replies. Any that have come after them wait for the next call."""
        while not self.has_replies(count):
            self._wait(select.POLLIN, give_up)
            self.read()
        return self.take_replies()

    def _wait(self, event: int, give_up: GiveUp) -> None:
        poll = select.poll()
        poll.register(self.socket_number, event)
        if self.is_open and not poll.poll(POLL_S * 1000):
            self.bear_silence(give_up)

    # The steps of `send` and `receive`, none of which blocks. The engine's loop waits for itself.

    def start_asking(self, packed: bytes) -> None:
        self.bytes_sent += len(packed)
        self.unanswered += 1
        self.asked_at = time.monotonic()
        if self.is_reusable and (self.bytes_sent > _MOST_REUSED_BYTES or _STATEFUL.search(packed)):
            self.is_reusable = False

    def write(self, packed: bytes) -> bytes:
        """Returns what the socket has no room for."""
        try:
            rest = packed[self._own_socket().send(packed) :] if packed else b""
        except _WOULD_BLOCK:
            return packed
        except OSError as error:
            raise self._dropped(error) from None
        self._silent_s = 0.0
        return rest

    def read(self) -> bool:
        """Says whether anything had come."""
        try:
            # More than a TLS record, so that nothing stays behind where poll cannot see it.
            data = self._own_socket().recv(1 << 16)
        except _WOULD_BLOCK:
            return False
        except OSError as error:
            raise self._dropped(error) from None
        if not data:
            self.close()
            raise DroppedError("the server closed the connection")
        self.bytes_received += len(data)
        self._silent_s = 0.0
        if self.patience.silent_since:
            self.patience.silent_since.pop(str(self.address), None)
        self._reader.feed(data)
        return True

    def _own_socket(self) -> socket.socket:
        if not self.is_open:  # it may be another call's by now
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        return self._socket

    def has_replies(self, count: int) -> bool:
        """If so, `take_replies` must come next. If not, ask again with the same count."""
        try:
            missing = count - len(self._replies)
            self._replies += islice(iter(self._reader.gets, _INCOMPLETE), missing)
        except hiredis.ProtocolError:
            self.close()
            raise UnavailableError(NOT_REDIS) from None
        if self.asked_at == math.inf:
            self.asked_at = time.monotonic()
        return len(self._replies) == count

    def take_replies(self) -> list[Reply]:
        replies, self._replies, self.asked_at = self._replies, [], math.inf
        self.unanswered, self.answered_at = max(0, self.unanswered - 1), time.monotonic()
        return replies

    def bear_silence(self, give_up: GiveUp) -> None:
        """After each POLL_S of it. A clock would also count the time of a suspended process."""
        self._silent_s += POLL_S
        self.patience.note_silence(address := str(self.address), self._silent_s)
        if give_up() or self._silent_s >= REPLY_TIMEOUT_S or self.patience.left_s(address) <= 0:
            self.close()
            error = NoReplyError("it does not answer")
            error.silent_s = self._silent_s
            raise error

    def _dropped(self, error: OSError) -> DroppedError:
        self.close()
        return DroppedError(f"the connection was lost ({error.strerror or error})")

    def hand_on(self) -> "Link | None":
        """Its socket, for another call, if it is fit for that. Either way this link is closed."""
        if self.unanswered or not (self.is_open and self.is_reusable):
            self.close()
            return None
        self.is_open = False
        self.turns.leave()
        link = Link(self._socket, self.address, Patience())
        link.opened_at, link.round_trip_s = self.opened_at, self.round_trip_s
        link.has_time, link.costs, link.is_direct = self.has_time, self.costs, self.is_direct
        link.is_redis_or_valkey = self.is_redis_or_valkey
        return link

    def close(self) -> None:
        was_open, self.is_open = self.is_open, False
        self.turns.leave()
        if was_open:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # wakes a thread that waits for a reply
            self._socket.close()

    def free_buffer(self) -> None:
        """Once it is closed for good. hiredis keeps a buffer the size of the longest reply."""
        self._reader = hiredis.Reader()

    def __del__(self) -> None:
        if self.is_open:
            self._socket.close()

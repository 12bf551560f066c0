"""The server side of a lesson, or of one part of it: its own Redis and a fixed set of actions."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from keysweep.client.link import Reply
from keysweep.client.node import Info
from keysweep.client.throwaway import Ask, Throwaway
from keysweep.errors import RefusedError

State = dict[str, Any]  # as it goes to the page, in JSON


@dataclass(frozen=True)
class Field:
    accepts: Callable[[Any], bool]
    wanted: str


def one_of(*choices: object) -> Field:
    return Field(
        lambda value: any(value == c and type(value) is type(c) for c in choices),
        "one of " + ", ".join(map(repr, choices)),
    )


def whole_number(least: int, most: int) -> Field:
    return Field(
        lambda value: type(value) is int and least <= value <= most,
        f"a whole number from {least} to {most}",
    )


def text(longest: int) -> Field:
    return Field(
        lambda value: isinstance(value, str) and len(value) <= longest,
        f"text of at most {longest:,} characters",
    )


class Lesson(ABC):
    settings: ClassVar[tuple[str, ...]] = ()  # of its server
    actions: ClassVar[Mapping[str, Mapping[str, Field]]]  # what the page may call, and with what
    log_lines: ClassVar[int | None] = None  # the most that its log keeps

    def __init__(self, server: Throwaway, keys: int) -> None:
        self.server, self.keys = server, keys
        self.log: deque[State] = deque(maxlen=self.log_lines)
        self._lock = threading.Lock()
        self._server_name: str | None = None  # None until the lesson is prepared

    def prepare(self) -> None:  # noqa: B027
        """Called when the page first asks for anything."""

    @abstractmethod
    def state(self) -> State:
        """All that the page draws. It is kept here, so every tab shows the same."""

    def add_to_log(self, command: str, reply: str, note: str = "") -> None:
        self.log.append({"command": command, "reply": reply, "note": note})

    def offers(self, action: str) -> bool:
        return action == "state" or action in self.actions

    def perform(self, action: str, given: object) -> State:
        fields = self.actions.get(action, {})
        if not isinstance(given, dict) or given.keys() != fields.keys():
            raise RefusedError(f"{action} takes {', '.join(fields) or 'nothing'}")
        for name, field in fields.items():
            if not field.accepts(given[name]):
                raise RefusedError(f"the {name} must be {field.wanted}")
        with self._lock:
            if self._server_name is None:
                self.prepare()
                self._server_name = _name_of(self.server)
            answer = None if action == "state" else getattr(self, action)(**given)
            about = {"server": self._server_name, "port": self.server.port, "log": list(self.log)}
            return self.state() | about | (answer or {})


def _name_of(server: Throwaway) -> str:
    info = server.info("server")
    product = "Valkey" if "valkey_version" in info else "Redis"
    return f"{product} {info[f'{product.lower()}_version']}"


def info_number(ask: Ask, section: str, name: str) -> int:
    return int(Info([ask("INFO", section)])[name])


def scan_pages(
    ask: Ask, *options: str | bytes | int, cursor: bytes = b"0"
) -> Iterator[list[bytes]]:
    while True:
        cursor, page = ask("SCAN", cursor, *options)
        yield page
        if cursor == b"0":
            return


def format_reply(reply: Reply) -> str:
    """A short reply as redis-cli prints it."""
    if reply is None:
        return "(nil)"
    if isinstance(reply, Exception):
        return f"(error) {reply}"
    return f"(integer) {reply}" if isinstance(reply, int) else str(reply.decode())

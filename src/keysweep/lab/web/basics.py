"""The introduction: a first SET, GET and DEL."""

from keysweep.lab.web.lesson import Lesson, State, format_reply, one_of, text
from keysweep.text import quote, show

_KEY = "greeting"


class Basics(Lesson):
    actions = {"send": {"command": one_of("SET", "GET", "DEL"), "value": text(40)}}
    log_lines = 50

    def prepare(self) -> None:
        self._seen: set[str] = set()

    def send(self, command: str, value: str) -> None:
        values = [value.encode(errors="replace")] if command == "SET" else []
        reply = self.server.call(command, _KEY, *values)
        if command == "SET":
            effect, note = "stored", "The server keeps the value under that key."
        elif command == "GET" and reply is not None:
            effect, note = "read", "That is the value under that key."
        elif command == "GET":
            effect, note = "nil", "nil means that there is no such key."
        elif reply:
            effect, note = "deleted", "One key was deleted."
        else:
            effect, note = "nothing", "There was no such key to delete."
        self._seen.add(effect)
        line = " ".join([command, _KEY, *map(_as_typed, values)])
        self.add_to_log(line, show(reply) if effect == "read" else format_reply(reply), note)

    def state(self) -> State:
        return {"seen": sorted(self._seen)}


def _as_typed(value: bytes) -> str:
    """redis-cli splits a line at spaces, and gives both kinds of quote a meaning."""
    return quote(value) if set(value) & set(b" '\"") else show(value)

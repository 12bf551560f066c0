"""Lesson 4: what each command does to a key's TTL."""

from keysweep.client.link import Reply
from keysweep.lab.web.lesson import Lesson, State, format_reply, one_of, whole_number

_STRING, _HASH, _PERMANENT = _KEYS = ("session:42", "cart:42", "config:theme")

_COMMANDS = {
    "set-ex": f"SET {_STRING} {{value}} EX {{seconds}}",
    "set": f"SET {_STRING} {{value}}",
    "set-keepttl": f"SET {_STRING} {{value}} KEEPTTL",
    "hset": f"HSET {_HASH} apples 3",
    "expire": "EXPIRE {key} {seconds}",
    **{flag: f"EXPIRE {{key}} {{seconds}} {flag.upper()}" for flag in ("nx", "xx", "gt", "lt")},
    "expireat": "EXPIREAT {key} {moment}",
    "persist": "PERSIST {key}",
    "ttl": "TTL {key}",
    "pttl": "PTTL {key}",
    "del": "DEL {key}",
}
_WHY_UNCHANGED = {
    "nx": "NX sets a TTL only on a key that has none.",
    "xx": "XX changes a TTL only if there is one.",
    "gt": "GT only lengthens a TTL, and a key without one counts as infinite.",
    "lt": "LT only shortens a TTL.",
    "persist": "It had no TTL to remove.",
}


class Ttls(Lesson):
    actions = {
        "send": {
            "command": one_of(*_COMMANDS),
            "key": one_of(*_KEYS),
            "seconds": whole_number(1, 120),
        },
        "restart": {},
    }
    log_lines = 50

    def prepare(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.log.clear()
        self._seen: dict[str, int] = {}  # each effect that was shown, and the key's PTTL then
        self._version = 1  # of the string, so that each SET really changes it
        self.server.call("FLUSHALL")
        for line in (
            f"SET {_STRING} version-1 EX 60",
            f"HSET {_HASH} apples 1",
            f"EXPIRE {_HASH} 120",
            f"SET {_PERMANENT} dark",
        ):
            self.add_to_log(line, format_reply(self.server.call(*line.split())))

    def send(self, command: str, key: str, seconds: int) -> None:
        if command.startswith("set"):
            self._version += 1
        value = f"version-{self._version}"
        with self.server.talking() as ask:
            moment = int(ask("TIME")[0]) + seconds
            line = _COMMANDS[command].format(key=key, value=value, seconds=seconds, moment=moment)
            words = line.split()
            before, reply, after = ask("PTTL", words[1]), ask(*words), ask("PTTL", words[1])
        if effect := _effect(command, before, after):
            self._seen[effect] = after if effect == "given" else before
        self.add_to_log(line, format_reply(reply), _explain(command, reply, before, after))

    def state(self) -> State:
        with self.server.talking() as ask:
            keys = [{"name": name, "pttl": ask("PTTL", name)} for name in _KEYS]
        return {"table": keys, "seen": self._seen.copy()}


def _effect(command: str, before: int, after: int) -> str | None:
    """Which of the guided steps this command showed. `before` and `after` are the key's PTTL."""
    if command == "set-ex":
        return "given"
    if command in ("ttl", "pttl"):
        return {-1: "endless", -2: "missing"}.get(before)
    if before >= 0 and after != -2:
        return {"set-keepttl": "kept", "set": "wiped"}.get(command)
    return None


def _explain(command: str, reply: Reply, before: int, after: int) -> str:
    if isinstance(reply, Exception):
        is_too_old = "wrong number of arguments" in str(reply)
        return "NX, XX, GT and LT came with Redis 7.0; this server is older." if is_too_old else ""
    if command in ("ttl", "pttl"):
        left = "Seconds left." if command == "ttl" else "Milliseconds left."
        return {-1: "-1: the key exists and has no TTL.", -2: "-2: no such key."}.get(reply, left)
    if after == -2:
        return "There is no such key." if before == -2 else "The key is gone, and its TTL with it."
    if command in ("set", "set-keepttl", "hset"):
        if after >= 0:
            return "The value was written and the countdown goes on."
        if before == -2:
            return "The key was gone, so this made a new one, with no TTL."
        if before == -1:
            return "It had no TTL to keep or to lose. Give it one, and try again."
        return "A plain SET wiped the TTL."
    if reply == 0:
        return f"Nothing changed. {_WHY_UNCHANGED.get(command, '')}"
    return "The TTL is gone; the key stays." if after == -1 else "The key has a new expiry time."

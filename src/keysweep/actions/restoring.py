"""Putting back what a backup holds. The keys arrive with their payloads and expiry times."""

import re
from collections.abc import Container
from dataclasses import KW_ONLY, dataclass
from itertools import chain

from keysweep.actions import Action, Held, Local, Outcome, Scripted, all_held, held
from keysweep.actions.expiring import TTL_BYTES
from keysweep.client.link import Command, ErrorReply, Reply
from keysweep.client.node import Node
from keysweep.client.probes import has_field_ttls, server_time_s, stop_touching
from keysweep.client.scripts import script
from keysweep.errors import FailedError
from keysweep.keys.conditions import Conditions
from keysweep.spec import options as opt
from keysweep.storage.backup_format import BIG_MARK, STRING_MARK, BigValue
from keysweep.storage.dumps import dump_of, is_same_value, is_ttl_hash, rewritten, table_elements

EXPIRED = "has expired since"
AS_IT_WAS = "already has its old expiry time"
COPIED = "already holds the saved value"
NOT_COMPARED = (
    "the new name exists, and the ACL denies a look at whether it is a copy; allow +eval +time "
    "+pttl +memory|usage +dump +type +getrange +hget +sismember +zscore +lrange"
)
DENIED = re.compile("NOPERM|ACL failure|user executing the script")
NO_FIELD_TTLS = "hashes with field TTLs, which need Redis 7.4 or Valkey 9; restore them into one"
_SET = b"*4\r\n$3\r\nSET\r\n$%d\r\n%b\r\n$%d\r\n%b\r\n$2\r\nNX\r\n"
_SET_AT = b"*6" + _SET[2:] + b"$4\r\nPXAT\r\n$13\r\n%d\r\n"
_STRING_BYTE = STRING_MARK[0]
_THIRTEEN_DIGITS = range(10**12, 10**13)  # from 2001 to 2286
_BYTES_PER_UNIT = 64
_MEMORY_PER_BYTE = 4  # of an uncompressed payload, for the pointers and padding of a loaded value
_KEY_BYTES = 128
ELEMENT_BYTES = 128  # of memory, besides its text, in a hash table or a sorted set
_UNPACKED_BYTES = 64_000  # what a listpack may take as a hash table
_REPLY_MS = 1000  # from outside a script, an expiry time is known only to within a reply's delay


def incompatible(server: str, made_by: str) -> str:
    return (
        f"{server} cannot read values dumped by {made_by}; "
        "restore into the same product, at the same or a newer version"
    )


class ServerClock:
    """The last time that the server has told. This machine's clock can be set, so it has no say.

    It is never ahead, so an expiry time that has passed by this clock has surely passed.
    """

    def __init__(self, node: Node) -> None:
        self._link = node.link
        from_info_s = (node.info.number("server_time_usec") or 0) / 1e6
        self._link.server_time_s = server_time_s(node.link) or from_info_s

    @property
    def now_ms(self) -> float:
        return self._link.server_time_s * 1000

    def has_expired(self, key: bytes) -> bool:
        return 0 <= held(key).expires_at_ms <= self.now_ms

    def has_any_expired(self, keys: list[bytes]) -> bool:
        now_ms = self.now_ms
        return any([0 <= key.expires_at_ms <= now_ms for key in all_held(keys)])  # noqa: C419


class DropExpired(Local):
    """Spares the server what has expired, except the keys that have something to `clean_up`."""

    def __init__(self, clock: ServerClock, clean_up: Container[bytes] = ()) -> None:
        self._clock = clock
        self._clean_up = clean_up

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        if not self._clock.has_any_expired(keys):
            return Outcome(onward=keys)
        alive = [key for key in keys if not self._clock.has_expired(key) or key in self._clean_up]
        return Outcome(skipped={EXPIRED: len(keys) - len(alive)}, onward=alive)


class SetBigAside(Local):
    """Values that were saved in pieces go to the job's InPieces."""

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        outcome = Outcome()
        for key in all_held(keys):
            (outcome.in_pieces if key.payload[:1] == BIG_MARK else outcome.onward).append(key)
        return outcome


class FitToServer(Local):
    """Fails the values that the server has no type for, in a dry run too."""

    def __init__(self, node: Node, made_by: str, *, rewrites: bool) -> None:
        """With `rewrites`, dumps get a version that the server reads."""
        self._has_field_ttls = has_field_ttls(node.link)
        self._is_valkey = node.product.startswith("Valkey")
        self._unreadable = f"streams or other types for which {incompatible(node.product, made_by)}"
        self._rewrites = rewrites

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        outcome = Outcome()
        for key in all_held(keys):
            if why := self._fit(key):
                outcome.failed[why] += 1
            else:
                outcome.onward.append(key)
        return outcome

    def _fit(self, key: Held) -> str | None:
        if (mark := key.payload[:1]) == STRING_MARK:
            return None
        is_big = mark == BIG_MARK
        has_ttls = (
            BigValue.decode(key.payload).has_field_ttls if is_big else is_ttl_hash(key.payload)
        )
        if has_ttls and not self._has_field_ttls:
            return NO_FIELD_TTLS
        if self._rewrites and not is_big:
            if not (dump := rewritten(key.payload, for_valkey=self._is_valkey)):
                return self._unreadable
            key.payload = dump
        return None


class RestoreValues(Action):
    """It leaves the keys that exist. Those of a copy are passed on, to be compared."""

    writes = True
    commands_per_key = 1
    bytes_per_unit = _BYTES_PER_UNIT
    _restore_flags: tuple[bytes, ...] = (b"ABSTTL",)
    _set_flags: tuple[bytes, ...] = (b"NX",)

    def __init__(
        self, clock: ServerClock, *, may_set: bool, is_copy: bool, made_by: str, server: str
    ) -> None:
        self._is_copy = is_copy
        self._clock = clock
        self._may_set = may_set
        self._incompatible = incompatible(server, made_by)

    def commands(self, keys: list[bytes]) -> list[Command]:
        commands: list[Command] = []
        for key in all_held(keys):
            payload, at_ms = key.payload, key.expires_at_ms
            is_string = payload[:1] == STRING_MARK
            if not (is_string and self._may_set):
                dump = dump_of(payload[1:]) if is_string else payload
                commands.append((b"RESTORE", key, max(0, at_ms), dump, *self._restore_flags))
            elif at_ms < 0:
                commands.append((b"SET", key, payload[1:], *self._set_flags))
            else:
                commands.append((b"SET", key, payload[1:], b"PXAT", at_ms, *self._set_flags))
        return commands

    def packed(self, keys: list[bytes]) -> bytes | None:
        saved = all_held(keys)
        values = [key.payload[1:] for key in saved if key.payload[0] == _STRING_BYTE]
        if len(values) < len(keys) or not (self._may_set and self.commands_per_key):
            return None
        times = [key.expires_at_ms for key in saved]
        rows = zip(map(len, keys), keys, map(len, values), values, strict=True)
        if max(times) < 0:
            return _SET * len(keys) % tuple(chain.from_iterable(rows))
        if not all(at < 0 or at in _THIRTEEN_DIGITS for at in set(times)):
            return None
        each = zip(rows, times, strict=True)
        return b"".join([_SET % row if at < 0 else _SET_AT % (*row, at) for row, at in each])

    def expects(self, error: ErrorReply) -> bool:
        return (
            error.code == "BUSYKEY" or "payload version" in str(error) or "Bad data" in str(error)
        )

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        if replies.count(b"OK") == len(keys) and not self._clock.has_any_expired(keys):
            return Outcome(changed=len(keys))
        outcome = Outcome()
        for key, reply in zip(keys, replies, strict=True):
            if reply == b"OK" and not self._clock.has_expired(key):
                outcome.changed += 1
            elif reply in (b"OK", b"l"):  # the server says OK to an expiry time in the past too
                outcome.skipped[EXPIRED] += 1
            elif "payload version" in str(reply):
                raise FailedError(self._incompatible)
            elif "Bad data" in str(reply):
                outcome.failed["the server cannot load their type (a missing module?)"] += 1
            elif self._is_copy:
                outcome.onward.append(key)
            else:
                outcome.skipped[exists_again()] += 1
        return outcome

    def growth_bytes(self, keys: list[bytes]) -> int:
        return _memory_bytes(all_held(keys))


def _memory_bytes(keys: list[Held]) -> int:
    payloads = sum([key.size for key in keys]) + sum(map(len, keys))
    elements = sum([table_elements(key.payload) for key in keys if key.payload[0] != _STRING_BYTE])
    return payloads * _MEMORY_PER_BYTE + elements * ELEMENT_BYTES + len(keys) * _KEY_BYTES


class CompareCopies(Action):
    """Fails a copy whose name holds something else, since its source may be deleted next."""

    commands_per_key = 2  # PTTL finds a free name for a user who may not compare
    bytes_per_unit = _BYTES_PER_UNIT
    needs_primary = True

    def __init__(self, node: Node, *, is_dry: bool) -> None:
        stop_touching(node.link)
        self._is_dry = is_dry

    def commands(self, keys: list[bytes]) -> list[Command]:
        start = b"EVAL", script("dump_lasting"), 1
        commands: list[Command] = []
        for key in all_held(keys):
            most_bytes = 2 * _memory_bytes([key]) + _UNPACKED_BYTES
            commands += (b"PTTL", key), (*start, key, key.expires_at_ms, most_bytes)
        return commands

    def expects(self, error: ErrorReply) -> bool:
        return bool(DENIED.search(str(error)))

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        outcome = Outcome()
        for key, ttl, reply in zip(all_held(keys), replies[::2], replies[1::2], strict=True):
            saved = dump_of(key.payload[1:]) if key.payload[0] == _STRING_BYTE else key.payload
            if ttl == -2:
                (outcome.onward if self._is_dry else outcome.again).append(key)
            elif isinstance(reply, ErrorReply):
                outcome.failed[NOT_COMPARED] += 1
            elif reply != b"t" and is_same_value(saved, reply):
                outcome.skipped[COPIED] += 1
            else:
                outcome.failed[name_taken()] += 1
        return outcome


class ReplaceValues(RestoreValues):
    """In a script, so that a value that has expired on its way cannot delete a live key."""

    commands_per_key = 0
    _restore_flags = (b"ABSTTL", b"REPLACE")
    _set_flags = ()

    def commands(self, keys: list[bytes]) -> list[Command]:
        each = zip(all_held(keys), super().commands(keys), strict=True)
        arguments = [(key.expires_at_ms, len(command), *command) for key, command in each]
        return [(b"EVAL", script("replace"), len(keys), *keys, *chain(*arguments))]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        return super().settle(keys, list(chain.from_iterable(replies)))


class RestoreTtls(Scripted):
    writes = True

    def __init__(self, *, replace: bool, slack_ms: int) -> None:
        super().__init__(script("swap_expiry"), Conditions(), slack_ms)
        self._replace = replace

    def arguments(self, keys: list[bytes]) -> list[bytes | int]:
        return [
            each
            for key in map(held, keys)
            for each in (b"" if self._replace else key.payload, key.expires_at_ms)
        ]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        skipped = {"s": AS_IT_WAS, "x": ttl_changed(), "l": EXPIRED}
        return Outcome.of_letters(b"".join(replies).decode(), skipped=skipped, failed={})

    def growth_bytes(self, keys: list[bytes]) -> int:
        return TTL_BYTES * sum(held(key).expires_at_ms >= 0 for key in keys)


@dataclass(eq=False)
class WouldRestore(Action):
    """Passes on the keys that a restore would change."""

    clock: ServerClock
    _: KW_ONLY
    of_values: bool
    replace: bool
    slack_ms: int

    needs_primary = True  # whose clock it goes by

    def commands(self, keys: list[bytes]) -> list[Command]:
        return [(b"PTTL", key) for key in keys]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        outcome = Outcome()
        now_ms = self.clock.now_ms
        for key, ttl_ms in zip(map(held, keys), replies, strict=True):
            if self.of_values:
                why = exists_again() if ttl_ms != -2 and not self.replace else None
            elif ttl_ms == -2:
                outcome.gone += 1
                continue
            elif self._is_about(key.expires_at_ms, ttl_ms, now_ms):
                why = AS_IT_WAS
            else:
                ours = (self._is_about(int(at), ttl_ms, now_ms) for at in key.payload.split(b","))
                why = None if self.replace or any(ours) else ttl_changed()
            if why:
                outcome.skipped[why] += 1
            else:
                outcome.onward.append(key)
        return outcome

    def _is_about(self, expires_at_ms: int, ttl_ms: int, now_ms: float) -> bool:
        if expires_at_ms < 0 or ttl_ms < 0:
            return expires_at_ms == ttl_ms
        return abs(now_ms + ttl_ms - expires_at_ms) < max(self.slack_ms, _REPLY_MS)


def exists_again() -> str:
    return f"exists again; {opt.REPLACE} would overwrite it"


def name_taken() -> str:
    return f"the new name is taken; {opt.REPLACE} would overwrite it"


def ttl_changed() -> str:
    return f"has had its TTL changed since; {opt.REPLACE} would overwrite it"

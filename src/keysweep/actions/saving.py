"""Saving keys in a backup. A change comes once that is durable, and only to what is as it was."""

import hashlib
import math
import secrets
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, groupby, pairwise

from keysweep.actions import Held, Local, Outcome, Scripted, all_held, digests_of, held
from keysweep.actions.expiring import TOO_LATE, UNCHANGED, TtlChange, TtlScript
from keysweep.actions.inspecting import Inspect, Skip
from keysweep.actions.modules import compaction_checks
from keysweep.client.link import Command, ErrorReply, Reply
from keysweep.client.node import Node
from keysweep.client.probes import BackupSupport, backup_support, may_run, setting
from keysweep.client.scripts import script
from keysweep.errors import FailedError, RefusedError
from keysweep.keys.conditions import LEFT_INDEX, Conditions, Fact, Facts
from keysweep.keys.expiry import NO_EXPIRY
from keysweep.spec import options as opt
from keysweep.storage.backup_format import STRING_MARK, WIDTHS
from keysweep.storage.backup_writer import BackupWriter
from keysweep.storage.key_sets import SeenKeys

# DUMP and RESTORE of a hash table, for each byte of its MEMORY USAGE. Strings cost less.
DUMP_S_PER_BYTE = 10e-9
COPY_S_PER_BYTE = 1e-9  # reading or writing one element, which cannot be split
BYTES_PER_UNIT = 256
_SMALL_BYTES = 512
_STRINGS_IN_A_ROW = 2000
_LATEST_MS = 9 * 10**15  # as in lua/clock.lua
_READ_STRING = (
    b"*4\r\n$8\r\nGETRANGE\r\n$%d\r\n%b\r\n$1\r\n0\r\n$3\r\n512\r\n"  # _SMALL_BYTES
    b"*2\r\n$11\r\nPEXPIRETIME\r\n$%d\r\n%b\r\n"
)
_LONGEST_PLAIN_PAYLOAD = 200  # as in lua/unlink_saved.lua
_USUAL_BULK_BYTES = 512 << 20
_TABLE_TYPES = (2, 4)  # RDB_TYPE_SET and RDB_TYPE_HASH, which are a dump's first byte
MAX_TRIES = 20
ALREADY_SAVED = "saved before the run was resumed"
KEPT_CHANGING = f"they changed {MAX_TRIES} times between being saved and being reached"


def latency_setting(seconds: float) -> str:
    """A round --max-latency that allows a batch of that length, such as 20ms."""
    needed_ms = seconds * 1000
    power = 10 ** math.floor(math.log10(needed_ms))
    return f"{min(step * power for step in (1, 2, 5, 10) if step * power >= needed_ms):g}ms"


@dataclass(frozen=True)
class SizeLimit:
    max_latency_s: float
    restorable_bytes: int  # the longest argument that the server takes
    support: BackupSupport

    @property
    def largest(self) -> int:
        return min(int(self.max_latency_s / DUMP_S_PER_BYTE), self.restorable_bytes)

    @property
    def longest_element(self) -> int:
        return min(int(self.max_latency_s / COPY_S_PER_BYTE), self.restorable_bytes)

    @property
    def needs(self) -> frozenset[Fact]:
        """For `judge`."""
        return frozenset({"size"} if self.support.lacking else {"size", "type"})

    def refusal(self, size: int, s_per_byte: float = DUMP_S_PER_BYTE) -> str:
        """Why a value that must be dumped whole stays."""
        if size > self.restorable_bytes:
            return "too big for RESTORE (proto-max-bulk-len), so they cannot be backed up"
        # With room to spare: the size may be an estimate from a few elements.
        enough = latency_setting(1.5 * size * s_per_byte)
        return f"too big to back up; {opt.MAX_LATENCY} {enough} would take them"

    def id_refusal(self, size: int) -> str:
        return f"of ids with a value that is {self.refusal(size)}"

    def element_refusal(self, size: int) -> str:
        return self.refusal(size, COPY_S_PER_BYTE)

    def denial(self, size: int) -> str:
        lacking = self.support.lacking or self.support.lacking_for_streams
        return (
            f"{self.refusal(size)}. To save them in pieces instead, allow this user the commands "
            f"for big values, starting with {' '.join(lacking)}"
        )

    def refusal_in_pieces(self, type: str, size: int) -> str | None:
        """Why a value that is too big to dump cannot be saved in pieces either."""
        if self.support.lacking or (type == "stream" and self.support.lacking_for_streams):
            return self.denial(size)
        if type not in WIDTHS or (type == "string" and size > self.restorable_bytes):
            return self.refusal(size)
        return None

    def judge(self, key: bytes, facts: Facts) -> Skip | None:
        why = facts.size > self.largest and self.refusal_in_pieces(facts.type, facts.size)
        return Skip(why, is_failure=True) if why else None


class SizeLimits:
    """Each server process is asked once. With `restores`, the user must be able to undo too."""

    def __init__(self, max_latency_s: float, *, restores: bool) -> None:
        self._max_latency_s = max_latency_s
        self._restores = restores
        self._known: dict[str, SizeLimit] = {}

    def of(self, node: Node) -> SizeLimit:
        if node.run_id not in self._known:
            text = setting(node.link, "proto-max-bulk-len") or ""
            longest = min(int(text), _USUAL_BULK_BYTES) if text.isdigit() else _USUAL_BULK_BYTES
            support = backup_support(node.link, restores=self._restores)
            self._known[node.run_id] = SizeLimit(self._max_latency_s, longest, support)
        return self._known[node.run_id]


def may_dump(node: Node) -> bool:
    """A value is measured before it is dumped."""
    return may_run(node.link, b"DUMP") and may_run(node.link, b"MEMORY USAGE")


def require_dumps(node: Node) -> None:
    if not may_dump(node):
        raise RefusedError(
            f"a backup needs DUMP and MEMORY USAGE, which {node.address} denies; "
            "allow them (+dump +memory|usage)"
        )
    compaction_checks(node, dry_run=False)  # it may refuse


def save(backup: BackupWriter, keys: list[Held], payloads: list[bytes]) -> list[bytes]:
    first_id = secrets.randbits(63)
    record_ids = list(range(first_id, first_id + len(keys)))
    for key, record_id in zip(keys, record_ids, strict=True):
        key.record_id = record_id
    backup.add_columns(keys, payloads, [key.expires_at_ms for key in keys], record_ids)
    return list(keys)


def cancel_saved(backup: BackupWriter, keys: list[bytes]) -> None:
    """Else `restore` would bring back a key that the application removed, or an older value."""
    with suppress(FailedError):  # the next sync reports it, once this batch has been counted
        backup.add([(bytes(key), b"", 0, held(key).record_id) for key in keys])


class SaveValues(Scripted):
    """Small values are saved at once. Others come again with their size, so room is made.

    A saved key carries on as its payload only what shows that its value is still the same.

    If that is compared later, nothing needs to be atomic here. Then a long row of small strings
    is read with plain commands, which cost the server a third as much, until another key comes.

    Neighbours with the same `id_of` go on together, or not at all.
    """

    bytes_per_unit = BYTES_PER_UNIT
    needs_primary = True  # that connection has had CLIENT NO-TOUCH

    def __init__(
        self,
        conditions: Conditions,
        limit: SizeLimit,
        backup: BackupWriter,
        id_of: Callable[[bytes], bytes] | None = None,
        *,
        is_compared_later: bool = True,
    ) -> None:
        reads_strings = int(limit.support.reads_strings)
        super().__init__(script("dump"), conditions, limit.largest, _SMALL_BYTES, reads_strings)
        self._limit = limit
        self._backup = backup
        self._id_of = id_of
        may_be_plain = is_compared_later and reads_strings and limit.support.has_expiry_times
        self._strings = 0  # in a row
        self._enough = (
            _STRINGS_IN_A_ROW if may_be_plain and not conditions.has_filters else math.inf
        )

    @property
    def _is_plain(self) -> bool:
        return self._strings >= self._enough

    @property
    def kind(self) -> str:
        return "SaveStrings" if self._is_plain else super().kind

    def commands(self, keys: list[bytes]) -> list[Command]:
        if not self._is_plain:
            return super().commands(keys)
        return [
            command
            for key in keys
            for command in ((b"GETRANGE", key, 0, _SMALL_BYTES), (b"PEXPIRETIME", key))
        ]

    def packed(self, keys: list[bytes]) -> bytes | None:
        if not self._is_plain:
            return None
        lengths = list(map(len, keys))
        rows = zip(lengths, keys, lengths, keys, strict=True)
        return _READ_STRING * len(keys) % tuple(chain.from_iterable(rows))

    def expects(self, error: ErrorReply) -> bool:
        return error.code == "WRONGTYPE" and not self._conditions.has_filters

    def arguments(self, keys: list[bytes]) -> list[bytes | int]:
        if Held not in map(type, keys):
            return [b""]
        return [b"".join([b"1" if key.size else b"0" for key in all_held(keys)])]

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        if replies and not isinstance(replies[0], list):
            answers, times = self._of_plain(replies[::2], replies[1::2])
        else:
            answers = [answer for reply in replies for answer in reply[0]]
            times = [at for reply in replies for at in reply[1] or [NO_EXPIRY] * len(reply[0])]
        outcome, saved, payloads = Outcome(), [], []
        self._strings += len(keys)
        if self._id_of:
            by_id = groupby(zip(map(self._id_of, keys), answers, strict=True), lambda row: row[0])
            answers = [a for _, rows in by_id for a in self._together([row[1] for row in rows])]
        for key, answer, at_ms in zip(all_held(keys), answers, times, strict=True):
            if type(answer) is bytes:
                key.payload, key.expires_at_ms, key.is_dump = answer, at_ms, False
                saved.append(key)
                payloads.append(STRING_MARK + answer)
                continue
            if answer != [b"g"]:
                self._strings = 0
            match answer:
                case [b"d", dump] if len(dump) <= self._limit.restorable_bytes:
                    key.payload, key.expires_at_ms, key.is_dump = _fingerprint(dump), at_ms, True
                    key.is_table = dump[0] in _TABLE_TYPES
                    saved.append(key)
                    payloads.append(dump)
                case [b"d", dump]:
                    outcome.failed[self._limit.refusal(len(dump))] += 1
                case [b"b", size]:
                    self._too_big(key, size, outcome)
                case [b"w", size]:
                    outcome.failed[self._limit.id_refusal(size)] += 1
                case [b"x"]:
                    outcome.again.append(key)
                case [b"g"]:
                    outcome.absent.append(key)
                case [b"i"]:
                    outcome.skipped[LEFT_INDEX] += 1
                case _:
                    outcome.ruled_out += 1
        outcome.gone, outcome.onward = len(outcome.absent), save(self._backup, saved, payloads)
        return outcome

    def _together(self, answers: list[Reply]) -> list[Reply]:
        """Of one id's keys. A value in pieces would go later than the rest, so all stay: w."""
        left_out = ([b"g"], [b"f"], [b"i"])
        going = [answer for answer in answers if answer not in left_out]
        sizes = [each[1] for each in going if type(each) is list and each[0] == b"b"]
        if len(going) < 2 or not (sizes or [b"x"] in going):
            return answers
        if (size := max(sizes, default=0)) > self._limit.largest:
            return [each if each in left_out else [b"w", size] for each in answers]
        return [each if each in left_out or each[:1] == [b"b"] else [b"x"] for each in answers]

    def _of_plain(self, values: list[Reply], times: list[int]) -> tuple[list[Reply], list[int]]:
        """As the script would have answered, or x for a key that needs it."""
        if ErrorReply in map(type, values):
            self._enough *= 2  # each shows in the server's count of errors
        elif max(map(len, values)) <= _SMALL_BYTES and min(times) > -2 and max(times) < _LATEST_MS:
            return values, times
        return [
            [b"g"] if at_ms == -2 else value if _is_small(value) and at_ms < _LATEST_MS else [b"x"]
            for value, at_ms in zip(values, times, strict=True)
        ], times

    def _too_big(self, key: Held, size: int, outcome: Outcome) -> None:
        if size <= self._limit.largest:
            key.size = size
            outcome.again.append(key)
        elif self._limit.support.lacking:
            outcome.failed[self._limit.denial(size)] += 1
        else:
            key.checked_at = time.monotonic()
            outcome.in_pieces.append(key)


def _is_small(value: Reply) -> bool:
    return type(value) is bytes and len(value) <= _SMALL_BYTES


def _fingerprint(dump: bytes) -> bytes:
    if len(dump) <= _LONGEST_PLAIN_PAYLOAD:
        return dump
    return hashlib.sha1(dump, usedforsecurity=False).hexdigest().encode()


class WouldSaveIds(Inspect):
    """For a dry run: holds back the ids that `SaveValues` would leave whole."""

    def __init__(
        self, conditions: Conditions, limit: SizeLimit, id_of: Callable[[bytes], bytes]
    ) -> None:
        super().__init__(conditions.needs | limit.needs, conditions)
        self._limit, self._id_of = limit, id_of

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        found, staying = self.read(keys, replies)[0], dict[bytes, str]()
        facts = dict(zip(found.keys, found.facts(), strict=True))
        for _, of_id in groupby(found.keys, self._id_of):
            sizes = {key: facts[key].size for key in of_id}
            if len(sizes) > 1 and (size := max(sizes.values())) > self._limit.largest:
                staying |= dict.fromkeys(sizes, self._limit.id_refusal(size))
        onward = [key for key in keys if key not in staying]
        return Outcome(failed=Counter(staying.values()), onward=onward)


class SkipSaved(Local):
    def __init__(self, saved: SeenKeys) -> None:
        self._saved = saved

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        if not (saved := self._saved.repeats(keys)):
            return Outcome(onward=keys)
        onward = [key for key in keys if key not in saved]
        return Outcome(skipped={ALREADY_SAVED: len(saved)}, onward=onward)


class CountSaved(Local):
    """A key counts, and the cursor passes it, only once it is on disk."""

    def __init__(self, backup: BackupWriter) -> None:
        self._backup = backup
        self.sync = backup.sync

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        return Outcome(changed=len(keys))

    def release(self, keys: list[bytes]) -> None:
        cancel_saved(self._backup, keys)


class SaveTtls(TtlScript):
    def __init__(self, conditions: Conditions, change: TtlChange, backup: BackupWriter) -> None:
        super().__init__("plan_expiry", conditions, change)
        self._backup = backup

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        flat, saved = list(chain.from_iterable(replies)), []
        letters = b"".join(flat[::3]).decode()
        olds, news = flat[1::3], flat[2::3]
        for key, letter, old, new in zip(all_held(keys), letters, olds, news, strict=True):
            if letter == "c":
                key.expires_at_ms, key.payload = old, b"%d" % new
                saved.append(key)
        onward = save(self._backup, saved, [key.payload for key in saved])
        return replace(self.change.outcome(letters), changed=0, onward=onward)


class _IfAsSaved(Scripted):
    writes = True

    def __init__(
        self, source: bytes, conditions: Conditions, backup: BackupWriter, *settings: int
    ) -> None:
        super().__init__(source, conditions, *settings)
        self._backup = backup
        self.sync = backup.sync

    def settle(self, keys: list[bytes], replies: list[Reply]) -> Outcome:
        letters = b"".join(replies).decode()
        outcome = Outcome.of_letters(letters, skipped={"s": UNCHANGED}, failed={"l": TOO_LATE})
        if outcome.changed == len(keys):
            outcome.absent = keys
            return outcome
        untouched: list[bytes] = []
        for key, letter in zip(map(held, keys), letters, strict=True):
            if letter in "cg":
                outcome.absent.append(key)
            if letter != "c":
                untouched.append(key)
            if letter == "x":
                self._save_again(key, outcome)
        self.release(untouched)
        return outcome

    def _save_again(self, key: Held, outcome: Outcome) -> None:
        key.tries += 1
        if key.tries < MAX_TRIES:
            outcome.again.append(key)
        else:
            outcome.failed[KEPT_CHANGING] += 1

    def release(self, keys: list[bytes]) -> None:
        cancel_saved(self._backup, keys)


class UnlinkSaved(_IfAsSaved):
    bytes_per_unit = BYTES_PER_UNIT

    def __init__(
        self,
        conditions: Conditions,
        limit: SizeLimit,
        backup: BackupWriter,
        id_of: Callable[[bytes], bytes] | None,
    ) -> None:
        self._id_of = id_of
        self._may_watch = not (id_of or limit.support.lacking)  # an id's keys must go together
        super().__init__(script("unlink_saved"), conditions, backup, limit.largest)

    def _save_again(self, key: Held, outcome: Outcome) -> None:
        """While a table is being rehashed, each read alters its dump. WATCH sees only writes."""
        if self._may_watch and key.is_table and key.tries + 1 >= MAX_TRIES:
            key.checked_at = time.monotonic()
            outcome.in_pieces.append(key)
        else:
            super()._save_again(key, outcome)

    def commands(self, keys: list[bytes]) -> list[Command]:
        """Digests stand in for the keys of an id that were not saved."""
        if not (self._id_of and held(keys[0]).digests):
            return super().commands(keys)
        ids = [list(own) for _, own in groupby(keys, self._id_of)]
        compared = [digests_of(own) | dict.fromkeys(own, b"0 s 0") for own in ids]
        return [self.evaluation(keys, compared)]

    def arguments(self, keys: list[bytes]) -> list[bytes | int]:
        saved = all_held(keys)
        payloads, times = [key.payload for key in saved], [key.expires_at_ms for key in saved]
        dumps = b"".join([b"1" if key.is_dump else b"0" for key in saved])
        dumps = dumps if b"1" in dumps else b""
        ids = map(self._id_of, keys) if self._id_of else ()
        joined = b"".join([b"1" if id == following else b"0" for id, following in pairwise(ids)])
        longest = max(map(len, payloads))
        return [longest, dumps, joined, *payloads, *(times if max(times) >= 0 else ())]


class SetSavedTtl(_IfAsSaved):
    def __init__(self, conditions: Conditions, change: TtlChange, backup: BackupWriter) -> None:
        super().__init__(script("swap_expiry"), conditions, backup, 0)
        self._retiming = change

    def arguments(self, keys: list[bytes]) -> list[bytes | int]:
        return [each for n in map(held, keys) for each in (b"%d" % n.expires_at_ms, n.payload)]

    def growth_bytes(self, keys: list[bytes]) -> int:
        return self._retiming.growth_bytes(len(keys))

"""The commands that work inside keys. What is left to do is a set of entries, each with its key."""

import time

from chaos_app import NO_TTL, Entry
from chaos_commands import Command, enforcing
from chaos_servers import patiently

BOX = b"box:"


class InsideKeys(Command):
    def __init__(self, app, dice):
        super().__init__(app)
        self.due = set()
        self._write_boxes(dice, [*[8] * 40, 250])

    def new_box(self, dice, key, size):
        """Its type, its value, the entries that are to go, and the commands that write it."""
        raise NotImplementedError

    def _write_boxes(self, dice, sizes):
        keys = self.app.new_keys(dice, BOX, len(sizes))
        for key, size in zip(keys, sizes, strict=True):
            type, value, due, commands = self.new_box(dice, key, size)
            (node,) = [node for node, own in self.app.servers.by_primary([key]).items() if own]
            for words in commands:
                patiently(lambda: node.call(*words))  # noqa: B023
            self.app.written[key] = Entry(type, value, NO_TTL)
            self.due.update((key, entry) for entry in due)

    def write_more(self, dice):
        self._write_boxes(dice, [8] * 10)

    def most_matches(self):
        return 2 * len(self.due)  # what a lost batch did not remove is counted again

    def left(self, ttls):
        found = self.app.contents()
        return {(key, each) for key, each in self.due if key in found and each in found[key].value}

    def may_differ(self, key, found):
        """Only entries that are due have gone, and the rest are as they were, with no gap."""
        if not key.startswith(BOX):
            return False
        written = self.app.written[key]
        value = found.value if found else type(written.value)()
        if not all((key, each) in self.due for each in written.value if each not in value):
            return False
        if isinstance(value, dict):
            return value.items() <= written.value.items()
        return value == written.value[len(written.value) - len(value) :]


class Trim(InsideKeys):
    TYPES = (b"list", b"zset", b"stream")
    LENGTHS = (1, 3)

    def __init__(self, app, dice):
        self._length = dice.choice(self.LENGTHS)
        self.words = ["trim", "box:*", "--max-length", self._length, "--keep", "tail"]
        self.words += ["--older-than", "1d", "--score-unit", "seconds"]
        super().__init__(app, dice)

    def new_box(self, dice, key, size):
        type, now = dice.choice(self.TYPES), int(time.time())
        old = dice.randrange(size)
        times = [now - 200_000 * (n < old) + n for n in range(size)]
        value = names = [b"%d-0" % (1000 * each) for each in times]
        due = max(size - self._length, 0 if type == b"list" else old)
        if type == b"list":
            commands = [["RPUSH", key, *names]]
        elif type == b"zset":
            value = dict(zip(names, times, strict=True))
            commands = [["ZADD", key, score, name] for name, score in value.items()]
        else:
            commands = [["XADD", key, name, "f", "v"] for name in names]
        return type, value, names[:due], commands


class TrimWithBackup(Trim):
    TYPES = (b"list", b"list", b"zset")
    LENGTHS = (0, 2)


class EnforceTrim(Trim):
    """Every key is under two rules, which trim it together."""

    POLICY = """version = 1
[[rule]]
match = "box:*"
max_length = 5
keep = "tail"
max_age = "1d"
score_unit = "seconds"
[[rule]]
match = "box:?*"
max_length = {}
keep = "tail"
"""

    def __init__(self, app, dice):
        super().__init__(app, dice)
        self.words = enforcing(self.POLICY.format(self._length))


class EnforceTrimWithBackup(EnforceTrim):
    TYPES = TrimWithBackup.TYPES


class PruneSets(InsideKeys):
    def __init__(self, app, dice):
        self.words = ["members", "--keys", "box:*", "--dangling", "{}", "--delete", "--missing-ok"]
        super().__init__(app, dice)

    def new_box(self, dice, key, size):
        dead = self.app.new_keys(dice, b"session:", size)
        live = dice.sample(sorted(self.selected()), dice.choice([0, size // 2]))
        if dice.random() < 0.5:
            return b"set", dict.fromkeys(dead + live), dead, [["SADD", key, *dead, *live]]
        value = {member: dice.uniform(-1e12, 1e12) for member in dead + live}
        pairs = [each for member, score in value.items() for each in (repr(score), member)]
        return b"zset", value, dead, [["ZADD", key, *pairs]]


class EnforceDangling(PruneSets):
    def __init__(self, app, dice):
        super().__init__(app, dice)
        policy = 'version = 1\n[[rule]]\nmatch = "box:*"\ndangling = "{}"'
        self.words = [*enforcing(policy), "--missing-ok"]


class RestoreEntries(Command):
    is_undo = True
    scans = False

    def __init__(self, done, backup):
        super().__init__(done.app)
        self.words, self._done = ["restore", backup], done
        self.may_differ, self.write_more = done.may_differ, done.write_more
        self.most_matches = done.most_matches

    def left(self, ttls):
        return self._done.due - self._done.left(ttls)

    def inexact(self, found):
        boxes = [key for key in self.app.written if key.startswith(BOX)]
        return {key: how for key in boxes if (how := self.difference(key, found.get(key)))}

"""The commands that a seed can draw, each with what it may change and what it must."""

import os
import time
from pathlib import Path

from chaos_app import DOCUMENT_BYTES, INDEX, KEPT, NO_TTL, stray
from chaos_servers import patiently

HOUR_MS = 3_600_000
# Used memory also moves with connections, buffers, scripts and restarts.
MEMORY_SLACK_BYTES = 1_500_000
SESSIONS = ["session:*", "--exclude", "session:keep:*"]


def is_our_ttl(ttl_ms):
    """keysweep sets eight hours, and the application days."""
    return 7 * HOUR_MS < ttl_ms < 9 * HOUR_MS


def matches(key):
    return key.startswith(b"session:") and not key.startswith(KEPT)


def enforcing(text):
    policy = Path(os.environ["KEYSWEEP_STATE_DIR"]).with_name("policy.toml")
    policy.write_text(text)
    return ["enforce", "--policy", policy]


class Command:
    is_undo = False
    scans = True
    empties_index = False
    rate = 70  # keys a second: a run lasts for several faults
    is_repeatable = True  # a key that is met again does not change again
    wraps_round = True  # --resume covers keys that were written since the first invocation

    def __init__(self, app):
        self.app = app
        self.unreviewed = set()  # matching keys of a shape that the plan does not show

    def selects(self, key):
        return matches(key)

    def selected(self):
        return set(filter(self.selects, self.app.written))

    def most_matches(self):
        return sum(map(matches, self.app.written))

    def left(self, ttls):
        """The keys that this invocation has yet to handle, given every key's PTTL."""
        raise NotImplementedError

    def open(self, ttls):
        """The keys that it may yet handle."""
        return self.left(ttls)

    def wrong_keys(self, found):
        """What differs from the application's writes, in a way that the command may not cause."""
        written, found = self.app.written, self.by_old_names(found)
        wrong = dict.fromkeys(found.keys() - written.keys(), "was never written")
        for key in written:
            difference = self.difference(key, found.get(key))
            if difference and (key in self.unreviewed or not self.may_differ(key, found.get(key))):
                wrong[key] = difference
        return wrong

    def by_old_names(self, found):
        return found

    def difference(self, key, found):
        written = self.app.written[key]
        if found is None:
            return "is missing"
        if key == INDEX and found.value != written.value:
            return f"differs in {len(dict(found.value.items() ^ written.value.items()))} members"
        if found[:2] != written[:2]:
            return "has another value"
        if not self.app.has_its_expiry_time(key, found):
            return f"expires at {found.expiry_ms}, not {written.expiry_ms}"
        return None

    def may_differ(self, key, found):
        raise NotImplementedError

    def write_more(self, dice):
        """Between invocations: new matching keys, and old ones written anew."""
        keys = self.app.new_keys(dice, b"session:", 60) + dice.sample(sorted(self.selected()), 20)
        self.app.create(dice, keys)
        return keys


class Delete(Command):
    def __init__(self, app, dice):
        super().__init__(app)
        self._no_ttl = dice.random() < 0.3
        self.words = ["delete", *SESSIONS, *["--no-ttl"] * self._no_ttl]

    def selects(self, key):
        return matches(key) and (not self._no_ttl or self.app.written[key].expiry_ms == NO_TTL)

    def left(self, ttls):
        return self.selected() & ttls.keys()

    def may_differ(self, key, found):
        return found is None and self.selects(key)


class DeleteUntilMemory(Command):
    """Any of the matches may go, but on each primary only as many as its goal takes."""

    rate = 30

    def __init__(self, app, dice):
        super().__init__(app)
        used, keys = app.servers.used_memory(), app.servers.by_primary(self.selected())
        lowest = max(used[node] - len(keys[node]) * DOCUMENT_BYTES for node in used)
        self._goal = int(lowest + dice.uniform(0.3, 0.5) * (max(used.values()) - lowest))
        self.words = ["delete", *SESSIONS, "--until-memory", f"{self._goal}B"]

    def open(self, ttls):
        return self.selected() & ttls.keys()

    def left(self, ttls):
        servers = self.app.servers
        keys = patiently(lambda: servers.by_primary(self.open(ttls)))
        limit = self._goal + MEMORY_SLACK_BYTES
        return {
            k for node, used in servers.used_memory().items() if used > limit for k in keys[node]
        }

    def may_differ(self, key, found):
        return found is None and self.selects(key)

    def wrong_keys(self, found):
        wrong, servers = super().wrong_keys(found), self.app.servers
        gone = servers.by_primary(sorted(self.selected() - found.keys()))
        for node, used in servers.used_memory().items():
            least = min([self._goal, *self.app.memory_after_moves[node]])
            needless = max(0, least - MEMORY_SLACK_BYTES - used) // DOCUMENT_BYTES
            how = f"went, with used memory {self._goal - used:,} bytes below the goal"
            wrong |= dict.fromkeys(gone[node][:needless], how)
        return wrong


class Indexed(Command):
    """A key stays selected even if keysweep takes it out of the index too early."""

    scans = False

    def select_by_index(self, dice):
        app, words = self.app, ["--index", INDEX.decode()]
        members = [key for key in app.written if matches(key) and dice.random() < 0.9]
        members += app.new_keys(dice, b"session:", 5)  # members that are no key
        if dice.random() < 0.5:  # else a delete leaves the index empty, and so deletes it
            members += [key for key in app.written if key.startswith(KEPT)]
            words += SESSIONS
        app.start_index(dice, members)
        return words

    def selects(self, key):
        return super().selects(key) and key in self.app.written[INDEX].value

    def most_matches(self):
        return len(self.app.written[INDEX].value) + len(self.app.unindexed)

    def write_more(self, dice):
        self.app.add_to_index(dice, super().write_more(dice))


class DeleteIndexed(Indexed):
    empties_index = True

    def __init__(self, app, dice):
        super().__init__(app)
        self.words = ["delete", *self.select_by_index(dice)]

    def left(self, ttls):
        return self.selected() & ttls.keys()

    def may_differ(self, key, found):
        if key != INDEX:
            return found is None and self.selects(key)
        written, members = self.app.written[INDEX].value, found.value if found else {}
        return (
            members.items() <= written.items()
            and all(map(self.selects, written.keys() - members.keys()))
            and (found is None or self.app.has_its_expiry_time(INDEX, found))
        )


class Expire(Command):
    def __init__(self, app, dice):
        super().__init__(app)
        ttl, at = ["--ttl", "8h"], ["--at", int(time.time()) + 8 * 3600]
        when = dice.choice([ttl, ttl, at])
        self._always = dice.random() < 0.5
        self.words = ["expire", *SESSIONS, *when, *["--always"] * self._always]
        self.is_repeatable = not self._always
        self.wraps_round = not (self._always and when is ttl)

    def selects(self, key):
        return matches(key) and (self._always or self.app.written[key].expiry_ms == NO_TTL)

    def left(self, ttls):
        due = self.selected() - self.app.given_ttl - self.app.created
        return {key for key in due & ttls.keys() if not is_our_ttl(ttls[key])}

    def may_differ(self, key, found):
        return (
            self.selects(key)
            and found is not None
            and found[:2] == self.app.written[key][:2]
            and is_our_ttl(found.expiry_ms - time.time() * 1000)
        )


class ExpireIndexed(Indexed, Expire):
    def __init__(self, app, dice):
        super().__init__(app, dice)
        self.words[1 : 1 + len(SESSIONS)] = self.select_by_index(dice)


class Enforce(Command):
    """One rule deletes some of the sessions, and another limits the TTL of the rest."""

    DELETED = b"session:{1"
    POLICY = """version = 1
protected = ["user:*"]
[[rule]]
match = "session:*"
except = ["session:keep:*"]
max_ttl = "8h"
[[rule]]
match = "session:{1*"
delete = true
"""

    def __init__(self, app, dice):
        super().__init__(app)
        self.words = enforcing(self.POLICY)

    def left(self, ttls):
        due = self.selected() & ttls.keys()
        timed = due - self.app.given_ttl - self.app.created
        deleted = {key for key in due if key.startswith(self.DELETED)}
        return deleted | {key for key in timed if not is_our_ttl(ttls[key])}

    def may_differ(self, key, found):
        if key.startswith(self.DELETED):
            return found is None
        return Expire.may_differ(self, key, found)


class Rename(Command):
    """Mostly to names that its pattern matches too. In a cluster, only keys with a hash tag."""

    def __init__(self, app, dice):
        super().__init__(app)
        self._old, self._new = dice.choice(
            [(b"", b"session:v2:"), (b"session:", b"session:v2:"), (b"session:", b"")]
        )
        self._tag = b"{" if app.servers.name == "cluster" else b""
        self._no_ttl = dice.random() < 0.3
        pattern = "session:*{*" if self._tag else "session:*"
        self.words = ["rename", pattern, *SESSIONS[1:], *["--no-ttl"] * self._no_ttl]
        self.words += ["--from", self._old.decode(), "--to", self._new.decode()]

    def selects(self, key):
        is_filtered = self._no_ttl and self.app.written[key].expiry_ms != NO_TTL
        return matches(key) and self._tag in key and not is_filtered

    def left(self, ttls):
        return self.selected() & ttls.keys()

    def by_old_names(self, found):
        """A key that is under both names, or was renamed twice, stays one that was not written."""
        old = {self._new + key[len(self._old) :]: key for key in self.selected() - found.keys()}
        return {old.get(key, key): entry for key, entry in found.items()}

    def may_differ(self, key, found):
        return False

    def write_more(self, dice):
        """No old name is written again: its new one would be taken."""
        self.app.create(dice, self.app.new_keys(dice, b"session:", 60))


class Restore(Command):
    """Afterwards every key is as the application last wrote it."""

    is_undo = True
    scans = False

    def __init__(self, done, backup):
        super().__init__(done.app)
        self.words = ["restore", backup]
        self.selects, self.write_more = done.selects, done.write_more
        self.most_matches = done.most_matches
        self.by_old_names = done.by_old_names

    def left(self, ttls):
        return {key for key in self.selected() if key not in ttls or is_our_ttl(ttls[key])}

    def may_differ(self, key, found):
        # `inexact` judges these, at the end.
        return key == INDEX or self.selects(key)

    def wrong_keys(self, found):
        """A key that was saved and then moved, with its delete undone or cut off, is in both."""
        copies = {stray(key, db) for key, db in self.app.moved_from.items()}
        return super().wrong_keys({key: found[key] for key in found.keys() - copies})

    def inexact(self, found):
        keys = self.selected() | self.app.written.keys() & {INDEX}
        if INDEX in found:  # likewise, a member that was saved before the application removed it
            members = {m: s for m, s in found[INDEX].value.items() if m not in self.app.unindexed}
            found = found | {INDEX: found[INDEX]._replace(value=members)}
        return {key: how for key in keys if (how := self.difference(key, found.get(key)))}

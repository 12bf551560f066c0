"""The commands that a seed can draw, each with what it may change and what it must."""

import time

from chaos_app import INDEX, KEPT, NO_TTL

HOUR_MS = 3_600_000
SESSIONS = ["session:*", "--exclude", "session:keep:*"]


def is_our_ttl(ttl_ms):
    """keysweep sets eight hours, and the application days."""
    return 7 * HOUR_MS < ttl_ms < 9 * HOUR_MS


def matches(key):
    return key.startswith(b"session:") and not key.startswith(KEPT)


class Command:
    is_undo = False
    scans = True
    is_repeatable = True  # a key that is met again does not change again
    wraps_round = True  # --resume covers keys that were written since the first invocation

    def __init__(self, app):
        self.app = app

    def selects(self, key):
        return matches(key)

    def selected(self):
        return set(filter(self.selects, self.app.written))

    def most_matches(self):
        return sum(map(matches, self.app.written))

    def left(self, ttls):
        """The keys that this invocation has yet to handle, given every key's PTTL."""
        raise NotImplementedError

    def wrong_keys(self, found):
        """What differs from the application's writes, in a way that the command may not cause."""
        written = self.app.written
        wrong = dict.fromkeys(found.keys() - written.keys(), "was never written")
        for key in written:
            difference = self.difference(key, found.get(key))
            if difference and not self.may_differ(key, found.get(key)):
                wrong[key] = difference
        return wrong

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


class DeleteIndexed(Command):
    """A key stays selected even if keysweep takes it out of the index too early."""

    scans = False

    def __init__(self, app, dice):
        super().__init__(app)
        self.words = ["delete", "--index", INDEX.decode()]
        members = [key for key in app.written if matches(key) and dice.random() < 0.9]
        members += app.new_keys(dice, b"session:", 5)  # members that are no key
        if dice.random() < 0.5:  # else the index ends up empty, and so is deleted
            members += [key for key in app.written if key.startswith(KEPT)]
            self.words += SESSIONS
        app.start_index(dice, members)

    def selects(self, key):
        return matches(key) and key in self.app.written[INDEX].value

    def most_matches(self):
        return len(self.app.written[INDEX].value)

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

    def write_more(self, dice):
        self.app.add_to_index(dice, super().write_more(dice))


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


class Restore(Command):
    """Afterwards every key is as the application last wrote it."""

    is_undo = True
    scans = False

    def __init__(self, done, backup):
        super().__init__(done.app)
        self.words = ["restore", backup]
        self.selects, self.write_more = done.selects, done.write_more
        self.most_matches = done.most_matches

    def left(self, ttls):
        return {key for key in self.selected() if key not in ttls or is_our_ttl(ttls[key])}

    def may_differ(self, key, found):
        return key == INDEX or self.selects(key)  # `inexact` judges these, at the end

    def inexact(self, found):
        keys = self.selected() | self.app.written.keys() & {INDEX}
        return {key: how for key in keys if (how := self.difference(key, found.get(key)))}

"""Asking the server whether a list was read as it was meant.

A row that is misread counts as already gone, so the run would exit 0 with its key still there.
"""

import math
import time
from collections.abc import Container
from itertools import chain

from keysweep.actions.looking import Inspect, Listing
from keysweep.client.link import ErrorReply
from keysweep.engine.looking import of_own_slots
from keysweep.engine.run import Run
from keysweep.engine.session import Session
from keysweep.engine.shard import Job
from keysweep.errors import FailedError, RefusedError
from keysweep.keys.conditions import Conditions
from keysweep.keys.selection import Selection
from keysweep.pace.quota import Quota
from keysweep.sources.keyspace import Keyspace
from keysweep.storage import known_lists
from keysweep.storage.doubtful_rows import DoubtfulRows, Group, Row

_ALMOST_NOTHING = 10  # one row in this many
_MAX_DATABASES = 16


class ListCheck:
    def __init__(self, session: Session, selection: Selection, listed: Container[bytes]) -> None:
        self.proven: list[str] = []  # what a second run can no longer find out after a delete
        self._session = session
        self._access = session.topology.access
        self._selection = selection
        self._listed = listed
        self._has_scanned = False

    def forms(self, rows: DoubtfulRows) -> None:
        """A group is followed until one of its rows is a key, or another reading of one is."""
        identities = {g: repr((self._access.identity, rows.digest(g))) for g in rows.groups}
        left = {g: rows.batches(g) for g in rows.groups if not known_lists.is_known(identities[g])}
        while batches := {g: batch for g in left if (batch := next(left[g], None))}:
            every_row = chain.from_iterable(batches.values())
            asked = list({key for row in every_row for key in (row.key, *row.other_readings)})
            keys = self._existing(asked)
            for group, batch in batches.items():
                if self._holds_keys(group, batch, keys):
                    self.proven.append(identities[group])
                    del left[group]
            asked.clear()  # a finished run refers to them until the garbage collector frees it
            keys.clear()

    def _holds_keys(self, group: Group, batch: list[Row], keys: set[bytes]) -> bool:
        form = group.form
        found = sum(row.key in keys for row in batch)
        misread = [row.line for row in batch if row.key not in keys and self._misses(row, keys)]
        if not misread:
            return found > 0
        if len(misread) >= found * (_ALMOST_NOTHING if form.is_common_in_keys else 1):
            raise RefusedError(
                f"line {misread[0]:,} of the list {form.description}, and is not a key as it "
                f"stands; {form.advice}. If the line is right, its key is gone: remove the line"
            )
        self._session.note(
            f"Line {misread[0]:,} of the list is not a key, though a part of it is. It is read as "
            "it stands, because other lines of the same form are keys."
        )
        return True

    def _misses(self, row: Row, keys: set[bytes]) -> bool:
        meant = self._selection.pick(row.other_readings & keys)
        return any(key not in self._listed for key in meant)

    def _existing(self, keys: list[bytes]) -> set[bytes]:
        """By TYPE; or else by one scan, for a user who has only +scan and +unlink."""
        session = self._session
        found: set[bytes] = set()
        if not self._has_scanned:
            actions = [Inspect(frozenset(), Conditions()), Listing(list, found.update)]
            if not self._refusal(Job(of_own_slots(keys), lambda _: actions, session.slots)):
                return found
            self._has_scanned = True
            session.note("TYPE is denied, so checking the list took a scan; allow it (+type).")
            if not self._refusal(self._scan(set(keys), found)):
                return found
        raise RefusedError(
            "some rows of the list could be read in more than one way, and this user may not ask "
            "which is a key; allow TYPE (+type), or put double quotes round each key"
        )

    def _scan(self, keys: set[bytes], found: set[bytes]) -> Job:
        everything = Keyspace(Selection())
        everything.slots = self._session.slots
        return everything.job(lambda _: [Listing(list, lambda page: found.update(keys & {*page}))])

    def _refusal(self, job: Job) -> FailedError | None:
        session = self._session
        # A run that fails requests its own stop, which must not end the command.
        run = Run(session, job, Quota(None, None, time.monotonic()), session.stop.within(math.inf))
        run.drive()
        session.stop.sleep_until(0)
        if not (run.is_complete or run.failure):
            raise FailedError("cannot check the list, because a server is away; try again later")
        return run.failure

    def database(self, sample: list[bytes], digest: str) -> None:
        """A list names no database, so it may have been made from another one."""
        node, db = self._session.snapshot.nodes[0], self._access.db
        others = sorted(node.keys_by_database.keys() - {db})[:_MAX_DATABASES]
        identity = repr((self._access.identity, digest))
        if self._session.topology.is_cluster or not (sample and others):
            return
        if known_lists.is_known(identity):
            return
        counts = self._counts(sample, [db, *others])
        best = max(others, key=lambda other: counts.get(other, 0))
        here, there = counts.get(db), counts.get(best, 0)
        if here is None or not there:
            return
        found = (
            f"{there} of {len(sample)} keys sampled from the list are in db {best}, "
            f"and {here} in db {db}"
        )
        if there < here * _ALMOST_NOTHING:
            self.proven.append(identity)
        elif self._access.is_db_named:
            self._session.note(f"The list may be for another database: {found}.")
        else:
            raise RefusedError(f"{found}; say which database the list is for, with -n")

    def _counts(self, sample: list[bytes], databases: list[int]) -> dict[int, int]:
        """Over a connection of its own, so that no change can follow a SELECT."""
        address = self._session.snapshot.nodes[0].address
        link = self._session.topology.inspect("other databases", address).link
        counts = {}
        try:
            for db in databases:
                self._session.stop.sleep_until(0)
                chosen, *types = link.ask((b"SELECT", db), *((b"TYPE", key) for key in sample))
                answers = [reply for reply in types if not isinstance(reply, ErrorReply)]
                if isinstance(chosen, ErrorReply) or not answers:
                    break
                counts[db] = len(answers) - answers.count(b"none")
        finally:
            link.close()
        return counts

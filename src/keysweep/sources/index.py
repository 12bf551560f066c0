"""The keys that are the members of a set or sorted set."""

import math
import re
import time
from collections import Counter
from collections.abc import Iterator

from keysweep.actions import Action
from keysweep.actions.indexing import Index, unindexing_in_cluster
from keysweep.actions.looking import Inspect
from keysweep.client.node import Node
from keysweep.engine import looking
from keysweep.engine.listing import listing_job, no_checks
from keysweep.engine.reporting import Reporter
from keysweep.engine.run import Run
from keysweep.engine.session import Session
from keysweep.errors import FailedError, RefusedError
from keysweep.keys.conditions import Conditions, Facts
from keysweep.keys.quoting import show
from keysweep.keys.selection import Selection
from keysweep.pace.quota import Quota
from keysweep.sources.listed import Listed
from keysweep.sources.members import Members
from keysweep.storage.backup_writer import BackupWriter

_ENOUGH_KEYS = 50
_FEW = 0.05  # of the members; so few can be keys by chance, as `1` or `admin` might
_MANY = 0.2
_TRIED_MEMBERS = 40
_TRIED_FORMS = 40
_SAMPLE_KEYS = 2000
_LOOK_S = 0.5
_SEGMENT = re.compile(rb"[^:/|]+")

_Form = tuple[bytes, bytes]  # what stands before and after an id in its key


class IndexMembers(Listed):
    whole = "the index"

    def __init__(self, selection: Selection) -> None:
        super().__init__(selection)
        assert selection.index is not None
        self.holds_keys = False  # else its members may be ids, and must not be removed
        self._members = Members(selection.index, Selection(), (b"set", b"zset"))

    @property
    def reach(self) -> int:
        return self.slots | self._members.slots

    @property
    def is_empty(self) -> bool:
        return not self._spool.count

    def open(self, session: Session) -> None:
        self._members.open(session)
        with listing_job(self._members, no_checks, self._add) as job:
            run = Run(session, job, Quota(None, None, time.monotonic()), session.stop)
            run.drive()
        result = Reporter(session, run, None).result()
        if result.status != "complete":
            if not run.failure:
                session.stop.sleep_until(0)
            raise FailedError(f"cannot read the index {show(self._members.key)}: {result.reason}")
        self._spool.seal()
        if not self.is_empty:
            self.holds_keys = self._has_keys(session)
            if not self.holds_keys:
                self._refuse_ids(session)

    def _has_keys(self, session: Session) -> bool:
        """It reads on until it has found enough keys, which for most indexes is at once."""
        seen: Counter[bool] = Counter()  # by whether the member is a key

        def is_key(name: bytes, facts: Facts) -> None:
            seen[True] += 1

        def checks(node: Node) -> list[Action]:
            return [Inspect(frozenset(), Conditions(), is_key, gone=lambda _: seen.update([False]))]

        found = looking.walk_briefly(session, self, math.inf, at_most=_ENOUGH_KEYS, checks=checks)
        is_namespaced = any(b":" in name for name in found.weights)
        return is_namespaced or seen[True] > _FEW * seen.total()

    def _refuse_ids(self, session: Session) -> None:
        members = self._spool.sample(_TRIED_MEMBERS)
        forms = list(dict.fromkeys(self._forms(session)))[:_TRIED_FORMS]
        tried = {form: [member.join(form) for member in members] for form in forms}
        keys = [key for each in tried.values() for key in each]
        facts = looking.facts_of(session, keys, frozenset(), 4 * _LOOK_S)
        for (before, after), each in tried.items():
            if sum(bool(facts.get(key)) for key in each) > _MANY * len(members):
                raise RefusedError(
                    f"the members of {show(self._members.key)} are not keys, but keys such as "
                    f"{show(before + b'<member>' + after)} exist, so they look like ids. Nothing "
                    "was changed. List them with `keysweep members`, make whole keys of them, "
                    "and give those to --keys-from"
                )

    def _forms(self, session: Session) -> Iterator[_Form]:
        """From the index's own name, and then from the commonest keys on the server."""
        index = self._members.key
        for segment in _SEGMENT.finditer(index + b":_"):
            if segment.start():
                yield (index + b":")[: segment.start()], b""
        forms: Counter[_Form] = Counter()
        try:
            for key in looking.sample(session, _SAMPLE_KEYS, _LOOK_S):
                for segment in _SEGMENT.finditer(key[:1000]):
                    forms.update(
                        {
                            (key[: segment.start()], b""),
                            (key[: segment.start()], key[segment.end() :]),
                        }
                    )
        except FailedError:
            return  # the user may not SCAN
        yield from (form for form, _ in forms.most_common(_TRIED_FORMS) if any(form))

    def index(self, backup: BackupWriter | None) -> Index:
        assert self._members.collection
        return Index(self._members.key, self._members.collection.remove == b"ZREM", backup)

    def unindexing_in_cluster(
        self, session: Session, node: Node, backup: BackupWriter | None
    ) -> list[Action]:
        assert node.myself
        channel = session.side_channel(node, self._members.slots.bit_length() - 1)
        return unindexing_in_cluster(self.index(backup), channel, node.myself.importing)

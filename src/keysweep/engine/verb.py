"""What makes one changing command differ from another."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from keysweep.actions import Action
from keysweep.actions.looking import Protect, Spared
from keysweep.client.node import Node
from keysweep.client.probes import is_info_denied, may_script
from keysweep.engine.events import Preview
from keysweep.engine.listing import inspecting
from keysweep.engine.scope import Scope
from keysweep.engine.session import Session
from keysweep.engine.shard import Job
from keysweep.errors import RefusedError
from keysweep.keys.conditions import Fact, Facts
from keysweep.keys.policy import Protection
from keysweep.keys.quoting import show
from keysweep.storage.backup_format import Header, Kind
from keysweep.storage.backup_writer import BackupWriter


class Verb(ABC):
    name: str  # with the target and scope, what makes two runs the same run
    needs: frozenset[Fact] = frozenset()  # for `spares`
    needs_preview = False  # even if nobody looks at it
    converges = False  # a second pass finds only keys that are new
    is_repeatable = True  # a key that is handled twice ends up as if it had been handled once
    removes = False  # keys or members, and so frees memory
    cost = 1.5  # of changing a key, in units of scanning one; only for the expected time
    protection = Protection([])
    backup_path: Path | None = None
    backup_kind: Kind = "values"
    backup: BackupWriter | None = None

    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def spares(self, name: bytes, facts: Facts) -> Spared | None:
        """Why the change would leave a selected key alone; for previews and dry runs."""
        return None

    def rehearsal(self, session: Session, node: Node) -> list[Action]:
        """Read-only actions that pass on just the names that `actions` would change."""
        return inspecting(self.scope, self.needs, self.spares)

    @abstractmethod
    def actions(self, session: Session, node: Node) -> list[Action]: ...

    def respect(self, protection: Protection) -> None:
        """Selected keys that are protected will be spared. Any other change to one is refused."""
        key = self.scope.container
        if self.removes and key is not None and protection.covers(key):
            raise RefusedError(f"the policy protects {show(key)}, which this would change")
        if self.scope.names_are_keys:
            self.protection = protection

    def guarded(self, actions: list[Action]) -> list[Action]:
        return [Protect(self.protection), *actions] if self.protection.patterns else actions

    def prepare(self, session: Session, plan: dict[str, int]) -> None:  # noqa: B027
        """Called before the preview. It may refuse. `plan` is kept for `--resume`."""

    @property
    def changes_index(self) -> bool:
        """Whether there is work to do on an index, even if no key changes."""
        return False

    def index_job(self, session: Session) -> Job | None:
        """That work, where it waits until every key is done."""
        return None

    def admit(self, node: Node) -> None:  # noqa: B027
        """Refuse a primary on which the change cannot be made safely. Not for dry runs."""

    def plan(self, session: Session, preview: Preview, plan: dict[str, int]) -> Preview:
        """Settle what depends on the preview. `plan` is kept for `--resume`."""
        return preview

    @contextmanager
    def saving(self, session: Session, run_id: str, *, resume: bool) -> Iterator[None]:
        if not self.backup_path:
            yield
            return
        node, db = session.snapshot.nodes[0], session.topology.access.db
        server = f"{node.product} at {node.address}"
        header = Header(self.backup_kind, db, run_id, server, int(time.time()))
        self.backup = BackupWriter(self.backup_path, header, resume=resume)
        try:
            yield
        finally:
            self.backup.close()


def require_scripting(node: Node, what: str) -> None:
    if not may_script(node.link):
        raise RefusedError(
            f"{what} must check and change a key in one step, and {node.address} allows "
            "this user no scripts (+eval +evalsha)"
        )


def require_memory_metrics(node: Node, what: str) -> None:
    if not node.info and is_info_denied(node.link):
        raise RefusedError(
            f"{what} takes memory, and without INFO keysweep cannot tell whether that would make "
            f"{node.address} evict other keys; allow this user INFO (+info)"
        )

"""`keysweep.flush`."""

from dataclasses import replace

from keysweep.actions import Action
from keysweep.actions.deleting import Flush
from keysweep.client.access import AnyTarget, access_to
from keysweep.client.modules import count_search_indexes
from keysweep.client.node import Node
from keysweep.engine.change import Mode, carry_out
from keysweep.engine.channel import Channel
from keysweep.engine.events import Hooks, Preview, Result
from keysweep.engine.scope import Sighting
from keysweep.engine.session import Session
from keysweep.engine.sources import KnownNames, Source
from keysweep.engine.verb import Verb
from keysweep.errors import RefusedError
from keysweep.keys.policy import Protection
from keysweep.keys.selection import Selection
from keysweep.pace.settings import Pace
from keysweep.sources.keyspace import Keyspace, other_databases
from keysweep.storage.checkpoint import Walk
from keysweep.storage.policy_file import FilePath


class _Database(Keyspace):
    """Previewed like any keyspace, but each node has one thing to do."""

    def source(self, channel: Channel, walk: Walk) -> Source:
        return KnownNames([channel.node.id.encode()])

    def sight(self, session: Session, deadline: float) -> Sighting:
        return Keyspace(Selection()).sight(session, deadline)

    def why_nothing(self, session: Session, sighting: Sighting, deadline: float) -> list[str]:
        return other_databases(session)

    def __str__(self) -> str:
        return "every key in the database"


class _Flush(Verb):
    name = "flush"
    removes = True

    def respect(self, protection: Protection) -> None:
        if protection.patterns:
            raise RefusedError(
                "a flush cannot spare the keys that the policy protects; use delete --all"
            )

    def prepare(self, session: Session, plan: dict[str, int]) -> None:
        """A dry run is not refused, so it says what the real one would."""
        for node in session.snapshot.nodes:
            if risk := _risk_to_indexes(node):
                session.note(f"The flush would be refused: {risk}.")
                return

    def admit(self, node: Node) -> None:
        if risk := _risk_to_indexes(node):
            raise RefusedError(risk)

    def rehearsal(self, session: Session, node: Node) -> list[Action]:
        return [Flush(for_real=False)]

    def actions(self, session: Session, node: Node) -> list[Action]:
        return [Flush(for_real=True)]

    def plan(self, session: Session, preview: Preview, plan: dict[str, int]) -> Preview:
        return replace(preview, expected_seconds=0.0)


def _risk_to_indexes(node: Node) -> str | None:
    count, address = count_search_indexes(node.link), node.address
    if count is None:
        return (
            f"FLUSHDB drops search indexes, and {address} does not tell this user whether it has "
            "any; allow it FT._LIST (+ft._list), or use delete --all, which keeps them"
        )
    if count:
        indexes = "1 search index" if count == 1 else f"{count:,} search indexes"
        return (
            f"FLUSHDB would drop {indexes} on {address}; use delete --all, which keeps indexes, "
            "or first drop each one that FT._LIST shows with FT.DROPINDEX"
        )
    return None


def flush(
    target: AnyTarget,
    *,
    pace: Pace | None = None,
    dry_run: bool = False,
    resume: bool = False,
    policy: FilePath | None = None,
    hooks: Hooks | None = None,
) -> Result:
    """Empty the database that the target names, on every primary, with FLUSHDB ASYNC."""
    if not access_to(target).is_db_named:
        raise RefusedError("name the database to empty, with -n or in the URL, even if it is 0")
    if pace and (pace.rate or pace.max_keys):
        raise RefusedError(
            "a flush is one step, so --rate and --max-keys cannot hold; use delete --all"
        )
    verb = _Flush(_Database(Selection(all=True)))
    return carry_out(verb, target, Mode(dry_run=dry_run, resume=resume, policy=policy), pace, hooks)

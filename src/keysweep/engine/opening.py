"""Connecting for one command, and refusing servers on which its selection would be wrong."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from keysweep.client.access import Access
from keysweep.client.link import UnavailableError
from keysweep.engine.events import Hooks, Result
from keysweep.engine.idle import idle_checks
from keysweep.engine.scope import Scope
from keysweep.engine.session import Session
from keysweep.engine.stop import CANCELLED, StoppedError
from keysweep.errors import FailedError, RefusedError
from keysweep.keys.text import KeyText
from keysweep.pace.settings import Pace


@contextmanager
def opened(
    access: Access,
    scope: Scope,
    pace: Pace,
    hooks: Hooks,
    *,
    to_change: bool,
    policy_texts: Iterable[KeyText] = (),
) -> Iterator[Session]:
    """Raises StoppedError if the command is stopped before it has a run to report on."""
    encoding = access.dialer.settings.get("encoding", "utf-8")
    scope.selection.text.require_same_in(encoding, "give keys and patterns as bytes")
    for text in policy_texts:
        text.require_same_in(encoding, "use ? or * for such text in the policy's patterns")
    with Session(access, scope.reach, pace, hooks.cancel) as session:
        try:
            for node in session.snapshot.nodes:
                if to_change and not node.is_primary:
                    raise RefusedError(
                        f"{node.address} is a replica; make changes on {node.primary_address}"
                    )
                idle_checks(session, scope, node)
            scope.open(session)
            session.stop.sleep_until(0)
            yield session
        except UnavailableError as error:  # before the run, which knows how to wait
            session.stop.sleep_until(0)
            raise FailedError(f"a server was lost before the run began: {error}") from None


def stopped_early(error: StoppedError) -> Result:
    reason = f"{error} before the walk began"
    return Result(status="incomplete", reason=reason, cancelled=str(error) == CANCELLED)

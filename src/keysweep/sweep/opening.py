"""Connecting for one command, and refusing servers on which its selection would be wrong."""

from collections.abc import Iterator
from contextlib import contextmanager

from keysweep.errors import FailedError, RefusedError
from keysweep.pace.settings import Pace
from keysweep.server.access import Access
from keysweep.server.link import UnavailableError
from keysweep.sweep.events import Hooks, Result
from keysweep.sweep.idle import idle_checks
from keysweep.sweep.scope import Scope
from keysweep.sweep.session import Session
from keysweep.sweep.stop import CANCELLED, StoppedError


@contextmanager
def opened(
    access: Access, scope: Scope, pace: Pace, hooks: Hooks, *, to_change: bool
) -> Iterator[Session]:
    """Raises StoppedError if the command is stopped before it has a run to report on."""
    if scope.selection.has_wide_text and not access.writes_utf8:
        raise RefusedError("the client does not encode names as UTF-8; give the pattern as bytes")
    with Session(access, scope.reach, pace, hooks.cancel) as session:
        try:
            for node in session.survey.nodes:
                if to_change and not node.is_primary:
                    raise RefusedError(
                        f"{node.link.address} is a replica; make changes on {node.primary_address}"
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

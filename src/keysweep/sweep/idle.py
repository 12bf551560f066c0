"""What `--idle-over` must check besides the idle time that a primary reports."""

from keysweep.server.idleness import require_true_idle_times
from keysweep.server.node import Node
from keysweep.sweep.actions import Action
from keysweep.sweep.scope import Scope
from keysweep.sweep.session import Session


def idle_checks(session: Session, scope: Scope, node: Node) -> list[Action]:
    """The read-only actions that a key must pass first. It refuses a node that is unfit."""
    if (seconds := scope.selection.conditions.idle_over) is not None:
        require_true_idle_times(node, seconds, session.topology)
    return []

"""What the user names must exist: the verdict on a list or an index, before a change."""

from keysweep.operations.steps.database_change import DatabaseChange
from keysweep.operations.steps.invocation import Invocation


def require_named_keys(parts: list[DatabaseChange], invocation: Invocation) -> None:
    """Once every database is open."""

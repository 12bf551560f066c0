"""`keysweep.delete`."""

from keysweep.keys.selection import Selection, as_selection
from keysweep.pace.settings import Pace
from keysweep.server.access import AnyTarget
from keysweep.sweep.actions import Unlink, UnlinkIfType
from keysweep.sweep.change import Change, Hooks, carry_out
from keysweep.sweep.events import Result


def delete(
    target: AnyTarget,
    selection: str | bytes | Selection,
    *,
    pace: Pace | None = None,
    dry_run: bool = False,
    until_clean: bool = False,
    resume: bool = False,
    hooks: Hooks | None = None,
) -> Result:
    """UNLINK the selected keys from a live server.

    Raises RefusedError or FailedError if the sweep cannot begin. Once it has begun there is
    always a result, and only the status `complete` means that no selected key is left.
    """
    selection = as_selection(selection)
    change = Change(
        name="delete",
        selection=selection,
        action=UnlinkIfType(selection.type) if selection.type else Unlink(),
        dry_run=dry_run,
        resume=resume,
        until_clean=until_clean,
    )
    return carry_out(change, target, pace or Pace(), hooks or Hooks())

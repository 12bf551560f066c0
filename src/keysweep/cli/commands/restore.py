from pathlib import Path

import keysweep
from keysweep.cli.interrupts import interrupts
from keysweep.cli.runs import command_of, exit_code, read_selection, read_spec, run_change
from keysweep.cli.views.backup import show_backups
from keysweep.cli.views.result import show_notes
from keysweep.errors import RefusedError
from keysweep.operations.restore import Restore
from keysweep.spec.kinds import Flag, Given
from keysweep.storage.backup_folder import BackupFolder

_LIST = Flag(
    "list", help="Show the backup's source and time, and list its keys. It needs no server."
)


def _run(given: Given) -> int:
    path = Path(given["backup"])
    if given["list"]:
        if given["from_prefix"] is not None or given["to_prefix"] is not None:
            raise RefusedError("--list shows the names as they were saved; drop --from and --to")
        return _list(path, read_selection(Restore.selects, given), given)
    is_one_db = path.is_dir() and given["db"] is not None and not given["targets"]
    if is_one_db and {str(saved.db) for saved in BackupFolder(path).read()} != {given["db"]}:
        raise RefusedError(
            "each file in that folder goes back to its own database, so leave out -n; "
            "or give one of the files"
        )
    return run_change(read_spec(Restore, given), given)


def _list(path: Path, selection: keysweep.Selection, given: Given) -> int:
    hooks, is_folder = keysweep.Hooks(cancel=interrupts.cancel), path.is_dir()
    files = sorted(saved.file for saved in BackupFolder(path).read()) if is_folder else [path]
    backups = [keysweep.list_backup(file, selection, hooks=hooks) for file in files]
    try:
        with interrupts.gently():
            result = show_backups(backups, as_json=given["json"], with_places=is_folder)
    except BrokenPipeError:
        return 0  # the reader, such as `head`, has all that it wants
    show_notes(result)
    return exit_code(result)


command = command_of(Restore, _run, [_LIST])

"""Opening a backup to read it, and finding the server and database that it came from."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from keysweep.engine.job import Job
from keysweep.errors import RefusedError
from keysweep.keys.renaming import Renaming
from keysweep.keys.selection import Selection
from keysweep.sources.backup import Backup
from keysweep.sources.lists import UserList
from keysweep.sources.saved_entries import EntriesBackup
from keysweep.spec import options as opt
from keysweep.storage.backup_folder import BackupFolder, SavedDatabase
from keysweep.storage.backup_format import Header
from keysweep.storage.backup_reader import BackupFile
from keysweep.storage.fingerprint import Fingerprint, Likeness, mapping_advice, recognize
from keysweep.sweep.databases import Database, fingerprint_of


def open_backup(path: Path, selection: Selection, renaming: Renaming | None = None) -> Backup:
    """With the `keys_from` that narrows it."""
    with ExitStack() as on_failure:
        file = on_failure.enter_context(BackupFile.open(path))
        listed = None if selection.keys_from is None else UserList.read(selection)
        on_failure.pop_all()
    if file.header.kind == "entries":
        return EntriesBackup(file, listed)
    return Backup(file, listed, renaming)


class SavedDatabases:
    def __init__(self, path: Path) -> None:
        self._folder = BackupFolder(path)
        self._files: dict[int, Path] = {}  # by id(): `enforce` writes several for one database

    def databases(self, given: list[Database]) -> list[Database]:
        """`given` supplies the logins. Each file itself says which database it is for."""
        databases, sources = [], dict[tuple[str, int], str]()
        every = self._folder.read()
        servers = list({database.access.name: database for database in reversed(given)}.values())
        for saved in every:
            home = _home_of(saved, servers, every)
            access = home.access.in_database(saved.db)
            first_source = sources.setdefault((access.name, saved.db), saved.source.server)
            if first_source != saved.source.server:
                raise RefusedError(
                    f"two files of the backup are for db {saved.db} of {access.name}; "
                    "restore them one by one"
                )
            databases.append(replace(home, access=access, keys=1))
            self._files[id(databases[-1])] = saved.file
        if not databases:
            raise RefusedError(f"{self._folder.path} holds no backup")
        names = [database.access.name for database in given]
        return sorted(
            databases, key=lambda database: (names.index(database.access.name), database.access.db)
        )

    def file_of(self, database: Database) -> Path:
        return self._files[id(database)]


def _home_of(saved: SavedDatabase, servers: list[Database], every: list[SavedDatabase]) -> Database:
    """An undo must work after a restart, so the address counts where no id speaks against it."""
    source = saved.source
    home = max(servers, key=lambda database: recognize(source, database.fingerprint))
    likeness = recognize(source, home.fingerprint)
    others = (each.source for each in every if each.source.server != source.server)
    if likeness.is_proven or (
        likeness >= Likeness.RESTARTED
        and not any(recognize(other, home.fingerprint).is_proven for other in others)
    ):
        return home
    why = "which is not among the targets"
    if likeness is not Likeness.OTHER:
        why = "which now leads to another server, or to one that has restarted behind a proxy"
    raise RefusedError(
        f"the backup holds keys from {source.server}, {why}; give all of its servers with "
        f"{opt.TARGETS}. To restore a part of it, or to another server, give one of its files, "
        f"such as {saved.file}"
        + (mapping_advice(home.fingerprint) if likeness is Likeness.FORWARDED else "")
    )


def elsewhere_note(job: Job, header: Header) -> str | None:
    """A backup of names is refused elsewhere."""
    nodes, topology, now = job.target.nodes, job.target.topology, fingerprint_of(job.target)
    addresses = [node.address for node in nodes]
    addresses += [replica for node in nodes for replica in topology.replicas_of(node)]
    source = header.server.partition(" at ")[2]
    # A header has the address of one node, and not the name that the user gave.
    name = now.server if source in map(str, addresses) else source
    likeness = recognize(replace(header.source or Fingerprint(server=""), server=name), now)
    if likeness is Likeness.OTHER or header.db != topology.access.db:
        if header.kind == "names":
            raise RefusedError(
                f"this backup undoes a rename in db {header.db} of {source}. It holds no values, "
                "and here it would rename keys that the run never touched; restore it there"
            )
        return (
            f"This is not where the backup came from. It was made from db {header.db} of {source}, "
            f"and would be restored into db {topology.access.db} of {addresses[0]}."
        )
    if likeness < Likeness.UNCHECKED:
        return (
            f"This may not be where the backup came from. The server at {source} has restarted "
            "since, or that address now leads to another server."
        )
    return None

"""Finding the server and database that each file of a backup folder came from."""

from dataclasses import replace
from pathlib import Path

from keysweep.engine.job import Job
from keysweep.errors import RefusedError
from keysweep.operations.steps.identity import fingerprint_of
from keysweep.operations.steps.places import Place
from keysweep.storage.backup_folder import BackupFolder, SavedDatabase
from keysweep.storage.backup_format import Header
from keysweep.storage.fingerprint import Fingerprint, Likeness, recognize


class SavedDatabases:
    def __init__(self, path: Path) -> None:
        self._folder = BackupFolder(path)
        self._files: dict[tuple[str, int], Path] = {}

    def places(self, given: list[Place]) -> list[Place]:
        """`given` supplies the logins. Each file itself says which database it is for."""
        places = []
        every = self._folder.read()
        servers = list({place.access.name: place for place in reversed(given)}.values())
        for saved in every:
            home = _home_of(saved, servers, every)
            access = home.access.in_database(saved.db)
            if self._files.setdefault((access.name, saved.db), saved.file) != saved.file:
                raise RefusedError(
                    f"two files of the backup are for db {saved.db} of {access.name}; "
                    "restore them one by one"
                )
            places.append(replace(home, access=access, keys=1))
        if not places:
            raise RefusedError(f"{self._folder.path} holds no backup")
        names = [place.access.name for place in given]
        return sorted(places, key=lambda place: (names.index(place.access.name), place.access.db))

    def file_of(self, place: Place) -> Path:
        return self._files[place.access.name, place.access.db]


def _home_of(saved: SavedDatabase, servers: list[Place], every: list[SavedDatabase]) -> Place:
    """An undo must work after a restart, so the address counts where no id speaks against it."""
    source = saved.source
    home = max(servers, key=lambda place: recognize(source, place.fingerprint))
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
        "--targets. To restore a part of it, or to another server, give one of its files, such as "
        f"{saved.file}"
    )


def elsewhere_note(job: Job, header: Header) -> str | None:
    nodes, topology, now = job.target.nodes, job.target.topology, fingerprint_of(job.target)
    addresses = [node.address for node in nodes]
    addresses += [replica for node in nodes for replica in topology.replicas_of(node)]
    source = header.server.partition(" at ")[2]
    # A header has the address of one node, and not the name that the user gave.
    name = now.server if source in map(str, addresses) else source
    likeness = recognize(replace(header.source or Fingerprint(server=""), server=name), now)
    if likeness is Likeness.OTHER or header.db != topology.access.db:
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

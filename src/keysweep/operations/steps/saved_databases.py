"""Finding the server and database that each file of a backup folder came from."""

from dataclasses import replace
from pathlib import Path

from keysweep.engine.job import Job
from keysweep.errors import RefusedError
from keysweep.operations.steps.places import Place
from keysweep.storage.backup_folder import BackupFolder
from keysweep.storage.backup_format import Header


class SavedDatabases:
    def __init__(self, path: Path) -> None:
        self._folder = BackupFolder(path)
        self._files: dict[tuple[str, int], Path] = {}

    def places(self, given: list[Place]) -> list[Place]:
        """`given` supplies the logins. Each file itself says which database it is for."""
        places = []
        for saved in self._folder.read():
            same = [place for place in given if saved.source.has_become(place.fingerprint)]
            if not same:
                raise RefusedError(
                    f"the backup holds keys from {saved.source.server}, which is not among the "
                    "targets; give all of its servers with --targets. To restore a part of it, or "
                    f"to another server, give one of its files, such as {saved.file}"
                )
            access = same[0].access.in_database(saved.db)
            if self._files.setdefault((access.name, saved.db), saved.file) != saved.file:
                raise RefusedError(
                    f"two files of the backup are for db {saved.db} of {access.name}; "
                    "restore them one by one"
                )
            places.append(replace(same[0], access=access, keys=1))
        if not places:
            raise RefusedError(f"{self._folder.path} holds no backup")
        names = [place.access.name for place in given]
        return sorted(places, key=lambda place: (names.index(place.access.name), place.access.db))

    def file_of(self, place: Place) -> Path:
        return self._files[place.access.name, place.access.db]


def elsewhere_note(job: Job, header: Header) -> str | None:
    nodes, topology = job.target.nodes, job.target.topology
    addresses = [node.address for node in nodes]
    addresses += [replica for node in nodes for replica in topology.replicas_of(node)]
    source = header.server.partition(" at ")[2]
    if source in map(str, addresses) and header.db == topology.access.db:
        return None
    return (
        f"This is not where the backup came from. It was made from db {header.db} of {source}, "
        f"and would be restored into db {topology.access.db} of {addresses[0]}."
    )

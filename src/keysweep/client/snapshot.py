"""The way to a throwaway server that has loaded RDB files."""

from dataclasses import dataclass, replace
from typing import Any, Self

from keysweep.client.access import Access
from keysweep.client.address import Address
from keysweep.client.dial import Dialer


@dataclass(frozen=True)
class SnapshotAddress(Address):
    """Messages, results, records and metrics get the name of the file, and never the socket's."""

    name: str
    saved_at_s: int

    def __str__(self) -> str:
        return self.name


class SnapshotAccess(Access):
    @classmethod
    def of(cls, address: SnapshotAddress, db: int | None, *, is_importing: bool) -> Self:
        settings = {"db": db or 0, "redis_connect_func": _import_source if is_importing else None}
        return cls(Dialer(settings), (address,), is_db_named=db is not None)

    def in_database(self, db: int) -> Access:
        """Its connect function, unlike that of a caller's client, chooses no database."""
        dialer = replace(self.dialer, settings={**self.dialer.settings, "db": db})
        return replace(self, dialer=dialer, is_db_named=True, is_one_of_all=True)


def _import_source(connection: Any) -> None:
    """Valkey shows expired keys only to such a connection."""
    connection.on_connect()
    connection.send_command("CLIENT", "IMPORT-SOURCE", "ON")
    connection.read_response()

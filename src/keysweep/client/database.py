"""Which database a redis-py connection is in. Only the server knows: redis-py forgets a SELECT."""

import re
from typing import Any

import redis
from redis.utils import str_if_bytes

from keysweep.client.dial import CONNECT_TIMEOUT_S


def is_in_database(connection: Any, db: int) -> bool | None:
    """None where the server gives no way to tell."""
    (client,) = _ask(connection, ("CLIENT", "INFO"))
    if found := re.search(r" db=(\d+)", client):
        return int(found[1]) == db
    # An ACL or a proxy hides CLIENT INFO. No database is -1, so this SELECT changes nothing.
    selected, size, keyspace = _ask(connection, ("SELECT", -1), ("DBSIZE",), ("INFO", "keyspace"))
    if re.search("no permissions|unknown command|not allowed", selected):
        return db == 0
    if not size.isdigit() or "# Keyspace" not in keyspace:
        return None
    sizes = {int(number): keys for number, keys in re.findall(r"db(\d+):keys=(\d+)", keyspace)}
    others_alike = [number for number, keys in sizes.items() if keys == size and number != db]
    if sizes.get(db, "0") != size:
        return False if others_alike or size == "0" else None
    return None if others_alike else True


def _ask(connection: Any, *commands: tuple[str | int, ...]) -> list[str]:
    """Each reply or error as text. Sent in one write, so that no other client comes between."""
    replies = []
    try:
        connection.send_packed_command([b"".join(connection.pack_commands(commands))])
        if not connection.can_read(timeout=CONNECT_TIMEOUT_S):  # the client may have no timeout
            raise redis.TimeoutError("Timeout reading from socket")
        for _ in commands:
            try:
                replies.append(str(str_if_bytes(connection.read_response())))
            except redis.ResponseError as error:
                replies.append(str(error))
    except BaseException:
        connection.disconnect()  # or the client would take our reply for its own
        raise
    return replies

"""Read-only checks of a server's modules, which can keep data outside any key."""

from keysweep.client.info import Info, info_commands, text_of
from keysweep.client.link import Link, Reply


def fields_of(reply: Reply) -> dict[bytes, Reply]:
    """A map, as RESP2 sends it."""
    return dict(zip(reply[::2], reply[1::2], strict=True)) if isinstance(reply, list) else {}


def has_module(link: Link, name: str) -> bool | None:
    """None if the server does not tell. No ACL can deny HELLO, but a proxy may not have it."""
    hello, info = link.ask((b"HELLO",), *info_commands("modules"))
    modules = fields_of(hello).get(b"modules")
    if modules is None and not isinstance(info, bytes):
        return None
    names = [text_of(fields_of(module).get(b"name")) for module in modules or ()]

    return name in names or f"module:name={name}," in text_of(info)


def count_search_indexes(link: Link) -> int | None:
    """How many FLUSHDB would drop on this connection. None if there may be some.

    Valkey Search lists and drops those of the selected database. RediSearch has them only in
    database 0, but lists and drops them whichever database is selected.
    """
    (indexes,) = link.ask((b"FT._LIST",))
    if isinstance(indexes, list):
        return len(indexes)
    has_search = has_module(link, "search")
    if has_search is False or (has_search is None and "unknown command" in str(indexes)):
        return 0
    # This counts the indexes of all databases, so only 0 settles the question.
    in_all = Info(link.ask(*info_commands("modules"))).number("search_number_of_indexes")
    return 0 if in_all == 0 else None

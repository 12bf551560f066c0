"""Probes for what a server allows. None of them can change a key."""

import re
import secrets
import time

from keysweep.client.info import text_of
from keysweep.client.link import Command, ErrorReply, Link
from keysweep.keys.slots import slot_of

# What a server says of a command that it would have run, given proper arguments, memory and disk.
_WOULD_RUN = re.compile(r"payload|not an integer|^(OOM|MISCONF)")


def settings(link: Link, *names: str) -> dict[str, str]:
    """Those that the server shows, in one round trip."""
    replies = link.ask(*((b"CONFIG", b"GET", name.encode()) for name in names))
    pairs = zip(names, replies, strict=True)
    return {name: text_of(got[1]) for name, got in pairs if isinstance(got, list) and len(got) == 2}


def setting(link: Link, name: str) -> str | None:
    return settings(link, name).get(name)


def server_time_s(link: Link) -> float | None:
    (reply,) = link.ask((b"TIME",))
    return int(reply[0]) + int(reply[1]) / 1e6 if isinstance(reply, list) else None


def clock_offset_s(link: Link) -> float:
    """What to add to this machine's time to get the server's. 0 if TIME is not available."""
    now_s = server_time_s(link)
    return 0.0 if now_s is None else now_s - time.time()


def may_script(link: Link) -> bool:
    (reply,) = link.ask((b"EVAL", b"return 1", 0))
    # Some services want a declared key, which the real scripts have.
    return not isinstance(reply, ErrorReply) or not re.search("NOPERM|unknown command", str(reply))


def is_info_denied(link: Link) -> bool:
    """By the ACL, which the user can change, as opposed to a service that has no INFO."""
    (reply,) = link.ask((b"INFO", b"memory"))
    return isinstance(reply, ErrorReply) and reply.code == "NOPERM"


def may_run(link: Link, name: bytes, *bad_arguments: bytes | int) -> bool:
    """Tries the command on a key that cannot exist, with arguments that cannot work."""
    command: Command = (*name.split(), _unused_key(), *bad_arguments)
    (reply,) = link.ask(command)
    if not isinstance(reply, ErrorReply):
        return True
    return (
        reply.denies_key
        or reply.is_temporary
        or reply.is_redirect
        or bool(_WOULD_RUN.search(str(reply)))
    )


def has_field_ttls(link: Link) -> bool:
    """Whether the server has them, even if this user may not read them."""
    (reply,) = link.ask((b"HPEXPIRETIME", _unused_key(), b"FIELDS", 1, b"field"))
    return "unknown command" not in str(reply)


def can_load(link: Link, payload: bytes, slots: int) -> bool | None:
    """With an expiry time in the past, the server checks the dump's version and creates no key.

    It must be asked about one of its own `slots`, or it only answers MOVED.
    None if RESTORE is denied.
    """
    if not slots:
        return True
    key = next(key for key in iter(_unused_key, None) if slots >> slot_of(key) & 1)
    (reply,) = link.ask((b"RESTORE", key, 1, payload, b"ABSTTL"))
    if isinstance(reply, ErrorReply) and reply.code == "NOPERM" and not reply.denies_key:
        return None
    return "payload version" not in str(reply)


def _unused_key() -> bytes:
    return b"keysweep-probe:" + secrets.token_hex(16).encode()


def stop_touching(link: Link) -> bool:
    """Keep this connection's reads from resetting idle times, where the server can."""
    return bool(link.ask((b"CLIENT", b"NO-TOUCH", b"ON")) == [b"OK"])


def is_removed(link: Link, command: bytes) -> bool:
    """Whether the server is known not to have it, as after rename-command."""
    return bool(link.ask((b"COMMAND", b"INFO", command)) == [[None]])

"""Saving a node's ACL, so that it survives a restart.

Only ACL SAVE is used. CONFIG REWRITE would write a `user default` line, which overrides
`requirepass` from then on, and would put passwords that were set at run time into the file.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from keysweep.acl.rules import User, shown
from keysweep.client.link import ErrorReply, Link, UnavailableError
from keysweep.client.node import Node
from keysweep.client.probes import setting

SAVE = "ACL SAVE"
# Commands that change users or reset these counts. Redis 6.2 counts only whole commands.
_EDITING = ("acl|setuser", "acl|deluser", "config|resetstat", "acl", "config")


@dataclass(frozen=True)
class SaveState:
    why_unsavable: str | None  # why ACL SAVE is of no use here
    is_as_loaded: bool  # the users are known to be as the server's files gave them
    was_saved: bool  # at some time since the start


def read_save_state(node: Node, users: Iterable[User]) -> SaveState:
    def successes(command: str) -> int:
        counts = node.info.record(f"cmdstat_{command}")
        return int(counts.get("calls", 0)) - int(counts.get("failed_calls", 0))

    why_unsavable = None
    if setting(node.link, "aclfile") == "":
        why_unsavable = "it has no ACL file"
    elif unfit := [user.name for user in users if not user.fits_acl_file]:
        why_unsavable = (
            f"the rules of {shown(unfit[0])} hold a quote, bracket or space that {SAVE} would "
            "write in a form that the server cannot load"
        )
    is_as_loaded = "cmdstat_info" in node.info and not any(map(successes, _EDITING))
    return SaveState(why_unsavable, is_as_loaded, was_saved=successes("acl|save") > 0)


def save(link: Link) -> str | None:
    """Why the users are not saved, if they are not."""
    try:
        (reply,) = link.ask((b"ACL", b"SAVE"))
    except UnavailableError as error:
        return f"{SAVE} was not confirmed: {error}"
    return f"{SAVE} failed: {reply}" if isinstance(reply, ErrorReply) else None

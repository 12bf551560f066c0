"""Making a node's users last through a restart.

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
# What changes users, or hides that. Redis 6.2 counts subcommands only with their command.
_EDITING = ("acl|setuser", "acl|deluser", "config|resetstat", "acl", "config")


@dataclass(frozen=True)
class Storage:
    obstacle: str | None  # why ACL SAVE is of no use here
    is_as_loaded: bool  # the users are known to be as the server's files gave them
    was_saved: bool  # at some time since the start


def read_storage(node: Node, users: Iterable[User]) -> Storage:
    def successes(command: str) -> int:
        counts = node.info.record(f"cmdstat_{command}")
        return int(counts.get("calls", 0)) - int(counts.get("failed_calls", 0))

    obstacle = None
    if setting(node.link, "aclfile") == "":
        obstacle = "it has no ACL file"
    elif unfit := [user.name for user in users if not user.fits_acl_file]:
        obstacle = (
            f"the rules of {shown(unfit[0])} hold a quote, bracket or space that {SAVE} would "
            "write in a form that the server cannot load"
        )
    is_as_loaded = "cmdstat_info" in node.info and not any(map(successes, _EDITING))
    return Storage(obstacle, is_as_loaded, was_saved=successes("acl|save") > 0)


def save(link: Link) -> str | None:
    """Why the users are not saved, if they are not."""
    try:
        (reply,) = link.ask((b"ACL", b"SAVE"))
    except UnavailableError as error:
        return f"{SAVE} was not confirmed: {error}"
    return f"{SAVE} failed: {reply}" if isinstance(reply, ErrorReply) else None

"""What must hold through a restart: the new ACL, and that flushed keys stay gone.

Users are saved only with ACL SAVE. CONFIG REWRITE would write a `user default` line, which
overrides `requirepass` from then on, and would put passwords that were set at run time into the
file.

Some servers check each command of a transaction in the AOF against the rights of `default`, and
skip those that it may not run. A script's writes are logged as a transaction. So `default` may lose
a flush command only while the AOF holds no flush.
"""

import re
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from keysweep.acl.rules import FLUSHING, User, shown
from keysweep.client.link import ErrorReply, Link, UnavailableError
from keysweep.client.node import Info, Node, info_commands
from keysweep.client.probes import setting

SAVE = "ACL SAVE"
# Commands that change users or reset these counts. Redis 6.2 counts only whole commands.
_EDITING = ("acl|setuser", "acl|deluser", "config|resetstat", "acl", "config")
_POLL_S = 0.05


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


@dataclass(frozen=True)
class Aof:
    flushes: int  # the calls since the statistics were last reset
    is_rewriting: bool
    has_failed: bool  # its last rewrite
    may_hold_flush: bool


def replays_as_default(info: Info) -> bool:
    """No probe can tell. Redis 6.2 and 8.8 are known not to; Redis 7 and Valkey 9.1 do."""
    version = tuple(map(int, re.findall(r"\d+", info.get("redis_version", ""))))
    is_exempt = version[:1] == (6,) or version >= (8, 8)
    return info.get("aof_enabled") == "1" and not is_exempt  # Valkey says that it is 7.2


def read_aof(link: Link) -> Aof:
    info = Info(link.ask(*info_commands("persistence", "commandstats")))
    flushes = sum(int(info.record(f"cmdstat_{name}").get("calls", 0)) for name in FLUSHING)
    is_rewriting = "1" in (info.get("aof_rewrite_in_progress"), info.get("aof_rewrite_scheduled"))
    has_failed = info.get("aof_last_bgrewrite_status") != "ok"
    # A restart and CONFIG RESETSTAT reset the count of rewrites together with those of the calls.
    is_rewritten = bool(info.number("aof_rewrites")) and not (is_rewriting or has_failed)
    may_hold_flush = bool(flushes) or not (is_rewritten and "cmdstat_info" in info)
    return Aof(flushes, is_rewriting, has_failed, may_hold_flush)


def rewrite_aof(link: Link, is_cancelled: Callable[[], bool]) -> Aof:
    """Returns the state from just before: the new AOF holds none of those flushes."""
    # A rewrite that is running may have begun before a flush.
    before = _wait_for_rewrite(link, is_cancelled)
    (reply,) = link.ask((b"BGREWRITEAOF",))
    if isinstance(reply, ErrorReply):
        raise UnavailableError(f"its AOF must be rewritten first, and BGREWRITEAOF failed: {reply}")
    if _wait_for_rewrite(link, is_cancelled).has_failed:
        raise UnavailableError("its AOF must be rewritten first, and that failed; see its log")
    return before


def _wait_for_rewrite(link: Link, is_cancelled: Callable[[], bool]) -> Aof:
    while (aof := read_aof(link)).is_rewriting:
        if is_cancelled():
            raise UnavailableError("cancelled while its AOF was being rewritten")
        time.sleep(_POLL_S)
    return aof

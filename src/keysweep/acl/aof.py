"""Keeping flushed keys from coming back at a restart.

Some servers check each command of a transaction in the AOF against the rights of `default`, and
skip those that it may not run. A script's writes are logged as a transaction. So `default` may lose
a flush command only while the AOF holds no flush.
"""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from keysweep.acl.rules import FLUSHING
from keysweep.client.link import ErrorReply, Link, UnavailableError
from keysweep.client.node import Info, info_commands

_POLL_S = 0.05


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
    is_counted = "cmdstat_info" in info
    return Aof(
        flushes, is_rewriting, has_failed, bool(flushes) or not (is_rewritten and is_counted)
    )


def rewrite_aof(link: Link, is_cancelled: Callable[[], bool]) -> Aof:
    """Returns the state from just before: the new AOF holds none of those flushes."""
    before = _wait_for_rewrite(
        link, is_cancelled
    )  # a running rewrite may have begun before a flush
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

"""Whether a server's idle times mean what `--idle-over` takes them to mean."""

import re

from keysweep.errors import RefusedError
from keysweep.server.info import text_of
from keysweep.server.link import UnavailableError
from keysweep.server.node import Node
from keysweep.server.topology import Topology

_READS = re.compile(
    r"cmdstat_(m?get|getrange|h(m?get|getall|vals)|s(members|m?ismember)|l(range|index)"
    r"|z(rev)?(range\w*|rank)|zm?score|x(rev)?range|json\.m?get)"
)
_INCIDENTAL_READS = 100  # a person looking round with redis-cli


def require_true_idle_times(node: Node, seconds: float, topology: Topology) -> None:
    if why := _flaw(node, seconds) or _reading_replica(node, topology):
        raise RefusedError(f"--idle-over cannot be trusted on {node.link.address}: {why}")


def _flaw(node: Node, seconds: float) -> str | None:
    policy, uptime = node.info.get("maxmemory_policy"), node.info.number("uptime_in_seconds")
    if not node.is_primary:
        return f"a replica does not see its primary's reads; use {node.primary_address}"
    if policy is None or uptime is None:
        return "INFO does not show its eviction policy and uptime"
    if "lfu" in policy:
        return f"under {policy} it counts uses and keeps no idle time"
    if "lrm" in policy:
        return f"under {policy} a read does not reset the idle time"
    if uptime < seconds:
        return f"it has been up for only {uptime:,} s, and knows no reads from before that"
    was_replica = node.info.get("master_replid2", "0").strip("0")
    if was_replica and _longest_followed_s(node) < seconds:
        return (
            "it was promoted from a replica, which sees no reads, and no replica of its own "
            "has been connected long enough to show that this was before the period"
        )
    return None


def _longest_followed_s(node: Node) -> int:
    """A promotion drops the node's own replicas, so it is older than any of their connections."""
    (listing,) = node.link.ask((b"CLIENT", b"LIST", b"TYPE", b"replica"))
    return max(map(int, re.findall(r" age=(\d+)", text_of(listing))), default=0)


def _reading_replica(node: Node, topology: Topology) -> str | None:
    for address in topology.replicas_of(node):
        try:
            info = topology.look_at(f"reads of {address}", address).info
        except UnavailableError as error:
            return f"its replica {address} may serve reads, and cannot be asked: {error}"
        reads = sum(int(info.record(name)["calls"]) for name in info if _READS.fullmatch(name))
        if reads > _INCIDENTAL_READS:
            return f"its replica {address} serves reads ({reads:,} so far), which it does not see"
    return None

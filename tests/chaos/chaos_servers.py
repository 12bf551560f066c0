"""The topologies. None fails over unless a fault asks: on a busy machine, a failover at a moment
of its own choosing could lose writes that the judge relies on."""

import os
import signal
import socket
import time
from contextlib import ExitStack, suppress

import keysweep
from bench.delay_proxy import delayed
from bench.servers import form_cluster, is_in_sync
from keysweep.keys.slots import slot_of
from rig import Cluster, Server
from scene import SentinelServer

# Below the ports that the kernel hands out, so that none is taken while its server is down.
PORTS = range(10_000, 12_400, 8)
BUS_OFFSET = 10_000


def patiently(attempt, seconds=60):
    """Repeat until the answer is neither an error, such as CLUSTERDOWN, nor False."""
    give_up_at = time.monotonic() + seconds
    while True:
        try:
            if (answer := attempt()) is not False:
                return answer
            if time.monotonic() > give_up_at:
                raise TimeoutError(f"{attempt} stayed false for {seconds} s")
        except keysweep.FailedError:
            if time.monotonic() > give_up_at:
                raise
        time.sleep(0.1)


def freeze(process):
    """Returns once every thread has stopped: True, or False if the process had ended."""
    process.send_signal(signal.SIGSTOP)
    if process.returncode is None:
        _, status = os.waitpid(process.pid, os.WUNTRACED)
        if not os.WIFSTOPPED(status):
            process.returncode = os.waitstatus_to_exitcode(status)
    return process.returncode is None


def thaw(process):
    process.send_signal(signal.SIGCONT)


def reserve_ports(stack):
    """Listening on the first port of a block keeps other workers out of the rest."""
    for first in PORTS:
        ports = range(first + 1, first + PORTS.step)
        with suppress(OSError), ExitStack() as claim:
            claim.enter_context(socket.create_server(("127.0.0.1", first)))
            for port in ports:
                socket.create_server(("127.0.0.1", port)).close()
                socket.create_server(("127.0.0.1", port + BUS_OFFSET)).close()
            stack.enter_context(claim.pop_all())
            return ports
    raise OSError(f"no block of ports is free in {PORTS}")


class Topology:
    """`primaries` and `replicas` pair up, and are as of the last `settle`."""

    delay_s = 0.0  # the longest that keysweep's commands take to arrive

    def move_away(self, stack, round_trip_s, jitter_s):
        """From now on keysweep reaches the servers over a long and uneven network."""
        ports = [node.port for node in self.nodes]
        proxies = stack.enter_context(delayed(ports, round_trip_s, jitter_s))
        for port, proxy in zip(ports, proxies, strict=True):
            real, far = f"127.0.0.1:{port}", f"127.0.0.1:{proxy}"
            self.target = [
                word.replace(real, far) if "//" in word else word for word in self.target
            ]
            # A lone server needs it too, to be known again after a restart behind its proxy.
            self.target += ["--map-address", f"{real}={far}"]
        self.delay_s = round_trip_s / 2 + jitter_s

    def settle(self):
        """Wait until all nodes agree, and every write so far has reached the replicas."""
        patiently(self._is_settled)

    def _is_settled(self):
        roles = {node: node.info("replication") for node in self.nodes}
        follower = {int(i["master_port"]): n for n, i in roles.items() if i["role"] == "slave"}
        primaries = [node for node in self.nodes if roles[node]["role"] == "master"]
        if follower.keys() != {node.port for node in primaries}:
            return False
        self.primaries, self.replicas = primaries, [follower[node.port] for node in primaries]
        return all(map(is_in_sync, self.primaries, self.replicas))

    def used_memory(self):
        """Of each primary, as it counts against maxmemory."""
        infos = patiently(lambda: {node: node.info("memory") for node in self.primaries})
        return {
            node: int(info["used_memory"]) - int(info["mem_not_counted_for_evict"])
            for node, info in infos.items()
        }

    def pick_shard(self, dice):
        return dice.choice(list(zip(self.primaries, self.replicas, strict=True)))

    def by_primary(self, keys):
        return {self.primaries[0]: list(keys)}


class OneServer(Topology):
    name = "one server"

    def __init__(self, stack, program, dice, *common):
        server = stack.enter_context(Server(program, *common, port=reserve_ports(stack)[0]))
        self.nodes = self.primaries = [server]
        self.replicas = []
        self.target = ["-u", server.url]

    def _is_settled(self):
        return self.nodes[0].call("PING") == b"PONG"


class RecordingSelection(Topology):
    name = "Sentinel"
    _NEVER_MS = 600_000

    def __init__(self, stack, program, dice, *common):
        ports = reserve_ports(stack)
        self.nodes = [
            stack.enter_context(Server(program, *common, *settings, port=port))
            for port, settings in [(ports[0], []), (ports[1], [f"replicaof 127.0.0.1 {ports[0]}"])]
        ]
        self.settle()
        settings = [
            f"sentinel monitor main 127.0.0.1 {ports[0]} 1",
            f"sentinel down-after-milliseconds main {self._NEVER_MS}",
            "sentinel failover-timeout main 3000",
        ]
        self._sentinel = stack.enter_context(SentinelServer(program, *settings, port=ports[2]))
        patiently(lambda: self._view()[b"num-slaves"] == b"1")
        self.target = ["-u", self._sentinel.url, "--sentinel", "main"]

    def _view(self):
        fields = self._sentinel.call("SENTINEL", "MASTER", "main")
        return dict(zip(fields[::2], fields[1::2], strict=True))

    def replace_by(self, replica, dice):
        self._sentinel.call("SENTINEL", "SET", "main", "down-after-milliseconds", 1000)
        patiently(lambda: int(self._view()[b"port"]) == replica.port)
        self._sentinel.call("SENTINEL", "SET", "main", "down-after-milliseconds", self._NEVER_MS)

    def rejoin(self, old, new):
        """Sentinel would do the same, some ten seconds later."""
        patiently(lambda: old.call("REPLICAOF", "127.0.0.1", new.port))


class Sharded(Topology, Cluster):
    name = "cluster"

    def __init__(self, stack, program, dice, *common):
        settings = [
            "cluster-enabled yes",
            "cluster-node-timeout 1000",
            "cluster-replica-validity-factor 0",
            "cluster-replica-no-failover yes",
            "cluster-allow-replica-migration no",
            f"cluster-require-full-coverage {dice.choice(['yes', 'no'])}",
        ]
        self.nodes = [
            stack.enter_context(Server(program, *common, *settings, port=port))
            for port in reserve_ports(stack)[:6]
        ]
        form_cluster(self.nodes[:3], self.nodes[3:])
        self.settle()
        self.target = ["-u", dice.choice(self.nodes).url]

    def _is_settled(self):
        views = set()
        for node in self.nodes:
            rows = node.call("CLUSTER", "NODES")
            if b",fail" in rows or b"cluster_state:ok" not in node.call("CLUSTER", "INFO"):
                return False
            # Each node's id, primary and slots, and a primary's epoch.
            cells = map(bytes.split, rows.splitlines())
            views.add(frozenset((c[0], c[3], c[3] == b"-" and c[6], *c[8:]) for c in cells))
        return len(views) == 1 and super()._is_settled()

    def by_primary(self, keys):
        ranges = self.primaries[0].call("CLUSTER", "SLOTS")
        groups = {node.port: [] for node in self.primaries}
        for key in keys:
            slot = slot_of(key)
            groups[next(n[1] for first, last, n, *_ in ranges if first <= slot <= last)].append(key)
        return {node: groups[node.port] for node in self.primaries}

    def replace_by(self, replica, dice):
        replica.call("CONFIG", "SET", "cluster-replica-no-failover", "no")
        if dice.random() < 0.5:  # before the other nodes have noticed anything
            replica.call("CLUSTER", "FAILOVER", "FORCE")
        patiently(lambda: replica.info("replication")["role"] == "master")
        replica.call("CONFIG", "SET", "cluster-replica-no-failover", "yes")

    def rejoin(self, old, new):
        """It learns of its successor from the other nodes."""

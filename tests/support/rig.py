"""Real servers with the conveniences that tests want, and the command line as a process."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from unittest import mock

import pytest
import redis
from playwright.sync_api import sync_playwright
from redis.backoff import NoBackoff
from redis.retry import Retry

import keysweep
from bench.servers import (
    FAST_SYNC,
    fill_cluster,
    form_cluster,
    is_in_sync,
    until,
)
from forked import run_forked
from keysweep.client.throwaway import Throwaway
from keysweep.keys.slots import slot_of
from keysweep.lab.workload import fill
from ports import free_port

KEYSWEEP = [sys.executable, "-m", "keysweep"]
# A cluster node answers nobody while it syncs nodes.conf, which takes seconds on a busy disk.
_SHM = "/dev/shm"
_IS_SHM_ROOMY = os.access(_SHM, os.W_OK) and shutil.disk_usage(_SHM).free > 2e9
# For a cluster in which no failure has to be noticed: a starved node does not take it down.
PATIENT_NODES = "cluster-node-timeout 15000"


def cli(*arguments, code=0, **options):
    done = run_forked(
        [os.fsdecode(a) if isinstance(a, bytes) else str(a) for a in arguments], **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == code, done.stderr
    return done


def cli_json(*arguments, **options):
    result = json.loads(cli(*arguments, "--json", **options).stdout)
    parts = [result[name] for name in ("changed", "gone", "unknown")]
    parts += [*result["skipped"].values(), *result["failed"].values()]
    assert result["matched"] == sum(parts)
    return result


def one_line(*arguments, code, **options):
    """The whole complaint of a command that must fail."""
    done = cli(*arguments, code=code, **options)
    assert done.stdout == ""
    assert done.stderr.count("\n") == 1, done.stderr
    return done.stderr


def spawn(stack, *arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    command = [*KEYSWEEP, *map(str, arguments)]
    process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL, **options))
    stack.callback(process.kill)
    return process


def on_a_terminal(stack, arguments, prompt, answer):
    ours, theirs = pty.openpty()
    stack.callback(os.close, ours)
    process = subprocess.Popen(
        [*KEYSWEEP, *arguments],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        start_new_session=True,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "100"},
    )
    stack.callback(process.kill)
    os.close(theirs)
    screen = b""
    with suppress(OSError):  # how Linux ends a terminal's output
        while chunk := os.read(ours, 4096):
            screen += chunk
            if answer and prompt in screen:
                os.write(ours, answer)
                answer = None
    return process.wait(), screen.decode()


def chromium():
    """The body of a browser fixture, of any scope."""
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    path = os.environ.get("KEYSWEEP_TEST_BROWSER") or next(found)
    with sync_playwright() as driver, driver.chromium.launch(executable_path=path) as browser:
        yield browser


def major_version(program):
    return int(re.search(rb"v=(\d+)", subprocess.check_output([program, "--version"]))[1])


def snapshot_loader(program):
    """The tested server if it can show expired keys, and else one that reads its files."""
    if major_version(program) >= 8:
        return program
    getting = [Path(__file__).parents[2] / "scripts" / "get-server", "redis-server=8.8"]
    found = subprocess.run(getting, capture_output=True, text=True, check=False)
    return found.stdout.strip() or pytest.skip("there is no Redis 8 to load an RDB file with")


def preview_of(target, selection, **options):
    seen = []
    hooks = keysweep.Hooks(on_preview=seen.append)
    keysweep.delete(target, selection, dry_run=True, hooks=hooks, **options)
    return seen[0]


class Midway:
    """Hooks that do something once, when a run has matched that many keys.

    With `then_hurry`, the run's rate is lifted afterwards, so it can be too low to finish before.
    """

    def __init__(self, matched, event, *, then_hurry=False):
        self.has_happened = False
        self.holdups = set()
        self._matched, self._event = matched, event
        self._steering = keysweep.Steering() if then_hurry else None
        self.hooks = keysweep.Hooks(on_progress=self._on_progress, steering=self._steering)

    def _on_progress(self, progress):
        self.holdups |= {node.holdup for node in progress.nodes if node.holdup}
        if progress.matched >= self._matched and not self.has_happened:
            self.has_happened = True
            self._event()
            if self._steering:
                self._steering.set(rate=None)


class Server(Throwaway):
    def __init__(self, program, *settings, port=None):
        super().__init__(program, *FAST_SYNC, *settings, port=port or free_port())

    def __enter__(self):
        with mock.patch("tempfile.tempdir", _SHM if _IS_SHM_ROOMY else tempfile.tempdir):
            return super().__enter__()

    def client(self, **options):
        return redis.Redis(
            "127.0.0.1", self.port, protocol=2, retry=Retry(NoBackoff(), 0), **options
        )

    @cached_property
    def redis(self):
        return self.client()

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def put(self, *names):
        self.redis.mset(dict.fromkeys(names, "x"))

    def fill(self, **counts):
        for prefix, count in counts.items():
            fill(self, f"{prefix}:", count)

    def keys(self, pattern="*"):
        return set(self.call("KEYS", pattern))

    def expiry_times(self):
        """Each key's expiry time to the millisecond, on any server; -1 for none."""
        script = """
            local function now()
              local time = redis.call('TIME')
              return time[1] * 1000 + math.floor(time[2] / 1000)
            end
            local out = {}
            for i, key in ipairs(KEYS) do
              local before, ttl
              repeat before, ttl = now(), redis.call('PTTL', key) until before == now()
              out[i] = ttl < 0 and ttl or before + ttl
            end
            return out"""
        if self.version >= (7,):
            script = """
                for i, key in ipairs(KEYS) do ARGV[i] = redis.call('PEXPIRETIME', key) end
                return ARGV"""
        names = list(self.keys())
        return dict(zip(names, self.call("EVAL", script, len(names), *names), strict=True))

    def calls(self):
        """How often each command has run, subcommands counted with their command."""
        stats, calls = self.info("commandstats"), {}
        for field in stats:
            name = field.removeprefix("cmdstat_").partition("|")[0]
            calls[name] = calls.get(name, 0) + int(stats.record(field)["calls"])
        return calls

    def user(self, rules):
        """The URL of a new user with these ACL rules."""
        self.call("ACL", "SETUSER", "narrow", "reset", "on", ">pw", *rules.split())
        return f"redis://narrow:pw@{self.address}"

    def replica(self, stack, *settings):
        replica = Server(self.program, f"replicaof 127.0.0.1 {self.port}", *settings)
        stack.enter_context(replica)
        until(lambda: is_in_sync(self, replica))
        self.call("PUBLISH", "a", "byte")  # a primary starts to stream only after an ack
        until(lambda: self.info("replication").record("slave0")["offset"] != "0")
        return replica

    @property
    def version(self):
        return tuple(map(int, self.info("server")["redis_version"].split(".")))

    @property
    def is_valkey(self):
        return "valkey_version" in self.info("server")


def _epochs(node):
    rows = [row.split() for row in node.call("CLUSTER", "NODES").splitlines()]
    return frozenset((row[0], row[6]) for row in rows if b"master" in row[2])


class Cluster:
    def __init__(self, stack, program, *settings, shards=3, replicas=False):
        settings = ("cluster-node-timeout 2000", "cluster-replica-validity-factor 0", *settings)
        self._new_node = lambda: stack.enter_context(
            Server(program, "cluster-enabled yes", *settings)
        )
        self.nodes = [self._new_node() for _ in range(shards * (1 + replicas))]
        self.primaries, self.replicas = self.nodes[:shards], self.nodes[shards:]
        form_cluster(self.primaries, self.replicas)
        self.url = self.nodes[0].url

    def add_node(self, node=None):
        """A primary with no slots."""
        node = node or self._new_node()
        for other in self.nodes:
            node.call("CLUSTER", "MEET", "127.0.0.1", other.port)
        self.nodes.append(node)

        def knows_all(each):
            view = each.call("CLUSTER", "NODES")
            is_up = b"cluster_state:ok" in each.call("CLUSTER", "INFO")
            return is_up and view.count(b"\n") == len(self.nodes) and b"handshake" not in view

        until(lambda: all(map(knows_all, self.nodes)))
        return node

    def fill(self, **counts):
        self.put(*(f"{prefix}:{n}" for prefix, count in counts.items() for n in range(count)))

    def put(self, *names):
        fill_cluster(self.primaries, (name.encode() for name in names))
        for pair in zip(self.primaries, self.replicas, strict=False):
            until(lambda pair=pair: is_in_sync(*pair))

    def live_primaries(self):
        alive = [node for node in self.nodes if node.process.poll() is None]
        return [node for node in alive if node.info("replication")["role"] == "master"]

    def keys(self, pattern="*"):
        return set().union(*(node.keys(pattern) for node in self.live_primaries()))

    def owner(self, slot):
        ranges = self.live_primaries()[0].call("CLUSTER", "SLOTS")
        port = next(owner[1] for first, last, owner, *_ in ranges if first <= slot <= last)
        return next(node for node in self.nodes if node.port == port)

    def owner_of(self, name):
        return self.owner(slot_of(name.encode()))

    def promote(self, replica):
        """A planned failover. The cluster drops one that it cannot begin in time, so ask again."""
        for _ in range(10):
            replica.call("CLUSTER", "FAILOVER")
            with suppress(TimeoutError):
                return until(lambda: replica.info("replication")["role"] == "master", 3)
        raise TimeoutError("the replica was not promoted")

    def open_slot(self, slot, source, target, keys):
        """Begin a classic migration, and move at most that many keys."""
        target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source.call("CLUSTER", "MYID"))
        source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", target.call("CLUSTER", "MYID"))
        if names := source.call("CLUSTER", "GETKEYSINSLOT", slot, keys):
            source.call("MIGRATE", "127.0.0.1", target.port, "", 0, 10_000, "KEYS", *names)

    def move_slot(self, slot, source, target):
        # A move made before the last one's epoch has spread leaves the slot with no owner.
        until(lambda: len({_epochs(node) for node in self.live_primaries()}) == 1)
        self.open_slot(slot, source, target, 1_000_000)
        others = [node for node in self.live_primaries() if node not in (source, target)]
        for node in (target, source, *others):
            node.call("CLUSTER", "SETSLOT", slot, "NODE", target.call("CLUSTER", "MYID"))

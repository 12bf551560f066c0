"""What every fault test shares: the keys, an application that keeps writing, and the verdict."""

import threading
from contextlib import suppress

import redis

import keysweep
from bench.servers import until
from keysweep import Pace
from keysweep.client.throwaway import Throwaway
from ports import free_port
from rig import Midway

SESSIONS = USERS = 12_000
PATTERN = "session:*"
# Slow enough for a fault to land in mid-run.
STEADY = Pace(rate=8000, max_stall=60)


class Application:
    """Writes keys, some of them matching, to whichever of the servers takes them."""

    def __init__(self, stack, servers):
        self._clients = [server.client(socket_timeout=0.2) for server in servers]
        self._done = threading.Event()
        thread = threading.Thread(target=self._write)
        thread.start()
        stack.callback(thread.join)
        stack.callback(self._done.set)

    def _write(self):
        number = 0
        while not self._done.wait(0.005):
            number += 1
            for client in self._clients:
                with suppress(redis.RedisError):
                    client.set(f"{'session:new' if number % 5 == 0 else 'order'}:{number}", "x")


def keep_reading(stack, server, *command, readonly=False):
    client, done = server.client(single_connection_client=True), threading.Event()
    if readonly:
        client.execute_command("READONLY")
    client.execute_command(*command)

    def read():
        while not done.wait(0.02):
            with suppress(redis.RedisError):
                client.execute_command(*command)

    thread = threading.Thread(target=read)
    thread.start()
    stack.callback(thread.join)
    stack.callback(done.set)


def set_the_scene(stack, place, servers):
    place.fill(session=SESSIONS, user=USERS)
    Application(stack, servers)


def sessions_left(place):
    return len(place.keys("session:[0-9]*"))


def assert_swept(place, result=None):
    """By the servers' own contents: every old session is gone, and every user is there."""
    assert result is None or result.status == "complete", result.reason
    assert sessions_left(place) == 0
    assert len(place.keys("user:*")) == USERS


def sweep_through(target, fault, *, pace=STEADY, after=SESSIONS // 2):
    midway = Midway(after, fault)
    result = keysweep.delete(target, PATTERN, pace=pace, hooks=midway.hooks)
    assert midway.has_happened
    return result


class SentinelServer(Throwaway):
    def __init__(self, program, *settings, port=None):
        super().__init__(program, *settings, port=port or free_port())

    def start(self):
        super().start("--sentinel")


def start_sentinels(stack, primary, password):
    settings = [
        f"sentinel monitor main 127.0.0.1 {primary.port} 2",
        "sentinel down-after-milliseconds main 1000",
        "sentinel failover-timeout main 3000",
        f"requirepass {password}",
    ]
    sentinels = [stack.enter_context(SentinelServer(primary.program, *settings)) for _ in range(3)]
    clients = [redis.Redis("127.0.0.1", s.port, password=password, protocol=2) for s in sentinels]

    def is_ready(client):
        replicas = client.sentinel_slaves("main")
        knows_replica = replicas and replicas[0]["master-link-status"] == "ok"
        return knows_replica and client.sentinel_master("main")["num-other-sentinels"] == 2

    until(lambda: all(map(is_ready, clients)))
    return sentinels, clients

"""Connections outlive a call, and a later call is as safe over one as over a new one."""

import asyncio
import gc
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis.asyncio
from redis.credentials import CredentialProvider

import keysweep
import keysweep.aio
from bench.delay_proxy import delayed
from bench.servers import until
from keysweep import FailedError, RefusedError
from quirks import Quirk


def ours(server):
    rows = server.redis.client_list()
    return {row["id"] for row in rows if row["name"] == "keysweep"}


def delete_one(server, target, key="page:1"):
    server.put(key)
    assert keysweep.delete(target, key).raise_for_status().changed == 1


def test_calls_share_a_connection_until_the_client_goes(server):
    client = server.client()
    delete_one(server, client)
    first = ours(server)
    for _ in range(5):
        delete_one(server, client)
    assert len(first) == 1
    assert ours(server) == first
    del client
    gc.collect()
    until(lambda: not ours(server), 20)


@pytest.mark.slow
def test_threads_never_share_one_and_few_are_kept(server):
    with ThreadPoolExecutor(80) as pool:
        list(pool.map(lambda n: delete_one(server, server.url, f"page:{n}"), range(100)))
    until(lambda: len(ours(server)) <= 64, 10)


def test_a_restart_or_another_database_makes_no_difference(server):
    delete_one(server, server.url)
    server.put("page:1")
    assert keysweep.delete(f"{server.url}/3", "page:*").changed == 0
    server.kill()
    server.start()
    server.call("SET", "page:1", "x")
    assert keysweep.delete(server.url, "page:*").changed == 1


def test_a_changed_password_counts_at_once(server):
    url = server.user("~* +@all")
    delete_one(server, url)
    with pytest.raises(FailedError, match="rejected"):
        keysweep.delete(url.replace(":pw@", ":wrong@"), "page:*")
    delete_one(server, url)
    server.call("ACL", "SETUSER", "narrow", "resetpass", ">new")
    with pytest.raises(FailedError, match="rejected"):
        keysweep.delete(url, "page:*")
    delete_one(server, url.replace(":pw@", ":new@"))


def test_after_a_failover_the_address_leads_to_the_new_primary(server, start):
    successor = start()
    with Quirk(server, lambda command, forward: forward(command)) as name:
        delete_one(server, name.url)
        server.call("REPLICAOF", "127.0.0.1", successor.port)
        name.real = successor
        delete_one(successor, name.url)


def test_a_connection_whose_state_may_have_changed_is_not_kept(server):
    server.call("SADD", "set", "a")
    assert list(keysweep.members(server.url, "set")) == [b"a"]  # after CLIENT NO-TOUCH
    until(lambda: not ours(server), 20)


@pytest.mark.slow
def test_a_forked_child_leaves_its_parents_connection_alone(server):
    script = f"""if True:
        import os, sys, keysweep, redis
        def call():
            keysweep.delete({server.url!r}, "page:*").raise_for_status()
            rows = redis.Redis.from_url({server.url!r}).client_list()
            return {{row["id"] for row in rows if row["name"] == "keysweep"}}
        parents = call()
        if not os.fork():
            sys.exit(not call() > parents)
        assert os.wait()[1] == 0
        assert call() >= parents
    """
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_a_distant_clients_select_is_noticed_in_a_later_call(server):
    with delayed([server.port], 0.004, 0) as (port,), redis.Redis("127.0.0.1", port) as client:
        client.ping()
        for _ in range(2):
            delete_one(server, client)
        server.put("page:1")
        client.execute_command("SELECT", 2)
        for _ in range(2):
            with pytest.raises(RefusedError, match="another database"):
                keysweep.delete(client, "page:*")
    assert server.keys() == {b"page:1"}


@pytest.mark.skipif(
    not hasattr(CredentialProvider, "get_credentials_async"), reason="this redis-py has none"
)
def test_an_asyncio_provider_is_asked_on_its_loop(server):
    server.user("~* +@all")
    server.fill(a=1, b=1)
    loops = set()

    class Provider(CredentialProvider):
        async def get_credentials_async(self):
            loops.add(asyncio.get_running_loop())
            return "narrow", "pw"

    async def calls():
        async with redis.asyncio.Redis.from_url(
            server.url, credential_provider=Provider()
        ) as client:
            for pattern in ("a:*", "b:*"):
                assert (await keysweep.aio.delete(client, pattern)).changed == 1
        assert loops == {asyncio.get_running_loop()}

    asyncio.run(calls())


def test_a_name_that_has_moved_leads_to_its_new_server(server, monkeypatch):
    look_up, host = socket.getaddrinfo, "127.0.0.1"
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest: look_up(host, *rest))
    url = f"redis://cache.test:{server.port}"
    delete_one(server, url)
    first = ours(server)
    delete_one(server, url)
    assert ours(server) == first
    host = "127.0.0.2"
    with socket.create_server((host, server.port)), pytest.raises(FailedError, match="not answer"):
        keysweep.delete(url, "page:*", pace=keysweep.Pace(max_stall=0.5))
    host = "127.0.0.1"


@pytest.mark.parametrize("delay_s", [0, 0.004])
def test_a_call_follows_its_client_to_another_server_behind_a_proxy(server, start, delay_s):
    successor = start()
    with (
        Quirk(server, lambda command, forward: forward(command)) as proxy,
        delayed([proxy.port], delay_s, 0) as (port,),
        redis.Redis("127.0.0.1", port, protocol=2) as client,
    ):
        client.ping()
        delete_one(server, client)
        proxy.real = successor
        client.connection_pool.disconnect()
        client.ping()
        server.put("page:1")
        delete_one(successor, client)
        assert server.call("EXISTS", "page:1")
        assert not successor.call("EXISTS", "page:1")


@pytest.mark.parametrize("kind", ["url", "unconnected client", "reconnected client"])
def test_a_call_follows_a_proxy_that_leaves_old_connections_open(server, start, kind):
    def answer(command, forward):
        reply = forward(command)  # in containers, two servers can have the same address
        return re.sub(rb"laddr=\S+", b"laddr=a:1", reply) if command[1:] == [b"INFO"] else reply

    successor = start()
    with Quirk(server, answer) as proxy, redis.Redis("127.0.0.1", proxy.port, protocol=2) as client:
        for primary in (server, successor):
            proxy.real = primary
            client.connection_pool.disconnect()
            if kind == "reconnected client":
                client.ping()
            delete_one(primary, proxy.url if kind == "url" else client)


def test_a_connection_through_a_proxy_is_kept_while_the_clients_is(server):
    with delayed([server.port], 0.004, 0) as (port,), redis.Redis("127.0.0.1", port) as client:
        client.ping()
        delete_one(server, client)
        first = ours(server)
        delete_one(server, f"redis://127.0.0.1:{port}")
        delete_one(server, client)
        assert len(first) == 1
        until(lambda: ours(server) == first, 10)

"""The four redis-py clients behind one set of coroutines.

Those of a blocking client never suspend, so the logic above is written once, with `await`, and
`finish` runs it without an event loop.
"""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from importlib.resources import files
from typing import Any, TypeVar

import redis
import redis.asyncio
from redis.exceptions import NoScriptError

from keysweep.errors import RefusedError

T = TypeVar("T")

Value = str | bytes | int | float
Stored = str | bytes  # as the client's decode_responses has it
BlockingClient = redis.Redis | redis.RedisCluster
AsyncClient = redis.asyncio.Redis | redis.asyncio.RedisCluster


class Script:
    """Files of lua/ as one script. Each call in them takes one key, and that key is declared."""

    def __init__(self, *names: str) -> None:
        folder = files("keysweep.app").joinpath("lua")
        source = b"".join(folder.joinpath(f"{name}.lua").read_bytes() for name in names)
        self.source = re.sub(rb"(?m)^\s*--.*\n", b"", source)
        self.digest = hashlib.sha1(self.source, usedforsecurity=False).hexdigest().encode()


class Wire(ABC):
    def __init__(self, client: Any) -> None:
        if hasattr(type(client), "execute"):
            raise RefusedError("a store needs each reply at once; give it a client, not a pipeline")
        if getattr(client, "connection", None) or getattr(client, "single_connection_client", None):
            raise RefusedError("a store draws on the client's pool; drop single_connection_client")
        self.client = client
        self.is_cluster = isinstance(client, redis.RedisCluster | redis.asyncio.RedisCluster)

    @abstractmethod
    async def reply(self, called: Any) -> Any:
        """The outcome of a call that has just been made on the client or one of its parts."""

    async def send(self, *command: Value) -> Any:
        """For commands that are safe to repeat, as the client may after a lost reply."""
        return await self.reply(self.client.execute_command(*command))

    async def run(
        self, script: Script, keys: tuple[str, ...], *arguments: Value, once: bool = False
    ) -> Any:
        send = self._send_once if once else self.send
        try:
            return await send("EVALSHA", script.digest, len(keys), *keys, *arguments)
        except NoScriptError:  # nothing has run, and EVAL leaves the script on that node
            return await send("EVAL", script.source, len(keys), *keys, *arguments)

    async def _send_once(self, *command: Value) -> Any:
        """A script, without the client's retries: a lost reply raises."""
        client = self.client
        if self.is_cluster:
            await self._learn_slots()
            # Given a node, the client follows redirections but sends nothing a second time.
            node = client.get_node_from_key(command[3])
            return await self.reply(client.execute_command(*command, target_nodes=node))
        connection = await self.reply(client.connection_pool.get_connection())
        try:
            await self.reply(connection.send_command(*command))
            return await self.reply(connection.read_response())
        except BaseException as error:
            if not isinstance(error, redis.ResponseError):  # the reply may be still to come
                await self.reply(connection.disconnect())
            raise
        finally:
            await self.reply(client.connection_pool.release(connection))

    @abstractmethod
    async def _learn_slots(self) -> None: ...

    async def ttls_ms(self, names: list[Stored]) -> list[int]:
        pipeline = self.client.pipeline(transaction=False)
        for name in names:
            pipeline.pttl(name)
        return list(await self.reply(pipeline.execute()))


class BlockingWire(Wire):
    def __init__(self, client: BlockingClient) -> None:
        if not isinstance(client, BlockingClient):
            raise RefusedError("Store takes a Redis or RedisCluster; for asyncio, use AsyncStore")
        super().__init__(client)

    async def reply(self, called: Any) -> Any:
        return called

    async def _learn_slots(self) -> None:
        """A blocking client has done that in its constructor."""


class AsyncWire(Wire):
    def __init__(self, client: AsyncClient) -> None:
        if not isinstance(client, AsyncClient):
            raise RefusedError("AsyncStore takes a client of redis.asyncio; for others, use Store")
        super().__init__(client)

    async def reply(self, called: Any) -> Any:
        return await called

    async def _learn_slots(self) -> None:
        await self.client.initialize()


def finish(steps: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that awaits only a BlockingWire."""
    try:
        steps.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("a blocking client has suspended")

"""One async interface over redis-py's four clients: blocking or asyncio, cluster or not.

With a blocking client these coroutines never suspend. So the store's logic is written once, with
`await`, and `run_blocking` runs it without an event loop.
"""

from abc import ABC, abstractmethod
from collections.abc import Coroutine
from typing import Any, TypeVar

import redis
import redis.asyncio
from redis.exceptions import NoScriptError

from keysweep.errors import RefusedError
from keysweep.lua import load_script, script_sha

T = TypeVar("T")

Value = str | bytes | int | float
Stored = str | bytes  # as the client's decode_responses has it
BlockingClient = redis.Redis | redis.RedisCluster
AsyncClient = redis.asyncio.Redis | redis.asyncio.RedisCluster


Script = tuple[str, ...]  # the files in app/lua/ that are joined into one script


class Adapter(ABC):
    def __init__(self, client: Any) -> None:
        if hasattr(type(client), "execute"):
            raise RefusedError("a store needs each reply at once; give it a client, not a pipeline")
        if getattr(client, "connection", None) or getattr(client, "single_connection_client", None):
            raise RefusedError("a store uses the client's pool; remove single_connection_client")
        self.client = client
        self.is_cluster = isinstance(client, redis.RedisCluster | redis.asyncio.RedisCluster)

    @abstractmethod
    async def reply(self, called: Any) -> Any:
        """The result of a call on the client, awaited if the client is async."""

    async def send(self, *command: Value) -> Any:
        """For commands that are safe to repeat: the client may retry after a lost reply."""
        return await self.reply(self.client.execute_command(*command))

    async def run(
        self, script: Script, keys: tuple[str, ...], *arguments: Value, once: bool = False
    ) -> Any:
        source = load_script("keysweep.app", *script)
        send = self._send_once if once else self.send
        try:
            return await send("EVALSHA", script_sha(source), len(keys), *keys, *arguments)
        except NoScriptError:  # nothing has run, and EVAL leaves the script on that node
            return await send("EVAL", source, len(keys), *keys, *arguments)

    async def _send_once(self, *command: Value) -> Any:
        """A script, without the client's retries: a lost reply raises."""
        client = self.client
        if self.is_cluster:
            await self._load_slot_map()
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
    async def _load_slot_map(self) -> None: ...

    async def ttls_ms(self, keys: list[Stored]) -> list[int]:
        pipeline = self.client.pipeline(transaction=False)
        for key in keys:
            pipeline.pttl(key)
        return list(await self.reply(pipeline.execute()))


class BlockingAdapter(Adapter):
    def __init__(self, client: BlockingClient) -> None:
        if not isinstance(client, BlockingClient):
            raise RefusedError("Store takes a Redis or RedisCluster; for asyncio, use AsyncStore")
        super().__init__(client)

    async def reply(self, called: Any) -> Any:
        return called

    async def _load_slot_map(self) -> None:
        """A blocking client has done that in its constructor."""


class AsyncAdapter(Adapter):
    def __init__(self, client: AsyncClient) -> None:
        if not isinstance(client, AsyncClient):
            raise RefusedError("AsyncStore takes a client of redis.asyncio; for others, use Store")
        super().__init__(client)

    async def reply(self, called: Any) -> Any:
        return await called

    async def _load_slot_map(self) -> None:
        await self.client.initialize()


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that awaits only a BlockingAdapter."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("a blocking client has suspended")

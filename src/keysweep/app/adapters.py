"""One async interface over the clients: blocking or asyncio, cluster or not.

With a blocking client these coroutines never suspend. So the store's logic is written once, with
`await`, and `run_blocking` runs it without an event loop.
"""

import asyncio
import time
from typing import Any

from keysweep.app.codecs import Stored, Value
from keysweep.client_libraries import classes, either, is_async, take_connection
from keysweep.errors import RefusedError
from keysweep.lua import load_script, script_sha

Script = tuple[str, ...]  # the files in app/lua/ that are joined into one script


class Adapter:
    def __init__(self, client: Any) -> None:
        if hasattr(type(client), "execute"):
            raise RefusedError("a store needs each reply at once; give it a client, not a pipeline")
        if getattr(client, "connection", None) or getattr(client, "single_connection_client", None):
            raise RefusedError("a store uses the client's pool; remove single_connection_client")
        self.client = client
        self.is_async = is_async(client)
        self.is_cluster = isinstance(client, either("RedisCluster"))

    async def reply(self, called: Any) -> Any:
        """The result of a call on the client."""
        return await called if self.is_async else called

    async def sleep(self, seconds: float) -> None:
        if self.is_async:
            await asyncio.sleep(seconds)
        else:
            time.sleep(seconds)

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
        except classes("exceptions.NoScriptError"):
            # Nothing has run, and EVAL leaves the script on that node.
            return await send("EVAL", source, len(keys), *keys, *arguments)

    async def _send_once(self, *command: Value) -> Any:
        """A script, without the client's retries: a lost reply raises."""
        client = self.client
        if self.is_cluster:
            if self.is_async:  # a blocking client has read the slots in its constructor
                await client.initialize()
            # Given a node, the client follows redirections but sends nothing a second time.
            node = client.get_node_from_key(command[3])
            return await self.reply(client.execute_command(*command, target_nodes=node))
        connection = await take_connection(client.connection_pool)
        try:
            await self.reply(connection.send_command(*command))
            return await self.reply(connection.read_response())
        except BaseException as error:
            if not isinstance(error, classes("ResponseError")):  # the reply may be still to come
                await self.reply(connection.disconnect())
            raise
        finally:
            await self.reply(client.connection_pool.release(connection))

    async def ttls_ms(self, keys: list[Stored]) -> list[int]:
        pipeline = self.client.pipeline(transaction=False)
        for key in keys:
            pipeline.pttl(key)
        return list(await self.reply(pipeline.execute()))

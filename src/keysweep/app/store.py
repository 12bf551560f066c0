"""What an application can do with its keys. `blocking.Store` runs these same coroutines."""

import inspect
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Any, cast

from keysweep.app.adapters import Adapter, Script
from keysweep.app.caching import Cache, Entry, Namespace
from keysweep.app.codecs import Read, Stored, Written, decoded, encoded
from keysweep.app.loading import load_or_wait
from keysweep.app.patterns import Field
from keysweep.app.templates import Template
from keysweep.app.writing import Writer
from keysweep.client_libraries import AsyncClient, is_async
from keysweep.errors import RefusedError
from keysweep.keys.selection import Selection

_GENERATION: Script = ("generation",)
_REMEMBERED_NAMESPACES = 10_000


class BaseStore:
    def __init__(self, client: object) -> None:
        self._adapter = Adapter(client)
        self._newest: OrderedDict[Namespace, int] = OrderedDict()  # the last generation seen
        self._remembering = threading.Lock()

    async def get(self, template: Template[Read, Any], /, **fields: Field) -> Read | None:
        stored = await self._adapter.reply(self._adapter.client.get(_key(template, fields)))
        value: Read | None = decoded(template.codec, stored)
        return value

    async def set(
        self, template: Template[Any, Written], value: Written, /, **fields: Field
    ) -> None:
        """Write the value, with the template's full TTL."""
        stored = encoded(_template(template).codec, value)
        await Writer(self._adapter, template, fields).set(stored)

    async def update(
        self, template: Template[Any, Written], value: Written, /, **fields: Field
    ) -> bool:
        """Replace the value and keep the expiry time. Returns False if the key is gone."""
        stored = encoded(_template(template).codec, value)
        return await Writer(self._adapter, template, fields).update(stored)

    async def increment(self, template: Template, by: int = 1, /, **fields: Field) -> int:
        """The new count. The TTL runs from the first increment. It is never sent twice."""
        if type(by) is not int:
            raise RefusedError(f"a counter goes up by an int, not by a {type(by).__name__}")
        if _template(template).codec is not None:
            raise RefusedError("Redis keeps a counter in its own format; remove the codec")
        return await Writer(self._adapter, template, fields).count(by)

    async def delete(
        self, declared: Template[Any, Any] | Cache[Any, Any], /, **fields: Field
    ) -> None:
        """Delete a template's key, or drop one entry of a cache."""
        if isinstance(declared, Cache):
            namespace, tail = declared.locate(fields)
            generation, _ = await self._generation(declared, namespace)
            key = namespace.prefix(generation) + tail
        else:
            key = _key(declared, fields)
        await self._adapter.send("UNLINK", key)

    async def lookup(self, cache: Cache[Read, Written], /, **fields: Field) -> Entry[Read, Written]:
        """Read from the current generation. On a miss, compute the value and `fill` the entry."""
        namespace, tail = _cache(cache).locate(fields)
        generation, found = await self._generation(cache, namespace, tail)
        key = namespace.prefix(generation) + tail
        # MGET, because an entry that is being loaded is not a string.
        (stored,) = found or await self._adapter.reply(self._adapter.client.mget([key]))
        return Entry(cache, key, decoded(cache.codec, stored), stored is not None)

    async def fill(self, entry: Entry[Any, Written], value: Written, /) -> None:
        """Write to the generation of the lookup, so a value loaded before a bump is not served."""
        if not isinstance(entry, Entry):
            raise RefusedError("fill takes the Entry that lookup has returned")
        stored = encoded(entry.cache.codec, value)
        await self._adapter.send("SET", entry.key, stored, b"PX", entry.cache.ttl_ms)

    async def read_through(
        self, cache: Cache[Read, Any], load: Callable[[], object], fields: dict[str, Field]
    ) -> Read:
        """`cached`, for a `load` that is blocking or not as the client is."""

        async def load_to_store() -> Any:
            if inspect.isawaitable(loading := load()) != self._adapter.is_async:
                if inspect.iscoroutine(loading):
                    loading.close()
                raise RefusedError("`load` must be async for an AsyncStore, and plain for a Store")
            if (value := encoded(cache.codec, await self._adapter.reply(loading))) is None:
                raise RefusedError("`load` gave None, which only a cache with a codec can store")
            return value

        entry = await self.lookup(cache, **fields)
        if entry.found:
            return cast(Read, entry.value)
        return cast(Read, await load_or_wait(self._adapter, entry, load_to_store))

    async def bump(self, cache: Cache[Any, Any], /, **fields: Field) -> int:
        """Drop every entry of the namespace, for all processes. Returns the new generation."""
        namespace = _cache(cache).namespace_with(fields)
        generation, _ = await self._generation(cache, namespace, bumps=True)
        return generation

    async def old_generations(self, cache: Cache[Any, Any], /, **fields: Field) -> Selection:
        """The namespace's entries from before the current generation, for `keysweep.delete`."""
        namespace = _cache(cache).namespace_with(fields)
        generation, _ = await self._generation(cache, namespace)
        return namespace.before(generation)

    async def _generation(
        self, cache: Cache[Any, Any], namespace: Namespace, tail: str = "", *, bumps: bool = False
    ) -> tuple[int, list[Stored | None]]:
        newest, keys = self._newest.get(namespace, 0), [namespace.version_key]
        # On one server, the entry comes in the same round trip, unless there has been a bump.
        if tail and not self._adapter.is_cluster:
            keys.append(namespace.prefix(newest) + tail)
        arguments = (newest, int(bumps), cache.version_ttl_ms)
        generation, *found = await self._adapter.run(_GENERATION, tuple(keys), *arguments)
        with self._remembering:
            self._newest[namespace] = max(generation, self._newest.get(namespace, 0))
            self._newest.move_to_end(namespace)
            if len(self._newest) > _REMEMBERED_NAMESPACES:
                self._newest.popitem(last=False)
        return generation, found


class AsyncStore(BaseStore):
    """Templates and caches, over the application's own asyncio client."""

    def __init__(self, client: AsyncClient) -> None:
        if not is_async(client):
            raise RefusedError("AsyncStore takes an asyncio client; for others, use Store")
        super().__init__(client)

    async def cached(
        self,
        cache: Cache[Read, Written],
        load: Callable[[], Awaitable[Written]],
        /,
        **fields: Field,
    ) -> Read:
        """The entry's value. On a miss, one caller stores what `load` gives, and others wait."""
        return await self.read_through(cache, load, fields)


def _template(template: Template[Read, Written]) -> Template[Read, Written]:
    if not isinstance(template, Template):
        raise RefusedError("this takes a Template, not a key or a Cache")
    return template


def _cache(cache: Cache[Read, Written]) -> Cache[Read, Written]:
    if not isinstance(cache, Cache):
        raise RefusedError("this takes a Cache; a Template is used with get and set")
    return cache


def _key(template: Template[Any, Any], fields: dict[str, Field]) -> str:
    return _template(template).pattern.key(fields)

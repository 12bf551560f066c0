"""What an application can do with its keys. `blocking.Store` runs these same coroutines."""

import inspect
from collections.abc import Awaitable, Callable

from keysweep.app import writing
from keysweep.app.adapters import Adapter, AsyncAdapter, AsyncClient, Script, Stored, Value
from keysweep.app.caching import Cache, Entry
from keysweep.app.patterns import Field
from keysweep.app.templates import Template
from keysweep.errors import RefusedError
from keysweep.keys.selection import Selection

_GENERATION: Script = ("generation",)


class BaseStore:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._newest: dict[str, int] = {}  # the last generation seen, by namespace

    async def get(self, template: Template, /, **fields: Field) -> Stored | None:
        return await self._get(_key(template, fields))

    async def set(self, template: Template, value: Value, /, **fields: Field) -> None:
        """Write the value, with the template's full TTL."""
        await writing.write(self._adapter, _checked(template), value, fields)

    async def update(self, template: Template, value: Value, /, **fields: Field) -> bool:
        """Replace the value and keep the expiry time. Returns False if the key is gone."""
        return await writing.update(self._adapter, _checked(template), value, fields)

    async def increment(self, template: Template, by: int = 1, /, **fields: Field) -> int:
        """The new count. The TTL runs from the first increment. It is never sent twice."""
        if type(by) is not int:
            raise RefusedError(f"a counter goes up by an int, not by a {type(by).__name__}")
        return await writing.count(self._adapter, _checked(template), by, fields)

    async def delete(self, template: Template, /, **fields: Field) -> None:
        await self._adapter.send("UNLINK", _key(template, fields))

    async def lookup(self, cache: Cache, /, **fields: Field) -> Entry:
        """Read from the current generation. On a miss, compute the value and `fill` the entry."""
        guess = self._newest_of(cache)
        tail = cache.pattern.fill(fields)
        # On one server, the entry comes in the same round trip, unless there has been a bump.
        guessed = () if self._adapter.is_cluster else (cache.prefix(guess) + tail,)
        generation, found = await self._generation(cache, guess, *guessed)
        key = cache.prefix(generation) + tail
        return Entry(cache, key, found[0] if found else await self._get(key))

    async def fill(self, entry: Entry, value: Value, /) -> None:
        """Write to the generation of the lookup, so a value loaded before a bump is not served."""
        if not isinstance(entry, Entry):
            raise RefusedError("fill takes the Entry that lookup has returned")
        await self._adapter.send("SET", entry.key, value, b"PX", entry.cache.ttl_ms)

    async def read_through(
        self, cache: Cache, load: Callable[[], object], fields: dict[str, Field]
    ) -> Stored:
        """`cached`, for a `load` that is blocking or not as the client is."""
        entry = await self.lookup(cache, **fields)
        if entry.value is not None:
            return entry.value
        if inspect.isawaitable(loading := load()) != isinstance(self._adapter, AsyncAdapter):
            if inspect.iscoroutine(loading):
                loading.close()
            raise RefusedError("`load` must be async for an AsyncStore, and plain for a Store")
        if (value := await self._adapter.reply(loading)) is None:
            raise RefusedError("`load` gave None, which cannot be stored; use lookup and fill")
        encoder = self._adapter.client.get_encoder()
        # Convert it as a cache hit would be, so that a value that cannot be read is never stored.
        decoded: Stored = encoder.decode(encoder.encode(value))
        await self.fill(entry, value)
        return decoded

    async def bump(self, cache: Cache, /) -> int:
        """Drop every entry of the namespace, for all processes. Returns the new generation."""
        generation, _ = await self._generation(cache, self._newest_of(cache), bumps=True)
        return generation

    async def old_generations(self, cache: Cache, /) -> Selection:
        """The namespace's entries from before the current generation, for `keysweep.delete`."""
        generation, _ = await self._generation(cache, self._newest_of(cache))
        return cache.before(generation)

    async def _get(self, key: str) -> Stored | None:
        value: Stored | None = await self._adapter.reply(self._adapter.client.get(key))
        return value

    def _newest_of(self, cache: Cache) -> int:
        if not isinstance(cache, Cache):
            raise RefusedError("this takes a Cache; a Template is used with get and set")
        return self._newest.get(cache.namespace, 0)

    async def _generation(
        self, cache: Cache, newest: int, *guessed: str, bumps: bool = False
    ) -> tuple[int, list[Stored | None]]:
        keys = (cache.version_key, *guessed)
        generation, *found = await self._adapter.run(_GENERATION, keys, newest, int(bumps))
        self._newest[cache.namespace] = max(generation, self._newest_of(cache))
        return generation, found


class AsyncStore(BaseStore):
    """Templates and caches, over the application's own `redis.asyncio` client."""

    def __init__(self, client: AsyncClient) -> None:
        super().__init__(AsyncAdapter(client))

    async def cached(
        self, cache: Cache, load: Callable[[], Awaitable[Value]], /, **fields: Field
    ) -> Stored:
        """The entry's value; on a miss, what `load` gives, which is stored."""
        return await self.read_through(cache, load, fields)


def _checked(template: Template) -> Template:
    if not isinstance(template, Template):
        raise RefusedError("this takes a Template, not a key or a Cache")
    return template


def _key(template: Template, fields: dict[str, Field]) -> str:
    return _checked(template).pattern.key(fields)

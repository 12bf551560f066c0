"""The store for blocking clients. Each method runs the coroutine of the same name in store.py."""

from collections.abc import Callable
from typing import Any

from keysweep.app.caching import Cache, Entry
from keysweep.app.codecs import Read, Written
from keysweep.app.patterns import Field
from keysweep.app.store import BaseStore
from keysweep.app.templates import Template
from keysweep.client_libraries import BlockingClient, is_blocking, run_blocking
from keysweep.errors import RefusedError
from keysweep.keys.selection import Selection


class Store:
    """Templates and caches, over the application's own blocking client."""

    def __init__(self, client: BlockingClient) -> None:
        if not is_blocking(client):
            raise RefusedError("Store takes a Redis or RedisCluster; for asyncio, use AsyncStore")
        self._store = BaseStore(client)

    def get(self, template: Template[Read, Any], /, **fields: Field) -> Read | None:
        return run_blocking(self._store.get(template, **fields))

    def set(self, template: Template[Any, Written], value: Written, /, **fields: Field) -> None:
        """Write the value, with the template's full TTL."""
        run_blocking(self._store.set(template, value, **fields))

    def update(self, template: Template[Any, Written], value: Written, /, **fields: Field) -> bool:
        """Replace the value and keep the expiry time. Returns False if the key is gone."""
        return run_blocking(self._store.update(template, value, **fields))

    def increment(self, template: Template, by: int = 1, /, **fields: Field) -> int:
        """The new count. The TTL runs from the first increment. It is never sent twice."""
        return run_blocking(self._store.increment(template, by, **fields))

    def delete(self, declared: Template[Any, Any] | Cache[Any, Any], /, **fields: Field) -> None:
        """Delete a template's key, or drop one entry of a cache."""
        run_blocking(self._store.delete(declared, **fields))

    def cached(
        self, cache: Cache[Read, Written], load: Callable[[], Written], /, **fields: Field
    ) -> Read:
        """The entry's value. On a miss, one caller stores what `load` gives, and others wait."""
        return run_blocking(self._store.read_through(cache, load, fields))

    def lookup(self, cache: Cache[Read, Written], /, **fields: Field) -> Entry[Read, Written]:
        """Read from the current generation. On a miss, compute the value and `fill` the entry."""
        return run_blocking(self._store.lookup(cache, **fields))

    def fill(self, entry: Entry[Any, Written], value: Written, /) -> None:
        """Write to the generation of the lookup, so a value loaded before a bump is not served."""
        run_blocking(self._store.fill(entry, value))

    def bump(self, cache: Cache[Any, Any], /, **fields: Field) -> int:
        """Drop every entry of the namespace, for all processes. Returns the new generation."""
        return run_blocking(self._store.bump(cache, **fields))

    def old_generations(self, cache: Cache[Any, Any], /, **fields: Field) -> Selection:
        """The namespace's entries from before the current generation, for `keysweep.delete`."""
        return run_blocking(self._store.old_generations(cache, **fields))

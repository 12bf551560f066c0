"""The store for blocking clients. It holds no logic: each method finishes one of store.py's."""

from collections.abc import Callable

from keysweep.app.caching import Cache, Entry
from keysweep.app.names import Field
from keysweep.app.store import Operations
from keysweep.app.templates import Template
from keysweep.app.wire import BlockingClient, BlockingWire, Stored, Value, finish
from keysweep.keys.selection import Selection


class Store:
    """Templates and caches, over the application's own `Redis` or `RedisCluster`."""

    def __init__(self, client: BlockingClient) -> None:
        self._operations = Operations(BlockingWire(client))

    def get(self, template: Template, /, **fields: Field) -> Stored | None:
        return finish(self._operations.get(template, **fields))

    def set(self, template: Template, value: Value, /, **fields: Field) -> None:
        """Write the value, with the template's whole TTL."""
        finish(self._operations.set(template, value, **fields))

    def update(self, template: Template, value: Value, /, **fields: Field) -> bool:
        """Replace the value and keep the deadline. If the key is gone: False, and no write."""
        return finish(self._operations.update(template, value, **fields))

    def increment(self, template: Template, by: int = 1, /, **fields: Field) -> int:
        """The new count. The TTL runs from the first increment. It is never sent twice."""
        return finish(self._operations.increment(template, by, **fields))

    def delete(self, template: Template, /, **fields: Field) -> None:
        finish(self._operations.delete(template, **fields))

    def cached(self, cache: Cache, load: Callable[[], Value], /, **fields: Field) -> Stored:
        """The entry's value; on a miss, what `load` gives, which is stored."""
        return finish(self._operations.read_through(cache, load, fields))

    def lookup(self, cache: Cache, /, **fields: Field) -> Entry:
        """Read from the current generation. On a miss, compute the value and `fill` the entry."""
        return finish(self._operations.lookup(cache, **fields))

    def fill(self, entry: Entry, value: Value, /) -> None:
        """Write to the generation of the lookup: a value from before a bump stays behind it."""
        finish(self._operations.fill(entry, value))

    def bump(self, cache: Cache, /) -> int:
        """Drop every entry of the namespace, for all processes. Returns the new generation."""
        return finish(self._operations.bump(cache))

    def old_generations(self, cache: Cache, /) -> Selection:
        """The namespace's entries from before the current generation, for `keysweep.delete`."""
        return finish(self._operations.old_generations(cache))

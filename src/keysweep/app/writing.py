"""Writing a template's key with its TTL, and keeping its index.

If the index and the key are in the same slot, one script writes both. Otherwise:

1. The key is added to the index, with its expiry time as the score. So is APP_MARK, a member
   that tells this index from any other sorted set with such scores.
2. The key is written with that same expiry time, as an absolute time.

A crash in between leaves an index entry without a key, which is harmless. Nothing removes the entry
before its expiry time, not even `keysweep delete --index`, and a write that arrives after that time
has already expired. So no key is ever missing from its index.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from keysweep.app.adapters import Adapter, Script
from keysweep.app.codecs import Stored, Value
from keysweep.app.patterns import Field
from keysweep.app.templates import Index, Template
from keysweep.client_libraries import classes
from keysweep.keys.key_template import APP_MARK
from keysweep.keys.slots import slot_of

_COUNT: Script = ("counting", "count")
_UPDATE: Script = ("update",)
_NO_TTL, _NO_KEY = -1, -2
_RECORD: Script = ("index", "counting", "record")
_PRUNE: Script = ("index", "prune")
_OUTAGES = (
    "exceptions.ConnectionError",
    "exceptions.TimeoutError",
    "exceptions.ClusterError",
    "exceptions.RedisClusterException",
)


class Writer:
    """Of the one key that the template has for these fields."""

    def __init__(
        self, adapter: Adapter, template: Template[Any, Any], fields: Mapping[str, Field]
    ) -> None:
        self._adapter, self._fields = adapter, fields
        self._key, self._ttl_ms = template.pattern.key(fields), template.ttl_ms
        self._index = template.index

    async def set(self, value: Value) -> None:
        if self._index:
            await self._write_indexed(self._index, b"set", value)
        elif self._ttl_ms:
            await self._adapter.send("SET", self._key, value, b"PX", self._ttl_ms)
        else:
            await self._adapter.send("SET", self._key, value)

    async def update(self, value: Value) -> bool:
        if not self._ttl_ms:
            return bool(await self._adapter.send("SET", self._key, value, b"XX", b"KEEPTTL"))
        if (found := await self._adapter.run(_UPDATE, (self._key,), value)) == _NO_TTL:
            await self.set(value)  # other code has written it, or wiped its TTL
        return bool(found != _NO_KEY)

    async def count(self, by: int) -> int:
        if self._index:
            return await self._write_indexed(self._index, b"count", by)
        ttl = [self._ttl_ms] if self._ttl_ms else []
        return int(await self._adapter.run(_COUNT, (self._key,), by, *ttl, once=True))

    async def _write_indexed(self, index: Index, mode: bytes, value: Value) -> int:
        """Returns the new count, if the mode is b"count"."""
        assert self._ttl_ms
        adapter, key, is_counter = self._adapter, self._key, mode == b"count"
        index_key = index.pattern.key_from_superset(self._fields)
        settings = (b"1" if index.expires else b"0", self._ttl_ms)
        if not adapter.is_cluster or slot_of(index_key.encode()) == slot_of(key.encode()):
            keys = (index_key, key)
            reply = await adapter.run(_RECORD, keys, *settings, mode, value, once=is_counter)
            result, *overdue = reply if isinstance(reply, list) else [reply]
        else:
            reply = await adapter.run(_RECORD, (index_key,), *settings, key, APP_MARK)
            result, *overdue = reply if isinstance(reply, list) else [reply]
            if is_counter:
                result = await adapter.run(_COUNT, (key,), value, result, b"at", once=True)
            else:
                await adapter.send("SET", key, value, b"PXAT", result)
        if overdue:
            with suppress(*classes(*_OUTAGES)):  # the write is done, and the next one prunes again
                await _prune(adapter, index, index_key, overdue)
        return int(result)


async def _prune(adapter: Adapter, index: Index, index_key: str, overdue: list[Stored]) -> None:
    """Check each key's TTL first: it may have been extended, or its node's clock may be behind."""
    keys = [member for member in overdue if member not in (APP_MARK, APP_MARK.decode())]
    pairs = [*zip(keys, await adapter.ttls_ms(keys), strict=True), (APP_MARK, _NO_KEY)]
    await adapter.run(
        _PRUNE, (index_key,), int(index.expires), *(each for pair in pairs for each in pair)
    )

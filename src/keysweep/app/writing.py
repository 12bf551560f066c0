"""Writing a template's key with its TTL, and keeping its index.

Where one script can reach the index and the key, it writes both. Across a cluster's slots:

1. The name goes into the index, with the key's deadline as its score.
2. The key is written with that same deadline, as an absolute time.

A crash in between leaves a name without a key, which does no harm. Nothing takes the name out
before its deadline, `keysweep delete --index` included, and a write that arrives later than that
has expired already. So no key is ever outside its index.
"""

from collections.abc import Mapping
from contextlib import suppress

from redis import exceptions

from keysweep.app.names import Field
from keysweep.app.templates import Index, Template
from keysweep.app.wire import Script, Stored, Value, Wire
from keysweep.keys.slots import slot_of

_COUNT = Script("counting", "count")
_UPDATE = Script("update")
_NO_TTL, _NO_KEY = -1, -2
_RECORD = Script("index", "counting", "record")
_PRUNE = Script("index", "prune")
_OUTAGES = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ClusterError,
    exceptions.RedisClusterException,
)


async def write(wire: Wire, template: Template, value: Value, fields: Mapping[str, Field]) -> None:
    key = template.pattern.name(fields)
    if template.index:
        await _write_indexed(wire, template, key, fields, b"set", value)
    elif template.ttl_ms:
        await wire.send("SET", key, value, b"PX", template.ttl_ms)
    else:
        await wire.send("SET", key, value)


async def update(wire: Wire, template: Template, value: Value, fields: Mapping[str, Field]) -> bool:
    key = template.pattern.name(fields)
    if not template.ttl_ms:
        return bool(await wire.send("SET", key, value, b"XX", b"KEEPTTL"))
    if (found := await wire.run(_UPDATE, (key,), value)) == _NO_TTL:
        await write(wire, template, value, fields)  # other code has written it, or wiped its TTL
    return bool(found != _NO_KEY)


async def count(wire: Wire, template: Template, by: int, fields: Mapping[str, Field]) -> int:
    key = template.pattern.name(fields)
    if template.index:
        return await _write_indexed(wire, template, key, fields, b"count", by)
    if template.ttl_ms:
        return int(await wire.run(_COUNT, (key,), by, template.ttl_ms, once=True))
    return int(await wire.run(_COUNT, (key,), by, once=True))


async def _write_indexed(
    wire: Wire, template: Template, key: str, fields: Mapping[str, Field], verb: bytes, value: Value
) -> int:
    """Returns the new count, if the verb is to count."""
    index, ttl_ms, counts = template.index, template.ttl_ms, verb == b"count"
    assert index
    assert ttl_ms
    name = index.pattern.name_among(fields)
    settings = (b"1" if index.expires else b"0", ttl_ms)
    if not wire.is_cluster or slot_of(name.encode()) == slot_of(key.encode()):
        reply = await wire.run(_RECORD, (name, key), *settings, verb, value, once=counts)
        result, *overdue = reply if isinstance(reply, list) else [reply]
    else:
        reply = await wire.run(_RECORD, (name,), *settings, key)
        result, *overdue = reply if isinstance(reply, list) else [reply]
        if counts:
            result = await wire.run(_COUNT, (key,), value, result, b"at", once=True)
        else:
            await wire.send("SET", key, value, b"PXAT", result)
    if overdue:
        with suppress(*_OUTAGES):  # the write has succeeded, and the next one prunes again
            await _prune(wire, index, name, overdue)
    return int(result)


async def _prune(wire: Wire, index: Index, name: str, overdue: list[Stored]) -> None:
    """Each key is asked, since its TTL may have been extended, or its node's clock be behind."""
    pairs = zip(overdue, await wire.ttls_ms(overdue), strict=True)
    await wire.run(_PRUNE, (name,), int(index.expires), *(each for pair in pairs for each in pair))

"""One loader at a time for a missing entry, across processes.

The claim is kept in the entry's own key (see lua/claim.lua). So it needs no second key in the same
slot, and whatever deletes the entry also keeps a load that began earlier from being stored.
"""

import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from keysweep.app.adapters import Adapter, Script
from keysweep.app.caching import Entry
from keysweep.app.codecs import Stored, Value, decoded
from keysweep.client_libraries import classes
from keysweep.errors import FailedError

_CLAIM: Script = ("claim",)
_RELEASE: Script = ("release",)
_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.002, 0.1


async def load_or_wait(
    adapter: Adapter, entry: Entry[Any, Any], load: Callable[[], Awaitable[Value]]
) -> Any:
    """The value of an entry that was missing: our own, or that of whoever loads it first."""
    cache, key, token = entry.cache, (entry.key,), secrets.token_hex(8)
    try:
        if isinstance(claim := await _claim(adapter, entry, token), list):
            return decoded(cache.codec, claim[0])
        value, encoder = await load(), adapter.client.get_encoder()
        # Convert it as a cache hit would be, so that a value that cannot be read is never stored.
        stored: Stored = encoder.decode(encoder.encode(value))
        result = decoded(cache.codec, stored)
        await adapter.run(_RELEASE, key, token, value, cache.ttl_ms)
    except BaseException:
        # If this fails too, the others wait out load_timeout.
        with suppress(*classes("RedisError", "exceptions.RedisClusterException")):
            await adapter.run(_RELEASE, key, token)
        raise
    return result


async def _claim(adapter: Adapter, entry: Entry[Any, Any], token: str) -> list[Stored] | int:
    """Waits for the value, or for our turn. Behind failing loads, a turn could take any time."""
    timeout_ms, wait_s = entry.cache.load_timeout_ms, _FIRST_WAIT_S
    began_at = time.monotonic()
    deadline, may_load = began_at + timeout_ms / 1000, True
    seen: set[Stored] = set()
    while not isinstance(
        claim := await adapter.run(_CLAIM, (entry.key,), token, timeout_ms, int(may_load)),
        list | int,
    ):
        seen |= (loaders := set(claim.split()))
        now = time.monotonic()
        # After a failure, its own load would probably take as long as the others, and fail too.
        may_load = seen == loaders or now + wait_s + (now - began_at) / len(seen) < deadline
        if seen != loaders and now + wait_s >= deadline:
            raise FailedError(
                f"{entry.cache!r} has no value within its load_timeout of {timeout_ms / 1000:g} s: "
                "another caller's load has failed, or its entry was deleted; try again later"
            )
        await adapter.sleep(wait_s)
        wait_s = min(wait_s * 1.5, _LONGEST_WAIT_S)
    return claim

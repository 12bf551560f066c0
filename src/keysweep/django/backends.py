"""What keysweep needs of a Django cache: its primary, and how it turns a key into a stored key."""

import re
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from django.conf import settings
from django.core.cache import cache as default_cache
from django.core.cache import caches
from django.core.cache.backends.base import BaseCache
from django.core.cache.backends.dummy import DummyCache
from django.core.cache.backends.locmem import LocMemCache
from django.core.cache.backends.redis import RedisCacheClient
from django.utils.module_loading import import_string

from keysweep.errors import RefusedError
from keysweep.keys.cache_keys import CacheKeys, OtherKeys
from keysweep.keys.glob import common_start
from keysweep.text import to_bytes

IN_MEMORY = (LocMemCache, DummyCache)
STALL_S = 3  # a request cannot wait for minutes, also if its client has no timeout

_MARKER = "keysweep-marker"
# A KEY_FUNCTION can be any code, so it is tried on keys of the kinds that such functions rewrite.
_SAMPLES = (
    *("a", "Z", "page:7", "A b/c.d_e", "é*?[x]{y}", "k" * 300, *map(str, range(10))),
    *("views.decorators.cache.cache_page.x", "template.cache.x", "django.contrib.sessions.cachex"),
)
_ANY_VERSION = 918273645  # a number that can be found again in a stored key
_ELSEWHERE = {
    f"django.core.cache.backends.{name}" for name in ("db", "dummy", "filebased", "memcached")
}


def client(cache: Any = "default") -> Any:
    """The client that the cache writes through."""
    backend = backend_of(cache)
    if hasattr(getattr(backend, "client", None), "get_client"):  # django-redis
        try:
            return backend.client.get_client(write=True)
        except NotImplementedError:
            raise _sharded() from None
    inner = getattr(backend, "_cache", None)  # Django has no public name for it
    if not isinstance(inner, RedisCacheClient):
        raise RefusedError(
            f"the cache is a {backend.__class__.__name__}, and this call needs Django's "
            "RedisCache or django-redis; choose another cache, or change its BACKEND"
        )
    primary = inner.get_client(write=True)
    if type(inner).get_client is not RedisCacheClient.get_client:  # it may choose by key
        pool = getattr(primary, "connection_pool", None)
        others = (inner.get_client(key, write=True) for key in _SAMPLES)
        if any(getattr(other, "connection_pool", None) is not pool for other in others):
            raise _sharded()
    return primary


def _sharded() -> RefusedError:
    return RefusedError(
        "the cache spreads its keys over several independent servers; "
        "call keysweep.delete with the URL of each, and keysweep.django.selection(...)"
    )


def keys_of(cache: Any, version: int | None, texts: Iterable[str]) -> CacheKeys:
    """Refuses unless each key is stored unchanged, between the same two texts.

    `texts` are the patterns in question, since a function may treat some keys differently.
    """
    make_key = _key_maker(backend := backend_of(cache), version)
    start, marker, end = make_key(_MARKER).partition(_MARKER)
    if not marker or any(make_key(key) != start + key + end for key in (*_SAMPLES, *texts)):
        raise RefusedError(
            "the cache's KEY_FUNCTION hashes or rewrites some keys, so a pattern cannot find them "
            "all; call keysweep.django.clear(), or select the keys as Redis stores them"
        )
    return CacheKeys(start, end, _others(backend, start, end))


def whole_keys_of(cache: Any, version: int | None) -> CacheKeys:
    """To select every key, it is enough that all start with the same prefix, hashed or not."""
    backend = backend_of(cache)
    with suppress(RefusedError):
        return keys_of(backend, version, ())
    make_key = _key_maker(backend, version)
    stored = [to_bytes(make_key(key)) for key in _SAMPLES]
    start = common_start(*stored).decode("utf-8", "ignore")
    # If the prefix or the version goes into the hash, other caches' keys start the same.
    in_another_version = _key_maker(backend, -1)("a")
    hides_version = in_another_version != make_key("a") and in_another_version.startswith(start)
    if hides_version or backend.key_prefix not in start:
        raise RefusedError(
            "the cache's KEY_FUNCTION does not start its keys with KEY_PREFIX and VERSION, so they "
            "cannot be told from those of other caches; select the keys as Redis stores them"
        )
    return CacheKeys(start, "", _others(backend, start, ""))


def backend_of(cache: Any) -> Any:
    cache = "default" if cache is default_cache else cache  # that is only a proxy
    if not isinstance(cache, str):
        if not hasattr(cache, "make_key"):
            raise RefusedError('cache takes an alias in CACHES, such as "default", or a cache')
        return cache
    if cache not in settings.CACHES:
        raise RefusedError(f"CACHES has no {cache!r}; it has: {', '.join(settings.CACHES)}")
    return caches[cache]


def _key_maker(backend: Any, version: int | None) -> Callable[[str], str]:
    has_own = hasattr(getattr(backend, "client", None), "make_key")  # as django-redis does
    make_key = backend.client.make_key if has_own else backend.make_key
    # Django's RedisCache calls this one. Unless it is overridden, it only adds warnings.
    if (
        not has_own
        and backend.make_and_validate_key.__func__ is not BaseCache.make_and_validate_key
    ):
        make_key = backend.make_and_validate_key
    return lambda key: str(make_key(key, version=version))


def _others(backend: Any, start: str, end: str) -> tuple[OtherKeys, ...]:
    """What other caches in the same database can write between `start` and `end`."""
    others: list[OtherKeys] = []
    for alias in settings.CACHES:
        try:
            other = _other_cache(alias)
            theirs = [] if other in (None, backend) else _overlap(other, backend, start, end)
        except Exception as error:  # a KEY_FUNCTION can be any code
            if _may_share_database(backend, alias):
                raise RefusedError(
                    f"the cache {alias!r} may be in the same database, and its keys cannot be left "
                    f"out, because making one raised {type(error).__name__}; make its KEY_FUNCTION "
                    "work here, or give it a database of its own"
                ) from error
        else:
            others += theirs if theirs and _may_share_database(backend, alias) else []
    return tuple(dict.fromkeys(others))


def _other_cache(alias: str) -> Any:
    """None if it is known to be neither on Redis nor in memory. A backend's name does not tell."""
    params = settings.CACHES[alias]
    try:
        bases = import_string(params["BACKEND"]).__mro__
        return None if any(base.__module__ in _ELSEWHERE for base in bases) else caches[alias]
    except Exception:  # it may work in another process, which has its library
        return BaseCache(params)


def _overlap(other: Any, backend: Any, start: str, end: str) -> list[OtherKeys]:
    """The other cache's keys that have our start and end, in any of its versions."""
    # Caches with one prefix share their keys, unless one of them adds to it.
    has_our_prefix = other.key_prefix == backend.key_prefix
    if has_our_prefix and _stored_samples(other, 1) == _stored_samples(backend, 1):
        return []
    found: list[OtherKeys] = []
    # Our start may hold one of its versions, as `shop:1:` does for `shop:1:x:`.
    for version in (_ANY_VERSION, None, *map(int, re.findall(r"\d+", start))):
        try:
            forms = _forms(_stored_samples(other, version), start)
        except Exception:
            if version is None:
                raise
            continue  # it has no such version
        for head, rest, example in forms:
            is_shared = head == start and has_our_prefix
            is_known = any(re.fullmatch(each.regex, example, re.DOTALL) for each in found)
            if head.startswith(start) and example.endswith(end) and not (is_shared or is_known):
                regex = (re.escape(head) + rest).replace(str(_ANY_VERSION), r"-?\d+")
                stem = head.partition(str(_ANY_VERSION))[0]
                found.append(OtherKeys(stem, regex, example, starts_alike=head == start))
    return found


def _stored_samples(backend: Any, version: int | None) -> dict[str, str]:
    make_key = _key_maker(backend, version)
    return {key: make_key(key) for key in (_MARKER, *_SAMPLES)}


def _forms(stored: dict[str, str], start: str) -> list[tuple[str, str, str]]:
    """For the keys that are stored unchanged, and for the others: a head, a regex, an example."""
    head, marker, tail = stored[_MARKER].partition(_MARKER)
    forms = [(head, ".*" + re.escape(tail), stored[_MARKER])] if marker else []
    rewritten = [
        text
        for key, text in stored.items()
        if text.startswith(start) and not (marker and text == head + key + tail)
    ]
    if rewritten:
        common = common_start(*map(to_bytes, rewritten)).decode("utf-8", "ignore")
        head = start + re.sub(r"[^\W_]+\Z", "", common[len(start) :])  # hashes can start alike
        digest = f"[0-9a-f]{{{len(rewritten[0]) - len(head)}}}"
        is_hashed = all(re.fullmatch(digest, text[len(head) :]) for text in rewritten)
        forms.append((head, digest if is_hashed else ".*", rewritten[0]))
    return forms


def _may_share_database(backend: Any, alias: str) -> bool:
    """By their settings. A cluster's or Sentinel's do not tell, so those may."""
    try:
        if isinstance(backend, IN_MEMORY) or isinstance(caches[alias], IN_MEMORY):
            return getattr(backend, "_cache", None) is getattr(caches[alias], "_cache", ())
        both = [client(each).connection_pool.connection_kwargs for each in (backend, alias)]
    except Exception:  # also a backend that keysweep does not know
        return not isinstance(backend, IN_MEMORY)
    dbs = {int(each.get("db") or 0) for each in both}
    over_tcp = [each for each in both if "host" in each]
    if len(dbs) > 1 or len({int(each.get("port") or 6379) for each in over_tcp}) > 1:
        return False
    hosts = {each["host"] for each in over_tcp}
    if len(hosts) < 2:
        return True
    try:
        ours, theirs = ({found[4][0] for found in socket.getaddrinfo(h, None)} for h in hosts)
    except OSError:
        return True
    return not ours.isdisjoint(theirs)

"""keysweep on a Django cache: Django's own Redis backend, or django-redis.

Patterns name keys as `cache.get` takes them. The cache's KEY_PREFIX, VERSION and KEY_FUNCTION are
applied here. Add "keysweep.django" to INSTALLED_APPS only for `manage.py keysweep`.
"""

from collections.abc import Iterable
from typing import Any, Unpack

import keysweep
from keysweep import RefusedError, Selection
from keysweep.django.backends import client, keys_of, whole_keys_of
from keysweep.keys.glob import Glob
from keysweep.spec.kinds import FilePath
from keysweep.sweep.spec import ChangeOptions
from keysweep.text import to_bytes

__all__ = ["clear", "client", "delete_pattern", "selection"]


class DeleteOptions(ChangeOptions, total=False):
    backup: FilePath | None
    until_clean: bool
    until_memory: int | str | None
    missing_ok: bool
    trust_idle_time: bool


def delete_pattern(
    pattern: str,
    cache: Any = "default",
    *,
    version: int | None = None,
    **options: Unpack[DeleteOptions],
) -> "keysweep.Result":
    """Delete the cache's keys that match, on its primary.

    `cache` is an alias in CACHES, or a cache. `options` are those of `keysweep.delete`.
    """
    selected = selection(pattern, cache=cache, version=version)
    return keysweep.delete(client(cache), selected, **options)


def clear(
    cache: Any = "default", *, version: int | None = None, **options: Unpack[DeleteOptions]
) -> "keysweep.Result":
    """Delete this version of the cache, and no other key. Django's `clear` empties the database."""
    keys = whole_keys_of(cache, version)
    selected = Selection(keys.pattern("*"), regex=keys.regex)
    return keysweep.delete(client(cache), selected, **options)


def selection(
    *patterns: str,
    cache: Any = "default",
    version: int | None = None,
    exclude: str | Iterable[str] = (),
) -> Selection:
    """The cache's keys that match any pattern, for any call of `keysweep` or `keysweep.aio`."""
    excludes = [exclude] if isinstance(exclude, str) else list(exclude)
    if not all(isinstance(text, str) for text in (*patterns, *excludes)):
        raise RefusedError("a cache's keys are text, so give each pattern as a str")
    # With the cache's prefix before it, an empty variable would no longer look like a mistake.
    if "" in excludes:
        raise RefusedError("exclude is empty (an empty variable?); give it a value")
    if not patterns or any(not p or Glob.parse(to_bytes(p)).is_open_ended for p in patterns):
        raise RefusedError(
            "the pattern is empty or matches every key of the cache (an empty variable?); "
            "give a narrower one, or call keysweep.django.clear() if you mean that"
        )
    keys = keys_of(cache, version, [*patterns, *excludes])
    return Selection(
        *map(keys.pattern, patterns), exclude=keys.excludes(excludes), regex=keys.regex
    )

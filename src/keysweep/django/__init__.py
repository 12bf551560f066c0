"""keysweep on a Django cache: Django's own Redis backend, or django-redis.

Patterns name keys as `cache.get` takes them. The cache's KEY_PREFIX, VERSION and KEY_FUNCTION are
applied here. Add "keysweep.django" to INSTALLED_APPS only for `manage.py keysweep`.
"""

from collections.abc import Iterable
from importlib import import_module
from typing import TYPE_CHECKING, Any, Unpack

import keysweep
from keysweep import FailedError, RefusedError, Selection
from keysweep.django.backends import (
    IN_MEMORY,
    STALL_S,
    backend_of,
    client,
    keys_of,
    whole_keys_of,
)
from keysweep.django.in_memory import delete_in_memory
from keysweep.keys.glob import Glob
from keysweep.pace.settings import with_default_stall
from keysweep.spec.kinds import FilePath
from keysweep.sweep.spec import ChangeOptions
from keysweep.text import to_bytes

if TYPE_CHECKING:
    from keysweep.django.drop_in import Client as Client
    from keysweep.django.drop_in import ClientMixin as ClientMixin
else:

    def __getattr__(name):
        """Only these two need django-redis."""
        if name not in ("Client", "ClientMixin"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("keysweep.django.drop_in"), name)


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
    backend = backend_of(cache)
    return _delete(backend, selection(pattern, cache=backend, version=version), options)


def clear(
    cache: Any = "default", *, version: int | None = None, **options: Unpack[DeleteOptions]
) -> "keysweep.Result":
    """Delete this version of the cache, and no other key. Django's `clear` empties the database."""
    backend = backend_of(cache)
    return _delete(backend, selection(cache=backend, version=version, all=True), options)


def _delete(backend: Any, selected: Selection, options: DeleteOptions) -> "keysweep.Result":
    if isinstance(backend, IN_MEMORY):
        return delete_in_memory(backend, selected, options)
    options["pace"] = with_default_stall(options.get("pace"), STALL_S)
    try:
        return keysweep.delete(client(backend), selected, **options)
    except FailedError as error:
        if not getattr(backend, "_ignore_exceptions", False):  # django-redis's IGNORE_EXCEPTIONS
            raise
        if backend.logger:
            backend.logger.exception("Exception ignored")
        result: keysweep.Result = error.result
        return result


def selection(
    *patterns: str,
    cache: Any = "default",
    version: int | None = None,
    exclude: str | Iterable[str] = (),
    all: bool = False,
) -> Selection:
    """The cache's keys that match any pattern, for any call of `keysweep` or `keysweep.aio`.

    With `all=True` and no pattern, it is this version of the whole cache.
    """
    excludes = [exclude] if isinstance(exclude, str) else list(exclude)
    if any(not isinstance(text, str) for text in (*patterns, *excludes)):
        raise RefusedError("a cache's keys are text, so give each pattern as a str")
    # With the cache's prefix before it, an empty variable would no longer look like a mistake.
    if "" in excludes:
        raise RefusedError("exclude is empty (an empty variable?); give it a value")
    is_wide = not patterns or any(Glob.parse(to_bytes(p)).is_open_ended for p in patterns)
    if "" in patterns or (is_wide and all is not True):
        raise RefusedError(
            "the pattern is empty or matches every key of the cache (an empty variable?); "
            "give a narrower one. If you mean that, use clear() or selection(all=True)"
        )
    texts = [*patterns, *excludes]
    keys = keys_of(cache, version, texts) if texts else whole_keys_of(cache, version)
    stored = map(keys.pattern, patterns or ["*"])
    return Selection(*stored, exclude=keys.excludes(excludes), regex=keys.regex)

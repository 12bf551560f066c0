"""django-redis's `delete_pattern`, `keys` and `iter_keys`, run by keysweep.

The keys are those that django-redis would take: its own `make_pattern` makes the pattern.
"""

import logging
import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any

import redis
from django_redis.client import DefaultClient, ShardClient
from django_redis.exceptions import ConnectionInterrupted

import keysweep
from keysweep import FailedError, IncompleteError, KeysweepError, Pace, RefusedError, Selection
from keysweep.django.backends import STALL_S
from keysweep.pace.settings import with_default_stall
from keysweep.sweep.spec import require_instance

_PACE = with_default_stall(None, STALL_S)
# The server's own words, in errors that keysweep waits out or meets as it logs in.
_REJECTION = re.compile(r"\b(BUSY|MASTERDOWN|NOREPLICAS|READONLY) |DB index is out")

_log = logging.getLogger("keysweep")


class NoAnswerError(redis.ConnectionError, redis.TimeoutError, IncompleteError):
    """Both of redis-py's, because keysweep tries a lost connection again until its time is up."""


class RejectedError(redis.ResponseError, FailedError):
    """The server has answered, and would not do the work."""


class ClientMixin:
    """Goes before a client of django-redis: `class Herd(ClientMixin, HerdClient)`."""

    get_client: Any
    make_pattern: Any
    reverse_key: Any
    _options: dict[str, Any]

    def delete_pattern(
        self,
        pattern: str,
        version: int | None = None,
        prefix: str | None = None,
        client: Any = None,
        itersize: int | None = None,
    ) -> int:
        """The number of keys that matched. It raises if any may be left."""
        target = self._target(client, write=True)
        if _is_fake(target):
            return int(super().delete_pattern(pattern, version, prefix, client, itersize))  # type: ignore[misc]
        selection = self._selection(pattern, version=version, prefix=prefix)
        try:
            result = keysweep.delete(target, selection, pace=self._pace).raise_for_status()
        except KeysweepError as error:
            raise ConnectionInterrupted(connection=target) from _as_redis_error(error)
        return result.matched - sum(result.skipped.values())  # a policy may protect some

    def keys(self, search: str, version: int | None = None, client: Any = None) -> list[str]:
        target = self._target(client, write=False)
        if _is_fake(target):
            return list(super().keys(search, version, client))  # type: ignore[misc]
        try:
            return list(self._scan(target, search, version))
        except (NoAnswerError, RejectedError) as error:
            raise ConnectionInterrupted(connection=target) from error

    def iter_keys(
        self,
        search: str,
        itersize: int | None = None,
        client: Any = None,
        version: int | None = None,
    ) -> Iterator[str]:
        target = self._target(client, write=False)
        if _is_fake(target):
            yield from super().iter_keys(search, itersize, client, version)  # type: ignore[misc]
        else:
            yield from self._scan(target, search, version)

    def _scan(self, target: Any, search: str, version: int | None) -> Iterator[str]:
        selection = self._selection(search, version=version)
        try:
            for key in (scan := keysweep.scan(target, selection, pace=self._pace)):
                yield self.reverse_key(key.decode())
            assert scan.result is not None
            scan.result.raise_for_status()  # also after a limit of the pace
        except KeysweepError as error:
            raise _as_redis_error(error) from None

    @cached_property
    def _pace(self) -> Pace:
        require_instance("KEYSWEEP_PACE", pace := self._options.get("KEYSWEEP_PACE"), Pace)
        return with_default_stall(pace, STALL_S) if pace else _PACE

    def _target(self, client: Any, *, write: bool) -> Any:
        if not isinstance(self, ShardClient):
            return self.get_client(write=write) if client is None else client
        if client is not None:
            raise NotImplementedError("a sharded cache chooses its own clients; remove `client`")
        return list(self._serverdict.values())

    def _selection(self, pattern: str, **options: Any) -> Selection:
        stored = str.__str__(self.make_pattern(pattern, **options))
        if "*" in str(pattern) and "*" not in stored:
            _log.warning("the cache's KEY_FUNCTION has hashed a pattern, so it matches no key")
        return _selection(stored)


class Client(ClientMixin, DefaultClient):  # type: ignore[misc]
    """A CLIENT_CLASS for django-redis."""


@lru_cache(maxsize=256)
def _selection(stored: str) -> Selection:
    return Selection(stored, all=True)


def _is_fake(target: Any) -> bool:
    """In a unit test, fakeredis's connection class has no server that keysweep could reach."""
    pool = getattr(target[0] if isinstance(target, list) else target, "connection_pool", None)
    kind = getattr(pool, "connection_class", None)
    return str(getattr(kind, "__module__", "")).startswith("fakeredis")


def _as_redis_error(error: KeysweepError) -> KeysweepError:
    """Raises a refusal of the client itself: IGNORE_EXCEPTIONS would hide that mistake for good."""
    result, is_refusal = error.result, isinstance(error, RefusedError)
    if result is None or (is_refusal and not result.target):
        raise error
    is_cut_short = isinstance(error, IncompleteError) and not result.failed
    is_unanswered = is_cut_short or not all(part.nodes for part in result.parts or [result])
    is_rejected = is_refusal or not is_unanswered or _REJECTION.search(str(error))
    converted = (RejectedError if is_rejected else NoAnswerError)(str(error))
    converted.result = result
    return converted

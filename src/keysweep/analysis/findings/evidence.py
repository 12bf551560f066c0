"""When a word in the keys' names is evidence enough to suggest a change."""

from keysweep.analysis.commands import KeyPatterns
from keysweep.analysis.findings.context import (
    AuditContext,
    disposable_words,
    is_beside_queue,
    literal_words,
)
from keysweep.analysis.key_stats import Usage
from keysweep.keys.shapes import Shape

_CACHES = {b"cache", b"cached", b"caches"}
_SCRATCH = {*_CACHES, b"tmp", b"celery-task-meta"}
_SESSIONS = {b"sess", b"session", b"sessions"}


def is_cache(shape: Shape[Usage]) -> bool:
    words = disposable_words(shape)
    return bool(words) and words <= _CACHES


def can_be_lost(shape: Shape[Usage]) -> bool:
    """A lock, a limit or `session:revoked:7` forbids something, and its loss would allow that."""
    words = disposable_words(shape)
    is_named = words & _SCRATCH or _SESSIONS.intersection(literal_words(shape)[-1:])
    return bool(is_named) and words <= _SCRATCH | _SESSIONS


def doubt_about_name(
    context: AuditContext, shapes: list[Shape[Usage]], types: set[str], keys: KeyPatterns | None
) -> str | None:
    """Why the name may mislead, as that of a job queue called `cache-warmup` does."""
    if any(is_beside_queue(shape, context.queue_words) for shape in shapes):
        return "A list, stream or sorted set has a name like theirs, and they may be a job queue's"
    if not types <= {"string", "hash"}:
        return "Caches and sessions are kept in strings and hashes, and some of these keys are not"
    namespace = keys.namespace if keys else None
    if namespace is not None and not (context.is_exact and context.commands.covers(namespace)):
        return "This audit saw only some keys of their namespace, which may belong to a job queue"
    return None

"""A delete in the caches that tests use, LocMemCache and DummyCache, which have no server."""

from typing import Any

from django.core.cache.backends.locmem import LocMemCache

from keysweep.engine.events import DRY_RUN, Result
from keysweep.errors import RefusedError
from keysweep.keys.selection import Selection
from keysweep.operations.delete import Delete
from keysweep.spec import options as opt
from keysweep.sweep.driver import require_few
from keysweep.sweep.journal import Journal
from keysweep.sweep.spec import Spec
from keysweep.sweep.verdict import Evidence
from keysweep.text import to_bytes


def delete_in_memory(backend: Any, selection: Selection, options: Any) -> Result:
    spec = Spec.of(Delete, {"selection": selection, "options": options})
    needs_server = (opt.BACKUP, opt.PLAN, opt.POLICY, opt.UNTIL_MEMORY)
    given = [str(option) for option in needs_server if options.get(option.name) is not None]
    if given := given + ["`confirm`"] * (spec.hooks.confirm is not None):
        raise RefusedError(
            f"{given[0]} needs a server, and the cache is a {type(backend).__name__}; "
            "leave it out, or test with a cache on Redis"
        )
    with Journal(spec) as journal:
        count = _delete(backend, spec) if isinstance(backend, LocMemCache) else 0
        counts: dict[str, Any] = {"changed": count}
        if spec[opt.DRY_RUN]:
            counts = {"dry_run": True, "would_change": count, "skipped": {DRY_RUN: count}}
        status = journal.judge(Evidence(is_covered=True))
        return journal.finish(Result(matched=count, **counts, **status))


def _delete(backend: Any, spec: Spec) -> int:
    with backend._lock:  # Django has no public way to list the keys
        live = {to_bytes(key): key for key in backend._cache if not backend._has_expired(key)}
        picked = spec.selection.pick(live)
        require_few(len(picked), spec)
        for key in () if spec[opt.DRY_RUN] else picked:
            backend._delete(live[key])
    return len(picked)

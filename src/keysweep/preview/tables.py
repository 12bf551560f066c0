"""The size of each node's hash tables, found without DEBUG, for the rule in shrinking.py."""

import random
from functools import partial

from keysweep.client.link import Link, UnavailableError
from keysweep.client.node import Node
from keysweep.client.parallel import in_background
from keysweep.engine.job import Job
from keysweep.preview.report import Preview
from keysweep.preview.shrinking import NodeTables, shrink_hint, table_kind

_PROBES = 20  # each shows the table's size with a chance of one half


def shrink_hints(job: Job, preview: Preview) -> list[str]:
    if not (preview.changes and preview.keys):
        return []
    calls = [in_background(partial(_tables, node, preview.db)) for node in job.target.nodes]
    hint = shrink_hint(
        [tables for call in calls if (tables := call.result())],
        preview.changes / preview.keys,
        job.selection.conditions,
        max_keys=preview.max_keys,
        exact=preview.exact,
    )
    return [hint] if hint else []


def _tables(node: Node, db: int) -> NodeTables | None:
    kind = table_kind(
        node.version,
        node.info.get("mem_allocator", ""),
        is_valkey=node.product.startswith("Valkey"),
        is_cluster=node.myself is not None,
    )
    if not (kind and node.is_redis_or_valkey and node.keys and kind.may_be_large(node.keys)):
        return None
    expires = node.info.record(f"db{db}").get("expires", "")
    with_ttl = int(expires) if expires.isdigit() else 0
    return NodeTables(str(node.address), kind, node.keys, with_ttl, count_buckets(node.link))


def count_buckets(link: Link) -> int:
    """SCAN takes any cursor, and replies with the number of a bucket. 0 if it does not reply."""
    cursors = [random.getrandbits(48) for _ in range(_PROBES)]
    try:
        # The empty pattern keeps the keys, which may be long, out of the replies.
        pages = link.ask(*((b"SCAN", cursor, b"MATCH", b"", b"COUNT", 1) for cursor in cursors))
    except UnavailableError:
        return 0  # the run itself reconnects, or says what is wrong
    highest = max((int(page[0]) for page in pages if isinstance(page, list)), default=0)
    return 1 << highest.bit_length() if highest else 0

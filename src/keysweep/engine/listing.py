"""The job of walking a scope and only looking: `scan`, dry runs and previews."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from keysweep.actions import Action
from keysweep.actions.looking import Inspect, Judge, Listing
from keysweep.client.node import Node
from keysweep.engine.scope import Scope
from keysweep.engine.shard import Job
from keysweep.keys.conditions import Fact
from keysweep.storage.seen_keys import SeenKeys

Checks = Callable[[Node], list[Action]]  # read-only actions that a name must get through


def no_checks(node: Node) -> list[Action]:
    return []


def inspecting(
    scope: Scope, needs: frozenset[Fact] = frozenset(), judge: Judge | None = None
) -> list[Action]:
    """What it takes to apply the scope's conditions, and the judge: often nothing."""
    needs |= scope.unchecked
    conditions = scope.selection.conditions
    if "type" not in needs:
        conditions = replace(conditions, type=None)  # the source has seen to it
    return [Inspect(needs, conditions, judge)] if needs else []


@contextmanager
def listing_job(
    scope: Scope, checks: Checks, deliver: Callable[[list[bytes]], None], listed_as: str = "listed"
) -> Iterator[Job]:
    """`deliver` gets each name once, on the thread of the node that it came from."""
    with closing(SeenKeys()) as once:
        job = scope.job(lambda node: [*checks(node), Listing(once.fresh, deliver)])
        yield replace(job, listed_as=listed_as, before_repeats=once.expect_repeats)

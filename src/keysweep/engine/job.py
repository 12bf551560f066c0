"""What a run is to do."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from keysweep.actions import Action
from keysweep.actions.inspecting import Deliver
from keysweep.actions.prechecks import Prechecks
from keysweep.client.node import Node
from keysweep.engine.deployment import Deployment
from keysweep.engine.events import LISTED
from keysweep.keys.selection import Selection
from keysweep.pace.settings import Pace, Quota
from keysweep.sources import KnownKeys, Source
from keysweep.storage.key_sets import SeenKeys

# Called for each shard worker, since its node may be another server than the last one's.
Actions = Callable[[Node], list[Action]]


def no_actions(node: Node) -> list[Action]:
    return []


@dataclass(frozen=True, kw_only=True)
class Job:
    """On the target, take the selected keys of the source through the actions, at this pace."""

    target: Deployment
    source: Source
    selection: Selection
    actions: Actions = no_actions
    pace: Pace
    quota: Quota | None = None  # if it shares its limits on keys with other jobs
    prechecks: Prechecks | None = None  # what a key must pass before the first action

    retries: bool = True  # else it is one try on the nodes as last seen, as a sample needs
    until_clean: bool = False
    is_repeatable: bool = True  # a key that is handled twice ends up as if it were handled once
    keeps_keys: bool = False  # it changes keys and leaves them there, so a new scan meets them
    may_defer: bool = False  # it removes TTLs, so a few keys may wait for the end of the scan
    accounts_for_rows: bool = False  # keys that a filter rules out count too
    listed_as: str = LISTED  # keys that are only listed count as skipped, with this reason
    listed: SeenKeys | None = None  # the keys listed so far; the run says when to expect repeats

    @property
    def slots(self) -> int:
        return self.source.slots(self.selection) & self.target.slots

    def side_job(self, source: Source, selection: Selection, actions: Actions) -> "Job":
        """Other work on the same servers, which --rate and --max-keys do not count."""
        pace = replace(self.pace, rate=None, max_keys=None)
        return Job(
            target=self.target, source=source, selection=selection, actions=actions, pace=pace
        )

    def on_keys(self, keys: list[bytes], actions: Actions) -> "Job":
        return self.side_job(KnownKeys(keys), Selection(), actions)

    def listing(self, deliver: Callable[[list[bytes]], None]) -> "Job":
        """`deliver` gets each key that passes the actions once. All shards wait for it."""
        listed, checks = self.target.new_seen_keys(), self.actions
        last = Deliver(deliver, listed.fresh)
        return replace(self, actions=lambda node: [*checks(node), last], listed=listed)

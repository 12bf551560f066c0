"""The job of walking a selection and only looking: `scan`, dry runs and previews."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from keysweep.keys.selection import Selection
from keysweep.sweep.actions import Listing
from keysweep.sweep.once import Once
from keysweep.sweep.shard import Job
from keysweep.sweep.sources import walk_of


@contextmanager
def listing_job(
    selection: Selection, deliver: Callable[[list[bytes]], None], listed_as: str = "listed"
) -> Iterator[Job]:
    """`deliver` gets each name once, on the thread of the node that it came from."""
    with closing(Once()) as once:
        yield Job(
            walk_of(selection),
            lambda node: Listing(once.for_one_node(), deliver),
            listed_as,
            once.expect_repeats,
        )

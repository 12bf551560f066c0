"""Setting the process up for a long run."""

import gc
import os

_NICENESS = 5


def give_way() -> None:
    """On a machine shared with the server or its clients, they get a CPU before we do."""
    os.nice(_NICENESS)
    gc.freeze()  # a collection that went through all the modules would take tens of milliseconds
    gc.enable()

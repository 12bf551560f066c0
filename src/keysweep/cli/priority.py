"""On a machine shared with the server or its clients, they get a CPU before we do."""

import os

_NICENESS = 5


def give_way() -> None:
    os.nice(_NICENESS)

"""Learn how Redis behaves, with lessons in the browser on a throwaway server."""

import webbrowser
from importlib.util import find_spec

from keysweep.cli.command import Command, value
from keysweep.cli.commands.demo import SERVER
from keysweep.cli.interrupts import Interrupted
from keysweep.cli.views.lab import show_lab_closed, show_lab_open
from keysweep.client.throwaway import find_server
from keysweep.errors import RefusedError
from keysweep.spec.kinds import Count, Flag, Given

_PORT = Count[int | None](
    "port",
    "N",
    "Serve the page on this port of 127.0.0.1, instead of any free one.",
    within=(1024, 65535),
)
_NO_BROWSER = Flag("no_browser", help="Print the page's address, but do not open a browser.")
_KEYS = Count[int](
    "keys",
    "N",
    "Load this many keys for the big experiments, from 1,000 to 4 million.",
    default=1_000_000,
    within=(1000, 4_000_000),
)


def _run(given: Given) -> int:
    server, port, keys = given["server"], value(_PORT, given), value(_KEYS, given)
    if not find_spec("aiohttp"):
        raise RefusedError(
            "the lab needs the extra keysweep[lab]: in a checkout, run pip install '.[lab]'"
        )
    from keysweep.lab.web.site import open_lab  # only now is its web server known to be there

    try:
        with open_lab(find_server(server), keys, port) as (url, serving):
            show_lab_open(url)
            if not given["no_browser"]:
                webbrowser.open(url)
            serving.result()
    except Interrupted as interruption:
        show_lab_closed()
        return interruption.exit_code
    return 0


command = Command(
    "lab",
    _run,
    examples={
        "Open the lessons. They start their own servers, and touch none of yours": ("keysweep lab"),
        "Serve them on a fixed port, to forward it over SSH": (
            "keysweep lab --port 8080 --no-browser"
        ),
    },
    common="--port --no-browser --keys --server",
    options=[_PORT, _NO_BROWSER, _KEYS, SERVER],
)

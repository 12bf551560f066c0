import webbrowser
from importlib.util import find_spec

import click

from keysweep.cli.commands import command
from keysweep.cli.interrupts import Interrupted
from keysweep.cli.options import Option
from keysweep.cli.views.lab import show_lab_closed, show_lab_open
from keysweep.errors import RefusedError
from keysweep.lab.throwaway import find_server


@command(
    examples={
        "Open the lessons. They start their own servers, and touch none of yours": ("keysweep lab"),
        "Serve them on a fixed port, to forward it over SSH": (
            "keysweep lab --port 8080 --no-browser"
        ),
    },
    options=[
        Option(
            "--port",
            "N",
            type=click.IntRange(1024, 65535),
            help="Serve the page on this port of 127.0.0.1, instead of any free one.",
        ),
        Option("--no-browser", help="Print the page's address, but do not open a browser."),
        Option(
            "--keys",
            "N",
            type=click.IntRange(1000, 4_000_000),
            default=1_000_000,
            help="Load this many keys for the big experiments, from 1,000 to 4 million.",
        ),
        Option(
            "--server",
            "PROGRAM",
            help="Start this redis-server or valkey-server, instead of the one on the PATH.",
        ),
    ],
    common="--port --no-browser --keys --server",
)
def lab(server: str | None, port: int | None, keys: int, no_browser: bool) -> int:
    if not find_spec("aiohttp"):
        raise RefusedError(
            "the lab needs the extra keysweep[lab]: in a checkout, run pip install '.[lab]'"
        )
    from keysweep.lab.web.opening import open_lab  # only now is its web server known to be there

    try:
        with open_lab(find_server(server), keys, port) as (url, serving):
            show_lab_open(url)
            if not no_browser:
                webbrowser.open(url)
            serving.result()
    except Interrupted as interruption:
        show_lab_closed()
        return interruption.exit_code
    return 0

import webbrowser
from importlib.util import find_spec
from typing import Annotated

import typer

from keysweep.cli import terminal
from keysweep.cli.interrupts import Interrupted
from keysweep.errors import RefusedError
from keysweep.lab.throwaway import find_server


def lab(
    server: Annotated[
        str | None,
        typer.Option(help="The redis-server or valkey-server to start.", metavar="PROGRAM"),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(
            help="The page's port on 127.0.0.1; by default any free one.",
            min=1024,
            max=65535,
            metavar="N",
        ),
    ] = None,
    keys: Annotated[
        int,
        typer.Option(help="The size of the big experiments.", min=1000, max=4_000_000, metavar="N"),
    ] = 1_000_000,
    no_browser: Annotated[
        bool, typer.Option("--no-browser", help="Only print the page's address.")
    ] = False,
) -> None:
    if not find_spec("aiohttp"):
        raise RefusedError(
            "the lab needs the extra keysweep[lab]: in a checkout, run pip install '.[lab]'"
        )
    from keysweep.lab.web.opening import open_lab  # only now is its web server known to be there

    try:
        with open_lab(find_server(server), keys, port) as (url, serving):
            terminal.err.print("The lab is open at this address. Ctrl-C closes it.")
            terminal.out.print(url)
            if not no_browser:
                webbrowser.open(url)
            serving.result()
    except Interrupted as interruption:
        terminal.err.print("\nThe lab is closed. Its servers and their files are gone.")
        raise typer.Exit(interruption.exit_code) from None

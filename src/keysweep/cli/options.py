"""The options that select keys and set the pace."""

from typing import Annotated, Any, Literal

import typer

from keysweep import Pace, RefusedError, Selection
from keysweep.cli.groups import Group
from keysweep.cli.units import parse_duration
from keysweep.keys.quoting import to_bytes, unquote


def _selecting(name: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(name, help=help, metavar=metavar, rich_help_panel="Selection")


def _selection(
    patterns: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PATTERN",
            help="Redis globs, quoted for the shell: 'session:*'. Any one of them selects a key.",
        ),
    ] = None,
    prefix: Annotated[
        list[str] | None,
        _selecting("--prefix", "Also keys that start with this literal text. Repeatable.", "TEXT"),
    ] = None,
    exclude: Annotated[
        list[str] | None, _selecting("--exclude", "Spare keys that match. Repeatable.", "GLOB")
    ] = None,
    regex: Annotated[
        list[str] | None,
        _selecting("--regex", "Only names in which this Python regex is found.", "REGEX"),
    ] = None,
    type: Annotated[
        list[str] | None, _selecting("--type", "Only keys of this type, such as hash.", "TYPE")
    ] = None,
    all: Annotated[
        bool, _selecting("--all", "Allow a change to a selection that starts from every key.")
    ] = False,
    quoted_input: Annotated[
        bool, _selecting("--quoted-input", "Patterns and prefixes hold escapes such as \\x00.")
    ] = False,
) -> Selection:
    def read(texts: list[str] | None) -> list[bytes]:
        raw = [to_bytes(text) for text in texts or ()]
        return [unquote(text) for text in raw] if quoted_input else raw

    return Selection(
        *read(patterns),
        prefix=read(prefix),
        exclude=read(exclude),
        regex=_only_one("--regex", regex),
        type=_only_one("--type", type),
        all=all,
    )


def _only_one(option: str, values: list[str] | None) -> str | None:
    """Letting the last one win would silently drop a filter."""
    if values and len(values) > 1:
        raise RefusedError(f"{option} can be given only once")
    return values[0] if values else None


def _pacing(name: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(name, help=help, metavar=metavar, rich_help_panel="Pace")


def _pace(
    max_latency: Annotated[
        str, _pacing("--max-latency", "What it may add to other clients' p99.", "D")
    ] = f"{Pace.max_latency * 1000:g}ms",
    max_load: Annotated[
        float, _pacing("--max-load", "How busy the server may be, everyone counted.", "PERCENT")
    ] = Pace.max_load,
    rate: Annotated[float | None, _pacing("--rate", "At most N keys a second.", "N")] = None,
    max_keys: Annotated[int | None, _pacing("--max-keys", "Stop after N keys.", "N")] = None,
    max_time: Annotated[str | None, _pacing("--max-time", "Stop after this long.", "D")] = None,
    max_stall: Annotated[
        str, _pacing("--max-stall", "Give up on a node that is paused or away this long.", "D")
    ] = f"{Pace.max_stall / 60:g}m",
    scan_on: Annotated[
        Literal["primary", "replica"], _pacing("--scan-on", "Where the walk is made.")
    ] = Pace.scan_on,
) -> Pace:
    return Pace(
        max_latency=parse_duration("--max-latency", max_latency),
        max_load=max_load,
        rate=rate,
        max_keys=max_keys,
        max_time=None if max_time is None else parse_duration("--max-time", max_time),
        max_stall=parse_duration("--max-stall", max_stall),
        scan_on=scan_on,
    )


SelectionOptions = Annotated[Selection, Group(_selection)]
PaceOptions = Annotated[Pace, Group(_pace)]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]

"""The options that select keys and set the pace."""

import sys
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import typer

from keysweep import Pace, RefusedError, Selection
from keysweep.cli.groups import Group, panel
from keysweep.keys.quoting import to_bytes, unquote
from keysweep.keys.units import parse_duration, parse_size

T = TypeVar("T")


_selecting = panel("Selection")
_pacing = panel("Pace")


@dataclass(frozen=True)
class Names:
    """The options that select by name alone."""

    prefix: Annotated[
        list[str] | None,
        _selecting("--prefix", "Also names that start with this literal text. Repeatable.", "TEXT"),
    ] = None
    exclude: Annotated[
        list[str] | None, _selecting("--exclude", "Spare names that match. Repeatable.", "GLOB")
    ] = None
    regex: Annotated[
        list[str] | None,
        _selecting("--regex", "Only names in which this Python regex is found.", "REGEX"),
    ] = None
    all: Annotated[
        bool, _selecting("--all", "Allow a change to a selection that starts from everything.")
    ] = False
    quoted_input: Annotated[
        bool, _selecting("--quoted-input", "Patterns and names hold escapes such as \\x00.")
    ] = False

    def read(self, text: str) -> bytes:
        return unquote(to_bytes(text)) if self.quoted_input else to_bytes(text)

    def selection(self, patterns: list[str] | None, **narrowing: Any) -> Selection:
        _refuse_lost_exclusion(patterns or [])
        return Selection(
            *map(self.read, patterns or ()),
            prefix=map(self.read, self.prefix or ()),
            exclude=map(self.read, self.exclude or ()),
            regex=only_one("--regex", self.regex),
            all=self.all,
            **narrowing,
        )


def _refuse_lost_exclusion(patterns: list[str]) -> None:
    """In `'a:*' --exclude a:1 a:2`, the last word would be selected, and not spared."""
    for option, word in zip(sys.argv, sys.argv[2:], strict=False):
        wider = (p.removesuffix("*") for p in patterns if p.endswith("*") and p != word)
        if option == "--exclude" and word in patterns and word.startswith(tuple(wider)):
            raise RefusedError(
                "--exclude takes one pattern, so the next would be selected and not spared; "
                "repeat --exclude for each"
            )


NameOptions = Annotated[Names, Group(Names)]
Patterns = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="PATTERN",
        help="Redis globs, quoted for the shell: 'session:*'. Any one of them selects a name.",
    ),
]


def _conditions(
    type: Annotated[
        list[str] | None, _selecting("--type", "Only keys of this type, such as hash.", "TYPE")
    ] = None,
    no_ttl: Annotated[bool, _selecting("--no-ttl", "Only keys with no TTL.")] = False,
    ttl_over: Annotated[
        str | None, _selecting("--ttl-over", "Only keys that have a TTL longer than this.", "D")
    ] = None,
    idle_over: Annotated[
        str | None, _selecting("--idle-over", "Only keys not read or written for this long.", "D")
    ] = None,
    larger_than: Annotated[
        str | None,
        _selecting("--larger-than", "Only keys that use more memory, like 10MB.", "SIZE"),
    ] = None,
) -> dict[str, object]:
    return {
        "type": only_one("--type", type),
        "no_ttl": no_ttl,
        "ttl_over": None if ttl_over is None else parse_duration("--ttl-over", ttl_over),
        "idle_over": None if idle_over is None else parse_duration("--idle-over", idle_over),
        "larger_than": None if larger_than is None else parse_size("--larger-than", larger_than),
    }


def _selection(
    patterns: Patterns = None,
    *,
    names: NameOptions,
    conditions: Annotated[dict[str, object], Group(_conditions)],
    keys_from: Annotated[
        list[str] | None,
        _selecting("--keys-from", "Take the names from a file, one a line; - is stdin.", "FILE"),
    ] = None,
    column: Annotated[
        str | None,
        _selecting("--column", "That file is CSV: the heading or number of the column.", "NAME"),
    ] = None,
    index: Annotated[
        list[str] | None,
        _selecting("--index", "Take the names from the members of this set or sorted set.", "KEY"),
    ] = None,
) -> Selection:
    path, key = only_one("--keys-from", keys_from), only_one("--index", index)
    if path == "-" and not sys.stdin:
        raise RefusedError("--keys-from - reads standard input, which is closed; give a file")
    return names.selection(
        patterns,
        keys_from=sys.stdin.buffer if path == "-" else path,
        column=column,
        index=None if key is None else names.read(key),
        **conditions,
    )


def only_one(option: str, values: list[T] | None) -> T | None:
    """Letting the last one win would silently drop a filter, or change the server."""
    if values and len(set(values)) > 1:
        raise RefusedError(f"{option} can be given only once")
    return values[0] if values else None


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
        Literal["primary", "replica"],
        _pacing("--scan-on", "Where the walk is made.", "primary|replica"),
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
PolicyOption = Annotated[
    list[str] | None,
    typer.Option("--policy", help="A policy file; or set KEYSWEEP_POLICY.", metavar="FILE"),
]

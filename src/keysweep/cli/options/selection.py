"""The options that select keys."""

import sys
from collections.abc import Sequence
from typing import Any

from keysweep import RefusedError, Selection
from keysweep.cli.options import Argument, Given, Option, OptionGroup
from keysweep.keys.quoting import to_bytes, unquote
from keysweep.keys.units import parse_duration, parse_size

PATTERNS = Argument(
    "patterns",
    "[PATTERN...]",
    nargs=-1,
    help="A Redis glob, in quotes so that the shell leaves it alone: 'session:*'. "
    "Give several to select whatever matches any of them.",
)

# `restore` and `members` take only these, since they cannot ask the server about a key.
BY_PATTERN = OptionGroup(
    "Selection options",
    [
        Option(
            "--prefix",
            "TEXT",
            multiple=True,
            may_be_empty=True,  # it is allowed together with --all
            help="Select keys that start with this exact text, with no wildcards. Can be repeated.",
        ),
        Option(
            "--exclude",
            "GLOB",
            multiple=True,
            help="Leave out keys that match this pattern. Can be repeated.",
        ),
        Option(
            "--regex",
            "REGEX",
            once=True,
            help="Select only keys that contain a match for this Python regular expression.",
        ),
        Option(
            "--all",
            help="Required for a change when the pattern matches every key, such as '*', "
            "or when there is no pattern.",
        ),
        Option(
            "--quoted-input",
            help="Read escapes such as \\x00 in patterns and keys, as redis-cli does.",
        ),
    ],
)

SELECTION = OptionGroup(
    "Selection options",
    [
        *BY_PATTERN.options,
        Option("--type", "TYPE", once=True, help="Select only keys of this type, such as hash."),
        Option("--no-ttl", help="Select only keys that have no TTL."),
        Option(
            "--ttl-over",
            "DURATION",
            help="Select only keys that have a TTL longer than this, such as 7d.",
        ),
        Option(
            "--idle-over",
            "DURATION",
            help="Select only keys that nobody has read or written for this long, such as 30d.",
        ),
        Option(
            "--larger-than",
            "SIZE",
            help="Select only keys that use more memory than this, such as 10MB.",
        ),
        Option(
            "--keys-from",
            "FILE",
            once=True,
            help="Read the keys from this file, one on each line, instead of scanning. "
            "Use - for standard input.",
        ),
        Option(
            "--column",
            "NAME",
            help="Read the --keys-from file as CSV, and take the keys from the column with this "
            "heading or number.",
        ),
        Option(
            "--index",
            "KEY",
            once=True,
            help="Read the keys from the members of this set or sorted set, instead of scanning.",
        ),
    ],
)


def read_selection(given: Given) -> Selection:
    filters = {
        name: parse(flag, given[name])
        for name, flag, parse in (
            ("ttl_over", "--ttl-over", parse_duration),
            ("idle_over", "--idle-over", parse_duration),
            ("larger_than", "--larger-than", parse_size),
        )
        if given[name] is not None
    }
    path, index = given["keys_from"], given["index"]
    if path == "-" and not sys.stdin:
        raise RefusedError("--keys-from - reads standard input, which is closed; give a file")
    return read_patterns(
        given,
        type=given["type"],
        no_ttl=given["no_ttl"],
        keys_from=sys.stdin.buffer if path == "-" else path,
        column=given["column"],
        index=None if index is None else read_key(given, index),
        **filters,
    )


def read_patterns(given: Given, **filters: Any) -> Selection:
    _refuse_lost_exclusion(given["patterns"])
    return Selection(
        *(read_key(given, text) for text in given["patterns"]),
        prefix=[read_key(given, text) for text in given["prefix"]],
        exclude=[read_key(given, text) for text in given["exclude"]],
        regex=given["regex"],
        all=given["all"],
        **filters,
    )


def read_key(given: Given, text: str) -> bytes:
    return unquote(to_bytes(text)) if given["quoted_input"] else to_bytes(text)


def _refuse_lost_exclusion(patterns: Sequence[str]) -> None:
    """In `'a:*' --exclude a:1 a:2`, the last word would be selected instead of excluded."""
    for option, word in zip(sys.argv, sys.argv[2:], strict=False):
        wider = (p.removesuffix("*") for p in patterns if p.endswith("*") and p != word)
        if option == "--exclude" and word in patterns and word.startswith(tuple(wider)):
            raise RefusedError(
                "--exclude takes one pattern, so the word after it would be selected instead of "
                "excluded; repeat --exclude for each pattern"
            )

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

# `members` takes only these, since a member has no type or TTL to filter by.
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
            help="Select only keys that contain a match for this Python regular expression.",
        ),
        Option(
            "--all",
            help="Required for a change when the pattern matches every key, such as '*', "
            "or when there is no pattern.",
        ),
        Option(
            "--quoted-input",
            help="Read escapes such as \\x00 in patterns, keys and filters, as redis-cli does.",
        ),
    ],
)

_LIST_OPTIONS = [
    Option(
        "--keys-from",
        "FILE",
        help="Take only the keys in this file: one on each line, a JSON array, or the output of "
        "scan --json. Use - for standard input.",
    ),
    Option(
        "--column",
        "NAME",
        help="Read the --keys-from file as CSV, and take the keys from the column with this "
        "heading or number.",
    ),
]

BY_PATTERN_OR_LIST = OptionGroup("Selection options", [*BY_PATTERN.options, *_LIST_OPTIONS])

SELECTION = OptionGroup(
    "Selection options",
    [
        *BY_PATTERN.options,
        Option("--type", "TYPE", help="Select only keys of this type, such as hash."),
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
            "--has-field",
            "FIELD",
            multiple=True,
            help="Select only hashes that have this field. Can be repeated.",
        ),
        Option(
            "--lacks-field",
            "FIELD",
            multiple=True,
            help="Select only hashes that do not have this field. Can be repeated.",
        ),
        Option(
            "--value-contains",
            "TEXT",
            multiple=True,
            help="Select only strings whose value contains this exact text. Can be repeated.",
        ),
        Option(
            "--value-lacks",
            "TEXT",
            multiple=True,
            help="Select only strings whose value does not contain this exact text. "
            "Can be repeated.",
        ),
        *_LIST_OPTIONS,
        Option(
            "--index",
            "KEY",
            help="Read the keys from the members of this set or sorted set, instead of scanning.",
        ),
        Option(
            "--index-template",
            "TEMPLATE",
            help="The members of --index are ids, and this makes keys of them: 'job:{}'.",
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
    contents = {
        name: [read_key(given, text) for text in given[name]]
        for name in ("has_field", "lacks_field", "value_contains", "value_lacks")
    }
    index = {
        name: read_key(given, given[name])
        for name in ("index", "index_template")
        if given[name] is not None
    }
    return read_patterns_or_list(
        given, type=given["type"], no_ttl=given["no_ttl"], **filters, **contents, **index
    )


def read_patterns_or_list(given: Given, **filters: Any) -> Selection:
    path = given["keys_from"]
    if path == "-" and not sys.stdin:
        raise RefusedError("--keys-from - reads standard input, which is closed; give a file")
    keys_from = sys.stdin.buffer if path == "-" else path
    return read_patterns(given, keys_from=keys_from, column=given["column"], **filters)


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

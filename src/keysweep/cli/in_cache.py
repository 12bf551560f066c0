"""The command line, confined to the keys of one Django cache. `manage.py keysweep` starts it.

The first argument is the cache's `CacheKeys` as JSON, or null for --raw-keys. KEYSWEEP_URL is its
server. A command or an option whose keys cannot be confined is refused.
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import click
from click.core import ParameterSource

from keysweep.cli.command import summaries
from keysweep.cli.main import load_command, main
from keysweep.cli.runs import read_selection
from keysweep.errors import RefusedError
from keysweep.keys.cache_keys import CacheKeys, OtherKeys, literal
from keysweep.spec import options as opt
from keysweep.spec.kinds import Given

_STORED_KEYS = ("--regex", "--keys-from", "--index", "--quoted-input", "--all-dbs", "--from")
_SERVER = [option.flag for option in (*opt.TARGET, opt.TARGETS)]
_USE_RAW_KEYS = "add --raw-keys, and give keys as Redis stores them, with the cache's prefix"


def _confined(run: Callable[[Given], int], cache: dict[str, Any] | None, given: Given) -> int:
    context = click.get_current_context()
    name = context.command.name
    if "url" not in given:  # it works on no server
        return run(given)
    flags = [
        parameter.opts[0]
        for parameter in context.command.params
        if context.get_parameter_source(parameter.name or "") is ParameterSource.COMMANDLINE
    ]
    if wrong := [flag for flag in flags if flag in _SERVER]:
        raise RefusedError(f"the server comes from CACHES; remove {wrong[0]}, or use --cache ALIAS")
    if cache is None or name in ("guard", "apply"):  # no key, or those that a plan names
        return run(given)
    if name == "flush":
        raise RefusedError(
            "flush empties the whole database, and not only the cache; "
            "use `delete --all` for the cache, or add --raw-keys if you mean the database"
        )
    if "patterns" not in given or "key" in given:
        raise RefusedError(f"{name} cannot be kept to the cache's keys; {_USE_RAW_KEYS}")
    if wrong := [flag for flag in flags if flag in _STORED_KEYS]:
        raise RefusedError(f"{wrong[0]} cannot apply the cache's prefix; {_USE_RAW_KEYS}")
    return run({**given, **_as_stored(cache, given, is_restore=name == "restore")})


def _as_stored(cache: dict[str, Any], given: Given, *, is_restore: bool) -> dict[str, Any]:
    # Checked as typed: with the cache's prefix before it, '' or '*' no longer looks like a mistake.
    typed = read_selection(opt.BY_NAME, given)
    if "dry_run" in given and not is_restore:
        typed.require_narrow()
    typed.require_filled()
    patterns = [*given["patterns"], *(literal(prefix) + "*" for prefix in given["prefix"])]
    if not cache["takes_patterns"] and (set(patterns) - {"*"} or given["exclude"]):
        raise RefusedError(
            "the cache's KEY_FUNCTION hashes or rewrites some keys, so a pattern cannot find them "
            f"all; use --all alone, or {_USE_RAW_KEYS}"
        )
    others = tuple(OtherKeys(**each) for each in cache["others"])
    keys = CacheKeys(cache["start"], cache["end"], others)
    if is_restore and not patterns:  # the whole file, whichever version of the cache it holds
        return {"exclude": tuple(map(keys.pattern, given["exclude"]))}
    return {
        "patterns": tuple(keys.pattern(pattern or "*") for pattern in patterns or ["*"]),
        "prefix": (),
        "exclude": tuple(keys.excludes(given["exclude"])),
        "regex": keys.regex,
    }


if __name__ == "__main__":
    cache = json.loads(sys.argv.pop(1))
    for name in summaries().keys() & sys.argv:  # the command's name is among these
        command = load_command(name)
        command.run = partial(_confined, command.run, cache)
    main()

"""The errors that the library raises. Each message is one line, fit to show to a person.

Messages are written with the command line's flags. For a caller of the library, `str(error)`
replaces each flag with the argument that does the same; `error.args[0]` is the text as written.
"""

import os
import re
import traceback
from pathlib import Path
from typing import Any, ClassVar

# What a message says, and what a caller of the library writes for it. The longest match wins.
LIBRARY_NAMES = {
    # Target
    "-u": "target",
    "--url": "target",
    "-n": "db",
    "--db": "db",
    "--user": "Login(user=...)",
    "--askpass": "Login(password=...)",
    "--password-file": "Login(password=...)",
    "--askpass, --password-file or REDISCLI_AUTH": "Login(password=...)",
    "--tls": "Tls()",
    "--cacert": "Tls(cacert=...)",
    "--cert": "Tls(cert=...)",
    "--key": "Tls(key=...)",
    "--sni": "Tls(sni=...)",
    "--insecure": "Tls(insecure=True)",
    "--sentinel": "Sentinel(name)",
    "--sentinel NAME": "Sentinel(name)",
    "--sentinel-user": "Sentinel(name, Login(user=...))",
    "--sentinel-password-file": "Sentinel(name, Login(password=...))",
    "--sentinel-password-file or KEYSWEEP_SENTINEL_AUTH": "Sentinel(name, Login(password=...))",
    "--map-address": "address_map",
    # Selection
    "--prefix": "prefix",
    "--exclude": "exclude",
    "--regex": "regex",
    "--all": "all=True",
    "--quoted-input": "bytes",
    "--type": "type",
    "--no-ttl": "no_ttl",
    "--ttl-over": "ttl_over",
    "--idle-over": "idle_over",
    "--larger-than": "larger_than",
    "--has-field": "has_field",
    "--lacks-field": "lacks_field",
    "--value-contains": "value_contains",
    "--value-lacks": "value_lacks",
    "--keys-from": "keys_from",
    "--column": "column",
    "--index": "index",
    "--index-template": "index_template",
    "--dangling": "dangling",
    # Pace
    "--max-latency": "max_latency",
    "--max-load": "max_load",
    "--rate": "rate",
    "--max-keys": "max_keys",
    "--max-time": "max_time",
    "--max-stall": "max_stall",
    "--scan-on": "scan_on",
    "--scan-on replica": 'scan_on="replica"',
    # The operations' own arguments
    "--dry-run": "dry_run=True",
    "--resume": "resume=True",
    "--policy": "policy",
    "--backup": "backup",
    "--until-clean": "until_clean",
    "--until-memory": "until_memory",
    "--max-matches": "max_matches",
    "--plan": "plan",
    "--note": "note",
    "--missing-ok": "missing_ok=True",
    "--trust-idle-time": "trust_idle_time=True",
    "--metrics-file": "metrics_file",
    "--all-dbs": "all_dbs=True",
    "--targets": "targets",
    "--replace": "replace=True",
    "--ttl": "ttl",
    "--at": "at",
    "--spread": "spread",
    "--spread auto": 'spread="auto"',
    "--spread D": "spread=SECONDS",
    "--spread DURATION": "spread=SECONDS",
    "--spread 0": "spread=0",
    "--nx": 'when="nx"',
    "--xx": 'when="xx"',
    "--gt": 'when="gt"',
    "--lt": 'when="lt"',
    "--always": 'when="always"',
    "--full": "full=True",
    "--since": "since",
    "--separator": "separator",
    "--delete": "keysweep.delete_members",
    "--show-keys": "show_keys=True",
    "--suggest-policy": "suggest_policy=True",
    "--apply": "apply=True",
    "--for": "users",
    "--admin": "admins",
    # The operations
    "keysweep scan": "keysweep.scan",
    "keysweep scan --count": "keysweep.scan(...).count()",
    "keysweep delete": "keysweep.delete",
    "keysweep delete --all": "keysweep.delete(target, Selection(all=True))",
    "delete --all": "keysweep.delete(target, Selection(all=True))",
    "keysweep expire": "keysweep.expire",
    "keysweep persist": "keysweep.persist",
    "keysweep restore": "keysweep.restore",
    "keysweep restore FILE --list": "keysweep.list_backup",
    "scan --json": "scan --json",  # only the command line prints it
    "keysweep members": "keysweep.members",
    "keysweep flush": "keysweep.flush",
    "keysweep audit": "keysweep.audit",
    "keysweep audit --suggest-policy": "keysweep.audit(target, suggest_policy=True)",
    "keysweep audit --json": "keysweep audit --json",  # only the command line saves an audit
    "keysweep apply": "keysweep.apply",
    "keysweep runs": "keysweep runs",
    "keysweep check": "keysweep.check",
    "keysweep guard": "keysweep.guard",
}


def with_library_names(message: str) -> str:
    def library_name(found: re.Match[str]) -> str:
        is_in_backticks = message.count("`", 0, found.start()) % 2
        return LIBRARY_NAMES[found[0]] if is_in_backticks else f"`{LIBRARY_NAMES[found[0]]}`"

    phrases = "|".join(map(re.escape, sorted(LIBRARY_NAMES, key=len, reverse=True)))
    # Whole words only, so that a path or a key such as report--all stays as it is.
    return re.sub(rf"(?<![^\s(`])(?:{phrases})(?![\w-])", library_name, message)


class KeysweepError(Exception):
    """Base of every error that keysweep raises on purpose."""

    names_flags: ClassVar[bool] = False  # the command line sets it, for its whole process
    result: Any = None  # the Result, if `raise_for_status` has raised this

    def __str__(self) -> str:
        message = super().__str__()
        return message if self.names_flags else with_library_names(message)


class RefusedError(KeysweepError):
    """The request is malformed or unsafe. Nothing was changed."""


class FailedError(KeysweepError):
    """The server could not be reached, or would not do the work."""


class IncompleteError(KeysweepError):
    """A run ended before it had covered every key."""


def unforeseen(error: BaseException) -> FailedError:
    """The error's own text is left out: it can hold a password or a key."""
    what, package = type(error).__name__, Path(__file__).parent
    if isinstance(error, OSError) and isinstance(error.errno, int):
        what += f" ({os.strerror(error.errno)})"
    frames = traceback.walk_tb(error.__traceback__)
    places = [(Path(frame.f_code.co_filename), line) for frame, line in frames]
    path, line = [place for place in places if place[0].is_relative_to(package)][-1]
    return FailedError(
        f"an unexpected {what} at {path.relative_to(package)}:{line} ended the command; "
        "please report this as a bug"
    )

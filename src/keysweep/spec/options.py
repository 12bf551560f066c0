"""The options that several commands share, or that messages in several layers name.

The filters are in keys/conditions.py. An operation declares any other option in its own file.
"""

import os
from pathlib import Path
from typing import Any

from keysweep.errors import RefusedError
from keysweep.spec.kinds import (
    Choice,
    Count,
    Duration,
    File,
    Flag,
    Key,
    Keys,
    Number,
    Option,
    Pattern,
    Text,
    Texts,
)
from keysweep.text import KeyText

# Target. The library has these in a `Target`.

URL = Text(
    "url",
    "URL",
    "Connect to this server, such as redis://HOST:6379/0. The URL can also start with rediss://, "
    "valkey://, valkeys://, unix:// or redis+sentinel://, or be an Azure connection string. By "
    "default it is KEYSWEEP_URL.",
    flags="-u --url",
    in_python="target",
)
HOST = Text("host", "HOST", "Connect to this host, instead of a URL.", flags="-h --host")
PORT = Text(
    "port", "N", "Connect to this port, on 127.0.0.1 unless -h names a host.", flags="-p --port"
)
SOCKET = File("socket", "PATH", "Connect to this Unix socket.", flags="-s --socket")
DB = Count[int | None]("db", "N", "Use the database with this number.", flags="-n --db")
USER = Text("user", "NAME", "Log in as this ACL user.", in_python="Login(user=...)")
PASSWORD = Text(
    "password",
    "TEXT",
    "Log in with this password. Other users can see it in ps, so prefer --password-file, "
    "--askpass or REDISCLI_AUTH.",
    flags="-a --pass",
    may_be_empty=True,  # an empty password is no password
)
PASSWORD_FILE = File(
    "password_file",
    "FILE",
    "Read the password from this file. It is read again for each login, so a token can be renewed "
    "during a run.",
    in_python="Login(password=...)",
)
ASKPASS = Flag("askpass", help="Ask for the password on the terminal.")
TLS = Flag(
    "tls",
    help="Connect with TLS. Each of the next five options turns it on too.",
    in_python="Tls()",
)
CACERT = File(
    "cacert", "FILE", "Trust the certificate authority in this file.", in_python="Tls(cacert=...)"
)
CERT = File(
    "cert", "FILE", "Present the client certificate in this file.", in_python="Tls(cert=...)"
)
CERT_KEY = File(
    "cert_key",
    "FILE",
    "Read the client certificate's private key from this file.",
    flags="--key",
    in_python="Tls(key=...)",
)
SNI = Text(
    "sni", "HOST", "Expect this host name on the servers' certificates.", in_python="Tls(sni=...)"
)
INSECURE = Flag(
    "insecure", help="Do not verify the servers' certificates.", in_python="Tls(insecure=True)"
)
SENTINEL = Text(
    "sentinel",
    "NAME",
    "Ask Sentinel for the primary with this name, and follow its failovers. The URL then lists "
    "the sentinels: redis://a:26379,b:26379.",
    in_python="Sentinel(name)",
)
SENTINEL_USER = Text("sentinel_user", "NAME", "Log in to the sentinels as this ACL user.")
SENTINEL_PASSWORD_FILE = File(
    "sentinel_password_file",
    "FILE",
    "Read the sentinels' password from this file, instead of KEYSWEEP_SENTINEL_AUTH.",
)
MAP_ADDRESS = Texts(
    "map_address",
    "FROM=TO",
    "Connect to TO when a node announces itself as FROM, as it may behind NAT or a port forward. "
    "Each is HOST:PORT or HOST. Can be repeated.",
    in_python="address_map",
)
SERVER = (URL, HOST, PORT, SOCKET)
TARGET: tuple[Option[Any], ...] = (
    *(*SERVER, DB),
    *(USER, PASSWORD, PASSWORD_FILE, ASKPASS),
    *(TLS, CACERT, CERT, CERT_KEY, SNI, INSECURE),
    *(SENTINEL, SENTINEL_USER, SENTINEL_PASSWORD_FILE, MAP_ADDRESS),
)

ALL_DBS = Flag("all_dbs", help="Cover every database that has keys.")
TARGETS = File(
    "targets",
    "FILE",
    "Cover each server in this file, which has one URL on each line. The other target options "
    "apply to all of them.",
)
SEVERAL = (ALL_DBS, TARGETS)

# An RDB file in place of a target


class _Files(File):
    """The library takes one, or a list."""

    repeats = True

    def check(self, value: Any, text: KeyText) -> Any:
        paths = value if isinstance(value, list | tuple) else [value]
        return tuple(File.check(self, path, text) for path in paths)


class _Program(Text):
    def check(self, value: Any, text: KeyText) -> str:
        return super().check(os.fspath(value) if isinstance(value, os.PathLike) else value, text)


SNAPSHOT: Option[Any] = _Files(
    "snapshot",
    "FILE",
    "Read this RDB file instead of a server. Repeat it for the shards of a cluster.",
    default=(),
)
SERVER_PROGRAM = _Program(
    "server", "PATH", "Load the file with this redis-server or valkey-server, not one on the PATH."
)
OF_SNAPSHOT: tuple[Option[Any], ...] = (SNAPSHOT, SERVER_PROGRAM, DB)
ONLY_FOR_READING = (
    "is only for audit, check, scan, backup and listing members, since keysweep never changes an "
    "RDB file; to change keys, name their server"
)

# Selection


class _KeysFrom(File):
    """The library also takes an open file, or the keys themselves."""

    def check(self, value: Any, text: KeyText) -> Any:
        return super().check(value, text) if isinstance(value, str | os.PathLike) else value


class _Column(Option[str | int | None]):
    toml_types = (str, int)


PATTERNS = Keys(
    "patterns",
    "[PATTERN...]",
    "A Redis glob, in quotes so that the shell leaves it alone: 'session:*'. Give several to "
    "select whatever matches any of them.",
    flags="",
    may_be_empty=True,  # together with --all
)
PREFIX = Keys(
    "prefix",
    "TEXT",
    "Select keys that start with this exact text, with no wildcards. Can be repeated.",
    may_be_empty=True,
)
EXCLUDE = Keys("exclude", "GLOB", "Leave out keys that match this pattern. Can be repeated.")
REGEX = Pattern(
    "regex", "REGEX", "Select only keys that contain a match for this Python regular expression."
)
ALL = Flag(
    "all",
    help="Required for a change when the pattern matches every key, such as '*', or when there is "
    "no pattern.",
)
QUOTED_INPUT = Flag(
    "quoted_input",
    help="Read escapes such as \\x00 in patterns, keys and filters, as redis-cli does.",
    in_python="bytes",
)
KEYS_FROM = _KeysFrom(
    "keys_from",
    "FILE",
    "Take only the keys in this file: one on each line, a JSON array, or the output of scan "
    "--json. Use - for standard input.",
)
COLUMN = _Column(
    "column",
    "NAME",
    "Read the --keys-from file as CSV, and take the keys from the column with this heading or "
    "number.",
)
INDEX = Key(
    "index", "KEY", "Read the keys from the members of this set or sorted set, instead of scanning."
)


class _Templates(Keys):
    """A plan has one as text, and several as a list."""

    toml_types = (str, list)  # type: ignore[assignment]

    def from_toml(self, value: Any, folder: Path) -> list[bytes]:
        return super().from_toml([value] if isinstance(value, str) else value, folder)

    def to_toml(self, value: Any, folder: Path) -> object:
        return self.to_json(value) if value[1:] else self.to_json(value)[0]


INDEX_TEMPLATE = _Templates(
    "index_template",
    "TEMPLATE",
    "The members of --index are ids, and this makes keys of them: 'job:{}'. Repeat it if an id has "
    "several keys.",
)
ID_PATTERN = _Templates(
    "id_pattern",
    "GLOB",
    "The rows of --keys-from or --index are ids. Select the keys that match this pattern with an "
    "id in place of {}: 'user:{}:*'. Can be repeated.",
)
BY_NAME: tuple[Option[Any], ...] = (PATTERNS, PREFIX, EXCLUDE, REGEX, ALL)
BY_LIST: tuple[Option[Any], ...] = (KEYS_FROM, COLUMN)

# Pace


class _Percent(Number[float]):
    def refusal(self, why: str) -> RefusedError:
        return super().refusal("is a percentage: give a number from 1 to 100")


MAX_LATENCY = Duration[float](
    "max_latency",
    "DURATION",
    "Slow down so as to add no more than this to other clients' p99 latency.",
    default=0.001,
    within=(0.0001, 10),
)
MAX_LOAD = _Percent(
    "max_load",
    "PERCENT",
    "Slow down so that the server's main thread is no busier than this, counting all of its "
    "clients.",
    default=75,
    within=(1, 100),
)
RATE = Number[float | None](
    "rate", "N", "Handle at most N keys a second, over all nodes.", is_positive=True
)
MAX_KEYS = Count[int | None]("max_keys", "N", "Stop after N keys.", is_positive=True)
MAX_TIME = Duration[float | None](
    "max_time", "DURATION", "Stop after this long, such as 90s, 10m or 2h.", is_positive=True
)
MAX_STALL = Duration[float](
    "max_stall",
    "DURATION",
    "Give up on a node once it has been unreachable, or the run has been paused on it, for this "
    "long.",
    default=300,
    is_positive=True,
)
SCAN_ON = Choice(
    "scan_on",
    "primary|replica",
    "Choose which node runs SCAN. Changes always go to the primary.",
    default="primary",
    choices=("primary", "replica"),
)
LIMITS: tuple[Option[Any], ...] = (MAX_LATENCY, MAX_LOAD, RATE, MAX_KEYS, MAX_TIME, MAX_STALL)
PACE = (*LIMITS, SCAN_ON)

METRICS_FILE = File(
    "metrics_file",
    "FILE",
    "Keep Prometheus metrics in this file, for node_exporter's textfile collector.",
)
PUSHGATEWAY = Text(
    "pushgateway",
    "URL",
    "Send Prometheus metrics to this Pushgateway, such as http://HOST:9091. To name the job, add "
    "/metrics/job/NAME.",
)
METRICS: tuple[Option[Any], ...] = (METRICS_FILE, PUSHGATEWAY)

# Any change

DRY_RUN = Flag("dry_run", help="Count exactly what would change, and change nothing.")
PLAN = File(
    "plan",
    "FILE",
    "Show the preview, write a plan for `keysweep apply` to this file, and change nothing.",
)
MAX_MATCHES = Count[int | None](
    "max_matches", "N", "Count the matches first, and change nothing if there are more than N."
)
NOTE = Text("note", "TEXT", "Keep this ticket or reason in the run's record.")
RESUME = Flag(
    "resume",
    help="Continue an unfinished run of the same command. It starts where that run stopped, then "
    "scans the earlier part again (except for expire --ttl with --always, --gt or --xx).",
)
POLICY = File(
    "policy",
    "FILE",
    "Never change the keys that this policy file protects, or the one that KEYSWEEP_POLICY names. "
    "enforce also applies its rules.",
)
CHANGE: tuple[Option[Any], ...] = (DRY_RUN, PLAN, MAX_MATCHES, NOTE, RESUME, POLICY)

# Some operations

BACKUP = File(
    "backup",
    "FILE",
    "Save what is about to change in this new file, so that `keysweep restore` can undo it. With "
    "several databases, and for enforce, it is a new folder.",
)
OUTPUT = File(
    "output", "FILE", "Save the keys in this new file. With several databases, it is a new folder."
)
MISSING_OK = Flag(
    "missing_ok",
    help="Go ahead although a whole group of the listed keys does not exist. By default that is "
    "refused, since the list may not hold what you think.",
)
TRUST_IDLE_TIME = Flag(
    "trust_idle_time",
    help="Change keys by --idle-over for good, although the server does not record every use of "
    "a key. Only delete, persist and rename accept --backup instead.",
)
UNTIL_CLEAN = Flag(
    "until_clean", help="Scan again and again, until a whole pass finds no key to delete."
)


class _MemoryLimit(Option[int | str | None]):
    """actions/memory_goal.py reads it."""

    toml_example = '"80%"'

    def to_toml(self, value: Any, folder: Path) -> str:
        return value if isinstance(value, str) else f"{value}B"


UNTIL_MEMORY = _MemoryLimit(
    "until_memory",
    "SIZE|PERCENT",
    "Delete only until each primary's used memory is down to this size, such as 2GB, or to this "
    "share of its maxmemory, such as 80%.",
)
REPLACE = Flag(
    "replace", help="Also overwrite keys and TTLs that have been written since the backup."
)
FROM_PREFIX = Key(
    "from_prefix",
    "PREFIX",
    "Take the keys that start with this exact text, and put --to in its place. Give '' to add a "
    "prefix.",
    flags="--from",
    may_be_empty=True,
)
TO_PREFIX = Key(
    "to_prefix",
    "PREFIX",
    "Start the new names with this text. Give '' to strip the prefix.",
    flags="--to",
    may_be_empty=True,
)
DANGLING = Key(
    "dangling",
    "TEMPLATE",
    "Select only members whose key does not exist. The template makes a key of a member: "
    "'job:{}', or '{}' if they are whole keys. If nearly all members dangle, --all is required.",
)
OLDER_THAN = Duration[float | None](
    "older_than",
    "DURATION",
    "Take only entries older than this, such as 7d: by their id in a stream, and by their score in "
    "a sorted set, which needs --score-unit.",
    is_positive=True,
)
SCORE_UNIT = Choice(
    "score_unit",
    "seconds|ms|negative-seconds",
    "The scores are Unix times in this unit. A sorted set with a score that is no such time is "
    "left alone.",
    choices=("seconds", "ms", "negative-seconds"),
)
BY_INDEX: tuple[Option[Any], ...] = (INDEX, INDEX_TEMPLATE, OLDER_THAN, SCORE_UNIT)
COUNTS = File(
    "counts",
    "FILE",
    "With --id-pattern, write how many keys each id has to this CSV file, before any change.",
)
EXPECT_NONE = Flag("expect_none", help="Exit with code 4 if anything matches.")
FULL = Flag("full", help="Inspect every selected key, instead of a sample.")
SUGGEST_POLICY = Flag(
    "suggest_policy",
    help="Inspect every selected key, and print a first policy file for `keysweep check`.",
)
SINCE = File(
    "since",
    "FILE",
    "Show what has changed since an earlier audit, whose --json output is in FILE.",
)
APPLY = Flag(
    "apply", help="Change the ACL rules to block these commands, then verify and save the rules."
)

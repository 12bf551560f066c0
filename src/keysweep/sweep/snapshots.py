"""RDB files in place of a target. A throwaway server loads them, and the call then reads that.

A replica drops no expired key as it loads. Redis 8 and Valkey 9 can then be made to show them.
"""

import copy
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import cast

from keysweep import units
from keysweep.client.access import Access
from keysweep.client.link import UnavailableError, pack
from keysweep.client.node import Info
from keysweep.client.snapshot import SnapshotAccess, SnapshotAddress
from keysweep.client.throwaway import GET_ONE, SERVERS, Throwaway, find_server
from keysweep.engine.events import Progress
from keysweep.errors import FailedError, RefusedError
from keysweep.keys.conditions import IDLE_OVER
from keysweep.keys.slots import SLOT_COUNT, hash_tag, slots_of
from keysweep.pace.settings import USUAL_PACE
from keysweep.spec import options as opt
from keysweep.storage.rdb_file import RdbFile
from keysweep.sweep.journal import Journal
from keysweep.sweep.spec import Spec
from keysweep.text import show_path

_POLL_S = 0.05
_BATCH_S = 0.05  # nobody else waits for this server, but Ctrl-C waits for a batch
_SAMPLED_KEYS = 5000
_TTLS = ("expires", "subexpiry")  # in INFO keyspace
_SETTINGS = (
    "replicaof 127.0.0.1 0",  # nothing can listen on port 0
    "dbfilename link.rdb",
    "databases 256",  # each costs memory, even if it is empty
    "loglevel verbose",  # or DEBUG RELOAD would not say what is wrong with a file
)


class _UnfitError(Exception):
    """This server cannot show the keys as they were. Another one may."""


@contextmanager
def loaded(spec: Spec, journal: Journal) -> Iterator[Spec]:
    """The same call, on a server that holds its snapshot for as long as the block lasts."""
    _require_possible(spec)
    files = [RdbFile.read(path) for path in spec[opt.SNAPSHOT]]
    name = str(files[0]) + (f" and {len(files) - 1} more" if files[1:] else "")
    journal.about["target"] = name
    _require_memory(name, sum(file.memory_bytes for file in files))
    problems = []
    for program in _programs(spec[opt.SERVER_PROGRAM], files[0].product):
        product, version = _version_of(program)
        is_importing = product == "Valkey" and version >= (9,)
        # Redis 6.2 has no PEXPIRETIME. It gets only keys with no TTL, for which TTL says the same.
        by_age = "enable-debug-command yes" if version >= (7,) else "rename-command TTL PEXPIRETIME"
        settings = (*_SETTINGS, by_age, "import-mode yes" if is_importing else "")
        with Throwaway(program, *settings, is_private=True) as server:
            with server.talking() as ask:
                ask("DEBUG", "SET-ACTIVE-EXPIRE", 0)
                shows_expired = is_importing or ask("DEBUG", "SET-ALLOW-ACCESS-EXPIRED", 1) == b"OK"
            measurer = f"{product} {'.'.join(map(str, version))}"
            try:
                _load(server, files, journal, shows_expired=shows_expired)
            except _UnfitError as why:
                problems.append(f"{measurer} {why}")
                continue
            server.call("REPLICAOF", "NO", "ONE")
            is_cluster = len(files) > 1 or files[0].is_shard
            _notice_missing_shard(server, spec, journal, is_cluster=is_cluster)
            # The end of that second, so that no TTL seems longer than it was.
            saved_at_s = max(file.saved_at_s for file in files) + 1
            address = SnapshotAddress(server.endpoint.host, None, name, saved_at_s)
            access = SnapshotAccess.of(address, spec[opt.DB], is_importing=is_importing)
            journal.notes.append(_note(files, measurer))
            yield _on(access, spec, saved_at_s)
            return
    raise RefusedError(
        f"cannot load {name}, which {files[0].product} {files[0].version} saved: "
        f"{', and '.join(problems)}. Use the product and version that saved it, and at least "
        f"Redis 8 or Valkey 9; {GET_ONE}"
    )


def _on(access: Access, spec: Spec, saved_at_s: int) -> Spec:
    selection, pace = copy.copy(spec.selection), spec.pace
    selection.conditions = replace(selection.conditions, as_of_ms=saved_at_s * 1000)
    if pace.max_latency == USUAL_PACE.max_latency:
        pace = replace(pace, max_latency=_BATCH_S)
    if pace.max_load == USUAL_PACE.max_load:
        pace = replace(pace, max_load=100)
    return replace(spec, target=access, selection=selection, pace=pace)  # type: ignore[arg-type]


def _require_possible(spec: Spec) -> None:
    if spec.target is not None:
        raise opt.SNAPSHOT.refusal("takes the place of a server, so name no other target")
    if spec.selection.conditions.idle_over is not None:
        raise IDLE_OVER.refusal(
            "needs a live server, since most RDB files hold no idle times; drop it"
        )
    # By then the file may be another night's, under the same name.
    if spec[opt.PLAN] or spec[opt.RESUME]:
        later = opt.PLAN if spec[opt.PLAN] else opt.RESUME
        raise later.refusal("is for a live server; save a snapshot's keys in one run")


def _notice_missing_shard(
    server: Throwaway, spec: Spec, journal: Journal, *, is_cluster: bool
) -> None:
    """No file says which slots its server owned. But keys fall evenly over the slots."""
    _, page = cast(tuple[bytes, list[bytes]], server.call("SCAN", 0, "COUNT", _SAMPLED_KEYS))
    keys = list({hash_tag(key) or key for key in page})
    # A few hundred numbered keys can miss half of the slots by chance, since CRC16 is linear.
    if len(keys) < (1 if is_cluster else _SAMPLED_KEYS // 2):
        return
    slots = sorted(set(slots_of(keys)))
    gap = max(b - a - 1 for a, b in pairwise([*slots, slots[0] + SLOT_COUNT]))
    if len(slots) * (1 - gap / SLOT_COUNT) ** (len(slots) - 1) > 1e-9:  # the chance of such a gap
        return
    why = f"about {gap / SLOT_COUNT:.0%} of a cluster's slots, in one range, hold no key"
    if spec[opt.DANGLING] is not None and not spec.selection.all:
        raise opt.DANGLING.refusal(
            f"would list members whose keys exist, if a shard's file is missing: {why}; give "
            f"{opt.SNAPSHOT} for each shard, or add {opt.ALL} if no key can be on another"
        )
    journal.notes.append(
        f"A shard's file seems to be missing: {why}. Give {opt.SNAPSHOT} for each shard."
    )


def _require_memory(name: str, needed: int) -> None:
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError):
        if found := re.search(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text()):
            free = int(found[1]) * 1024
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):  # of a container
        with suppress(OSError, ValueError):
            free = min(free, int(Path("/sys/fs/cgroup", limit).read_text()))
    if needed > free:
        raise RefusedError(
            f"loading {name} takes about {units.size(needed)} of memory, and this machine has "
            f"{units.size(free)} free; use a larger machine, or give a cluster's files one by one"
        )


def _programs(given: str | None, product: str) -> list[str]:
    """The product that saved the file comes first."""
    names = sorted(filter(shutil.which, SERVERS), key=lambda name: product.lower() not in name)
    paths = [find_server(name) for name in names] if names and not given else [find_server(given)]
    return list({os.path.realpath(path): path for path in paths}.values())


def _version_of(program: str) -> tuple[str, tuple[int, ...]]:
    with suppress(OSError, subprocess.TimeoutExpired):
        said = subprocess.run([program, "--version"], input=b"", capture_output=True, timeout=30)
        if found := re.search(rb"erver v=(\d+)\.(\d+)\.(\d+)", said.stdout):
            product = "Redis" if said.stdout.startswith(b"Redis") else "Valkey"
            return product, tuple(map(int, found.groups()))
    raise RefusedError(f"{show_path(program)} is not a Redis or Valkey server; {GET_ONE}")


def _load(
    server: Throwaway, files: list[RdbFile], journal: Journal, *, shows_expired: bool
) -> None:
    """All into one keyspace. The server reads each through a link in its own folder."""
    link, done, total = server.folder / "link.rdb", 0, sum(file.size for file in files)
    for file in files:
        link.symlink_to(file.path.absolute())
        for info in _loading(server, file):
            journal.control.raise_if_stopped()
            counts = [db.get(name, "0") for db in info.numbered("db").values() for name in _TTLS]
            if not shows_expired and set(counts) - {"0"}:
                raise _UnfitError("would hide the keys that have expired since")
            if read := info.number("loading_loaded_bytes"):
                journal.on_progress(_progress(file, (done + read) / total, journal))
        link.unlink()
        done += file.size
        keys = sum(int(db["keys"]) for db in info.numbered("db").values())
        if twice := max(0, sum(map(int, re.findall(r"keys loaded: (\d+)", server.log))) - keys):
            raise file.refusal(
                f"an earlier file has {units.keys(twice)} of it too; give one dump of each shard "
                "of one cluster, or read the files one by one"
            )


def _loading(server: Throwaway, file: RdbFile) -> Iterator[Info]:
    """What the server says of itself while it loads the file, and once more afterwards."""
    reply, info, asking = None, Info([]), pack([(b"INFO",)])
    with (
        suppress(UnavailableError, FailedError),  # it exits on most faults of a file
        closing(server.connect()) as loader,
        closing(server.connect()) as watcher,
    ):
        watcher.send(asking, bool)
        loader.send(pack([(b"DEBUG", b"RELOAD", b"NOSAVE", b"NOFLUSH", b"MERGE")]), bool)
        while not (loader.read() and loader.has_replies(1)):  # a slow disk may silence it for long
            if watcher.read() and watcher.has_replies(1):
                info = Info(watcher.take_replies())
                watcher.send(asking, bool)
            yield info
            time.sleep(_POLL_S)
        (reply,) = loader.take_replies()
    if reply != b"OK":
        raise _why_not_loaded(server.log, file)
    yield server.info("keyspace")


def _why_not_loaded(log: str, file: RdbFile) -> Exception:
    """The log is never quoted, since it may hold keys."""
    if re.search("RDB format version|Wrong signature|foreign RDB|RDB foreign", log):
        return _UnfitError("cannot read its format")
    script = f'give {opt.SERVER_PROGRAM} a script that runs `exec redis-server "$@"'
    if module := re.search(r"no matching module(?: type)? '([\w-]{9})'", log):
        return file.refusal(
            f"it holds the module type {module[1]}, which the server lacks; "
            f"{script} --loadmodule FILE`"
        )
    if "configured to handle more than" in log:
        return file.refusal(f"it has keys in a database above 255; {script} --databases N`")
    if "Out Of Memory" in log or not re.search("RDB.*(rror|hecksum)|Short read|BUG REPORT", log):
        return file.refusal(
            "the server ended while it read the file, probably for lack of memory; "
            "use a machine with more"
        )
    return file.refusal(
        "it is damaged; copy it again, or take a new one with `redis-cli --rdb dump.rdb`. "
        "`redis-check-rdb` shows where"
    )


def _progress(file: RdbFile, fraction: float, journal: Journal) -> Progress:
    seconds = journal.control.elapsed_s
    return Progress(
        fraction=fraction,
        seconds=seconds,
        seconds_left=seconds / fraction - seconds,
        keys_per_second=0,
        pass_number=1,
        nodes=(),
        waiting_for=(f"{file} to load",),
    )


def _note(files: list[RdbFile], measurer: str) -> str:
    first, last = (
        units.utc_text(datetime.fromtimestamp(pick(file.saved_at_s for file in files), UTC))
        for pick in (min, max)
    )
    when = f"at {last}" if first == last else f"between {first} and {last}"
    return (
        f"These are the keys as {files[0].product} {files[0].version} saved them {when}, and TTLs "
        f"count from then. {measurer} has loaded them, and measures their memory."
    )

import argparse
import compileall
import os
import platform
from pathlib import Path

import keysweep
from bench import (
    auditing,
    calls,
    changing,
    deleting,
    distance,
    entries,
    erasing,
    helpers,
    snapshots,
    startup,
    stress,
    topologies,
    watching,
    wide,
)
from bench.harness import Setup, run
from keysweep.client.throwaway import find_server

SUITES = {
    "speed": deleting.speed,
    "huge": stress.huge,
    "far": distance.far,
    "far-others": distance.others,
    "jitter": distance.jitter,
    "mixed": stress.mixed,
    "ttls": deleting.ttls,
    "busy": deleting.busy,
    "memory": deleting.memory,
    "cluster": topologies.cluster,
    "wide": wide.wide,
    "hundred": wide.hundred,
    "expected": wide.expected,
    "replica": topologies.replica,
    "resume": topologies.resume,
    "watched": watching.watched,
    "expire": changing.expire,
    "rename": changing.rename,
    "backup": changing.backup,
    "big": changing.big,
    "storm": changing.storm,
    "members": changing.members,
    "trim": entries.trim,
    "prune-many": entries.prune_many,
    "prune-big": entries.prune_big,
    "ids": erasing.ids,
    "audit": auditing.audit,
    "sample": auditing.sample,
    "shapeless": auditing.shapeless,
    "enforce": auditing.enforce,
    "snapshot": snapshots.snapshot,
    "small": calls.small,
    "concurrent": calls.concurrent,
    "startup": startup.startup,
    "helpers": helpers.helpers,
}

parser = argparse.ArgumentParser(prog="make bench BENCH=...")
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
parser.add_argument("--server")
parser.add_argument("--keys", type=int, default=4_000_000)
parser.add_argument("--runs", type=int, default=3)
parser.add_argument(
    "--charts", type=Path, metavar="FOLDER", help="speed, far: draw the figures there"
)
parser.add_argument("--against", metavar="REVISION", help="speed: also run this git revision")
parser.add_argument(
    "--only-keysweep", action="store_true", help="speed, far: skip the other methods"
)
arguments = parser.parse_args()
if unknown := set(arguments.suites) - SUITES.keys():
    parser.error(f"no such suite: {unknown.pop()}")

compileall.compile_dir(Path(keysweep.__file__).parent, quiet=1)  # as an installation would
setup = Setup(
    find_server(arguments.server),
    arguments.keys,
    arguments.runs,
    arguments.charts,
    arguments.against,
    arguments.only_keysweep,
)
version = " ".join(run(f"{setup.program} --version").split()[:3])
print(f"{version}, {os.cpu_count()} cores, Python {platform.python_version()}, ", end="")
print(f"{setup.keys:,} keys, medians of {setup.runs}")
for name in arguments.suites or SUITES:
    print(f"\n## {name}\n", flush=True)
    SUITES[name](setup)
